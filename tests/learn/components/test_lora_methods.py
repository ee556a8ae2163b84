"""InfLoRA and SD-LoRA, on worked examples and on a small transformer with random weights."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from cilcore.errors import InvalidInput
from cilcore.learn.components.methods.inflora import InputSubspace
from cilcore.learn.components.methods.sd_lora import DecoupledUpdate
from cilcore.learn.model import Model
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import run_spec, to_float_tensor, write_synthetic_dataset

pytestmark = pytest.mark.usefixtures("single_thread", "no_entry_points", "shallow_vit")

VIT = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}
WIDTH = 64
QKV_PREFIX = "network.body.network.backbone.blocks.0.attn.qkv."


def run_study(directory, method, task_count, precision="fp32", **phase):
    directory.mkdir(exist_ok=True)
    training = {"batch_size": 8} | dict.fromkeys(("base", "incremental"), {"epochs": 1, "lr": 0.01} | phase)
    spec = {
        "dataset": "own",
        "network": VIT,
        "scenario": {"increment": 2, "tasks": task_count},
        "class_orders": [[*range(6)]],
        "keep": "all",
        "compute": {"device": "cpu", "precision": precision, "threads": 1},
        "arms": [{"method": method, "training": training}],
    }
    data = {"own": write_synthetic_dataset(directory / "own.npz", range(6), 8)}
    (result,) = run_spec(spec, data=data, out=directory / "out")
    assert result["error"] is None
    return [load_file(max((directory / "out").rglob(f"{task}-*.safetensors"))) for task in range(task_count)]


def test_inflora_subspace_grows_to_threshold_and_stores_smaller_basis():
    subspace = InputSubspace(4)
    for singular_values, threshold, expected_free_axes, expected_column_count in [
        ([4, 3, 2, 1], 0.9, [0, 0, 1, 1], 2),  # 29/30 needs three axes, and the first task omits the last.
        ([0, 0, 1, 3], 0.8, [0, 0, 1, 0], 1),  # The last axis holds 9/10.
        ([9, 0, 1, 0], 0.9, [0, 0, 1, 0], 1),  # The subspace already holds 81/82.
        ([9, 0, 1, 0], 0.99, [0, 0, 0, 0], 0),
        ([1, 1, 1, 1], 0.99, [0, 0, 0, 0], 0),
    ]:
        subspace.extend_basis(to_float_tensor(singular_values).diag().double(), threshold)
        torch.testing.assert_close(subspace.project_out(torch.eye(4)), to_float_tensor(expected_free_axes).diag())
        assert subspace.basis.shape == (4, expected_column_count)


def test_inflora_merges_updates_and_preserves_old_subspace_and_head_rows(tmp_path):
    first, second, third = run_study(tmp_path, "inflora", 3, weight_decay=0.01)
    down, up = (second[f"{QKV_PREFIX}parallel.all.0.{name}"] for name in ("down", "up"))
    torch.testing.assert_close(3 * down @ down.T, torch.eye(10))
    assert not first["network.subspaces.0.is_complement"]
    assert (down @ first["network.subspaces.0.basis"]).abs().max() < 1e-6
    weight_change = third[f"{QKV_PREFIX}weight"] - second[f"{QKV_PREFIX}weight"]
    assert up.any()
    assert not weight_change[:WIDTH].any()
    torch.testing.assert_close(weight_change[WIDTH:], up @ down, atol=1e-7, rtol=0)
    assert third["network.head.weight"][:2].equal(first["network.head.weight"][:2])


def test_inflora_rejects_rank_above_width_at_submission(tmp_path):
    with pytest.raises(InvalidInput) as error:
        run_study(tmp_path, {"kind": "inflora", "rank": WIDTH + 1}, 2)
    assert error.value.field.endswith("method.rank")


def test_sd_lora_normalizes_only_old_pairs_and_trains_every_magnitude():
    update = DecoupledUpdate(width=2, rank=1)
    for magnitudes, down, up in [([1], [[3, 4]], [[2], [0]]), ([10, 0.5], [[0, 2]], [[0], [3]])]:
        update.add_pair(nn.Parameter(to_float_tensor(magnitudes)))
        update.down.data = to_float_tensor(down)
        update.up.data = to_float_tensor(up)
    output = update(torch.ones(2))
    assert output.tolist() == pytest.approx([10 * (0.6 + 0.8), 0.5 * 3 * 2])
    output.sum().backward()
    assert update.magnitudes.grad.tolist() == pytest.approx([0.6 + 0.8, 3 * 2])
    assert update.old_down.grad is update.old_up.grad is None


@pytest.mark.parametrize("kind", ["inflora", "sd_lora"])
def test_method_trains_in_bf16(kind, tmp_path):
    _, last = run_study(tmp_path, kind, 2, precision="bf16")
    assert all(tensor.any() for name, tensor in last.items() if name.endswith(".up"))
    assert all(tensor.isfinite().all() for tensor in last.values())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "first_task_count"), [("inflora", 1), ("sd_lora", 2)])
def test_exported_model_learns_next_task_like_uninterrupted_run(kind, first_task_count, tmp_path):
    """InfLoRA's threshold depends on the run's task count in every task but the first."""
    models = []
    for task_count in (first_task_count, first_task_count + 1):
        run_study(directory := tmp_path / str(task_count), kind, task_count)
        (file := directory / "model.safetensors").write_bytes(export_model(directory / "out", "local-0", True))
        models.append(Model(file))
    arrays = dict(np.load(directory / "own.npz"))
    last_task = {name: values[arrays["y" + name[1:]] // 2 == first_task_count] for name, values in arrays.items()}
    np.savez(tmp_path / "last.npz", **last_task)
    continued = models[0].learn(tmp_path / "last.npz")
    actual, expected = (model.scores(arrays["x_test"]) for model in (continued, models[1]))
    np.testing.assert_allclose(actual, expected[:, : 2 * task_count], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "class_name"), [("inflora", "InfLora"), ("sd_lora", "SdLora")])
def test_method_passes_plugin_check(kind, class_name, write_plugin, run_short_plugin_check):
    (file,) = write_plugin(f"""
        from cilcore.learn.components.methods.{kind} import {class_name}

        @method("again", needs_vit=True, needs_task_count=True)
        class Again({class_name}): ...
    """)
    assert {finding.problem for finding in run_short_plugin_check(file)} == {None}
