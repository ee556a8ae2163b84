"""A generated name contains only effective values, and the plan lists the fields that a grid overrides."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.resolution.editable_spec import build_editable_spec, build_replica_spec
from cilcore.spec.resolution.resolve import extend_study, resolve_spec

METHODS = {"method": ["icarl", "wa", "lwf"]}
BIC = {"kind": "bic_an", "hidden": 8}


def list_names(resolution):
    return [arm.name for arm in resolution.study.arms]


def test_an_edited_clone_is_named_by_the_corrector_that_runs(resolve_study, environment):
    first = resolve_study(grid={"selector": ["random"], "corrector": ["none", "il2m"]})
    extended = extend_study(first.study, first.origin, {"arms": [{"method": "wa"}]}, environment)
    clone = build_editable_spec(extended.study, extended.origin)
    clone["arms"][0]["corrector"] = "bic_an"
    resolution = resolve_spec(clone, environment)
    assert list_names(resolution) == ["random+none", "random+il2m", "wa"]
    assert resolution.overridden == [{"field": "arms.0.corrector", "axis": "arms.0.grid.corrector"}]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"arms": [{"loss": "lwf", "corrector": BIC}], "grid": {"corrector": ["il2m"]}}, ["lwf+il2m"]),
        ({"arms": [{"corrector": BIC}], "grid": {"corrector.hidden": [4]}}, ["corrector={kind:bic_an}+hidden=4"]),
        ({"corrector": "bic_an", "arms": [{"corrector": {"hidden": 8}}], "grid": {"corrector": ["il2m"]}}, ["il2m"]),
        (
            {"corrector": "bic_an", "arms": [{"grid": {"corrector": ["il2m"]}}], "grid": {"corrector.hidden": [4, 8]}},
            ["il2m"],
        ),
        ({"grid": {"replay": ["exemplars", "mix"], "generator.lr": [0.1]}}, ["exemplars", "mix+lr=0.1"]),
        ({"arms": [{"selector": "none", "memory": {"total": 50}}]}, ["none"]),
        ({"grid": {"prediction.mirror": [False, True]}}, ["mirror=false", "mirror=true"]),
        ({"arms": [{"prediction": {"noisy_copies": 2}}], "grid": {"noise.variance": [0, 0.1]}}, None),
        ({"arms": [{"method": "icarl", "search": METHODS}]}, ["method=tuned"]),
        ({"method": "icarl", "arms": [{"search": METHODS}]}, ["method=tuned"]),
        ({"arms": [{"search": {"selector": ["herding", "core_high"]}}]}, ["selector=tuned"]),
        ({"arms": [{"method": "wa", "loss": {"weight": 9}, "search": {"loss.weight": [1, 2]}}]}, ["wa+weight=tuned"]),
        ({"arms": [{"method": "wa", "search": "default"}]}, ["wa"]),
    ],
)
def test_a_generated_name_has_only_values_that_run(resolve_study, environment, spec, expected):
    resolution = resolve_study(selector="random", **spec)
    assert list_names(resolution) == (expected or ["prediction={noisy_copies:2}"] * 2)
    assert (
        resolve_spec(build_replica_spec(resolution.study, resolution.origin), environment).study.arms
        == resolution.study.arms
    )


def test_an_axis_without_effect_makes_one_arm_and_a_note(resolve_study):
    resolution = resolve_study(grid={"generator.lr": [0.1, 0.2]})
    assert (list_names(resolution), resolution.study.arms[0].levels) == (["baseline"], {})
    assert ["generator.lr" in note for note in resolution.notes] == [True]


def test_an_edited_resolved_spec_gets_its_levels_and_name_from_its_fields(resolve_study, environment):
    spec = resolve_study(grid={"selector": ["random"], "corrector": ["il2m"]}).study.model_dump(mode="json")
    assert list_names(resolve_spec(spec | {"grid": {"corrector": ["lda"]}}, environment)) == ["random+lda"]
    spec["arms"][0]["corrector"] = "bic_an"
    (arm,) = resolve_spec(spec, environment).study.arms
    assert (arm.name, arm.levels) == ("random+bic_an", {"selector": "random", "corrector": "bic_an"})


def test_a_condition_is_not_named_by_a_field_that_the_grid_overrides(resolve_study):
    resolution = resolve_study(conditions=[{"label_noise": 0.1, "head": "cosine"}], grid={"label_noise": [0.2, 0.3]})
    assert [condition.name for condition in resolution.study.conditions] == [
        "cosine+label_noise=0.2",
        "cosine+label_noise=0.3",
    ]


def test_a_search_over_methods_that_the_arms_fields_mask_is_rejected(resolve_study, environment):
    stored = resolve_study(arms=[{"method": "icarl", "search": METHODS}]).study.model_dump(mode="json")
    masked = {"dataset": "digits", "arms": [{"loss": "lwf", "search": {"method": ["lwf", "finetune", "icarl"]}}]}
    for spec in (stored, masked):
        with pytest.raises(InvalidInput) as error:
            resolve_spec(spec, environment)
        assert error.value.field == "arms.0.search.method"


def test_the_plan_lists_each_field_that_a_grid_overrides(api):
    spec = {
        "dataset": "digits",
        "selector": "random",
        "training": {"base": {"lr": 0.1, "epochs": 1}},
        "memory": {"total": 50},
        "conditions": [{"head": "cosine"}],
        "arms": [{"corrector": BIC, "memory": {"total": 30}, "grid": {"corrector": ["lda"], "head": ["cosine"]}}],
        "grid": {"training": {"base": {"lr": [0.2]}}, "memory.per_class": [5], "head": ["linear"]},
    }
    plan = api.post("/plan", spec)
    assert {entry["field"]: entry["axis"] for entry in plan["overridden"]} == {
        "training.base.lr": "grid.training.base.lr",
        "memory.total": "grid.memory.per_class",
        "conditions.0.head": "grid.head",
        "grid.head": "arms.0.grid.head",
        "arms.0.corrector": "arms.0.grid.corrector",
        "arms.0.corrector.hidden": "arms.0.grid.corrector",
    }
    assert all(any(entry["field"] in note for note in plan["notes"]) for entry in plan["overridden"])


def test_long_generated_names_are_shortened_and_stay_distinct(resolve_study):
    arms = resolve_study(arms=[{"name": "x" * 199}], grid={"head": ["linear", "cosine"]}).study.arms
    assert len({arm.name for arm in arms}) == 2 and {len(arm.name) for arm in arms} == {200}
