"""Predictions that are averaged over noisy or mirrored views."""

import numpy as np
import onnxruntime
import pytest

from cilcore.learn.model import Model
from tests.support.engine import write_synthetic_dataset
from tests.support.specs import make_tiny_spec

VIEWS = {"noisy_copies": 3, "mirror": True}


@pytest.mark.slow
def test_views_need_no_training_and_are_exported(api, tmp_path):
    data = write_synthetic_dataset(tmp_path / "own.npz", range(4))
    api.http.put("/v1/datasets/own", content=data.read_bytes())
    spec = make_tiny_spec(dataset="own", noise={"variance": 0.25}, compute={"device": "cpu", "precision": "fp32"})
    (plain,) = api.runs(api.run_experiment(spec))
    assert api.post("/plan", spec | {"prediction": VIEWS})["images"] == 0
    (viewed,) = api.runs(api.run_experiment(spec | {"prediction": VIEWS}))
    for name, run in ("plain", plain), ("viewed", viewed):
        (tmp_path / name).write_bytes(api.http.get(f"/v1/runs/{run['id']}/model").content)
    single = Model(tmp_path / "plain")
    model = Model(tmp_path / "viewed")
    images = np.load(data)["x_test"]
    labels = np.load(data)["y_test"]

    noise = np.float32(255 * 0.5 * np.random.RandomState(0).standard_normal((3, 8, 8, 3)))
    views = [
        (side + noise_image).clip(0, 255).astype(np.uint8)
        for noise_image in noise
        for side in (images, images[:, :, ::-1])
    ]
    assert model.scores(images) == pytest.approx(np.mean([single.scores(view) for view in views], 0), abs=1e-4)
    assert model.scores(images) != pytest.approx(single.scores(images), abs=1e-2)
    assert np.mean(model.predict(images) == labels) == viewed["metrics"]["final_accuracy"]

    model.save(tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    assert actual == pytest.approx(model.probabilities(images), abs=1e-3)


@pytest.mark.parametrize("noise", [None, {"variance": 0}, {"variance": 0.5, "on_test": True}])
def test_noisy_copies_are_dropped_if_train_and_test_noise_match(api, noise):
    spec = make_tiny_spec(noise=noise)
    (arm,) = api.post("/plan", spec | {"prediction": {"noisy_copies": 8}})["spec"]["arms"]
    assert arm["prediction"] is None


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"noise": "blur"}, "prediction.variance"),
        ({"network": {"kind": "timm", "name": "resnet18", "frozen": True}}, "prediction"),
    ],
)
def test_unsupported_views_are_rejected(api, changes, field):
    (error,) = api.post("/plan", make_tiny_spec(prediction=VIEWS, **changes), expect=[422])["detail"]
    assert ".".join(error["loc"]).endswith(field)
