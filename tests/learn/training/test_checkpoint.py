"""Serialization, integrity and retention of checkpoints."""

import numpy as np
import pytest
import torch

from cilcore.errors import CilError
from cilcore.learn.data.images import SampleIndex
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.results.arrays import compute_checksum
from cilcore.results.records import TaskDetails, TaskRecord, TaskSummary
from tests.support.engine import (
    run_on_small_dataset,
)
from tests.support.specs import extract_results, make_tiny_spec

DTYPE_NAMES = [
    *["bfloat16", "float16", "float32", "float64", "complex64", "bool"],
    *["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"],
]


def make_checkpoint(weights):
    facts = TaskSummary(task=0, classes=[], pool_images=0, train_images=0, train_seconds=0)
    record = TaskRecord(facts=facts, details=TaskDetails(loss=[], lr=[], machine={}))
    return Checkpoint(weights, SampleIndex(torch.arange(2), torch.arange(2)), record)


@pytest.mark.parametrize("dtype_name", DTYPE_NAMES)
def test_checkpoint_round_trips_dtype(dtype_name):
    content = (torch.arange(48, dtype=torch.uint8) % 2).reshape(3, 16)
    matrix = content.view(getattr(torch, dtype_name))
    weights = {"matrix": matrix, "empty": matrix[:0]}
    if dtype_name != "float4_e2m1fn_x2":  # A packed dtype needs a last dimension.
        weights["scalar"] = matrix[0, 0]
    checkpoint = make_checkpoint(weights)
    loaded = Checkpoint.from_bytes(checkpoint.to_bytes(), torch.device("cpu"))
    assert {name: (t.dtype, t.shape) for name, t in loaded.weights.items()} == {
        name: (t.dtype, t.shape) for name, t in weights.items()
    }
    assert torch.equal(loaded.weights["matrix"].view(torch.uint8), content)
    assert loaded.digest == checkpoint.digest


def test_checksum_covers_dtype_and_keeps_released_value():
    dtypes = torch.bfloat16, torch.int16, torch.float16
    assert len({make_checkpoint({"x": torch.zeros(2, dtype=dtype)}).digest for dtype in dtypes}) == 3
    assert compute_checksum({"x": np.arange(3, dtype=np.float32), "y": np.array(True)}) == 3272865691


def test_unsupported_dtype_is_named():
    with pytest.raises(CilError, match=r"network\.x .*complex128"):
        make_checkpoint({"x": torch.zeros(2, dtype=torch.complex128)}).to_bytes()


def test_checkpoint_records_predecessor_digest(tmp_path):
    run_on_small_dataset(make_tiny_spec(), out=tmp_path)
    files = (next(tmp_path.rglob(f"{task}-*.safetensors")) for task in (1, 2))
    second, last = (Checkpoint.from_bytes(file.read_bytes(), torch.device("cpu")) for file in files)
    assert last.predecessor == second.digest != last.digest


@pytest.mark.parametrize(("keep", "tasks"), [("all", "0012"), ("final", "2"), ("none", "")])
def test_keep_option_selects_retained_checkpoints(tmp_path, keep, tasks):
    run_on_small_dataset(make_tiny_spec(keep=keep), out=tmp_path)
    assert "".join(sorted(file.name[0] for file in tmp_path.rglob("*.safetensors"))) == tasks
    corrected_spec = make_tiny_spec(keep=keep, corrector="bic_an")
    assert extract_results(run_on_small_dataset(corrected_spec, out=tmp_path, replace=True)) == extract_results(
        run_on_small_dataset(corrected_spec)
    )
