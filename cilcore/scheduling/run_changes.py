"""Compute the changes that make a job store's runs match a controller decision."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from cilcore.scheduling.controller import ControllerDecision, TrialRun

RunIndex = tuple[int, int, int]
"""A reported run's arm index, class order index and seed."""
RunState = Literal["unscheduled", "not_started", "started"]
"""An unscheduled run awaits the controller. A started run is running or has been."""


@dataclass
class RunChanges:
    added_trials: list[TrialRun] = field(default_factory=list)
    withdrawn_trials: list[str] = field(default_factory=list)
    """Score keys of the trial runs that have reached their rung, or were speculative and are no longer needed."""
    scheduled_runs: set[RunIndex] = field(default_factory=set)
    dropped_runs: set[RunIndex] = field(default_factory=set)
    """Runs beyond the class order at which their arm stopped. Started ones too, so that timing changes no result."""
    blocked_runs: dict[RunIndex, str] = field(default_factory=dict)
    """Why each of these unscheduled runs cannot be scheduled until a retry."""
    runs_ahead: int = 0
    """Number of `dropped_runs` that had started. The store adds it to `TuningState.runs_ahead`."""


def diff_decisions(
    decision: ControllerDecision,
    run_states: Mapping[RunIndex, RunState],
    trials: Collection[str],
    failed_trials: Collection[str] = (),
) -> RunChanges:
    """Compare a decision with the runs that earlier decisions left in a store.

    Args:
        decision: The controller's latest decision.
        run_states: The reported runs. It must include the unscheduled runs and all runs of stopped arms.
        trials: Score keys of the store's trial runs.
        failed_trials: Those of `trials` that hold an error for the controller to read. They are not withdrawn.

    Returns:
        The changes to apply, which equal `RunChanges()` if there are none.
    """
    changes = RunChanges(
        added_trials=[trial for score, trial in decision.trials.items() if score not in trials],
        withdrawn_trials=[score for score in trials if score not in decision.trials and score not in failed_trials],
    )
    for run, state in run_states.items():
        arm, class_order, _ = run
        if not decision.tuning_state.has_run(arm, class_order):
            changes.dropped_runs.add(run)
            changes.runs_ahead += state == "started"
        elif state == "unscheduled" and class_order < decision.class_order_limits[arm]:
            changes.scheduled_runs.add(run)
        elif state == "unscheduled" and arm in decision.blocked_reasons:
            changes.blocked_runs[run] = decision.blocked_reasons[arm]
    return changes
