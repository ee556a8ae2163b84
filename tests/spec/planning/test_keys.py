"""A stage key includes every field that affects results, and no other."""

import pytest
from pydantic import BaseModel

from cilcore.spec.catalog import Catalog, load_builtin_entries
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.recipe import ComponentConfig, Memory
from cilcore.spec.resolution import layers

BASE_SPEC = {
    "dataset": "cifar10",
    "selector": "random",
    "corrector": "bic_an",
    "noise": {"variance": 0.1},
    "prediction": {"noisy_copies": 2, "variance": 0.1},
    "rebalance": "finetune",
    "replay": "reals",
    "scenario": {"base_classes": 2, "increment": 2},
    "training": {"normalize": {"mean": [0.5], "sd": [0.25]}},
}
NOTHING = ()
SCORE = ("score",)
TRAJECTORY = ("trajectory", "score")
BASE = ("base", "trajectory", "score")
PHASE = {"warmup_epochs": 1, "epochs": 3, "lr": 0.7, "schedule": "plateau", "weight_decay": 0.1}
CHANGES = {
    "name": ("other", NOTHING),
    "description": ("other", NOTHING),
    "keep": ("none", NOTHING),
    "dataset": ("svhn", BASE),
    "class_orders": ([2], BASE),
    "seeds": ([1], BASE),
    "evaluate_on": ("validation", BASE),
    "compute.device": ("cuda", BASE),
    "compute.precision": ("fp32", BASE),
    "compute.compile": (True, BASE),
    "compute.threads": (3, BASE),
    "network": ("convnet", BASE),
    "scenario.base_classes": (4, BASE),
    "scenario.increment": (4, TRAJECTORY),
    "scenario.base": ("pretrain", TRAJECTORY),
    "scenario.clean_base": (True, BASE),
    "scenario.tasks": (2, TRAJECTORY),
    "scenario.shots": (2, TRAJECTORY),
    "scenario.imbalance": ({"ratio": 0.1}, BASE),
    "scenario.label_order": ("text", NOTHING),  # The keys hash the resolved classes.
    "training.batch_size": (16, BASE),
    "training.last_batch": ("drop", BASE),
    "training.augment": ("none", BASE),
    "training.normalize.mean": ([0.4], BASE),
    "training.normalize.sd": ([0.4], BASE),
    "training.optimizer": ("adamw", BASE),
    "training.lr_factors": ({"body": 0.1}, BASE),
    "training.momentum": (0.5, BASE),
    "training.max_grad_norm": (1.0, BASE),
    "training.mask_unseen": (False, BASE),
    **{f"training.base.{field}": (value, BASE) for field, value in PHASE.items()},
    **{f"training.incremental.{field}": (value, TRAJECTORY) for field, value in PHASE.items()},
    "training.incremental.divide_lr_by_task": (True, TRAJECTORY),
    "noise.kind": ("speckle", BASE),
    "noise.variance": (0.5, BASE),
    "noise.redraw": (False, BASE),
    "noise.share": (0.5, BASE),
    "noise.on_test": (True, BASE),
    "noise.seed": (1, BASE),
    "label_noise": (0.1, BASE),
    "memory": ({"total": 200}, TRAJECTORY),
    "selector": ("herding", TRAJECTORY),
    "head": ("cosine", BASE),
    "training.incremental.restart": (True, TRAJECTORY),
    "replay.kind": ("halves", TRAJECTORY),
    "replay.per_class": (7, TRAJECTORY),
    "generator": ("acgan", NOTHING),
    "rebalance.kind": ("weight_align", TRAJECTORY),
    "rebalance.hold_out": (0.3, TRAJECTORY),
    "rebalance.epochs": (3, TRAJECTORY),
    "rebalance.lr_factor": (0.3, TRAJECTORY),
    "loss": ("lwf", TRAJECTORY),
    "corrector": ("il2m", SCORE),
    "metrics": (["balanced_accuracy"], SCORE),
    "prediction.noisy_copies": (3, SCORE),
    "prediction.variance": (0.3, SCORE),
    "prediction.mirror": (True, SCORE),
    "corrector.hidden": (8, SCORE),
}


def get_keys(plan):
    (run,) = plan.runs
    return {"base": plan.stages[run.stage].parents[0], "trajectory": run.stage, "score": run.score}


