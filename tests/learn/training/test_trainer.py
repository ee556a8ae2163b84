"""What a run trains on and stores in each task."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cilcore.data.dataset_store import DatasetStore
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.settings import Settings
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.engine import (
    load_task_records,
    run_on_small_dataset,
    run_spec,
    write_synthetic_dataset,
)
from tests.support.specs import extract_results, make_tiny_spec

UNEVEN_CLASS_SIZES = [6, 8, 7, 5, 9, 30, 12, 25]
CPU = torch.device("cpu")


def run_on_synthetic_data(tmp_path, labels, size=20, **spec):
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", labels, size)}
    (result,) = run_spec(make_tiny_spec(dataset="own", **spec), data=data, out=tmp_path / "out")
    assert result["error"] is None
    return result


def load_checkpoints(directory):
    loaded = (Checkpoint.from_bytes(file.read_bytes(), CPU) for file in directory.rglob("*.safetensors"))
    return {checkpoint.record.facts.task: checkpoint for checkpoint in loaded}


def test_single_class_tasks_smaller_than_a_batch_train_with_string_labels(tmp_path):
    spec = {"scenario": {"increment": 1}, "selector": "core_high", "corrector": "il2m"}
    training = {"last_batch": "drop", "batch_size": 64, "base": {"epochs": 1}, "incremental": {"epochs": 3}}
    result = run_on_synthetic_data(
        tmp_path, ["cat", "dog", "eel", "fox"], 6, class_orders=[["fox", "cat", "eel"]], training=training, **spec
    )
    assert [(task["classes"], task["train_images"]) for task in result["tasks"]] == [
        (["fox"], 64),
        (["cat"], 192),
        (["eel"], 192),
    ]
    assert result["tasks"][0]["accuracy"] == 1


@pytest.mark.parametrize("selector", ["random", "herding", "core_low"])
def test_budget_above_class_size_stores_each_image_once(tmp_path, selector):
    spec = {"selector": selector, "memory": {"total": 2000}, "scenario": {"increment": 6}}
    result = run_on_synthetic_data(tmp_path, range(18), 100, **spec)
    assert [task["exemplars"] for task in result["tasks"]] == [600, 1200, 1800]
    assert sorted(load_checkpoints(tmp_path / "out")[2].memory.indices.tolist()) == list(range(1800))


def test_total_budget_truncates_each_class_ranking(tmp_path):
    (result,) = run_spec(make_tiny_spec(memory={"total": 58}, selector="herding"), out=tmp_path)
    assert [task["exemplars"] for task in result["tasks"]] == [56, 56, 50]
    ranked_indices = [indices for record in load_task_records(tmp_path) for indices in record.details.chosen]
    assert load_checkpoints(tmp_path)[2].memory.indices.tolist() == [
        index for ranked in ranked_indices for index in ranked[:5]
    ]


def test_a_pretrained_base_is_never_stored_or_scored(tmp_path):
    training = {"base": {"epochs": 1}, "incremental": {"epochs": 1, "lr": 0.1, "divide_lr_by_task": True}}
    (result,) = run_on_small_dataset(
        make_tiny_spec(scenario={"base_classes": 4, "base": "pretrain"}, training=training), out=tmp_path
    )
    assert [(t["task"], t["exemplars"], len(t["accuracy_per_task"])) for t in result["tasks"]] == [
        (1, 10, 1),
        (2, 20, 2),
        (3, 30, 3),
    ]
    assert [record.details.lr for record in load_task_records(tmp_path)] == [[0.1], [0.05], [0.1 / 3]]


@pytest.mark.parametrize(
    ("scenario", "sizes"),
    [
        ({"increment": [5, 2, 3]}, [5, 2, 3]),
        ({"base_classes": 4, "increment": [1, 2]}, [4, 1, 2]),
        ({"increment": [5, 2, 3], "base": "pretrain", "tasks": 1}, [2]),
    ],
)
def test_increment_list_sets_task_sizes(scenario, sizes):
    assert [
        len(task["classes"]) for task in run_on_small_dataset(make_tiny_spec(scenario=scenario))[0]["tasks"]
    ] == sizes


def test_replay_class_size_is_independent_of_task_limit(tmp_path):
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", range(8), UNEVEN_CLASS_SIZES)}
    spec = make_tiny_spec(dataset="own", replay="reals", class_orders=[[*range(8)]])
    short, full = (run_spec(spec | {"scenario": {"increment": 2, "tasks": tasks}}, data=data)[0] for tasks in (2, None))
    assert short["tasks"][1]["pool_images"] == full["tasks"][1]["pool_images"] == 7 + 5 + 2 * 30


@pytest.mark.parametrize("method", ["joint", "gdumb"])
def test_restarted_training_does_not_divide_the_learning_rate(tmp_path, method):
    later = {"epochs": 1, "lr": 0.1, "divide_lr_by_task": True, "schedule": "cosine"}
    run_on_small_dataset(make_tiny_spec(arms=[{"method": method, "training": {"incremental": later}}]), out=tmp_path)
    assert load_task_records(tmp_path)[-1].details.lr == [0.1]


def test_head_rows_masked_by_the_loss_are_reinitialized(tmp_path):
    def train_new_rows(masked):
        later = {"epochs": 1, "lr": 1e-20}
        training = {"mask_unseen": masked, "base": {"epochs": 3, "weight_decay": 0.5}, "incremental": later}
        run_on_small_dataset(make_tiny_spec(loss="balanced_softmax", training=training), out=tmp_path / str(masked))
        return load_file(next((tmp_path / str(masked)).rglob("2-*.safetensors")))["network.head.weight"][7:]

    assert torch.equal(train_new_rows(masked=False), train_new_rows(masked=True))


@pytest.mark.slow
def test_lwf_forgets_less_than_fine_tuning():
    spec = make_tiny_spec(
        training={"base": {"epochs": 5}, "incremental": {"epochs": 5}}, grid={"method": ["finetune", "lwf"]}
    )
    finetune, lwf = (result["metrics"]["final_accuracy"] for result in run_spec(spec))
    assert lwf > finetune + 0.1


@pytest.mark.slow
def test_noise_options_affect_only_their_splits_and_tasks(tmp_path):
    def train_run(name, **changes):
        (result,) = run_spec(make_tiny_spec(**changes), out=tmp_path / name)
        losses = [record.details.loss for record in load_task_records(tmp_path / name)]
        return SimpleNamespace(losses=losses, accuracies=[task["accuracy"] for task in result["tasks"]])

    noise = {"variance": 0.5}
    clean = train_run("clean")
    redrawn = train_run("redrawn", noise=noise)
    fixed = train_run("fixed", noise=noise | {"redraw": False})
    assert clean.losses[0][-1] < fixed.losses[0][-1] != redrawn.losses[0][-1]
    clean_base = train_run("clean base", noise=noise, scenario={"base_classes": 4, "increment": 3, "clean_base": True})
    assert clean_base.losses[0] == clean.losses[0]
    assert clean_base.losses[1] != clean.losses[1]
    assert train_run("zero share", noise=noise | {"share": 0}) == clean
    noisy_test = train_run("noisy test", noise=noise | {"on_test": True})
    assert noisy_test.losses == redrawn.losses
    assert noisy_test.accuracies[0] < redrawn.accuracies[0]


def test_label_noise_relabels_a_fraction_of_each_class_within_its_task(tmp_path):
    run_on_synthetic_data(
        tmp_path,
        range(4),
        20,
        label_noise=0.25,
        memory={"per_class": 99},
        scenario={"increment": 2},
        class_orders=[[0, 1, 2, 3]],
    )
    memory = load_checkpoints(tmp_path / "out")[1].memory
    datasets = DatasetStore(Settings.from_environment())
    directory = datasets.get_local_directory(gather_bundle([tmp_path / "out"]).spec.dataset_hash)
    true_labels = np.load(directory / "train_classes.npy")[memory.indices.numpy()]
    noisy_labels = memory.labels.numpy()
    assert np.bincount(true_labels[true_labels != noisy_labels]).tolist() == [5] * 4
    assert (true_labels // 2 == noisy_labels // 2).all()


def test_a_loss_that_is_not_finite_fails_only_its_run():
    healthy, diverged = run_on_small_dataset(make_tiny_spec(grid={"training.incremental.lr": [0.02, 1e30]}))
    assert (healthy["status"], diverged["status"], diverged["metrics"]["final_accuracy"]) == (
        "succeeded",
        "failed",
        None,
    )
    assert all(detail in diverged["error"] for detail in ("task 1, epoch 1", "training.incremental.lr", "1e+30"))


def test_diverged_base_stage_fails_and_names_its_learning_rate(tmp_path):
    training = {"batch_size": 64, "base": {"epochs": 1}, "incremental": {"epochs": 1}}
    spec = make_tiny_spec(dataset="own", network="resnet32", training=training, grid={"training.base.lr": [0.01, 1e6]})
    healthy, diverged = run_spec(
        spec, data={"own": write_synthetic_dataset(tmp_path / "own.npz", range(7), 4)}, out=tmp_path / "out"
    )
    assert healthy["error"] is None
    assert all(detail in diverged["error"] for detail in ("task 0", "training.base.lr", "1e+06"))
    assert len(list((tmp_path / "out").rglob("0-*.safetensors"))) == 2  # The healthy run's base and trajectory.


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "side"), [("thesis-cifar100", 16), ("thesis-tinyimagenet", 24)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_presets_run_and_repeat(tmp_path, preset, side, precision):
    training = {"batch_size": 4, "base": {"epochs": 1}, "incremental": {"epochs": 1}}
    spec = make_tiny_spec(preset=preset, dataset="own", scenario={"base_classes": 2, "increment": 2}, training=training)
    spec |= {"selector": "herding", "corrector": "bic_an", "compute": {"precision": precision, "device": "cpu"}}
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", range(6), 2, (side, side, 3))}
    first = run_spec(spec, data=data)
    assert [task["exemplars"] for task in first[0]["tasks"]] == [4, 8]
    assert extract_results(run_spec(spec, data=data)) == extract_results(first)
