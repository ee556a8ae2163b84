import dataclasses
import json

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.resolution import layers
from cilcore.spec.resolution.resolve import extend_study, resolve_spec


def test_later_layers_override_earlier_layers(resolve_study):
    study = resolve_study(
        preset="thesis-cifar100",
        selector="herding",
        training={"incremental": {"lr": 0.3}},
        arms=[
            {"name": "top"},
            {"name": "method", "method": "lwf"},
            {"name": "arm", "method": "lwf", "selector": "random", "loss": {"weight": 3}},
        ],
        grid={"training.incremental.epochs": [7]},
    ).study
    assert [arm.selector.kind for arm in study.arms] == ["herding", "none", "random"]
    assert study.arms[2].loss.model_dump() == {"kind": "lwf", "weight": 3, "temperature": 2}
    phase = study.arms[0].training.incremental
    assert (phase.lr, phase.epochs, phase.schedule.options["patience"]) == (0.3, 7, 15)
    assert study.arms[0].levels == {"training.incremental.epochs": 7}


def test_memory_is_replaced_whole_and_ignored_without_a_selector(resolve_study):
    study = resolve_study(memory={"per_class": 3}, arms=[{"selector": "random", "memory": {"total": 50}}, {}]).study
    assert [arm.model_dump()["memory"] for arm in study.arms] == [{"total": 50}, None]
    assert resolve_study(memory={"per_class": 3}).notes == ["No arm has a selector, so memory is not used."]


def test_a_component_of_another_kind_drops_the_old_options(resolve_study):
    study = resolve_study(preset="thesis-cifar100", training={"base": {"schedule": "cosine"}}).study
    assert study.model_dump()["arms"][0]["training"]["base"]["schedule"] == "cosine"


def test_another_kind_of_noise_or_replay_keeps_the_shared_fields(resolve_study):
    arm = resolve_study(
        noise={"kind": "gaussian", "share": 0.5}, replay={"per_class": 9}, method="esgr_mix", grid={"noise": ["blur"]}
    ).study.arms[0]
    assert (arm.noise.kind, arm.noise.share, arm.noise.redraw, arm.replay.per_class) == ("blur", 0.5, False, 9)


def test_counts_are_expanded_and_defaults_are_filled_in(resolve_study):
    study = resolve_study(class_orders=3, seeds=2, scenario={"increment": 3}).study
    assert (study.class_orders, study.seeds, study.arms[0].scenario.base_classes) == ([1, 2, 3], [0, 1], 3)
    assert (study.arms[0].scenario.base, study.arms[0].training.mask_unseen) == ("keep", True)
    assert [resolve_study(dataset=name).study.network.kind for name in ("digits", "cifar10", "tinyimagenet")] == [
        "convnet",
        "resnet32",
        "resnet18",
    ]


def test_a_whole_number_may_have_a_point_or_an_exponent(resolve_study):
    with_floats = resolve_study(
        selector="random", memory={"total": 2e3}, seeds=[1.0], training={"base": {"lr": 1}}
    ).study
    with_integers = resolve_study(
        selector="random", memory={"total": 2000}, seeds=[1], training={"base": {"lr": 1.0}}
    ).study
    assert with_floats.model_dump_json() == with_integers.model_dump_json()


def test_an_editors_schema_key_is_ignored(resolve_study):
    assert resolve_study(**{"$schema": "spec.schema.json"}) == resolve_study()


def test_an_option_of_a_methods_rebalancing_can_be_an_axis(resolve_study):
    arms = resolve_study(method="bic", grid={"rebalance.hold_out": [0.1, 0.3]}).study.arms
    assert [(arm.rebalance.kind, arm.rebalance.hold_out) for arm in arms] == [("bic", 0.1), ("bic", 0.3)]


def test_naming_a_variance_turns_noise_on(resolve_study):
    study = resolve_study(noise="none", arms=[{"name": "clean"}, {"name": "noisy", "noise": {"variance": 0.5}}]).study
    assert study.arms[0].noise is None
    assert (study.arms[1].noise.kind, study.arms[1].noise.redraw) == ("gaussian", True)


GENERATIVE = ("esgr_mix", "esgr_gens", "dgr")  # They cannot run on a frozen network.


