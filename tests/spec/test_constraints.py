"""The decorator keywords that submission and the planner evaluate."""

import dataclasses

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.catalog import Catalog, CatalogEntry
from cilcore.spec.expressions import evaluate_expression, list_variables
from cilcore.spec.planning.costs import sum_feature_costs
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.resolution.resolve import resolve_spec
from cilcore.spec.scenario import split_tasks
from tests.support.spec_fixtures import make_dataset_info

VIT = {"kind": "timm", "name": "test_vit", "pretrained": False}


@pytest.fixture
def plan_plugin(environment):
    def build_plan(traits, info=None, **spec):
        entry = CatalogEntry(role="method", kind="own", version="1", summary="", options={"properties": {}}, **traits)
        changes = {"find_dataset": lambda *_: info} if info else {}
        extended = dataclasses.replace(environment, catalog=Catalog.with_plugins([entry]), **changes)
        resolved = resolve_spec({"dataset": "digits", "method": "own"} | spec, extended)
        return list(make_plan(resolved.study, resolved.datasets, extended.catalog).stages.values())

    return build_plan


@pytest.mark.parametrize(
    "expression",
    ["1 < x <= 3", "x * (3 + y) if y else -x / 2", "y and x or 7 % x", "not x in (1, 3)", "max(x, y) // 2"],
)
def test_expressions_agree_with_python(expression):
    for variables in ({"x": 3, "y": 0}, {"x": 4, "y": 2}):
        assert evaluate_expression(expression, variables.get) == eval(expression, dict(variables))


@pytest.mark.parametrize("expression", ["open(x)", "9 ** 9", "x[0]", "[x for x in y]", "(1).real", "x +", "1+" * 200])
def test_unsupported_syntax_is_rejected(expression):
    with pytest.raises(ValueError):
        list_variables(expression)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"method": {"kind": "l2p", "pool": 2, "chosen": 3}, "network": VIT}, "method.chosen"),
        ({"method": {"kind": "dualprompt", "expert_blocks": 5}, "network": VIT}, "method.expert_blocks"),
        ({"method": {"kind": "coda_prompt", "components": 65}, "network": VIT}, "method.components"),
        ({"method": "der", "corrector": "ranpac"}, "method"),
        ({"method": "ease", "corrector": "fecam", "network": VIT}, "method"),
        ({"head": "cosine", "rebalance": "weight_align"}, "rebalance"),
        ({"method": "der", "loss": "lucir"}, "method"),
        ({"head": "cosin"}, "head"),
        ({"replay": {"per_clas": 3}}, "replay.per_clas"),
    ],
)
def test_incompatible_options_are_rejected_at_submission(resolve_study, spec, field):
    with pytest.raises(InvalidInput) as error:
        resolve_study(**spec)
    assert error.value.field == field


@pytest.mark.parametrize(
    ("traits", "field"),
    [
        ({"requires": {"training.batch_size % 7 == 0": ""}}, "training.batch_size"),
        ({"requires": {"network.stage_count > 9": ""}}, "network"),
        ({"requires": {"method.absent > 1": ""}}, "method"),
        ({"passes": "-epochs"}, "method"),
        ({"needs_text_encoder": True}, "network"),
        ({"needs_class_names": True}, "dataset"),
    ],
)
def test_a_plugins_requirements_are_checked_without_its_code(plan_plugin, traits, field):
    with pytest.raises(InvalidInput) as error:
        plan_plugin(traits, make_dataset_info([0, 1, 2, 3]))
    assert error.value.field == field


@pytest.mark.parametrize("is_needed", [False, True])
def test_the_task_count_is_in_the_base_key_only_if_needed(plan_plugin, is_needed):
    bases = [
        plan_plugin({"needs_task_count": is_needed}, class_orders=[list(range(class_count))], scenario=scenario)[0]
        for class_count, scenario in [(10, {}), (6, {}), (10, {"tasks": 3, "base": "pretrain"})]
    ]
    assert len({base.key for base in bases}) == (3 if is_needed else 1)
    if is_needed:
        assert [len(split_tasks(base.setup.recipe.scenario, len(base.order), 10)) for base in bases] == [5, 3, 4]


@pytest.mark.parametrize("is_needed", [False, True])
def test_class_names_are_in_the_keys_only_if_needed(plan_plugin, is_needed):
    infos = [make_dataset_info([0, 1, 2, 3], class_names=list(names)) for names in ("abcd", "abce")]
    keys = {stage.key for info in infos for stage in plan_plugin({"needs_class_names": is_needed}, info)}
    assert len(keys) == (4 if is_needed else 2)


def test_the_plan_counts_extra_passes_epochs_and_teachers(plan_plugin):
    def get_ratios(traits, **spec):
        info = make_dataset_info(list(range(6)))
        pairs = zip(plan_plugin(traits, info, **spec), plan_plugin({}, info), strict=True)
        return [ratio for new, old in pairs for ratio in (new.images / old.images, new.gigaflops / old.gigaflops)]

    assert get_ratios({"passes": "epochs * (3 + task)"}) == pytest.approx([1, 1, 1, 4.5 / 3])
    assert get_ratios({"extra_epochs": "epochs if task else 0"}) == pytest.approx([1, 1, 2, 2])
    assert get_ratios({}, loss="lwf") == pytest.approx([1, 1, 1, 4 / 3])


def test_shared_frozen_features_are_counted_once(plan_study):
    network = {"kind": "timm", "name": "resnet18", "frozen": True}
    plan = plan_study(network=network, arms=[{"method": "simplecil"}, {"method": "finetune"}], class_orders=3, seeds=2)
    cost = sum_feature_costs(features for stage in plan.stages.values() for features in stage.feature_sets)
    assert cost == (1797, pytest.approx(1797 * 2 * 1.814, rel=0.01))  # ResNet-18 has 1.814 G multiply-adds.
