"""The `clip` network against open_clip, and the CLIP methods against their definitions, on a tiny random model."""

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from cilcore.errors import InvalidInput
from cilcore.learn.components.methods.rapf import Rapf, fuse_weights
from cilcore.learn.method import timm_weights
from cilcore.learn.method.base import Architecture
from cilcore.learn.method.clip_weights import TEST_CONFIG, ClipModel
from cilcore.learn.method.phase import Batch
from cilcore.learn.model import Model
from cilcore.learn.training.frozen_features import FrozenFeatures, build_backbone
from cilcore.spec.clip_models import CLIP_MODELS
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import load_stage_losses, run_spec, write_synthetic_dataset

NETWORK = {"kind": "clip", "name": "test_clip"}
CLIP = ClipModel("test_clip", None)
NAMES = ["cat", "sea lion", "oak_tree", "bus"]
SPEC = {
    "dataset": "own",
    "network": NETWORK,
    "scenario": {"increment": 2},
    "compute": {"device": "cpu", "precision": "fp32"},
}
RAPF = {
    "method": {"kind": "rapf", "threshold": 2},
    "training": {"batch_size": 8, "base": {"epochs": 2}, "incremental": {"epochs": 2}},
}


def encode_with_open_clip(pixels, texts):
    model = open_clip.CLIP(**TEST_CONFIG, quick_gelu=True).eval().requires_grad_(False)
    model.load_state_dict(CLIP.get_weights().state)
    transform = open_clip.image_transform(16, is_train=False)
    images = torch.stack([transform(Image.fromarray(image.squeeze())) for image in pixels])
    return model.encode_image(images), model.encode_text(open_clip.tokenize(texts))


def run_on_named_classes(directory, spec, **options):
    data = write_synthetic_dataset(directory / "own.npz", range(4), size=8, class_names=NAMES)
    results = run_spec(SPEC | spec, data={"own": data}, out=directory / "out", **options)
    assert {result["error"] for result in results} == {None}
    return results


def load_exported_model(directory):
    (file := directory / "model.safetensors").write_bytes(export_model(directory / "out", "local-0", resumable=True))
    return Model(file)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("shape", [(8, 8, 1), (16, 16, 3), (40, 27, 3), (9, 22, 3)])
def test_network_matches_open_clip(shape, frozen):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *shape), dtype=np.uint8)
    texts = ["a cat", "a much longer text, with punctuation.", "word " * 100]
    body = build_backbone(ComponentConfig(**NETWORK, frozen=frozen), shape).body
    expected_images, expected_texts = encode_with_open_clip(pixels, texts)
    torch.testing.assert_close(body(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255), expected_images)
    for count in (2, 3):
        torch.testing.assert_close(body.encode_text(texts[:count]), expected_texts[:count])


@pytest.mark.parametrize("name", CLIP_MODELS)
def test_model_table_matches_open_clip(name):
    entry = CLIP_MODELS[name]
    with torch.device("meta"):
        model = open_clip.CLIP(**open_clip.get_model_config(entry.architecture) or TEST_CONFIG)
    assert sum(parameter.numel() for parameter in model.visual.parameters()) == entry.value_count
    assert model.visual.output_dim == entry.feature_count
    assert name == "test_clip" or ClipModel(name, None).get_config()["hf_hub"] == f"{name}/"


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        *(({"network": NETWORK | {"name": name}}, "network.name") for name in ("local-dir:x", "hf-hub:a/b", "../x")),
        ({"network": "lenet"}, "network"),
        ({"method": {"kind": "zero_shot_clip", "template": "a photo"}}, "method.template"),
        ({"method": "rapf", "network": NETWORK | {"frozen": False}}, "network.frozen"),
    ],
)
def test_invalid_spec_is_refused_at_submission(spec, field, tmp_path):
    with pytest.raises(InvalidInput) as raised:
        run_on_named_classes(tmp_path, {"method": "zero_shot_clip"} | spec)
    assert raised.value.field.endswith(field)


@pytest.mark.parametrize("kind", ["zero_shot_clip", "rapf"])
def test_numeric_labels_are_refused_at_submission(kind, tmp_path):
    with pytest.raises(InvalidInput, match=kind) as raised:
        run_spec(SPEC | {"method": kind}, data={"own": write_synthetic_dataset(tmp_path / "own.npz", range(4))})
    assert raised.value.field.endswith("dataset")


