import dataclasses
import json

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.resolution.resolve import extend_study, resolve_spec


def list_condition_arm_names(study):
    return [(arm.condition, arm.name) for arm in study.arms]


def test_axes_on_the_problem_make_conditions_and_the_others_arms(resolve_study):
    study = resolve_study(grid={"noise.variance": [0, 0.5], "selector": ["random", "herding"]}).study
    assert list_condition_arm_names(study) == [
        (f"variance={variance}", name) for variance in (0, 0.5) for name in ("random", "herding")
    ]
    assert [(condition.levels, condition.noise.variance) for condition in study.conditions] == [
        ({"noise.variance": variance}, variance) for variance in (0, 0.5)
    ]
    assert study.arms[3].levels == {"noise.variance": 0.5, "selector": "herding"}


def test_one_condition_has_no_name(resolve_study):
    study = resolve_study(grid={"noise.variance": [0.5], "selector": ["random"]}).study
    assert (list_condition_arm_names(study), study.conditions, study.noise.variance) == ([(None, "random")], [], 0.5)


def test_a_study_spans_datasets_and_each_trains_as_it_would_alone(resolve_study, plan_study):
    conditions = [{"name": "small", "dataset": "digits"}, {"dataset": "cifar10", "scenario": {"increment": 5}}]
    spec = {"dataset": None, "conditions": conditions, "arms": [{"method": "icarl"}]}
    study = resolve_study(**spec).study
    assert list_condition_arm_names(study) == [("small", "icarl"), ("cifar10+increment=5", "icarl")]
    assert [(arm.network.kind, study.get_arm_compute(arm).precision) for arm in study.arms] == [
        ("convnet", "fp32"),
        ("resnet32", "bf16"),
    ]
    standalone_keys = [plan_study(method="icarl", **condition).runs[0].score for condition in conditions]
    assert [run.score for run in plan_study(**spec).runs] == standalone_keys


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ({"noise": {"variance": 0.5}}, ["clean", "variance=0.5"]),
        ({"noise": "gaussian"}, ["clean", "gaussian"]),
        ({"scenario": {"increment": 5}}, ["increment=2", "increment=5"]),
        ({"label_noise": 0.2}, ["label_noise=0.0", "label_noise=0.2"]),
        ({"dataset": "mnist"}, ["digits", "mnist"]),
    ],
)
def test_arms_that_differ_in_their_data_or_scenario_are_in_different_conditions(resolve_study, overrides, names):
    study = resolve_study(arms=[{"selector": "random"}, {"selector": "random", **overrides}]).study
    assert list_condition_arm_names(study) == [(name, "random") for name in names]


@pytest.mark.parametrize(
    ("noises", "names"),
    [
        (
            [None, {"variance": 0.02}, {"variance": 0.05, "on_test": True}, "salt_pepper"],
            ["clean", "gaussian+variance=0.02", "gaussian+variance=0.05+on_test=true", "salt_pepper"],
        ),
        ([{"redraw": False, "variance": 0.1}, {"variance": 0.2}], ["variance=0.1+redraw=false", "variance=0.2"]),
        (  # Only settings without an effect differ, so the names need them.
            [{"kind": "blur", "variance": value, "amount": value} for value in (0.1, 0.2)],
            ["variance=0.1+amount=0.1", "variance=0.2+amount=0.2"],
        ),
    ],
)
def test_generated_condition_names_state_the_settings_in_effect(resolve_study, noises, names):
    study = resolve_study(arms=[{"name": "a", "noise": noise} for noise in noises]).study
    assert [condition.name for condition in study.conditions] == names


def test_extension_retains_the_names_of_stored_conditions(resolve_study, environment):
    resolved = resolve_study(arms=[{"name": "a"}, {"name": "a", "scenario": {"base": "pretrain", "tasks": 2}}])
    stored_name = "base=keep+tasks=null"
    stored = resolved.study.model_dump()
    stored["conditions"][0]["name"] = stored["arms"][0]["condition"] = stored_name
    extension = {"arms": [{"name": "b", "selector": "random", "condition": stored_name}]}
    study = extend_study(resolved.study.model_validate(stored), resolved.origin, extension, environment).study
    assert list_condition_arm_names(study) == [(stored_name, "a"), ("base=pretrain+tasks=2", "a"), (stored_name, "b")]


def test_noop_noise_and_arm_memory_create_no_condition(resolve_study):
    arms = [{"name": "a"}, {"name": "b", "noise": {"variance": 0}}, {"name": "c", "memory": {"total": 50}}]
    assert {arm.condition for arm in resolve_study(selector="random", arms=arms).study.arms} == {None}


