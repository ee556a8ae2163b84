"""The plain PyTorch loops that `cil bench` compares the engine with."""

from unittest.mock import Mock

import pytest
import torch

from cilcore.benchmarks.training import write_random_images
from cilcore.learn.baselines import gan, replay


@pytest.fixture
def data_file(tmp_path, monkeypatch):
    """A small dataset. Also isolates the baselines' side effects: a checkpoint file and a cuDNN flag."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    write_random_images(tmp_path / "random.npz", class_count=2, images_per_class=10)
    return tmp_path / "random.npz"


def test_replay_baseline_trains_with_memory_retention_on_cpu(data_file, monkeypatch):
    monkeypatch.setattr(replay, "enable_memory_retention", enable_memory_retention := Mock())
    spec = {
        "network": {"kind": "convnet"},
        "scenario": {"base_classes": 1, "increment": 1, "tasks": 1},
        "training": {"batch_size": 5, "base": {"epochs": 1}, "incremental": {"epochs": 2}},
    }
    (task,) = replay.run_baseline(data_file, spec, "cpu", loader_workers=0)
    assert task["train_images"] == 20
    enable_memory_retention.assert_called_once()


def test_gan_baseline_trains_with_memory_retention_on_cpu(data_file, monkeypatch):
    monkeypatch.setattr(gan, "enable_memory_retention", enable_memory_retention := Mock())
    monkeypatch.setattr(gan, "BATCH_SIZE", 2)
    assert gan.run_baseline(data_file, width=4, iterations=1, device="cpu")["train_images"] == 2 * gan.CRITIC_STEPS
    enable_memory_retention.assert_called_once()
