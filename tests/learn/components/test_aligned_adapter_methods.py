"""SSIAT, MOS and TUNA, on worked examples and on a small transformer with random weights."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from cilcore.learn.data.task_sequence import make_tasks
from cilcore.learn.method.state import MethodState
from cilcore.learn.method.vit import Vit
from cilcore.learn.model import Model
from cilcore.learn.parts import Architecture
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import export_model, format_run_id
from tests.support.engine import load_task_records, run_spec, to_float_tensor, write_synthetic_dataset

pytestmark = pytest.mark.usefixtures("shallow_vit")

METHODS = ["ssiat", "mos", "tuna"]
VIT = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 16}
WIDTH = 64


def build_method(kind, task_count, **options):
    """Build a method with one class for each task and one unseen class. Its logits are its first features."""
    config = ComponentConfig(kind=kind, **options)
    state = MethodState(
        Architecture(ComponentConfig(**VIT), (8, 8, 3), task_count + 1, method=config), torch.device("cpu")
    )
    state.grow(make_tasks([range(index, index + 1) for index in range(task_count)], 0, [*"abcde"], task_count))
    state.method.head.load_state_dict({"weight": torch.eye(task_count + 1, WIDTH), "bias": torch.zeros(task_count + 1)})
    return state.method.eval()


def pad_features(*rows):
    return F.pad(to_float_tensor(rows), (0, WIDTH - len(rows[0])))


def set_up_biases(method, *biases):
    for adapters, bias in zip(method.adapters, biases, strict=True):
        adapters[0].up.bias.data = pad_features(bias)[0]


def test_ssiat_weights_shifts_by_distance_from_old_mean():
    ssiat = build_method("ssiat", 2, sigma=2)
    ssiat.means = to_float_tensor([[0, 0], [500, 0]])
    before = to_float_tensor([[0, 0], [2, 0]])
    near, distant = ssiat.estimate_shift(before, before + torch.eye(2)).tolist()
    weight = 1 / (1 + math.exp(-0.5))
    assert near == pytest.approx([weight, 1 - weight], abs=1e-4)
    assert distant == pytest.approx([0.5, 0.5])  # Both kernel values underflow to 0.


@torch.no_grad()
def test_mos_merges_only_newest_adapters_and_not_during_alignment():
    mos = build_method("mos", 3)
    set_up_biases(mos, [1], [3], [10])
    mos.after_optimizer_step(SimpleNamespace(images=torch.zeros(1, 3, 8, 8)))
    mos.after_optimizer_step(SimpleNamespace(images=torch.zeros(1, WIDTH)))
    assert [adapters[0].up.bias[0].item() for adapters in mos.adapters] == pytest.approx([1, 3, 0.9 * 10 + 0.1 * 2])


def test_mos_penalty_is_cross_entropy_of_gram_matrix():
    mos = build_method("mos", 2)
    mos.means = pad_features([1, 0])
    expected = 0.1 * (math.log(2) + math.log(1 + math.exp(-1 / 0.8))) / 2  # The Gram matrix is [[1, 1], [1, 2]].
    assert mos.compute_penalty(pad_features([1, 1])).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predicted_classes", "expected_task"), [([2, 1, 2, 3, 4], 2), ([1, 0, 2, 3, 4], 1), ([1, 2, 3, 4, 4], 3)]
)
def test_mos_retrieval_stops_at_fixed_point_or_fourth_round(predicted_classes, expected_task):
    mos = build_method("mos", 5)
    mos.prototypes[0] = 1  # Retrieval starts from task 0.
    branches = [(1 + task) * torch.eye(WIDTH)[[label]] for task, label in enumerate(predicted_classes)]
    assert mos.join(None, branches).equal(torch.cat([branches[0], branches[expected_task]], 1))


def test_mos_averages_softmaxes_of_prototypes_and_head():
    mos = build_method("mos", 2)
    mos.prototypes[:2] = pad_features([5, 0], [0, 2])
    logits = mos.classify(torch.cat([pad_features([3, 4]), pad_features([math.log(3), 0, 9])], 1))
    probability = (1 / (1 + math.exp(2 * (0.8 - 0.6))) + 0.75) / 2
    assert logits[0].exp().tolist() == pytest.approx([probability, 1 - probability, 0])


def test_tuna_fuses_largest_magnitude_with_sign_of_sum():
    tuna = build_method("tuna", 3)
    set_up_biases(tuna, [2, -2, 1], [3, -3, 2], [-4, 4, -4])
    tuna.fuse_adapters()
    assert tuna.universal_adapters[0].up.bias[:4].tolist() == [3, -3, -4, 0]


@torch.no_grad()
def test_tuna_joins_lowest_entropy_features_and_universal_features():
    tuna = build_method("tuna", 2)
    tuna.universal_adapters[0].up.bias[0] = 5
    images = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    branches = [pad_features([3, 0, 0], [1, 1, 50]), pad_features([1, 0, 0], [0, 2, 0])]  # Class 2 is unseen.
    selected, universal = tuna.join(images, branches).chunk(2, 1)
    assert selected.equal(pad_features([3, 0], [0, 2]))
    assert universal.equal(tuna.body(images, tuna.universal_adapters))
    assert not universal.allclose(tuna.run_adapters(images).features)


def test_tuna_penalty_is_absolute_mean_cosine_of_up_projections():
    tuna = build_method("tuna", 2, bottleneck=2, orthogonality=3)
    for adapters, row in zip(tuna.adapters, ([2, 0], [-3, 4]), strict=True):
        for adapter in adapters:
            adapter.up.weight.data[:] = to_float_tensor(row)
    assert tuna.compute_penalty(None).item() == pytest.approx(3 * math.exp(-2) * 0.6)


def run_study(kind, directory, precision="fp32", **fields):
    phase = {"epochs": 1, "lr": 0.0005}
    training = {"batch_size": 8, "base": phase, "incremental": phase}
    spec = {"dataset": "own", "network": VIT, "scenario": {"increment": 2}, "keep": "all", **fields}
    method = {"kind": kind, "alignment_epochs": 2} | ({} if kind == "mos" else {"alignment_lr": 0.001})
    spec["arms"] = [{"method": method, "training": training}]
    spec["compute"] = {"device": "cpu", "precision": precision, "threads": 1}
    data = {"own": write_synthetic_dataset(directory / "own.npz", range(6), size=8)}
    (result,) = run_spec(spec, data=data, out=directory / "out")
    assert result["error"] is None
    return result


def load_weights(directory, task):
    tensors = load_file(max(directory.rglob(f"{task}-*.safetensors")))
    return {name: tensor.tolist() for name, tensor in tensors.items() if name.startswith("network.")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", METHODS)
def test_method_trains_resumes_exactly_and_exports(kind, tmp_path):
    out = tmp_path / "out"
    result = run_study(kind, tmp_path)
    assert [len(record.details.loss) for record in load_task_records(out)] == [1, 3, 3]

    (tmp_path / "model").write_bytes(export_model(out, format_run_id(0)))
    images = np.load(tmp_path / "own.npz")
    predicted = Model(tmp_path / "model").predict(images["x_test"])
    assert np.mean(predicted == images["y_test"]) == result["tasks"][-1]["accuracy"]

    first, last = (load_weights(out, task) for task in (0, 2))
    assert (first["network.adapters.0.0.up.weight"] == last["network.adapters.0.0.up.weight"]) == (kind != "ssiat")
    assert (first["network.means"] == last["network.means"][:2]) == (kind != "ssiat")
    assert not [name for name in last if "blocks" in name or "patch_embed" in name]
    for file in out.rglob("2[-.]*"):
        file.unlink()
    run_study(kind, tmp_path)
    assert load_weights(out, 2) == last


@pytest.mark.parametrize(("kind", "expected_count"), [("mos", 16 * 5 + 24 * 3), ("tuna", 16 * 3 + 24 * 3 + 16 + 24)])
def test_each_stored_adapter_processes_each_test_image_once(kind, expected_count, tmp_path, monkeypatch):
    """Each task has 16 training and 8 test images. TUNA's universal adapters change in tasks 1 and 2."""
    image_counts = Counter()
    forward = Vit.forward

    def count_images(self, images, adapters=()):
        image_counts[self.training] += len(images)
        return forward(self, images, adapters)

    monkeypatch.setattr(Vit, "forward", count_images)
    run_study(kind, tmp_path)
    probe_count = 8 + (1 + 2 + 3)
    flop_counting_count = 1 + 2 + 3 + 2 * (kind == "tuna")
    assert image_counts[False] == expected_count + probe_count + flop_counting_count


@pytest.mark.slow
@pytest.mark.parametrize("kind", METHODS)
def test_method_learns_after_pretraining_in_bf16(kind, tmp_path):
    result = run_study(kind, tmp_path, "bf16", scenario={"base": "pretrain", "base_classes": 2, "increment": 2})
    assert result["tasks"][-1]["accuracy"] > 0.5  # Chance is 0.25.