@pytest.mark.parametrize(
    ("preset", "method"),
    [
        (p, m)
        for p in layers.load_presets()
        for m in load_composed_methods()
        if not (m in GENERATIVE and p.startswith(("pretrained", "fewshot", "longtail"))) and not p.startswith("domain")
    ],
)
def test_a_resolved_spec_resolves_to_itself(environment, preset, method):
    spec = {"preset": preset, "dataset": "cifar100", "grid": {"method": [method], "noise": [None, {"variance": 0.1}]}}
    spec |= {"scenario": {"base_classes": 20}, "class_orders": 2}
    study = resolve_spec(spec, environment).study
    stored = json.loads(study.model_dump_json())
    assert resolve_spec(stored, environment).study.model_dump(mode="json") == stored


def test_a_grid_leaves_out_correctors_that_lack_exemplars(resolve_study):
    resolution = resolve_study(grid={"selector": ["none", "random"], "corrector": ["none", "il2m"]})
    assert [arm.name for arm in resolution.study.arms] == ["none+none", "random+none", "random+il2m"]
    assert resolution.notes == ["Left out none+il2m: il2m needs exemplars, but the selector is none."]


def test_the_device_and_precision_follow_the_workers(environment):
    def resolve_compute(dataset, **has_bf16):
        resolution = resolve_spec(
            {"dataset": dataset}, dataclasses.replace(environment, has_bf16=has_bf16)
        ).study.compute
        return resolution.device, resolution.precision

    assert resolve_compute("cifar10", cpu=False) == ("cpu", "fp32")
    assert resolve_compute("cifar10", cpu=True) == ("cpu", "bf16")
    assert resolve_compute("digits", cpu=True) == ("cpu", "fp32")
    assert resolve_compute("digits", cpu=False, cuda=True) == ("cuda", "bf16")


@pytest.mark.parametrize("top", [{"noise": "gaussian"}, {"network": "timm"}, {"scenario": {"base_classes": 2}}])
@pytest.mark.parametrize(
    "arm", [{"scenario": {"increment": 5}}, {"noise": "blur"}, {"network": "timm"}, {"network": "lenet"}]
)
def test_an_arm_added_later_equals_the_same_arm_at_submission(resolve_study, environment, top, arm):
    first = resolve_study(**top)
    extension = {"arms": [{"name": "new", **arm}]}
    assert (
        extend_study(first.study, first.origin, extension, environment).study.arms[1].get_recipe_fields()
        == resolve_study(**top, **extension).study.arms[0].get_recipe_fields()
    )


def test_each_arm_gets_the_rate_that_suits_its_network(resolve_study):
    arms = resolve_study(dataset="cifar10", network="timm", grid={"network": ["resnet32", "timm"]}).study.arms
    assert [(arm.training.base.epochs, arm.training.base.lr) for arm in arms] == [(70, 0.1), (10, 0.01)]


def test_extension_preserves_indices_and_inherits_the_top_level(resolve_study, environment):
    first = resolve_study(selector="herding", class_orders=[5, 2], memory={"per_class": 3})
    study = first.study
    origin = first.origin
    extension = {"class_orders": 3, "seeds": [4], "arms": [{"name": "new", "corrector": "bic_an"}]}
    extended = extend_study(study, origin, extension, environment).study
    assert (extended.class_orders, extended.seeds) == ([5, 2, 1, 3], [0, 4])
    assert (extended.arms[0], extended.arms[1].selector.kind, extended.arms[1].memory.per_class) == (
        study.arms[0],
        "herding",
        3,
    )
    assert extend_study(extended, origin, extension, environment).study == extended
    with pytest.raises(InvalidInput, match=r"^arms: 'new'"):
        extend_study(extended, origin, {"arms": [{"name": "new", "corrector": "il2m"}]}, environment)