def test_joint_keeps_every_image_under_a_memory_axis(resolve_study, plan_study):
    spec = {"arms": [{"method": "joint", "bound": True}, {"method": "icarl"}], "grid": {"memory.per_class": [5, 20]}}
    arms = resolve_study(**spec).study.arms
    assert [(arm.condition, arm.memory.per_class, arm.bound) for arm in arms] == [
        ("per_class=5", 10**9, True),
        ("per_class=5", 5, False),
        ("per_class=20", 10**9, True),
        ("per_class=20", 20, False),
    ]
    runs = plan_study(**spec).runs
    assert runs[0].score == runs[2].score


def test_an_arm_has_its_own_grid(resolve_study):
    arms = [{"name": "WA", "method": "wa", "grid": {"loss.weight": [1, 2]}}, {"name": "plain"}]
    study = resolve_study(arms=arms).study
    assert [arm.name for arm in study.arms] == ["WA+weight=1", "WA+weight=2", "plain"]
    assert study.arms[1].loss.options["weight"] == 2


def test_sibling_fields_override_a_method(resolve_study):
    resolution = resolve_study(method="icarl", corrector="bic_an")
    assert (resolution.study.arms[0].corrector.kind, resolution.study.arms[0].loss.kind, resolution.notes) == (
        "bic_an",
        "distillation",
        [],
    )
    resolution = resolve_study(corrector="bic_an", arms=[{"method": "icarl"}, {"method": "wa"}])
    assert [arm.corrector.kind for arm in resolution.study.arms] == ["nme", "bic_an"]
    assert resolution.notes == ["Method icarl overrides the corrector that all arms were given."]
    training = {"base": {"epochs": 2}, "incremental": {"epochs": 2}}
    assert resolve_study(training=training, arms=[{"method": "teen"}]).notes == [
        "Method teen overrides the training.incremental.epochs that all arms were given."
    ]
    assert (
        resolve_study(preset="thesis-cifar100", method="recommended").study.arms[0].training.incremental.schedule.kind
        == "cosine"
    )
    assert resolve_study(method="icarl", arms=[{"method": "bic"}]).study.arms[0].corrector.kind == "none"


def test_duplicate_grid_arms_are_dropped(resolve_study):
    grid = {"selector": ["random", "herding"], "corrector": ["none", "il2m"]}
    resolution = resolve_study(arms=[{"name": "a", "selector": "none"}, {"name": "b", "selector": "random"}], grid=grid)
    assert len(resolution.study.arms) == 4
    assert resolution.notes[:3] == [
        "The axis grid.selector overrides the value of arms.0.selector.",
        "The axis grid.selector overrides the value of arms.1.selector.",
        "b+random+none is the same as a+random+none, so it counts once.",
    ]
    resolution = resolve_study(arms=[{"name": "a"}, {"name": "b", "method": "finetune"}])
    assert (len(resolution.study.arms), resolution.notes) == (2, ["b is the same as a."])


SPECS = [
    {"grid": {"noise.variance": [0, 0.5], "memory.per_class": [5, 9]}, "method": "icarl"},
    {"conditions": [{"name": "a"}, {"name": "b", "dataset": "cifar10", "method": "wa"}], "selector": "random"},
    {"selector": "random", "arms": [{"name": "a"}, {"name": "a", "noise": "blur"}]},
]


@pytest.mark.parametrize("spec", SPECS)
def test_an_added_arm_runs_in_every_condition_also_after_resubmission(resolve_study, environment, spec):
    first = resolve_study(**spec)
    resubmitted = resolve_spec(stored := json.loads(first.study.model_dump_json()), environment)
    assert resubmitted.study.model_dump(mode="json") == stored
    for resolution in (first, resubmitted):
        extended = extend_study(
            resolution.study, resolution.origin, {"arms": [{"name": "new", "corrector": "lda"}]}, environment
        ).study
        old = extended.arms[: len(resolution.study.arms)]
        new = extended.arms[len(resolution.study.arms) :]
        assert old == resolution.study.arms
        assert [arm.model_copy(update={"name": "new", "corrector": new[0].corrector}) for arm in old] == new


def test_an_added_arm_with_other_data_starts_a_condition(resolve_study, environment):
    first = resolve_study(arms=[{"name": "a"}])
    second = extend_study(first.study, first.origin, {"arms": [{"name": "a", "noise": {"variance": 0.5}}]}, environment)
    third = extend_study(second.study, second.origin, {"arms": [{"name": "b", "loss": "lwf"}]}, environment)
    assert list_condition_arm_names(third.study) == [
        ("clean", "a"),
        ("variance=0.5", "a"),
        ("clean", "b"),
        ("variance=0.5", "b"),
    ]


