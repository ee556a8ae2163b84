"""Runs of the methods that spec/methods.yaml composes from components."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cilcore.learn.method import rebalancing
from cilcore.learn.parts import MASKED
from cilcore.learn.plugins import registry
from cilcore.learn.training import trainer
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.engine import load_task_records, run_on_small_dataset, run_spec
from tests.support.specs import extract_results, make_tiny_spec

pytestmark = pytest.mark.usefixtures("no_entry_points")

# Shortens the most expensive methods.
METHOD_OVERRIDES = {
    "ranpac": {"corrector": {"width": 500}},
    "gdumb": {"training": {"incremental": {"epochs": 16}}},
    "eeil": {"rebalance": {"kind": "finetune", "epochs": 2}},
}
METHODS = [
    name
    for name, method in load_composed_methods().items()
    if method.overrides.get("replay") not in ("mix", "gens", "dgr")
]


def run_method_briefly(method, **changes):
    """Run `method` with shortened training, on 17 images per class."""
    training = {"base": {"epochs": 1}} | ({"incremental": {"epochs": 1}} if method == "gdumb" else {})
    arm = {"method": method} | METHOD_OVERRIDES.get(method, {}) | {"training": training}
    return run_on_small_dataset(make_tiny_spec(arms=[arm], **changes))


@pytest.mark.parametrize(
    ("overrides", "sees_augmentation"),
    [
        *(({"selector": kind}, False) for kind in ("entropy", "distance", "k_center")),
        *(({"corrector": kind}, False) for kind in ("nme", "prototypes")),
        ({"corrector": {"kind": "nme", "augmented": True}}, True),
        ({"selector": "core_high"}, True),
    ],
)
def test_component_uses_augmented_images_only_if_configured(monkeypatch, overrides, sees_augmentation):
    def compute_accuracies(augment):
        registered = registry.get_component("augmentation", ComponentConfig(kind="crop_flip"))
        monkeypatch.setitem(registry.REGISTERED, ("augmentation", "crop_flip"), replace(registered, code=augment))
        untrained = {"augment": "crop_flip", "base": {"epochs": 0}, "incremental": {"epochs": 0}}
        (result,) = run_spec(
            make_tiny_spec(**{"selector": "random", "corrector": "nme"} | overrides, training=untrained)
        )
        return [task["accuracy_per_task"] for task in result["tasks"]]

    assert (
        compute_accuracies(lambda images, _: images) != compute_accuracies(lambda images, _: images.flip(1))
    ) == sees_augmentation


def test_wa_equalizes_old_and_new_weight_norms(tmp_path):
    run_on_small_dataset(make_tiny_spec(arms=[{"method": "wa"}]), out=tmp_path)
    norms = load_task_records(tmp_path)[-1].details.head_norms
    assert np.mean(norms[:7]) == pytest.approx(np.mean(norms[7:]))


def load_checkpoint(directory, task):
    return Checkpoint.from_bytes(next(directory.rglob(f"{task}-*.safetensors")).read_bytes(), torch.device("cpu"))


def test_lucir_does_not_decay_old_class_weights(tmp_path):
    run_on_small_dataset(make_tiny_spec(arms=[{"method": "lucir"}]), out=tmp_path)
    first, second, last = (load_checkpoint(tmp_path, task).weights["head.weight"] for task in range(3))
    assert torch.equal(first[:4], last[:4])
    assert torch.equal(second[:7], last[:7])


@pytest.fixture
def training_sets(monkeypatch):
    """The `SampleIndex` of each phase that is trained during the test."""
    recorded = []
    original = trainer.train_phase
    monkeypatch.setattr(
        trainer, "train_phase", lambda *args: recorded.append(args[2].images.samples) or original(*args)
    )
    return recorded


def count_labels(sample_index):
    return torch.bincount(sample_index.labels).tolist()


@pytest.mark.slow
def test_bic_fits_on_balanced_held_out_set(training_sets, monkeypatch):
    validation_sets = []
    original = rebalancing.split_validation_set
    monkeypatch.setattr(
        rebalancing, "split_validation_set", lambda *args: validation_sets.append(original(*args)[1]) or original(*args)
    )
    run_spec(make_tiny_spec(arms=[{"method": "bic"}], memory={"per_class": 20}))
    assert (count_labels(validation_sets[0]), count_labels(training_sets[1])[:4]) == ([2] * 7, [18] * 4)
    assert not set(validation_sets[0].indices.tolist()) & set(training_sets[1].indices.tolist())


@pytest.mark.slow
def test_training_set_has_expected_class_counts(training_sets):
    def count_training_labels(method):
        training_sets.clear()
        run_method_briefly(method)
        return [count_labels(sample_index) for sample_index in training_sets[1:]]

    assert count_training_labels("gdumb") == [[5] * 4, [5] * 7, [5] * 10]
    assert count_training_labels("eeil")[1::2] == [[5] * 7, [5] * 10]
    assert sum(count_training_labels("joint")[-1]) == 170
    halves = count_training_labels("der_pp")[0]
    assert (sum(halves[:4]), max(halves[:4]) - min(halves[:4]) <= 1) == (sum(halves[4:]), True)
    assert training_sets[1].logits[training_sets[1].labels < 4].gt(MASKED / 2).sum(1).unique().tolist() == [4]
    assert len(set(count_training_labels("esgr_reals")[0][:4])) == 1


def test_simplecil_does_not_update_backbone(tmp_path):
    run_on_small_dataset(make_tiny_spec(arms=[{"method": "simplecil"}]), out=tmp_path)
    first, last = (load_checkpoint(tmp_path, task).weights for task in (0, 2))
    assert all(torch.equal(first[name], last[name]) for name in first if name.startswith("body"))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_method_learns_matches_plan_and_resumes(api, tmp_path, method):
    epochs = 4 if method == "wa" else 3  # WA needs more training to reach `min_accuracy`.
    training = {"batch_size": 32, "base": {"epochs": epochs}, "incremental": {"epochs": epochs, "lr": 0.03}}
    spec = make_tiny_spec(
        arms=[{"method": method} | METHOD_OVERRIDES.get(method, {})], training=training, memory={"per_class": 20}
    )
    spec |= {"scenario": {"increment": 2}, "class_orders": [[*range(6)]]}
    uninterrupted = run_spec(spec, out=tmp_path)
    min_accuracy = {"finetune": 0.3, "lwf": 0.4, "simplecil": 0.5, "teen": 0.5, "fecam": 0.7}.get(method, 0.75)
    assert uninterrupted[0]["metrics"]["final_accuracy"] > min_accuracy
    trained = sum(task["train_images"] for task in uninterrupted[0]["tasks"])
    assert trained == pytest.approx(api.post("/plan", spec)["images"], rel=0.06 if method == "bic" else 0)
    for file in tmp_path.rglob("2[-.]*"):
        file.unlink()
    assert extract_results(run_spec(spec, out=tmp_path)) == extract_results(uninterrupted)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_method_runs_single_class_tasks_after_pretraining(method):
    scenario = {"base_classes": 7, "increment": 1, "base": "pretrain"}
    if method == "lwf":  # Without exemplars, no class would compete with a single new one.
        scenario |= {"base_classes": 4, "increment": 2}
    (result,) = run_method_briefly(method, scenario=scenario)
    assert (result["error"], len(result["tasks"])) == (None, 3)
    assert method == "lwf" or result["tasks"][0]["accuracy"] == 1


@pytest.mark.slow
def test_der_pp_stores_logits_recorded_during_training(tmp_path):
    def compute_stored_accuracies(loss):
        """Return the accuracy of the exemplars' stored logits, for each of the first two tasks."""
        phase = {"epochs": 1, "lr": 0.05}
        training = {"batch_size": 16, "base": phase, "incremental": phase}
        run_spec(
            make_tiny_spec(method="der_pp", loss=loss, training=training, memory={"per_class": 60}), out=tmp_path / loss
        )
        file = next((tmp_path / loss).rglob("2-*.safetensors"))
        memory = Checkpoint.from_bytes(file.read_bytes(), torch.device("cpu")).memory
        assert (memory.logits.gather(1, memory.labels[:, None]) > MASKED / 2).all()
        is_correct = (memory.logits.argmax(1) == memory.labels).float()
        return torch.stack(
            [is_correct[memory.labels < 4].mean(), is_correct[(memory.labels >= 4) & (memory.labels < 7)].mean()]
        )

    during = compute_stored_accuracies("online_dark_experience")
    after = compute_stored_accuracies("dark_experience")
    assert (during > 0.5).all() and (during < after - 0.03).all()


def test_method_defaults_apply_unless_spec_overrides_them(tmp_path):
    one_epoch = {"training": {"base": {"epochs": 1}, "incremental": {"epochs": 1}}}
    arms = [
        {"method": "lucir"},
        {"method": "lucir", "network": {"last_relu": True}},
        {"method": "gdumb", **one_epoch},
    ]
    run_on_small_dataset(make_tiny_spec(arms=arms, training={"augment": "crop"}, scenario={"tasks": 1}), out=tmp_path)
    lucir, rectified, gdumb = gather_bundle([tmp_path]).spec.arms
    assert [arm.network.options["last_relu"] for arm in (lucir, rectified, gdumb)] == [False, True, True]
    assert (gdumb.training.augment.kind, gdumb.training.augment.options["after"]) == ("cutmix", "crop")