@pytest.mark.parametrize(
    ("spec", "field", "fragment"),
    [
        ({"selecter": "random"}, "selecter", "did you mean 'selector'"),
        ({"training": {"base": {"epoch": 3}}}, "training.base.epoch", "did you mean 'epochs'"),
        ({"arms": [{}, {"selector": "hearding"}]}, "arms.1.selector", "did you mean 'herding'"),
        ({"arms": [{"seeds": 2}]}, "arms.0.seeds", "whole experiment"),
        ({"grid": {"corector": ["none"]}}, "grid.corector", "did you mean 'corrector'"),
        ({"grid": {"training.base.lr": [0.1, -1]}}, "grid.training.base.lr", "greater than 0"),
        ({"grid": {"noise.share": [1], "noise": {"share": [0]}}}, "grid.noise.share", "given twice"),
        ({"selector": ["random", "herding"]}, "selector", "under `grid:`"),
        ({"training.base.lr": 0.1}, "training.base.lr", "nest it"),
        ({"training": {"mask_unseen": "no"}}, "training.mask_unseen", "true or false, not the text 'no'"),
        ({"seeds": 2.5}, "seeds", "integer, not 2.5"),
        ({"arms": None}, "arms", "list, but is empty"),
        ({"rebalance": {"epochs": 2}}, "rebalance.kind", "unless the method sets it"),
        ({"grid": {"selector": []}}, "grid.selector", "one or more"),
        ({"grid": {"selector": ["none"], "corrector": ["il2m"]}}, "grid", "no arm is left"),
        ({"grid": {f"a{i}": [1, 2] for i in range(30)}}, "grid", "the limit is 200"),
        ({"selector": "random", "corrector": {"kind": "bic_an", "hiden": 3}}, "corrector.hiden", "'hidden'"),
        ({"selector": "random", "corrector": {"kind": "bic_an", "lr": 0}}, "corrector.lr", "minimum"),
        ({"selector": "random", "corrector": {"kind": "bic_an", "lr": float("nan")}}, "corrector.lr", "finite"),
        ({"arms": [{"name": "a", "corrector": "bic_an"}]}, "arms.0.corrector", "needs exemplars"),
        ({"arms": [{"name": "a"}, {"name": "a", "loss": "lwf"}]}, "arms", "'a' is given more than once"),
        ({"arms": [{"name": "a\nb"}]}, "arms.0.name", "printable"),
        ({"method": "lfw"}, "method", "did you mean 'lwf'"),
        ({"preset": "thesis-cifar"}, "preset", "did you mean 'thesis-cifar100'"),
        ({"dataset": "digit"}, "dataset", "did you mean 'digits'"),
        ({"dataset": None}, "dataset", "name a dataset"),
        ({"dataset": "../../etc/passwd"}, "dataset", "pattern"),
        ({"dataset": "https://example.org/a.npz"}, "dataset", "pattern"),
        ({"dataset_hash": "b" * 32}, "dataset_hash", "no dataset here"),
        ({"network": "os.system"}, "network", "unknown network"),
        ({"memory": {"per_class": 2, "total": 20}}, "memory", "never both"),
        ({"selector": "random", "memory": None}, "memory", "needs per_class or total"),
        ({"dataset": "cifar100", "selector": "random", "memory": {"total": 50}}, "memory.total", "100 classes"),
        ({"scenario": {"base_classes": 11}}, "scenario.base_classes", "only 10"),
        ({"scenario": {"increment": 11}}, "scenario.increment", "only 10"),
        ({"scenario": {"base_classes": 10, "base": "pretrain"}}, "scenario.base_classes", "none to score"),
        ({"scenario": {"tasks": 6}}, "scenario.tasks", "only 5"),
        (
            {"preset": "thesis-cifar100", "dataset": "digits", "scenario": {"base_classes": 2}},
            "training.normalize",
            "1 ch",
        ),
        ({"noise": {"kind": "blur", "redraw": True}}, "noise.redraw", "only gaussian"),
        ({"training": {"batch_size": 1}}, "training.batch_size", "greater than or equal to 2"),
        ({"training": {"base": {"lr": float("nan")}}}, "training.base.lr", "finite"),
        ({"training": {"base": {"epochs": True}}}, "training.base.epochs", "integer"),
        ({"training": {"base": {"epochs": 10**9}}}, "training.base.epochs", "10000"),
        ({"training": "fast"}, "training", "mapping"),
        ({"seeds": 10**9}, "seeds", "10000"),
        ({"seeds": [1, 1]}, "seeds", "more than once"),
        ({"seeds": [0, -1]}, "seeds.1", "greater than or equal to 0"),
        ({"seeds": 1000, "class_orders": 1000}, "seeds", "1,000,000 runs"),
        ({"class_orders": [[0, 1, 17]]}, "class_orders.0", "no class 17"),
        ({"class_orders": [1, [0, 1, 1]]}, "class_orders.1", "class 1 is repeated"),
        ({"dataset": "named", "class_orders": [[0, 1], ["w", "x"]]}, "class_orders", "more than once"),
        ({"dataset": "single", "evaluate_on": "validation"}, "evaluate_on", "one training image"),
        ({"name": "a\0b"}, "body", "NUL"),
        ({"description": "\ud800"}, "body", "surrogate"),
    ],
)
def test_invalid_spec_is_rejected_with_its_field(resolve_study, spec, field, fragment):
    with pytest.raises(InvalidInput) as error:
        resolve_study(**spec)
    assert error.value.field == field
    assert fragment in error.value.cause


def test_digits_in_photos_are_not_mirrored(resolve_study):
    assert [resolve_study(dataset=name).study.training.augment.kind for name in ("svhn", "cifar10")] == [
        "crop",
        "crop_flip",
    ]