def test_names_are_normalized(resolve_study):
    as_in_papers = resolve_study(
        grid={"method": ["iCaRL", "DER++"]}, selector="CORE-high", arms=[{"corrector": {"kind": "BiC-AN"}}]
    )
    canonical = resolve_study(
        grid={"method": ["icarl", "der_pp"]}, selector="core_high", arms=[{"corrector": {"kind": "bic_an"}}]
    )
    assert as_in_papers.study == canonical.study


def test_threads_are_resolved_at_submission_and_affect_only_large_stages(environment):
    def build_plan(dataset, cores):
        resolution = resolve_spec({"dataset": dataset}, dataclasses.replace(environment, cores=cores))
        assert resolution.study.compute.threads == min(cores, 8)
        return make_plan(resolution.study, resolution.datasets, environment.catalog)

    assert build_plan("digits", 1).runs == build_plan("digits", 64).runs
    assert build_plan("cifar10", 1).runs != build_plan("cifar10", 2).runs
    assert {stage.setup.compute.threads for stage in build_plan("cifar10", 2).stages.values()} == {2}


def test_too_many_generator_dependencies_are_rejected(plan_study):
    with pytest.raises(InvalidInput, match=r"^replay: .*4,950,000"):
        plan_study(
            dataset="cifar100",
            method="dgr",
            scenario={"increment": 1},
            training={"mask_unseen": False},
            class_orders=1000,
        )


@pytest.mark.parametrize(
    ("spec", "field", "fragment"),
    [
        ({"conditions": [{}, {"scenario": {"increment": 11}}]}, "conditions.1.scenario.increment", "only 10"),
        ({"conditions": [{"dataset": "digit"}]}, "conditions.0.dataset", "did you mean 'digits'"),
        ({"conditions": [{"name": "a"}, {"name": "a", "noise": "blur"}]}, "conditions", "'a' is given more than once"),
        ({"conditions": [{"seeds": 2}]}, "conditions.0.seeds", "whole experiment"),
        ({"grid": {"noise.variance": [0, -1]}}, "grid.noise.variance", "greater than or equal to 0"),
        ({"grid": {"dataset": ["digits", 3]}}, "grid.dataset", "string"),
        ({"arms": [{"condition": "x"}]}, "arms.0.condition", "no condition 'x'"),
        ({"arms": [{"grid": {"selector": ["hearding"]}}]}, "arms.0.grid.selector", "did you mean 'herding'"),
        ({"arms": [{"method": "ewk", "grid": {"method.strength": [1]}}]}, "arms.0.method", "did you mean 'ewc'"),
        ({"grid": {"training.bas.lr": [0.1]}}, "grid.training.bas", "did you mean 'base'"),
        ({"scenario": {"increment": 11}, "grid": {"scenario.shots": [1]}}, "scenario.increment", "only 10"),
        (
            {"arms": [{"training": {"augment": "crops"}}], "grid": {"training.base.lr": [0.1]}},
            "arms.0.training.augment",
            "did you mean 'crop'",
        ),
        ({"class_orders": [4, 2, 7, 6, 0, 3, 5, 8, 9, 1]}, "class_orders", "write [[4, 2, 7, ...]]"),
    ],
)
def test_error_names_the_field_that_set_the_value(resolve_study, spec, field, fragment):
    with pytest.raises(InvalidInput) as error:
        resolve_study(**spec)
    assert (error.value.field, fragment in error.value.cause) == (field, True), error.value


@pytest.mark.parametrize(
    ("changes", "corrector", "noisy_copies"),
    [
        ({}, "nme", None),
        ({"noise": {"variance": 0}}, "nme", None),
        ({"noise": {"variance": 0.5}}, "none", 16),
        ({"noise": {"variance": 0.5}, "corrector": "nme", "prediction": {"noisy_copies": 4}}, "nme", 4),
        ({"noise": {"variance": 0.5, "on_test": True}}, "nme", None),
        ({"noise": {"kind": "blur"}}, "nme", None),
    ],
)
def test_recommended_predicts_from_noisy_copies_after_noisy_training(resolve_study, changes, corrector, noisy_copies):
    (arm,) = resolve_study(dataset="digits", method="recommended", **changes).study.arms
    assert (arm.corrector.kind, arm.prediction and arm.prediction.noisy_copies) == (corrector, noisy_copies)
