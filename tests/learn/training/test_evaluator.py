"""Evaluation of correctors after each task."""

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from cilcore.learn.training import evaluator
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.engine import (
    run_on_small_dataset,
    run_spec,
    write_synthetic_dataset,
)
from tests.support.specs import make_tiny_spec


def run_on_synthetic_data(tmp_path, labels, size=20, **spec):
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", labels, size)}
    (result,) = run_spec(make_tiny_spec(dataset="own", **spec), data=data, out=tmp_path / "out")
    assert result["error"] is None
    return result


@pytest.mark.slow
def test_accuracy_matrix_follows_task_boundaries_and_dataset_labels(tmp_path):
    labels = [10, 20, 35, 36, 40, 41, 50, 60, 70, 80, 99]
    training = {"batch_size": 16, "base": {"epochs": 12}, "incremental": {"epochs": 12}}
    result = run_on_synthetic_data(
        tmp_path, labels, scenario={"increment": 3}, training=training, class_orders=[5], memory={"per_class": 10}
    )
    order = np.array(labels)[np.random.RandomState(5).permutation(11)].tolist()
    assert [task["classes"] for task in result["tasks"]] == [order[:3], order[3:6], order[6:9], order[9:]]
    last = result["tasks"][-1]
    assert last["accuracy"] == pytest.approx(np.average(last["accuracy_per_task"], weights=[3, 3, 3, 2]))
    assert last["accuracy"] > 0.9
    confusion = gather_bundle([tmp_path / "out"]).runs[0].scores[-1].details.confusion
    assert sum(count for true, predicted, count in confusion if true == predicted) == round(44 * last["accuracy"])


def test_only_unmasked_head_predicts_unscored_classes(tmp_path):
    def find_unscored_predictions(masked):
        training = {"mask_unseen": masked, "base": {"epochs": 3}, "incremental": {"epochs": 1, "lr": 1e-6}}
        scenario = {"base_classes": 4, "base": "pretrain", "tasks": 1}
        (result,) = run_spec(make_tiny_spec(scenario=scenario, training=training), out=tmp_path / str(masked))
        confusion = gather_bundle([tmp_path / str(masked)]).runs[0].scores[0].details.confusion
        return {predicted for _, predicted, _ in confusion} - set(result["tasks"][0]["classes"])

    assert find_unscored_predictions(masked=False)
    assert not find_unscored_predictions(masked=True)


def test_validation_is_a_fixed_tenth_that_is_never_trained_on(tmp_path):
    result = run_on_synthetic_data(
        tmp_path, range(4), [20, 30, 40, 5], evaluate_on="validation", memory={"per_class": 99}
    )
    assert result["tasks"][0]["exemplars"] == 18 + 27 + 36 + 4
    confusion = gather_bundle([tmp_path / "out"]).runs[0].scores[0].details.confusion
    assert [sum(count for true, _, count in confusion if true == label) for label in range(4)] == [2, 3, 4, 1]


def test_evaluation_images_are_shuffled_across_classes(monkeypatch):
    label_tensors = []
    original = evaluator.compute_accuracies
    monkeypatch.setattr(
        evaluator, "compute_accuracies", lambda *arguments: label_tensors.append(arguments[1]) or original(*arguments)
    )
    run_on_small_dataset(make_tiny_spec())
    assert (label_tensors[-1].diff() != 0).float().mean() > 0.8


def test_top5_accuracy_matches_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200, 9))
    labels = rng.integers(9, size=200)
    assert evaluator.compute_top5_accuracy(torch.tensor(scores), torch.tensor(labels)) == top_k_accuracy_score(
        labels, scores, k=5
    )


def test_corrector_exit_fails_only_its_runs_and_notes_count_as_memory(write_plugin):
    files = write_plugin("""
        @corrector("exits")
        def exits(review):
            raise SystemExit(3)

        @corrector("stateful")
        def stateful(review):
            review.notes[str(review.new)] = torch.zeros(250)
            return uncorrected
    """)
    exits, stateful, plain = run_on_small_dataset(
        make_tiny_spec(grid={"corrector": ["exits", "stateful", "none"]}), plugins=files
    )
    assert all(detail in exits["error"] for detail in ("corrector exits", "task 0"))
    assert stateful["memory_bytes"] - plain["memory_bytes"] == 3000
