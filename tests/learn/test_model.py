"""Prediction, offline use and ONNX export of `Model`."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from cilcore.data.dataset_store import DatasetStore
from cilcore.errors import CilError, Conflict, InvalidInput
from cilcore.learn.method import timm_weights
from cilcore.learn.model import Model
from cilcore.learn.training.model_parts import fit_temperature
from cilcore.settings import Settings
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec

pytestmark = pytest.mark.usefixtures("single_thread", "no_entry_points")

VIT = {"kind": "timm", "name": "test_vit.r160_in1k", "size": 32}
SHORT_TRAINING = {"batch_size": 16, "base": {"epochs": 1, "lr": 0.01}, "incremental": {"epochs": 1, "lr": 0.01}}
FP32 = {"device": "cpu", "precision": "fp32"}


def compute_accuracy(model, dataset_hash, classes=None):
    datasets = DatasetStore(Settings.from_environment())
    directory = datasets.get_local_directory(dataset_hash)
    labels = np.array(datasets.read_info(dataset_hash).labels)
    images = np.load(directory / "test_images.npy")
    expected_labels = labels[np.load(directory / "test_classes.npy")]
    scored = np.isin(expected_labels, labels if classes is None else classes)
    return np.mean(model.predict(images[scored]) == expected_labels[scored])


@pytest.mark.slow
def test_exported_models_reproduce_the_reported_accuracy(api, tmp_path):
    correctors = [entry["name"] for entry in api.get("/methods")["items"] if entry["role"] == "corrector"]
    correctors[correctors.index("ranpac")] = {"kind": "ranpac", "width": 100}
    spec = make_tiny_spec(scenario={"base_classes": 2, "base": "pretrain", "tasks": 3}, keep="final")
    api.run_experiment(spec)  # The next experiment adds its predictors to this checkpoint.
    experiment = api.run_experiment(spec | {"grid": {"corrector": [*correctors, {"kind": "bic_an", "hidden": 8}]}})
    for result in api.runs(experiment):
        (tmp_path / "model").write_bytes(api.http.get(f"/v1/runs/{result['id']}/model").content)
        model = Model(tmp_path / "model")
        classes = [label for task in result["tasks"] for label in task["classes"]]
        actual = compute_accuracy(model, api.experiment(experiment)["spec"]["dataset_hash"], classes)
        assert actual == result["metrics"]["final_accuracy"] == model.card.accuracy
    api.post(f"/experiments/{experiment}/prune")
    api.request_json("DELETE", f"/experiments/{api.get('/experiments')['items'][1]['id']}", expect=[204])
    assert "keep" in api.get(f"/runs/{result['id']}/model", expect=[409])["detail"]


def test_a_model_predicts_names_for_image_files(tmp_path):
    data = write_synthetic_dataset(tmp_path / "own.npz", [3, 5, 8, 9], class_names=["cat", "dog", "eel", "fox"])
    run_spec(make_tiny_spec(dataset="own", training={"base": {"epochs": 20}}), data={"own": data}, out=tmp_path / "out")
    (tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0"))
    Image.fromarray(np.load(data)["x_test"][8]).resize((32, 32), Image.Resampling.NEAREST).save(tmp_path / "new.png")
    model = Model(tmp_path / "model")
    assert (model.predict([tmp_path / "new.png"]), model.predict_names([tmp_path / "new.png"])) == ([8], ["eel"])
    pixels = np.load(data)["x_test"][8]
    file = tmp_path / "new.png"
    inputs = [file, str(file), file.read_bytes(), Image.open(file), pixels, pixels / 255, pixels.transpose(2, 0, 1)]
    assert model.predict(inputs) == [model.predict(image)[0] for image in inputs] == [8] * len(inputs)
    assert model.predict(np.stack([pixels] * 3).repeat(4, 1).repeat(4, 2)) == [8] * 3 and model.predict([]) == []
    (predictions,) = model.top(file, 9)
    assert (predictions[0][:2], len(predictions)) == ((8, "eel"), 4)
    assert sum(prediction.probability for prediction in predictions) == pytest.approx(1)
    for invalid_input, pattern in [
        (pixels - 128.5, r"^image 0: .*ambiguous"),
        ([file, b"text"], r"^image 1: "),
        (7, r"^image 0: .*\bint\b"),
    ]:
        with pytest.raises(InvalidInput, match=pattern):
            model.predict(invalid_input)
    with pytest.raises(InvalidInput) as raised:
        Model(data)
    assert raised.value.field == str(data)
    for file in (tmp_path / "out").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-9000] + bytes(9000))
    with pytest.raises(Conflict):
        export_model(tmp_path / "out", "local-0")


def train_and_export(tmp_path, data=None, plugins=(), **spec):
    data = data or write_synthetic_dataset(tmp_path / "own.npz", range(4), size=8)
    spec = {"dataset": "own", "scenario": {"increment": 2}, "training": SHORT_TRAINING, "compute": FP32} | spec
    (result,) = run_spec(spec, data={"own": data}, out=tmp_path / "out", plugins=plugins)
    assert result["status"] == "succeeded", result["error"]
    (file := tmp_path / "model.safetensors").write_bytes(export_model(tmp_path / "out", "local-0", resumable=True))
    return file


def compute_test_accuracy(predict, tmp_path):
    arrays = np.load(tmp_path / "own.npz")
    return np.mean(predict(arrays["x_test"]) == arrays["y_test"])


@pytest.mark.slow
@pytest.mark.usefixtures("shallow_vit")
@pytest.mark.parametrize(
    "spec",
    [{"network": VIT | {"frozen": True}, "method": "icarl"}, {"network": VIT}, {"network": VIT, "method": "ease"}],
    ids=["frozen", "fine-tuned", "adapted"],
)
def test_a_model_predicts_and_learns_offline(spec, tmp_path, monkeypatch):
    create = timm.create_model
    is_online = True

    def create_mock_model(name, pretrained=False, **options):
        if pretrained and not is_online:
            raise OSError("no network")
        with torch.random.fork_rng(enabled=pretrained):
            if pretrained:
                torch.manual_seed(7)
            return create(name, **options)

    monkeypatch.setattr(timm, "create_model", create_mock_model)
    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", lambda *_: {})
    timm_weights._download_weights.cache_clear()
    train_and_export(tmp_path, **spec)
    timm_weights._download_weights.cache_clear()
    is_online = False
    (file := tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0", resumable=True))
    model = Model(file)
    assert compute_test_accuracy(model.predict, tmp_path) == model.card.accuracy
    model.learn(write_synthetic_dataset(tmp_path / "new.npz", [4, 5], size=4), tmp_path / "next")
    assert len(Model(tmp_path / "next").card.labels) == 6


@pytest.mark.slow
@pytest.mark.usefixtures("shallow_vit")
@pytest.mark.parametrize(
    "spec",
    [
        {"selector": "random", "corrector": "il2m", "head": "cosine"},
        {"method": "fecam", "network": VIT | {"pretrained": False, "frozen": True}},
        {"method": "l2p", "network": VIT | {"pretrained": False}},
    ],
    ids=["il2m", "fecam", "l2p"],
)
def test_onnxruntime_reproduces_the_run(spec, tmp_path):
    model = Model(train_and_export(tmp_path, **spec))
    model.save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = np.load(tmp_path / "own.npz")["x_test"]
    labels = np.array(json.loads(session.get_modelmeta().custom_metadata_map["labels"]))
    (actual,) = session.run(None, {"images": images})
    np.testing.assert_allclose(actual, model.probabilities(images), atol=2e-3)
    assert compute_test_accuracy(lambda _: labels[actual.argmax(1)], tmp_path) == model.card.accuracy
    assert session.run(None, {"images": images[:1]})[0].shape == (1, 4)


THROUGH_NUMPY = """
@corrector("through_numpy")
def through_numpy(review):
    return doubled

