"""Studies on photos that are stored whole."""

import numpy as np
import pytest
import torch

from cilcore.learn.data.resized_crop import ResizedCropper
from cilcore.learn.model import Model
from cilcore.learn.runtime.gpu_simulation import simulate_device_placement, simulate_graphs
from cilcore.runner.study import run_study
from cilcore.storage.files.run_directory import export_model
from tests.support.dataset_sources import write_photos
from tests.support.engine import run_spec
from tests.support.specs import make_tiny_spec

pytestmark = pytest.mark.usefixtures("single_thread", "no_entry_points")

PHASE = {"epochs": 1, "lr": 0.02}
TRAINING = {"batch_size": 8, "augment": "resized_crop_flip", "base": PHASE, "incremental": PHASE}
SPEC = make_tiny_spec(
    dataset="photos", scenario={"increment": 2}, training=TRAINING, memory={"per_class": 2}, class_orders=[[0, 1, 2, 3]]
)
VIT = {"kind": "timm", "name": "test_vit.r160_in1k", "size": 32, "pretrained": False}
GENERATOR = {"kind": "wgan_gp", "width": 4, "iterations": 1, "batch_size": 4, "critic_steps": 1}


@pytest.fixture
def photos(tmp_path):
    return {"photos": write_photos(tmp_path / "photos", range(4))}


@pytest.fixture
def crop_calls(monkeypatch):
    """The output size of each crop, and whether it had margins."""
    calls = set()
    crop = ResizedCropper.__call__

    def record_call(cropper, images, margins, generator):
        calls.add((cropper.size, margins is not None))
        return crop(cropper, images, margins, generator)

    monkeypatch.setattr(ResizedCropper, "__call__", record_call)
    return calls


@pytest.mark.usefixtures("shallow_vit")
@pytest.mark.parametrize(
    ("arm", "size", "expected_calls"),
    [
        ({"noise": {"variance": 0.01}, "prediction": {"mirror": True}}, None, {((12, 12), True)}),
        ({"noise": {"kind": "blur"}, "replay": "mix", "generator": GENERATOR}, None, {((12, 12), True)}),
        ({"network": VIT, "loss": "lwf", "training": {"augment": "cutmix"}}, None, {((32, 32), True)}),
        ({"network": VIT, "training": {"augment": {"fused": True}}}, 12, {((32, 32), False)}),
        ({"network": VIT}, 12, set()),
        ({"training": {"augment": "crop_flip"}}, None, set()),
    ],
    ids=["online noise", "generator", "cutmix", "fused square", "square", "other crop"],
)
def test_resized_crop_reads_margins_and_has_the_networks_size(photos, crop_calls, arm, size, expected_calls):
    with simulate_device_placement(), simulate_graphs():
        (run,) = run_spec(SPEC | {"arms": [arm]}, data=photos, size=size)
    assert run["error"] is None
    assert crop_calls == expected_calls


def test_model_predicts_and_learns_as_the_study_does(photos, tmp_path):
    def train_model(name, **changes):
        (run,) = run_spec(SPEC | changes, data=photos, out=tmp_path / name)
        (file := tmp_path / f"{name}.safetensors").write_bytes(export_model(tmp_path / name, "local-0", True))
        return Model(file), run

    reference, run = train_model("reference")
    assert run["memory_bytes"] == 4 * 2 * (12 * 12 * 3 + 12 * 6 * 3 + 12)
    files = sorted(photos["photos"].glob("test/*/*"))
    expected = reference.scores(files)
    labels = [int(file.parent.name) for file in files]
    assert np.mean(expected.argmax(1) == labels) == pytest.approx(run["tasks"][-1]["accuracy"])
    base, _ = train_model("base", scenario={"increment": 2, "tasks": 1})
    continued = base.learn(write_photos(tmp_path / "new", (2, 3)), tmp_path / "continued.safetensors")
    torch.testing.assert_close(continued.scores(files), expected, atol=1e-4, rtol=0)


def test_run_directory_of_centre_squares_resumes_without_a_size(photos, tmp_path):
    """Earlier releases stored the squares that `size` now gives."""
    squares = run_study(SPEC, data=photos, out=tmp_path / "out", size=12)
    resumed = run_study(SPEC, data=photos, out=tmp_path / "out")
    assert resumed.runs == squares.runs
    (info,) = run_study(SPEC, data=photos, out=tmp_path / "out", replace=True).provenance.datasets.values()
    assert info.margin == 3
    assert info.hash not in squares.provenance.datasets
