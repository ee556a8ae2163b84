"""Validation of a spec's `search`, `tuning` and stopping rule."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.runner.study import run_study
from tests.support.job_stores import LR, TUNED_ARM, TUNED_SPEC


def test_grid_over_options_warns_of_selection_bias(resolve_study):
    assert "optimistic" in resolve_study(grid={LR: [0.1, 0.2]}).notes[0]
    assert (
        resolve_study(grid={LR: [0.1, 0.2]}, evaluate_on="validation").notes
        == resolve_study(grid={"loss": ["lwf"]}).notes
        == []
    )


def test_search_range_is_integer_for_an_integer_field(resolve_study):
    search = {"training.incremental.epochs": {"low": 1, "high": 9}, "loss.weight": {"low": 1, "high": 9}}
    assert [
        allowed.whole
        for allowed in resolve_study(arms=[{"method": "lwf", "search": search}]).study.arms[0].search.values()
    ] == [True, False]


@pytest.mark.parametrize(
    ("spec", "field", "expected_text"),
    [
        ({"arms": [{"search": "default"}]}, "arms.0.search", "needs a method"),
        ({"arms": [{"search": {"noise.variance": [0, 1]}}]}, "arms.0.search.noise.variance", "cannot be searched"),
        ({"arms": [{"search": {LR: {"low": 0, "high": 1}}}]}, f"arms.0.search.{LR}", "greater than 0"),
        ({"arms": [{"search": {LR: {"low": 2, "high": 1}}}]}, f"arms.0.search.{LR}", "below high"),
        ({"arms": [{"search": {"loss.wieght": [1, 2]}, "method": "lwf"}]}, "arms.0.search.loss.wieght", "'weight'"),
        ({"arms": [{"search": {"generator.lr": [0.1, 0.2]}}]}, "arms.0.search.generator.lr", "changes nothing"),
        ({"arms": [TUNED_ARM], "tuning": {"dataset": "digit"}}, "tuning.dataset", "did you mean"),
        ({"search": "default"}, "search", "belongs to an arm"),
        ({"class_orders": {"until": "settled"}}, "class_orders.until", "two arms"),
        ({"class_orders": {"until": "setled"}}, "class_orders.until", "'settled'"),
        (TUNED_SPEC | {"class_orders": {"until": "settled", "reference": "tund"}}, "class_orders.reference", "'tuned'"),
        (TUNED_SPEC | {"class_orders": {"until": "settled", "max": 3}}, "class_orders.max", "fewer than 4"),
    ],
)
def test_invalid_search_or_stopping_rule_is_rejected(spec, field, expected_text):
    with pytest.raises(InvalidInput) as raised:
        run_study({"dataset": "digits"} | spec)
    assert (raised.value.field, expected_text in raised.value.cause) == (field, True), raised.value
