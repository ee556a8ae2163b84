"""The stopping rule on synthetic results, through the controller that the service and `cil run` use."""

import numpy as np
import pytest

from cilcore.results.bundle import Provenance
from cilcore.results.records import SKIPPED_PREFIX
from cilcore.scheduling.controller import Controller
from cilcore.scheduling.stopping import decide_pair
from cilcore.spec.study import StoppingRule


class FakeResults(dict):
    def get_ended_runs(self, metric):
        return self


@pytest.fixture
def simulate_study(resolve_study, environment):
    """Simulate a study on a table of results by arm and class order. `seed` shuffles the order of completion."""

    def run_simulation(table, slot_count=1, seed=0, bound=None, **rule):
        arms = [
            {"name": f"arm{arm_index}", "training": {"batch_size": 2 + arm_index}, "bound": arm_index == bound}
            for arm_index in range(len(table))
        ]
        resolved_spec = resolve_study(arms=arms, class_orders={"until": "settled", **rule})
        provenance = Provenance.from_resolved(resolved_spec, environment.catalog)
        results = FakeResults()
        rng = np.random.default_rng(seed)
        controller = Controller(resolved_spec.study, provenance)
        tuning_state = provenance.steering
        while True:
            decision = controller.make_decision(tuning_state, results, slot_count)
            tuning_state = decision.tuning_state
            pending_runs = [
                (a, o, 0)
                for a, limit in enumerate(decision.class_order_limits)
                for o in range(limit)
                if (a, o, 0) not in results
            ]
            if not pending_runs:
                return decision
            for run in rng.permutation(pending_runs)[: rng.integers(1, 4)].tolist():
                results[tuple(run)] = None if np.isnan(value := table[run[0]][run[1]]) else value

    return run_simulation


def draw_accuracies(means, sd=0.004):
    rng = np.random.default_rng(0)
    return np.array(means)[:, None] + rng.normal(0, 0.015, 30) + rng.normal(0, sd, (len(means), 30))


def test_decisions_do_not_depend_on_slot_count_or_completion_order(simulate_study):
    table = draw_accuracies([0.40, 0.41, 0.50, 0.4001, 0.9])
    first, *others = (
        simulate_study(table, slot_count, seed, bound=4, margin=0).tuning_state
        for slot_count, seed in ((1, 0), (8, 1), (64, 2))
    )
    assert others == [first, first]
    assert first.class_orders[2] < 10, "an arm that is far ahead stops early"
    assert (0, 3) not in {(pair.first, pair.second) for pair in first.settled}
    assert not {0, 3, 4} & first.class_orders.keys(), "an open pair runs to the end, and so does the bound"


def test_with_a_reference_only_its_pairs_count(simulate_study):
    tuning_state = simulate_study(draw_accuracies([0.40, 0.401, 0.50]), reference="arm2").tuning_state
    assert [(pair.first, pair.second, pair.outcome) for pair in tuning_state.settled] == [
        (0, 2, "differs"),
        (1, 2, "differs"),
    ]
    assert max(tuning_state.class_orders.values()) < 10


def test_arms_are_equal_within_the_margin_or_when_they_always_tie(simulate_study):
    close = draw_accuracies([0.4, 0.4], sd=0.001)
    assert [pair.outcome for pair in simulate_study(close).tuning_state.settled] == ["equal"]
    assert simulate_study(close, margin=0).tuning_state.settled == []
    assert [pair.outcome for pair in simulate_study([close[0], close[0]], margin=0).tuning_state.settled] == ["equal"]


def test_a_pair_waits_at_a_class_order_that_failed(simulate_study):
    table = draw_accuracies([0.40, 0.50, 0.60])
    table[0, 1] = np.nan
    decision = simulate_study(table)
    assert [(pair.first, pair.second) for pair in decision.tuning_state.settled] == [(1, 2)]
    assert decision.blocked_reasons[1].startswith(SKIPPED_PREFIX)
    assert "arm0" in decision.blocked_reasons[1] and "class order 2" in decision.blocked_reasons[1]


def test_false_positive_rate_stays_under_alpha():
    rule = StoppingRule(until="settled")
    values = np.random.default_rng(0).normal(0.4, 0.01, (1500, 2, 30))
    outcomes = [decide_pair((0, 1), first, second, rule, 1) for first, second in values]
    assert 0.005 < np.mean([pair is not None and pair.outcome == "differs" for pair in outcomes]) < 0.05