def get_changed_keys(before, after):
    return tuple(kind for kind, key in get_keys(before).items() if key != get_keys(after)[kind])


@pytest.mark.parametrize("field", CHANGES)
def test_changing_a_field_changes_the_expected_keys(plan_study, field):
    value, expected = CHANGES[field]
    assert (
        get_changed_keys(
            plan_study(**BASE_SPEC),
            plan_study(**layers.merge_layers(BASE_SPEC, *layers.to_nested_layers({field: value}))),
        )
        == expected
    )


def test_a_shot_list_changes_the_trajectory_key(plan_study):
    plans = (
        plan_study(scenario={"increment": 5, "shots": 1, "shot_list": rows}, class_orders="unshuffled")
        for rows in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 6])
    )
    assert get_changed_keys(*plans) == TRAJECTORY


def test_changes_table_covers_every_field(resolve_study):
    def iter_leaf_fields(model, prefix=""):
        for name, value in model:
            if isinstance(value, BaseModel) and not isinstance(value, ComponentConfig | Memory):
                yield from iter_leaf_fields(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}"

    only_set_other_fields = {"preset", "method", "arms", "grid", "dataset_hash", "conditions", "tuning", "stopping"}
    assert set(iter_leaf_fields(resolve_study(**BASE_SPEC).study)) - set(CHANGES) == only_set_other_fields | {
        "scenario.kind",
        "scenario.shot_list",
        "replay.balanced",
        "noise.amount",
        "noise.sigma",
    }


def test_a_generator_depends_only_on_its_class_its_options_and_the_data(plan_study):
    def get_generator_keys(**changes):
        plan = plan_study(**{"method": "esgr_mix", "arms": [{"replay": {"balanced": True}}]} | changes)
        return {key for key, stage in plan.stages.items() if stage.setup.kind == "generator"}

    first = get_generator_keys()
    assert len(first) == 10
    assert (
        get_generator_keys(class_orders=5, seeds=2, network="lenet", grid={"selector": ["random", "herding"]}) == first
    )
    assert len(get_generator_keys(arms=[]) & first) == 8
    for change in ({"generator": {"lr": 1e-4}}, {"noise": "gaussian"}, {"evaluate_on": "validation"}):
        assert not get_generator_keys(**change) & first
    assert (
        get_changed_keys(plan_study(method="esgr_mix"), plan_study(method="esgr_mix", replay={"balanced": True}))
        == TRAJECTORY
    )


def test_a_clean_base_is_shared_by_clean_and_noisy_arms(plan_study):
    clean = {"preset": "thesis-cifar100", "selector": "random"}
    assert get_changed_keys(plan_study(**clean), plan_study(**clean, noise={"variance": 0.5})) == TRAJECTORY


def test_spellings_of_one_setting_share_keys(plan_study):
    before = plan_study(selector="random", corrector={"kind": "bic_an", "lr": 1}, class_orders=[1])
    order = [2, 9, 6, 4, 0, 3, 1, 7, 8, 5]
    after = plan_study(
        arms=[{"name": "x", "selector": {"kind": "random"}, "corrector": {"kind": "bic_an", "lr": 1.0}}],
        class_orders=[order],
    )
    assert get_changed_keys(before, after) == NOTHING


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("resnet32", BASE), ("cosine", BASE), ("random", TRAJECTORY), ("bic_an", SCORE), ("herding", NOTHING)],
)
def test_new_component_version_changes_the_expected_keys(resolve_study, plan_study, kind, expected):
    entries = [
        entry.model_copy(update={"version": "x"}) if entry.kind == kind else entry for entry in load_builtin_entries()
    ]
    resolution = resolve_study(**BASE_SPEC)
    assert (
        get_changed_keys(plan_study(**BASE_SPEC), make_plan(resolution.study, resolution.datasets, Catalog(entries)))
        == expected
    )


def test_new_engine_version_or_salt_changes_every_key(resolve_study, plan_study, environment):
    resolution = resolve_study(**BASE_SPEC)
    assert (
        get_changed_keys(
            plan_study(**BASE_SPEC),
            make_plan(resolution.study, resolution.datasets, Catalog(load_builtin_entries(), "next")),
        )
        == BASE
    )
    assert (
        get_changed_keys(
            plan_study(**BASE_SPEC), make_plan(resolution.study, resolution.datasets, environment.catalog, "salt")
        )
        == BASE
    )
