"""The cost of planning is bounded, and a spec above a limit is rejected before its arms are built."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec import limits
from cilcore.spec.resolution.recipes import RecipeMerger

NUMBERS = [step / 1000 for step in range(1, 51)]
FIELDS = ["training.incremental.lr", "training.base.lr", "training.momentum", "training.base.weight_decay"]
BATCH_SIZES = {"training.batch_size": list(range(2, 202))}


@pytest.fixture
def merge_calls(monkeypatch):
    calls = []
    merge = RecipeMerger.merge_groups
    monkeypatch.setattr(RecipeMerger, "merge_groups", lambda self, groups: calls.append(groups) or merge(self, groups))
    return calls


def test_a_list_of_numbers_is_planned_from_its_extremes_which_are_built_once(api, merge_calls):
    arms = [{"search": dict.fromkeys(FIELDS, NUMBERS)}]
    plan = api.post("/plan", {"dataset": "digits", "arms": arms, "grid": {"training.batch_size": list(range(2, 12))}})
    assert plan["outlook"]["trials"] == 100
    assert len(merge_calls) <= 10 * (2 * len(FIELDS) + 2) + 2


def test_trial_estimate_is_capped_by_the_search_space_size(api):
    plan = api.post("/plan", {"dataset": "digits", "arms": [{"search": {FIELDS[0]: NUMBERS[:7]}}]})
    assert plan["outlook"]["trials"] == 7


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"arms": [{"search": {"training.base": [{"lr": lr} for lr in NUMBERS]}}], "grid": BATCH_SIZES}, "arms"),
        ({"arms": [{"method": "wa", "search": "default"}], "grid": BATCH_SIZES | {"label_noise": [0, 0.1]}}, "arms"),
        ({"training": {"lr_factors": {f"m{index}": 1 for index in range(5000)}}, "grid": BATCH_SIZES}, "arms"),
        ({"selector": "x" * 200_000, "grid": {"label_noise": [*NUMBERS, 0]}}, "conditions"),
        ({"class_orders": [[0] * length for length in range(2, 400)], "grid": BATCH_SIZES}, "arms"),
        ({"grid": {f"training.lr_factors.m{index}": [1] for index in range(limits.MAX_AXES + 1)}}, "grid"),
    ],
)
def test_too_much_work_is_rejected_before_any_arm_is_built(resolve_study, merge_calls, spec, field):
    with pytest.raises(InvalidInput) as error:
        resolve_study(**spec)
    assert error.value.field == field
    assert len(merge_calls) <= 2


@pytest.mark.parametrize("choices", [[8, 1, 16], [8, 12.5, 16], [8, 10**5, 16]])
def test_an_invalid_extreme_or_fraction_among_numbers_is_rejected(resolve_study, choices):
    with pytest.raises(InvalidInput) as error:
        resolve_study(arms=[{"search": {"training.batch_size": choices}}])
    assert error.value.field == "arms.0.search.training.batch_size"


def test_too_many_ordered_classes_are_rejected(plan_study):
    with pytest.raises(InvalidInput) as error:
        plan_study(dataset="cifar100", grid={"training.batch_size": list(range(2, 53))}, class_orders=1000)
    assert error.value.field == "class_orders"
