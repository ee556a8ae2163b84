"""Reuse of methods, teachers, steps and graphs."""

from functools import cache, partial

import pytest
import torch
from torch import nn

from cilcore.learn.runtime.gpu_simulation import simulate_graphs
from cilcore.learn.runtime.module_snapshot import ModuleSnapshot, reuse_module
from cilcore.learn.training import step
from tests.support.engine import load_stage_losses, load_task_records, run_on_small_dataset
from tests.support.reuse_plugin import CAPTURE_COUNTS, REUSE_PLUGIN
from tests.support.specs import make_tiny_spec


def count_captures(directory, spec, plugins=()):
    """Run `spec` eagerly and with simulated graphs, assert that the losses are equal, and return the capture count."""
    run_on_small_dataset(spec, out=directory / "eager", plugins=plugins)
    with simulate_graphs() as captured_graphs:
        run_on_small_dataset(spec, out=directory / "graphs", plugins=plugins)
    assert load_stage_losses(directory / "graphs") == load_stage_losses(directory / "eager")
    return len(captured_graphs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "expected_count"),
    [({}, 1), ({"loss": "lwf"}, 2), ({"rebalance": {"kind": "finetune", "epochs": 1}}, 1), ({"method": "der"}, 5)],
)
def test_built_in_steps_are_reused_until_a_module_changes(tmp_path, changes, expected_count):
    assert count_captures(tmp_path, make_tiny_spec(seeds=2, **changes)) == expected_count


@pytest.mark.parametrize("state", CAPTURE_COUNTS)
def test_a_reused_step_never_replays_stale_state(tmp_path, write_plugin, state):
    spec = make_tiny_spec(method={"kind": "weighted", "state": state}, network="flatten", seeds=2)
    assert count_captures(tmp_path, spec, write_plugin(REUSE_PLUGIN)) == CAPTURE_COUNTS[state]


def test_arms_with_different_options_share_no_step(tmp_path, write_plugin):
    arms = [{"name": str(factor), "method": {"kind": "weighted", "factor": factor}} for factor in (1, 0.5)]
    assert count_captures(tmp_path, make_tiny_spec(arms=arms, network="flatten"), write_plugin(REUSE_PLUGIN)) == 2


@pytest.mark.slow
def test_compiled_code_reads_the_globals_of_a_reloaded_plugin(tmp_path, write_plugin, monkeypatch):
    monkeypatch.setattr(step, "compile_function", cache(step.compile_function.__wrapped__))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    plugins = write_plugin(REUSE_PLUGIN)
    losses = []
    for index, (state, is_compiled) in enumerate([("buffer", True), ("global", True), ("global", False)]):
        compute = {"device": "cpu", "compile": is_compiled}
        spec = make_tiny_spec(method={"kind": "weighted", "state": state}, network="flatten", compute=compute)
        run_on_small_dataset(spec, out=tmp_path / str(index), plugins=plugins)
        records = load_task_records(tmp_path / str(index))
        assert records[-1].details.machine["compiled"] == is_compiled
        losses.append([record.details.loss for record in records])
    assert losses[1] == losses[2]


def build_module():
    module = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    module.history = {"scales": [torch.rand(2)]}
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return module


def test_an_equivalent_module_is_overwritten_in_place():
    previous = build_module()
    new = build_module().eval()
    assert reuse_module(previous, new) is previous
    assert torch.equal(previous[0].weight, new[0].weight)
    assert torch.equal(previous.history["scales"][0], new.history["scales"][0])
    assert not previous[1].training
    assert not ModuleSnapshot(previous).is_identical(ModuleSnapshot(new))


@pytest.mark.parametrize(
    "modify",
    [
        lambda module: setattr(module[1], "p", 0.1),
        lambda module: module[0].requires_grad_(False),
        lambda module: module[0].weight.register_hook(torch.neg),
        lambda module: module.append(nn.ReLU()),
        lambda module: module.history["scales"].append(1),
        lambda module: module(torch.ones(2)),  # It changes the hook's closure.
        lambda module: setattr(module, "generator", torch.Generator()),
    ],
)
def test_a_module_with_other_python_state_is_not_reused(modify):
    modify(previous := build_module())
    assert reuse_module(previous, new := build_module()) is new
