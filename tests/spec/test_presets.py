"""The presets give the tasks of their benchmarks. The expected values come from the benchmarks' own data code."""

import itertools

import numpy as np
import pytest
from PIL import Image

from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.catalog import Catalog
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.resolution import layers
from cilcore.spec.resolution.resolve import Environment, resolve_spec
from cilcore.spec.scenario import ScenarioPlan
from tests.support.engine import run_spec
from tests.support.spec_fixtures import make_dataset_info

DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
WORDNET_IDS = [f"n{index:08d}" for index in range(200)]


def make_domain_dataset(domains):
    counts = [[10] * 345] * len(domains)
    return make_dataset_info(
        list(range(345)), 10 * len(domains), domains=domains, train_domain_counts=counts, test_domain_counts=counts
    )


def plan_preset(preset, dataset, /, **fields):
    """Return the tasks of the first run, and the notes."""
    environment = Environment(Catalog.with_plugins(), lambda *_: dataset, {"cpu": True})
    resolved = resolve_spec({"preset": preset, "method": "simplecil"} | fields, environment)
    plan = make_plan(resolved.study, resolved.datasets, environment.catalog)
    stage = plan.stages[plan.runs[0].stage]
    return ScenarioPlan(stage.setup.recipe.scenario, dataset, stage.order), resolved.notes


@pytest.mark.parametrize(
    ("preset", "labels", "task_count", "expected_labels"),
    [
        ("pretrained-imagenet-r", WORDNET_IDS, 10, ["n00000168", "n00000136", "n00000051", "n00000009"]),
        ("pretrained-imagenet-a", WORDNET_IDS, 20, ["n00000168", "n00000136", "n00000051", "n00000009"]),
        ("pretrained-cub200", [f"{number:03d}.Bird" for number in range(1, 201)], 20, ["169.Bird", "137.Bird"]),
        ("pretrained-omnibenchmark", list(range(300)), 10, [250, 298, 23, 96, 181]),
        ("pretrained-vtab", list(range(50)), 5, [0, 1, 10, 11, 12]),
        ("standard-imagenet100", WORDNET_IDS[:100], 10, ["n00000068", "n00000056", "n00000078"]),
    ],
)
def test_preset_orders_class_directories_as_lamda_pilot(preset, labels, task_count, expected_labels):
    plan, notes = plan_preset(preset, make_dataset_info(labels, shape=(256, 256, 3)))
    assert [labels[index] for index in plan.classes[: len(expected_labels)]] == expected_labels
    assert list(map(len, plan.tasks)) == [len(labels) // task_count] * task_count
    assert notes == []


def test_named_numbers_are_not_sorted_as_text():
    plan, notes = plan_preset("pretrained-imagenet-r", BUILTIN_DATASETS["cifar100"], dataset="cifar100")
    assert plan.classes[:5] == [68, 56, 78, 8, 23]
    assert notes == ["The spec overrides the preset's dataset."]


def test_fewshot_preset_has_the_sessions_of_teen():
    plan, _ = plan_preset("fewshot-cifar100", BUILTIN_DATASETS["cifar100"])
    assert plan.classes == list(range(100))
    assert [task.class_sizes for task in plan.list_task_sizes()] == [(500,) * 60] + [(5,) * 5] * 8


@pytest.mark.parametrize(
    ("order", "expected_counts"),
    [
        ("shuffled", [5244, 378, 513, 519, 803, 671, 679, 530, 964, 202, 344]),
        ("ordered", [9901, 220, 174, 137, 110, 85, 67, 54, 41, 32, 26]),
    ],
)
def test_longtail_preset_has_the_counts_of_long_tailed_cil(order, expected_counts):
    plan, _ = plan_preset("longtail-cifar100", BUILTIN_DATASETS["cifar100"], scenario={"imbalance": {"order": order}})
    assert [task.image_count for task in plan.list_task_sizes()] == expected_counts
    assert sum(expected_counts) == 10_847


def test_domainnet_preset_has_the_domain_order_of_s_prompts():
    plan, notes = plan_preset("domain-domainnet", make_domain_dataset(DOMAINS), method="s_prompts")
    assert [plan.get_domain_name(index) for index in range(len(plan.tasks))] == DOMAINS
    assert notes == []


@pytest.mark.parametrize(
    ("preset", "dataset", "expected_text"),
    [
        ("pretrained-vtab", make_dataset_info(list(range(40))), "vtab has 40 classes, but the benchmark of preset"),
        ("domain-domainnet", make_domain_dataset(DOMAINS[:2]), "domainnet has 2 domains, but the benchmark of preset"),
    ],
)
def test_plan_notes_a_count_that_is_not_the_benchmarks(preset, dataset, expected_text):
    (note,) = plan_preset(preset, dataset)[1]
    assert expected_text in note


@pytest.mark.parametrize("preset", layers.load_presets())
def test_renamed_dataset_is_compared_with_the_benchmark_of_the_preset(preset):
    note, *_ = layers.describe_benchmark_differences(preset, "mine", make_dataset_info([0, 1]))
    assert note.startswith(f"Dataset mine has 2 classes, but the benchmark of preset {preset} has ")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["pretrained-imagenet-r", "standard-imagenet100"])
def test_photo_preset_trains_a_method_that_reads_unaugmented_images(preset, tmp_path):
    rng = np.random.default_rng(0)
    for split, label in itertools.product(["train", "test"], "abcd"):
        (directory := tmp_path / split / label).mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=(16, 24, 3), dtype=np.uint8)).save(directory / "0.png")
    network = {"name": "test_vit", "pretrained": False, "frozen": False, "size": 32} if "pretrained" in preset else {}
    training = {"batch_size": 2, "base": {"epochs": 1}, "incremental": {"epochs": 1}}
    spec = {"preset": preset, "dataset": "own", "method": "icarl", "network": network, "training": training}
    (result,) = run_spec(spec | {"scenario": {"increment": 2}, "keep": "none"}, data={"own": tmp_path})
    assert (result["error"], len(result["tasks"])) == (None, 2)
