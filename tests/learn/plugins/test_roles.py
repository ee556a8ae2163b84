"""Plug-ins in the roles head, replay and rebalance."""

import pytest

from tests.support.engine import run_spec
from tests.support.specs import make_tiny_spec

PLUGIN = """
@head("scaled")
class ScaledHead(nn.Linear):
    def __init__(self, feature_count, class_count, *, scale: float = 1.0):
        super().__init__(feature_count, class_count)
        self.scale = scale

    def forward(self, features):
        return self.scale * super().forward(features)

@replay("repeated", needs_exemplars=True)
def repeat_exemplars(task, *, count: int = 1):
    return task.make_image_set(sum([task.exemplars.samples] * count, task.new_images.samples))

@rebalance("suppress")
def suppress_new_classes(task, train_phase, *, offset: float = 0.0):
    yield
    task.method.head.bias.data[task.new.start : task.new.stop] -= offset
"""


@pytest.mark.slow
def test_neutral_plugins_match_the_builtins_and_options_take_effect(write_plugin):
    arms = [
        {"name": "builtin"},
        {"name": "neutral", "head": "scaled", "replay": "repeated", "rebalance": "suppress"},
        {"name": "head", "head": {"kind": "scaled", "scale": 0.01}},
        {"name": "replay", "replay": {"kind": "repeated", "count": 3}},
        {"name": "rebalance", "rebalance": {"kind": "suppress", "offset": 100}},
    ]
    runs = {run["arm"]: run for run in run_spec(make_tiny_spec(arms=arms), plugins=write_plugin(PLUGIN))}
    assert [run["error"] for run in runs.values()] == [None] * 5
    assert {name for name, run in runs.items() if run["metrics"] == runs["builtin"]["metrics"]} == {
        "builtin",
        "neutral",
    }
    assert runs["replay"]["tasks"][1]["pool_images"] - runs["builtin"]["tasks"][1]["pool_images"] == 2 * 4 * 5
