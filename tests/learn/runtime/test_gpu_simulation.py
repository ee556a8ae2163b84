"""The simulated GPU refuses what a GPU refuses, and a simulated graph skips what a graph skips."""

import pytest

from cilcore.learn.runtime.gpu_simulation import simulate_device_placement, simulate_graphs
from tests.support.engine import load_stage_losses, run_on_small_dataset
from tests.support.specs import make_tiny_spec

SPEC = make_tiny_spec(method="probe", network="flatten")
PLUGIN = """
    import itertools

    STEPS = itertools.count()

    @network("flatten")
    def build_network(shape):
        return nn.Flatten()

    @method("probe")
    class Probe(Method):
        def __init__(self, architecture):
            super().__init__(architecture)
            self.attribute = torch.ones(10)
            self.register_buffer("buffer", torch.ones(10))

        def end_task(self, task):
            bias = self.head.bias.detach()
            {statement}

        def loss(self, batch):
            return super().loss(batch) + {term}
"""


@pytest.mark.parametrize(
    ("statement", "is_valid"),
    [
        ("bias + self.buffer + torch.ones(10, device=bias.device) + torch.ones(10).to(bias) + torch.tensor(1)", True),
        ("bias[torch.arange(2)].cpu().numpy(), bias.cpu() + self.attribute", True),
        (
            "torch.rand(2, generator=task.rng('a'), device=bias.device), torch.rand(2, generator=torch.Generator())",
            True,
        ),
        ("bias + self.attribute", False),
        ("torch.arange(10)[task.task_of_class]", False),
        ("nn.Linear(10, 2)(bias)", False),
        ("bias.numpy()", False),
        ("torch.randperm(2, generator=task.rng('a'))", False),
        ("torch.rand(2, generator=torch.Generator(), device=bias.device)", False),
    ],
)
def test_device_placement_follows_the_rules_of_cuda(write_plugin, statement, is_valid):
    (file,) = write_plugin(PLUGIN.format(statement=statement, term=0))
    with simulate_device_placement():
        (run,) = run_on_small_dataset(SPEC, plugins=[file])
    assert run["error"] is None if is_valid else f"{file.name}, line" in run["error"]


@pytest.mark.parametrize(
    ("term", "is_captured", "is_same"),
    [
        ("self.buffer.sum()", True, True),
        ("batch.labels.sum().item()", False, True),
        ("batch.labels[batch.labels > 2].sum()", False, True),
        ("(next(STEPS) >= 9)", True, False),
    ],
)
def test_a_graph_skips_python_state(write_plugin, tmp_path, term, is_captured, is_same):
    plugins = write_plugin(PLUGIN.format(statement="", term=term))
    run_on_small_dataset(SPEC, plugins=plugins, out=tmp_path / "eager")
    with simulate_graphs() as graphs:
        run_on_small_dataset(SPEC, plugins=plugins, out=tmp_path / "graphs")
    assert bool(graphs) == is_captured
    assert (load_stage_losses(tmp_path / "graphs") == load_stage_losses(tmp_path / "eager")) == is_same
