"""Precomputed features of a frozen network."""

import pytest
import torch

from cilcore.learn.training import frozen_features
from tests.support.engine import load_task_records, run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec


@pytest.mark.slow
def test_frozen_features_do_not_depend_on_the_number_of_cores(tmp_path, monkeypatch):
    network = {"kind": "timm", "name": "test_resnet", "pretrained": False, "frozen": True, "size": 32}
    threads = set()
    original = frozen_features.ImageSource.read
    monkeypatch.setattr(
        frozen_features.ImageSource, "read", lambda *a: threads.add(torch.get_num_threads()) or original(*a)
    )

    def train_losses(cores):
        monkeypatch.setenv("CIL_HOME", str(tmp_path / f"home{cores}"))
        monkeypatch.setattr(frozen_features, "count_cpu_cores", lambda: cores)
        run_spec(
            make_tiny_spec(dataset="own", network=network),
            data={"own": write_synthetic_dataset(tmp_path / "own.npz", range(7))},
            out=tmp_path / str(cores),
        )
        return [record.details.loss for record in load_task_records(tmp_path / str(cores))]

    assert (train_losses(1), threads) == (train_losses(3), {1})
