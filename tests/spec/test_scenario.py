"""The resolution, keys and sizes of scenarios, which need no images."""

import numpy as np
import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.recipe import Scenario
from cilcore.spec.scenario import ScenarioPlan, resolve_order
from tests.support.spec_fixtures import CUSTOM_DATASETS, make_dataset_info

DOMAIN_COUNTS = [[20] * 4, [30] * 4, [50] * 4]


@pytest.fixture(autouse=True)
def add_datasets(monkeypatch):
    fields = {"domains": ["a", "b", "c"], "train_domain_counts": DOMAIN_COUNTS, "test_domain_counts": DOMAIN_COUNTS}
    monkeypatch.setitem(CUSTOM_DATASETS, "styles", make_dataset_info([0, 1, 2, 3], **fields))
    fields["test_domain_counts"] = [[0] * 4, [50] * 4, [50] * 4]
    monkeypatch.setitem(CUSTOM_DATASETS, "untested", make_dataset_info([0, 1, 2, 3], **fields))


def count_stages(plan, kind):
    return sum(stage.setup.kind == kind for stage in plan.stages.values())


@pytest.mark.parametrize("order", ["ordered", "shuffled"])
def test_long_tailed_cifar100_has_the_published_size(order):
    scenario = Scenario(increment=10, imbalance={"ratio": 0.01, "order": order})
    counts = ScenarioPlan(scenario, make_dataset_info(list(range(100)), size=500), 1993).image_counts
    assert (sum(counts), max(counts), min(counts)) == (10_847, 500, 5)
    assert (list(counts) == sorted(counts, reverse=True)) == (order == "ordered")


@pytest.mark.parametrize("increment", [5, [4, 6]])
def test_zero_base_classes_equal_the_default(plan_study, increment):
    expected = plan_study(scenario={"increment": increment}).stages.keys()
    assert plan_study(scenario={"base_classes": 0, "increment": increment}).stages.keys() == expected


def test_shots_make_conditions_that_share_the_base(plan_study, resolve_study):
    spec = {"scenario": {"base_classes": 6, "increment": 2}, "grid": {"scenario.shots": [1, 5, None]}}
    study = resolve_study(**spec).study
    assert [condition.name for condition in study.conditions] == ["shots=1", "shots=5", "shots=null"]
    plan = plan_study(**spec)
    assert (count_stages(plan, "base"), count_stages(plan, "trajectory")) == (1, 3)


def test_imbalanced_keys_cover_the_rest_of_the_order(plan_study):
    scenario = {"increment": 2, "tasks": 1, "imbalance": {"ratio": 0.1, "order": "ordered"}}
    orders = [[0, 1, 2, 3], [0, 1, 3, 2], [0, 1, 2, 3, 4, 5]]
    assert count_stages(plan_study(scenario=scenario, class_orders=orders), "base") == 2


def test_numbered_domain_orders_are_distinct_and_share_their_first_domain(plan_study):
    plan = plan_study(dataset="styles", scenario="domain", class_orders=6)
    assert (count_stages(plan, "base"), count_stages(plan, "trajectory")) == (3, 6)


def test_resolved_study_of_several_kinds_resolves_to_itself(resolve_study):
    scenarios = ["domain", {"increment": 2, "shots": 3}, {"increment": 2}]
    study = resolve_study(dataset="styles", conditions=[{"scenario": scenario} for scenario in scenarios]).study
    assert resolve_study(**study.model_dump(mode="json")).study == study


def test_text_label_order_permutes_the_labels_sorted_as_strings(plan_study):
    expected = np.array([0, 1, 10, *range(2, 10)])[np.random.RandomState(1993).permutation(11)].tolist()
    assert resolve_order(1993, CUSTOM_DATASETS["eleven"], Scenario(label_order="text")) == expected
    plan = plan_study(dataset="eleven", scenario={"increment": 4, "label_order": "text"}, class_orders=[1993])
    assert (
        plan.stages.keys()
        == plan_study(dataset="eleven", scenario={"increment": 4}, class_orders=[expected]).stages.keys()
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"dataset": "digits"}, "domain needs a dataset with domains"),
        ({"dataset": "untested"}, "domain 'a' of untested has no test images"),
        ({"class_orders": 7}, "1 and 7 are the same order of 3 domains; use at most 6"),
        ({"class_orders": [["a", "z"]]}, "the dataset has no domain 'z'"),
        ({"scenario": {"kind": "domain", "increment": 2}}, "does not apply to `kind: domain`"),
        ({"scenario": {"kind": "domain", "base": "pretrain"}}, "should be keep"),
        ({"scenario": {"kind": "domain", "tasks": 4}}, "3 domains make only 3 scored tasks"),
        ({"scenario": {"kind": "domain", "imbalance": {"ratio": 0.1}}}, "needs `kind: class`"),
        ({"scenario": "domian"}, "did you mean 'domain'"),
        ({"scenario": {"increment": [2, 0, 2]}}, "should not contain 0"),
        ({"scenario": {"increment": 2, "shot_list": [1]}}, "needs `shots`"),
        ({"scenario": {"increment": 2, "shots": 5}, "replay": "gens"}, "images that this scenario withholds"),
        ({"loss": "sigmoid_distillation"}, "it learns each class once"),
        ({"loss": "weighted_replay"}, "it learns each class once"),
        ({"selector": "random", "corrector": "il2m"}, "new classes against the old ones"),
        ({"corrector": "weight_align"}, "new classes against the old ones"),
    ],
)
def test_invalid_scenario_is_refused_with_its_reason(resolve_study, spec, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_study(**{"dataset": "styles", "scenario": "domain"} | spec)


def test_default_maximum_of_a_stopping_rule_is_the_number_of_domain_orders(resolve_study):
    spec = {"dataset": "styles", "scenario": "domain", "grid": {"method": ["finetune", "lwf"]}}
    study = resolve_study(**spec, class_orders={"until": "settled"}).study
    assert (study.stopping.max, len(study.class_orders)) == (6, 6)
    with pytest.raises(InvalidInput, match="use at most 6"):
        resolve_study(**spec, class_orders={"until": "settled", "max": 7})
