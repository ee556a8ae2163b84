from cilcore.results.tuning_state import TuningState
from cilcore.scheduling.controller import ControllerDecision
from cilcore.scheduling.run_changes import RunChanges, diff_decisions


def test_diff_decisions_adds_and_withdraws_trials_but_retains_failed_ones():
    decision = ControllerDecision(None, TuningState(), trials={"running": "running trial", "new": "new trial"})
    actual = diff_decisions(decision, {}, ["running", "pruned", "failed"], failed_trials=["failed"])
    assert actual == RunChanges(added_trials=["new trial"], withdrawn_trials=["pruned"])


def test_diff_decisions_schedules_blocks_and_drops_runs():
    decision = ControllerDecision(
        None, TuningState(class_orders={0: 1}), class_order_limits=[1, 2, 0], blocked_reasons={1: "a trial failed"}
    )
    states_by_arm = [
        ["started", "started", "not_started", "unscheduled"],
        ["not_started", "unscheduled", "unscheduled"],
        ["unscheduled"],
    ]
    run_states = {
        (arm, order, 0): state for arm, states in enumerate(states_by_arm) for order, state in enumerate(states)
    }
    assert diff_decisions(decision, run_states, []) == RunChanges(
        scheduled_runs={(1, 1, 0)},
        dropped_runs={(0, 1, 0), (0, 2, 0), (0, 3, 0)},
        blocked_runs={(1, 2, 0): "a trial failed"},
        runs_ahead=1,
    )
