"""The requirements of CUDA graph capture, checked without a GPU."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cilcore.learn.parts import Architecture, Batch, Task
from cilcore.learn.training.step import TrainingStep
from cilcore.spec.catalog import load_builtin_entries
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import bind_component, run_on_small_dataset
from tests.support.specs import make_tiny_spec

VIT = ComponentConfig(kind="timm", name="test_vit", pretrained=False, size=32)
LOSS_AND_METHOD_ENTRIES = [entry for entry in load_builtin_entries() if entry.role in ("method", "loss")]


class RejectCpuTensors(TorchDispatchMode):
    """Fails on CPU tensor arguments. Synchronizing operations already fail on the meta device, which has no values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        assert not any(tensor.is_cpu and tensor.dim() for tensor in tensors), function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("entry", LOSS_AND_METHOD_ENTRIES, ids=lambda entry: entry.kind)
def test_builtin_loss_is_sync_free_and_uses_no_cpu_tensors(entry, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # The meta device has no autocast.
    method_config = ComponentConfig(kind=entry.kind) if entry.role == "method" else None
    network = VIT if entry.needs_vit else ComponentConfig(kind="convnet")
    if entry.needs_text_encoder:
        pytest.skip("its inputs are the features of a CLIP network")
    method = Architecture(network, (32, 32, 3), 4, method=method_config).build_method(seed=0)
    with torch.random.fork_rng(), torch.no_grad():
        for task_index in range(2):
            classes = range(2 * task_index), range(2 * task_index, 2 * task_index + 2)
            method.grow(Task(task_index, *classes, _task_sizes=(2,) * (task_index + 1)))
    with torch.device("meta"):
        batch = Batch(
            images=torch.empty(2, 3, 32, 32),
            labels=torch.empty(2, dtype=torch.long),
            indices=torch.empty(2, dtype=torch.long),
            stored_logits=torch.empty(2, 4),
            mixup_lambda=None,
            mask=torch.empty(4),
            old=torch.empty(4, dtype=torch.bool),
            class_counts=torch.empty(4),
            teacher=method if entry.needs_teacher else None,
            criterion=bind_component("loss", "cross_entropy" if method_config else entry.kind),
        )
    method.to("meta").train()
    with RejectCpuTensors():
        method.loss(batch).backward()


def test_a_step_is_freed_when_its_phase_ends(monkeypatch):
    """In a reference cycle, its graph would retain memory and might be freed during another capture."""
    steps = weakref.WeakSet()
    live_step_counts = []
    warm_up = TrainingStep.warm_up

    def record_warm_up(step, *arguments):
        live_step_counts.append(len(steps))
        steps.add(step)
        warm_up(step, *arguments)

    monkeypatch.setattr(TrainingStep, "warm_up", record_warm_up)
    gc.disable()
    try:
        run_on_small_dataset(make_tiny_spec(method="der", seeds=2))
    finally:
        gc.enable()
    assert live_step_counts == [0, 1, 1, 1, 1]  # The slot caches the base's step for the next seed.
