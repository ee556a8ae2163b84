"""Runs on pretrained backbones and their cached features, with a stub of the model hub."""

import re
import threading

import numpy as np
import pytest
import timm
import torch

from cilcore.errors import CilError
from cilcore.learn.method import timm_weights
from cilcore.learn.model import Model
from cilcore.learn.training.frozen_features import FrozenFeatures
from cilcore.results.model_file import BACKBONE_PREFIX, ModelFile
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.specs import extract_results, make_tiny_spec

VIT = {"kind": "timm", "name": "test_vit.r160_in1k", "size": 32}
FROZEN = {"dataset": "own", "network": VIT | {"frozen": True}, "method": "simplecil", "selector": "none"}


@pytest.fixture
def hub(monkeypatch):
    """Stubs the model hub with random weights. Call it with another seed to replace the weights under the same
    names.
    """
    create = timm.create_model

    def publish_weights(seed):
        def create_model(name, pretrained=False, **options):
            with torch.random.fork_rng(enabled=pretrained):
                if pretrained:
                    torch.manual_seed(seed)
                return create(name, **options)

        monkeypatch.setattr(timm, "create_model", create_model)
        monkeypatch.setattr(timm.models, "load_state_dict_from_hf", lambda *_: {})
        timm_weights._download_weights.cache_clear()

    publish_weights(0)
    yield publish_weights
    timm_weights._download_weights.cache_clear()


@pytest.fixture
def data(tmp_path):
    return {"own": write_synthetic_dataset(tmp_path / "own.npz", range(8), size=10)}


@pytest.fixture
def feature_batch_sizes(monkeypatch):
    """The image count of each feature computation by a frozen backbone."""
    passes = []
    original = FrozenFeatures._compute_features
    monkeypatch.setattr(
        FrozenFeatures, "_compute_features", lambda *args: passes.append(len(args[2])) or original(*args)
    )
    return passes


def test_features_are_computed_once_and_only_for_used_classes(hub, data, feature_batch_sizes):
    spec = make_tiny_spec(
        **FROZEN, scenario={"increment": 2, "tasks": 2}, class_orders=[[0, 1, 2, 3, 4], [4, 2, 1, 0, 3]]
    )
    results = run_spec(spec, data=data, lanes=2)
    assert sorted(feature_batch_sizes) == [4] * 5 + [10] * 5
    assert extract_results(run_spec(spec, data=data)) == extract_results(results)
    assert len(feature_batch_sizes) == 10


def test_feature_computation_reports_progress(hub, data, monkeypatch):
    progress_reported = threading.Event()
    original = FrozenFeatures._compute_features
    monkeypatch.setattr(
        FrozenFeatures, "_compute_features", lambda *args: progress_reported.wait(30) and original(*args)
    )
    reports = []

    def record_progress(*report):
        if "features" in report[0]:
            reports.append(report)
            progress_reported.set()

    run_spec(make_tiny_spec(**FROZEN), data=data, progress=record_progress)
    assert reports[0] == ("Computing train features", 0, 4)


def test_features_are_shared_through_artifact_store(hub, data, feature_batch_sizes, tmp_path, monkeypatch):
    monkeypatch.setenv("CIL_ARTIFACTS_URL", f"memory://{tmp_path.name}")
    for machine in "ab":
        monkeypatch.setenv("CIL_HOME", str(tmp_path / machine))
        assert run_spec(make_tiny_spec(**FROZEN), data=data)[0]["error"] is None
    assert sum(feature_batch_sizes) == 8 * 14


def test_corrupt_features_are_recomputed(hub, data, feature_batch_sizes, tmp_path, monkeypatch):
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "home"))
    results = run_spec(make_tiny_spec(**FROZEN), data=data)
    files = sorted((tmp_path / "home").rglob("features-*-train-*"))
    files[0].write_bytes(files[0].read_bytes()[:500] + bytes(100) + files[0].read_bytes()[600:])
    files[1].write_bytes(files[1].read_bytes()[:500])
    assert extract_results(run_spec(make_tiny_spec(**FROZEN), data=data)) == extract_results(results)
    assert feature_batch_sizes[16:] == [10, 10]


@pytest.mark.slow
def test_files_from_different_pretrained_weights_are_rejected(hub, data, tmp_path, monkeypatch):
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "home"))
    (result,) = run_spec(make_tiny_spec(**FROZEN), data=data, out=tmp_path / "out")
    (tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0"))
    test = np.load(data["own"])
    is_correct = Model(tmp_path / "model").predict(test["x_test"]) == test["y_test"]
    assert is_correct.mean() == result["metrics"]["final_accuracy"] > 0.5
    for checkpoint in (tmp_path / "out").rglob("*.safetensors"):
        assert checkpoint.stat().st_size < 50_000  # Too small to contain the backbone.
    model_file = ModelFile.from_path(tmp_path / "model")
    bare = {name: array for name, array in model_file.arrays.items() if not name.startswith(BACKBONE_PREFIX)}
    (tmp_path / "bare").write_bytes(ModelFile(model_file.card, bare).to_bytes())

    hub(1)
    assert (Model(tmp_path / "model").predict(test["x_test"]) == test["y_test"]).tolist() == is_correct.tolist()
    with pytest.raises(CilError, match=r"model file.*weights.*test_vit\.r160_in1k"):
        Model(tmp_path / "bare")
    assert re.search(r"features.*weights.*test_vit", run_spec(make_tiny_spec(**FROZEN), data=data)[0]["error"])
    for file in (tmp_path / "home").rglob("features-*"):
        file.unlink()
    arms = [{"corrector": "prototypes"}, {"corrector": "fecam"}]
    _, new_run = run_spec(make_tiny_spec(**FROZEN, arms=arms), data=data, out=tmp_path / "out")
    assert re.search(r"checkpoint.*weights.*test_vit", new_run["error"])


def test_fine_tuned_transformer_exports_without_hub_weights(hub, data, tmp_path):
    phase = {"epochs": 8, "lr": 0.003}
    spec = make_tiny_spec(
        dataset="own", network=VIT, training={"batch_size": 10, "base": phase}, scenario={"increment": 8}
    )
    (result,) = run_spec(spec, data=data, out=tmp_path / "out")
    (tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0"))
    hub(1)
    test = np.load(data["own"])
    is_correct = Model(tmp_path / "model").predict(test["x_test"]) == test["y_test"]
    assert is_correct.mean() == result["metrics"]["final_accuracy"] > 0.7


def test_stored_backbone_is_deleted_with_its_last_checkpoint(api, hub, data):
    api.http.put("/v1/datasets/own", content=data["own"].read_bytes())
    first, second = (api.run_experiment(make_tiny_spec(**FROZEN, class_orders=[order])) for order in (1, 2))
    disk = api.get("/disk")
    backbone_bytes = disk["checkpoint_bytes"] - sum(
        experiment["checkpoint_bytes"] for experiment in disk["experiments"]
    )
    assert backbone_bytes > 1_000_000
    api.request_json("DELETE", f"/experiments/{first}", expect=[204])
    assert api.get("/disk")["checkpoint_bytes"] > backbone_bytes
    api.post(f"/experiments/{second}/prune")
    assert api.get("/disk")["checkpoint_bytes"] == 0
