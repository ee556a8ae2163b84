"""The bf16 copies of a transformer's frozen weights, and the compilation of its blocks."""

from functools import cache, partial

import pytest
import torch

from cilcore.learn.method import block_runner
from cilcore.learn.method.block_runner import BlockRunner
from tests.support.engine import load_task_records, run_on_small_dataset
from tests.support.specs import make_tiny_spec

PLUGIN = """
    @method("editing", needs_vit=True)
    class Editing(VitMethod):
        def __init__(self, architecture, *, where: str):
            super().__init__(architecture)
            self.where = where
            self.shift = nn.Parameter(torch.zeros(self.feature_count))
            if where == "hook":
                self.after_optimizer_step = lambda batch: self.get_weight().data.mul_(0.9)

        def get_weight(self):
            return self.body.blocks[0].mlp.fc2.weight

        def begin_task(self, task):
            if self.where == "task":
                self.get_weight().data.mul_(3)

        def embed(self, images):
            return self.body.encode(self.body.tokens(images) + self.shift)[:, 0]
"""


def train_losses(directory, method, plugins=(), **compute):
    spec = make_tiny_spec(
        method=method,
        network={"kind": "timm", "name": "test_vit", "pretrained": False, "size": 16},
        training={"batch_size": 16, "base": {"epochs": 1}, "incremental": {"epochs": 1}},
        compute={"device": "cpu"} | compute,
    )
    (run,) = run_on_small_dataset(spec, out=directory, plugins=plugins)
    assert run["error"] is None
    details = [record.details for record in load_task_records(directory)]
    return [loss for task in details for loss in task.loss], {task.machine["compiled"] for task in details}


@pytest.mark.parametrize("where", ["task", "hook"])
def test_weight_copies_follow_edits_and_change_no_number(tmp_path, write_plugin, monkeypatch, where):
    train = partial(
        train_losses, method={"kind": "editing", "where": where}, plugins=write_plugin(PLUGIN), precision="bf16"
    )
    get_copy = BlockRunner._get_copy
    copies = []
    monkeypatch.setattr(BlockRunner, "_get_copy", lambda *arguments: copies.append(get_copy(*arguments)) or copies[-1])
    actual = train(tmp_path / "copies")
    assert {copy.dtype for copy in copies} == ({torch.bfloat16} if where == "task" else set())
    monkeypatch.setattr(BlockRunner, "_get_copy", lambda _, parameter: parameter)
    assert actual == train(tmp_path / "originals")


@pytest.mark.slow
def test_compiled_blocks_are_reused_by_later_tasks(tmp_path, monkeypatch):
    graphs = []
    monkeypatch.setattr(block_runner, "compile_function", cache(block_runner.compile_function.__wrapped__))
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    expected, _ = train_losses(tmp_path / "eager", "ease")
    assert train_losses(tmp_path / "compiled", "ease", compile=True) == (expected, {True})
    assert (
        len(graphs) == 3
    )  # The first block, whose input has no gradient, the inner blocks and the shortened last one.