def doubled(features, logits):
    return torch.tensor([[2 * value for value in row] for row in logits.numpy().tolist()])
"""


@pytest.mark.slow
def test_edited_plugin_is_rejected_unless_allow_changed(write_plugin, tmp_path):
    file = train_and_export(tmp_path, plugins=write_plugin(THROUGH_NUMPY), corrector="through_numpy")
    edited = write_plugin(THROUGH_NUMPY, preamble="# A comment.")
    with pytest.raises(InvalidInput, match=r"corrector through_numpy.*--allow-changed") as raised:
        Model(file, edited)
    assert raised.value.field == str(file)
    model = Model(file, edited, allow_changed=True)
    assert compute_test_accuracy(model.predict, tmp_path) == model.card.accuracy
    with pytest.raises(CilError, match="ONNX"):
        model.save(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_sixteen_bit_files_are_read_at_the_depth_of_the_training_images(tmp_path):
    """If the bit depth were inferred from the dark images alone, it would be 10."""

    def write_images(root, levels):
        for level in levels:
            (directory := tmp_path / root / str(level)).mkdir(parents=True)
            for index in range(5):
                Image.fromarray(np.full((8, 8), level + 16 * index, np.uint16)).save(directory / f"{index}.png")
        return tmp_path / root

    model = Model(train_and_export(tmp_path, write_images("old", [100, 2000, 3000, 4000]), method="icarl"))
    file = tmp_path / "old/100/0.png"
    expected_pixels = np.full((1, 8, 8), round(100 * 255 / 4095), np.uint8)
    for image in file, Image.open(file), np.asarray(Image.open(file)):
        np.testing.assert_array_equal(model.scores(image), model.scores(expected_pixels))
    stored_arrays = model.learn(write_images("new", [400, 800]))._file.arrays
    assert 25 <= stored_arrays["exemplars.pixels"][stored_arrays["exemplars.labels"] == 4].mean() <= 29


def test_temperature_maximizes_the_likelihood():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 0.1, (4000, 5))
    labels = (scores / 0.05 + rng.gumbel(size=scores.shape)).argmax(1)
    best = minimize_scalar(lambda t: -log_softmax(scores / t, 1)[range(4000), labels].sum(), bounds=(0.01, 1)).x
    padded = torch.tensor(np.pad(scores, ((0, 0), (2, 1)), constant_values=-np.inf))
    assert fit_temperature(padded, torch.tensor(labels + 2), range(2, 7)) == pytest.approx(best, rel=0.01)
