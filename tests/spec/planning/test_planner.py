import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cilcore.spec import protocol
from cilcore.spec.recipe import Memory, Scenario
from cilcore.spec.scenario import expand_order, resolve_order, split_tasks

GRID = {"selector": ["random", "herding", "core_high"], "corrector": ["none", "il2m", "bic_an"]}


def test_the_thesis_grid_is_one_base_and_three_trajectories(plan_study):
    plan = plan_study(preset="thesis-cifar100", grid=GRID)
    base, *trajectories = plan.stages.values()
    assert (len(plan.runs), len(trajectories), {stage.parents[0] for stage in trajectories}) == (9, 3, {base.key})
    assert base.images == 300 * 78 * 128
    assert trajectories[0].images == sum(70 * ((2500 + 100 * task) // 128) * 128 for task in range(16))
    unshared_images = 9 * (base.images + trajectories[0].images)
    shared_images = sum(stage.images for stage in plan.stages.values())
    assert unshared_images / shared_images == pytest.approx(4.3, abs=0.05)


def test_all_arms_of_one_class_order_come_before_the_next(plan_study):
    plan = plan_study(grid={"selector": ["none", "random"]}, class_orders=[7, 3], seeds=2)
    assert [(stage.order, stage.seed) for stage in plan.stages.values()] == [
        (order, seed) for order in (7, 3) for seed in (0, 1) for _ in range(3)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "base", "increment"), [(10, 2, 2), (100, 20, 5), (12, 6, 3), (5, 1, 1)])
def test_task_splits_equal_continuum(classes, base, increment):
    continuum = pytest.importorskip("continuum")
    labels = np.arange(classes).repeat(2)
    images = labels.astype(np.uint8)[:, None, None, None] * np.ones((1, 2, 2, 3), np.uint8)
    order = np.random.RandomState(3).permutation(classes).tolist()
    dataset = continuum.datasets.InMemoryDataset(images, labels)
    oracle = continuum.ClassIncremental(dataset, increment=increment, initial_increment=base, class_order=order)
    actual = expand_order(3, classes)
    assert [
        sorted(actual[task_range.start : task_range.stop])
        for task_range in split_tasks(Scenario(base_classes=base, increment=increment), classes, classes)
    ] == [np.unique(task.get_raw_samples()[0]).tolist() for task in oracle]


def test_the_last_task_may_be_smaller():
    assert list(map(len, split_tasks(Scenario(increment=3), 11, 11))) == [3, 3, 3, 2]


def test_orders_take_the_datasets_own_labels_or_names(resolve_study):
    assert resolve_order([35, 10], resolve_study(dataset="gaps").dataset, Scenario()) == [2, 0]
    assert resolve_order(["fox", "cat"], resolve_study(dataset="pets").dataset, Scenario()) == [3, 0]
    assert resolve_order(["z", 1], resolve_study(dataset="named").dataset, Scenario()) == [3, 1]


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300), st.integers(0, 5000))
def test_tasks_cover_the_classes_and_a_total_is_never_exceeded(classes, base, increment, spare):
    tasks = split_tasks(Scenario(base_classes=min(base, classes), increment=increment), classes, classes)
    assert [index for task in tasks for index in task] == list(range(classes))
    for task in tasks:
        assert (
            task.stop
            <= protocol.get_exemplars_per_class(Memory(total=classes + spare), task.stop) * task.stop
            <= classes + spare
        )


@pytest.mark.parametrize(
    "noise", [{"variance": 0}, {"kind": "salt_pepper", "amount": 0}, {"kind": "poisson", "share": 0}]
)
def test_noise_that_changes_nothing_shares_the_clean_stages(plan_study, noise):
    study = {"dataset": "digits", "method": "esgr_mix"}
    assert plan_study(**study, noise=noise).stages.keys() == plan_study(**study).stages.keys()
    assert not plan_study(**study, noise="poisson").stages.keys() & plan_study(**study).stages.keys()


def test_checkpoint_size_omits_a_frozen_transformer(plan_study):
    def get_checkpoint_bytes(method):
        network = {"kind": "timm", "name": "vit_base_patch16_224"}
        plan = plan_study(dataset="digits", network=network, method=method)
        return plan.stages[plan.runs[0].stage].checkpoint_bytes[-1]

    assert get_checkpoint_bytes("l2p") < 100e6 < 340e6 < get_checkpoint_bytes("finetune")
