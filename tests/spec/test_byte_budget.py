"""`memory: {bytes: N}`, in the planner and in the engine."""

from collections import Counter

import pytest
import torch

from cilcore.errors import InvalidInput
from cilcore.learn.data.task_sequence import make_tasks
from cilcore.learn.method.base import Architecture
from cilcore.learn.method.state import MethodState
from cilcore.spec.byte_budget import count_corrector_bytes
from cilcore.spec.catalog import Catalog
from cilcore.spec.recipe import ComponentConfig, Recipe
from tests.support.engine import run_on_small_dataset
from tests.support.specs import extract_results, make_tiny_spec

NETWORK_BYTES = 245_640  # `convnet` on 8 x 8 x 1 images, with a head of 10 classes.
IMAGE_BYTES = 64
DER_BYTES = 10 * 463_504 * 4 + 2000 * 3072
GROWING_METHOD = """
    @method("growing")
    class Growing(Method):
        def __init__(self, architecture, *, module_values: int = 0, buffer_values: int = 0):
            super().__init__(architecture)
            self.module_values, self.buffer_values = module_values, buffer_values
            self.added = nn.ParameterList()
            self.state = nn.Buffer(torch.zeros(0))

        def grow(self, task):
            self.added.append(nn.Parameter(torch.zeros(self.module_values)))

        def end_task(self, task):
            self.state = torch.zeros(len(self.state) + self.buffer_values)

    @corrector("undeclared")
    def fit_undeclared(review):
        review.note("state", torch.zeros(1000))
        return uncorrected
"""


def run_with_budget(max_bytes, *arms, **options):
    named_arms = [{"name": f"arm{index}"} | arm for index, arm in enumerate(arms)]
    return run_on_small_dataset(make_tiny_spec(memory={"bytes": max_bytes}, arms=named_arms), **options)


def assert_fills_budget(run, max_bytes, exemplar_bytes=IMAGE_BYTES):
    """After every task, the run fits, and one more exemplar of each class would not."""
    assert run["error"] is None
    for task, class_count in zip(run["tasks"], (4, 7, 10), strict=True):
        assert max_bytes - class_count * exemplar_bytes < task["total_bytes"] <= max_bytes


def test_exemplars_fill_what_the_model_and_the_corrector_leave():
    max_bytes = NETWORK_BYTES + 60 * IMAGE_BYTES
    arms = (
        {},
        {"corrector": "prototypes"},
        {"corrector": "il2m"},
        {"loss": "dark_experience"},
        {"memory": {"total": 60}},
    )
    plain, prototypes, il2m, logits, counted = run_with_budget(max_bytes, *arms)
    for run in (plain, prototypes, il2m):
        assert_fills_budget(run, max_bytes)
    assert_fills_budget(logits, max_bytes, IMAGE_BYTES + 10 * 4)
    assert [run["tasks"][-1]["exemplars"] for run in (plain, prototypes, logits)] == [60, 20, 30]
    assert extract_results([plain | {"arm": ""}]) == extract_results([counted | {"arm": ""}])


def test_a_plugin_loses_exemplars_as_its_modules_and_buffers_grow(write_plugin):
    max_bytes = NETWORK_BYTES + 60 * IMAGE_BYTES
    growing, outgrowing, undeclared, without_exemplars = run_with_budget(
        max_bytes,
        {"method": {"kind": "growing", "module_values": 100, "buffer_values": 100}},
        {"method": {"kind": "growing", "module_values": 300}},
        {"corrector": "undeclared"},
        {"method": {"kind": "growing", "buffer_values": 400}, "selector": "none"},
        plugins=write_plugin(GROWING_METHOD),
    )
    assert_fills_budget(growing, max_bytes)
    assert [task["exemplars"] for task in growing["tasks"]] == [44, 35, 20]
    assert f"the model alone needs {NETWORK_BYTES + 3600:,} bytes after task 2" in outgrowing["error"]
    assert outgrowing["tasks"] == []
    assert "4,000 are the state of corrector undeclared" in undeclared["error"]
    assert f"the run stores {NETWORK_BYTES + 4800:,} after task 2" in without_exemplars["error"]


@pytest.mark.parametrize(
    ("max_bytes", "arm"),
    [(200_000, {}), (200_000, {"selector": "none"}), (600_000, {"method": "der"}), (600_000, {"corrector": "ranpac"})],
)
def test_a_model_that_exceeds_the_budget_is_rejected_at_submission(max_bytes, arm):
    with pytest.raises(InvalidInput, match=f"memory.bytes.*is {max_bytes:,}, but the model alone needs"):
        run_with_budget(max_bytes, arm)


def test_every_builtin_corrector_declares_its_state():
    catalog = Catalog.with_plugins()
    correctors = [
        {"kind": kind} | ({"width": 20} if kind == "ranpac" else {}) for kind in catalog.list_kinds("corrector")
    ]
    runs = run_on_small_dataset(make_tiny_spec(grid={"corrector": correctors}))
    for corrector, run in zip(correctors, runs, strict=True):
        declared = count_corrector_bytes(Recipe(corrector=corrector), catalog, feature_count=64, class_count=10)
        assert run["tasks"][-1]["corrector_bytes"] == declared, corrector


def test_a_budget_splits_only_the_trajectories_that_it_changes(plan_study):
    arms = [{"name": kind, "selector": "random", "corrector": kind} for kind in ("none", "nme", "prototypes")]
    plan = plan_study(arms=[*arms, {"name": "finetune"}], grid={"memory.bytes": [300_000, 400_000]})
    assert len({run.score for run in plan.runs}) == 8
    assert Counter(stage.setup.kind for stage in plan.stages.values()) == {"base": 1, "trajectory": 2 * 2 + 1}


def test_the_plan_prices_the_exemplars_that_fit(plan_study):
    def count_images(method, memory):
        plan = plan_study(preset="standard-cifar100", method=method, network="resnet32", memory=memory)
        return sum(stage.images for stage in plan.stages.values())

    budget = {"bytes": DER_BYTES}
    assert count_images("icarl", budget) == pytest.approx(count_images("icarl", {"total": 7431}), rel=0.01)
    der_images = count_images("der", budget)
    assert count_images("der", {"total": 2000}) < der_images < count_images("der", {"total": 7431})


@pytest.mark.parametrize(("method", "published_count"), [(None, 7431), ("memo", 3312), ("der", 2000)])
def test_sizes_equal_the_published_ones_without_heads_and_running_statistics(method, published_count):
    """Zhou et al. (2023) give every method the 23.5 MiB of DER's ten ResNet-32 backbones and 2,000 CIFAR images."""
    architecture = Architecture(
        ComponentConfig(kind="resnet32"), (32, 32, 3), 100, method=method and ComponentConfig(kind=method)
    )
    state = MethodState(architecture, torch.device("cpu"))
    state.grow(make_tasks([range(start, start + 10) for start in range(0, 100, 10)], 0, [], None))
    heads = [tensor for name, tensor in state.method.named_parameters() if name.startswith(("head", "auxiliary"))]
    backbone_bytes = state.count_bytes() - sum(tensor.nbytes for tensor in (*heads, *state.method.buffers()))
    assert (DER_BYTES - backbone_bytes) // 3072 == published_count