def test_zero_shot_clip_scores_prompts_and_reads_no_training_image(tmp_path, monkeypatch):
    splits = set()
    get_class_features = FrozenFeatures._get_class_features

    def record_split(self, cache_key, split, *arguments):
        splits.add(split)
        return get_class_features(self, cache_key, split, *arguments)

    monkeypatch.setattr(FrozenFeatures, "_get_class_features", record_split)
    run_on_named_classes(tmp_path, {"method": "zero_shot_clip", "class_orders": [[2, 0, 3, 1]]})
    assert splits == {"test"}
    model = load_exported_model(tmp_path)
    pixels = np.load(tmp_path / "own.npz")["x_test"]
    prompts = [f"a bad photo of a {NAMES[label]}." for label in model.card.labels]
    images, texts = map(F.normalize, encode_with_open_clip(pixels, prompts))
    np.testing.assert_allclose(model.scores(pixels), images @ texts.T / 0.07, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [{"method": "zero_shot_clip"}, RAPF, RAPF | {"method": "finetune", "network": NETWORK | {"frozen": False}}],
    ids=["zero_shot_clip", "rapf", "fine-tuned"],
)
def test_model_predicts_and_gains_classes_offline(spec, tmp_path, monkeypatch):
    (result,) = run_on_named_classes(tmp_path, spec)
    timm_weights._download_weights.cache_clear()
    monkeypatch.setattr(ClipModel, "download_state", lambda _: pytest.fail("the weights were downloaded"))
    model = load_exported_model(tmp_path)
    arrays = np.load(tmp_path / "own.npz")
    assert np.mean(model.predict(arrays["x_test"]) == arrays["y_test"]) == result["tasks"][-1]["accuracy"]
    model.learn(write_synthetic_dataset(tmp_path / "new.npz", ["fox", "owl"], size=4), tmp_path / "next")
    next_model = Model(tmp_path / "next")
    assert next_model.card.names[4:] == ["fox", "owl"]
    if spec["method"] == "zero_shot_clip":
        monkeypatch.undo()
        prompts = [f"a bad photo of a {name}." for name in next_model.card.names]
        images, texts = map(F.normalize, encode_with_open_clip(arrays["x_test"], prompts))
        np.testing.assert_allclose(next_model.scores(arrays["x_test"]), images @ texts.T / 0.07, atol=1e-4)


@pytest.mark.slow
def test_rapf_resumes_to_the_same_losses(tmp_path, monkeypatch):
    spec = RAPF | {"scenario": {"base_classes": 2, "increment": 1}}
    for name in ("whole", "resumed"):
        (tmp_path / name).mkdir()
    run_on_named_classes(tmp_path / "whole", spec)
    begin_task = Rapf.begin_task
    started_tasks = []

    def fail_once_in_last_task(self, task):
        started_tasks.append(task.number)
        if started_tasks == [0, 1, 2]:
            raise RuntimeError("interrupted")
        begin_task(self, task)

    monkeypatch.setattr(Rapf, "begin_task", fail_once_in_last_task)
    with pytest.raises(AssertionError, match="interrupted"):
        run_on_named_classes(tmp_path / "resumed", spec)
    run_on_named_classes(tmp_path / "resumed", spec)
    assert started_tasks == [0, 1, 2, 2]
    assert load_stage_losses(tmp_path / "resumed" / "out") == load_stage_losses(tmp_path / "whole" / "out")


def test_rapf_adds_a_hinge_on_the_samples_of_each_pair():
    config = ComponentConfig(kind="rapf", pair_samples=2)
    method = Architecture(None, (1, 1, 2), 2, method=config, frozen_weights=CLIP).build_method(seed=0)
    method.adapter.weight.data = torch.eye(2)
    method.head.weight.data = torch.eye(2)
    method.pairs = torch.tensor([[0, 1]])
    fields = {
        "images": torch.tensor([[1.0, 1], [3, 4], [1, 0]]),
        "labels": torch.tensor([1, 0, 0]),
        "mask": torch.zeros(2),
        "criterion": lambda step: F.cross_entropy(step.logits, step.labels),
    }
    batch = Batch(**dict.fromkeys(Batch._fields) | Batch._field_defaults | fields)
    # The image is equidistant. The first sample violates the margin by 0.8 - 0.6 + 0.1, and the second satisfies it.
    assert method.loss(batch).item() == pytest.approx(np.log(2) + 0.3 / 2)


def test_rapf_fusion_retains_more_of_larger_changes():
    old_weight = torch.tensor([[2.0, 0], [0, 1]])
    change = torch.tensor([[1.0, 0.2], [0, -0.1]])
    expected = old_weight + change * torch.tensor([[1, 0.8], [0.6, 0.7]])
    torch.testing.assert_close(fuse_weights(old_weight, old_weight + change, 0.6), expected)
    torch.testing.assert_close(fuse_weights(old_weight, old_weight, 0.6), old_weight)


@pytest.mark.slow
def test_methods_tune_with_their_default_search(tmp_path):
    arms = [{"method": "zero_shot_clip", "search": "default"}, RAPF | {"method": "rapf", "search": "default"}]
    results = run_on_named_classes(tmp_path, {"arms": arms, "tuning": {"trials": 2}})
    assert [result["status"] for result in results] == ["succeeded"] * 2
