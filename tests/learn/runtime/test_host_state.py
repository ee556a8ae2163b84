"""A loss that depends on host state must be seeded, and must not be captured in a CUDA graph."""

import itertools
import random

import numpy as np
import pytest
import torch

from cilcore.learn.runtime.host_state import trace_constant_operations
from tests.support.engine import load_task_records, run_on_small_dataset
from tests.support.specs import make_tiny_spec

NUMPY_GENERATOR = np.random.default_rng(0)
PYTHON_GENERATOR = random.Random(0)
TORCH_GENERATOR = torch.Generator().manual_seed(0)
STEP_COUNTER = itertools.count()
HOST_DEPENDENT_LOSSES = {
    "numpy global": lambda x: x * np.random.beta(1, 1),
    "random global": lambda x: x * random.random(),
    "rare branch on a numpy generator": lambda x: -x if NUMPY_GENERATOR.random() < 1e-9 else x,
    "rare branch on a random generator": lambda x: -x if PYTHON_GENERATOR.uniform(0, 1) < 1e-9 else x,
    "torch CPU generator": lambda x: x * torch.rand((), generator=TORCH_GENERATOR),
    "counter": lambda x: x * min(1, next(STEP_COUNTER) / 100),
}


@pytest.mark.parametrize("name", HOST_DEPENDENT_LOSSES)
def test_host_state_is_detected(name):
    features = torch.empty(2, device="meta")
    assert trace_constant_operations(lambda: HOST_DEPENDENT_LOSSES[name](features), features.device) is None


def test_constants_and_device_draws_are_not_host_state():
    features = torch.empty(2, 3, device="meta")
    assert trace_constant_operations(
        lambda: torch.dropout(features, 0.5, True).clamp(max=np.sqrt(2)) * torch.tensor(3), features.device
    )


@pytest.mark.parametrize("expression", ["numpy.random.rand()", "random.random()"])
def test_global_draws_in_a_loss_follow_the_seed_of_the_run(write_plugin, tmp_path, expression):
    plugin_files = write_plugin(f"""
        import numpy, random

        @loss("random_weight")
        def compute_loss(step):
            return {expression} * nn.functional.cross_entropy(step.logits, step.labels)
    """)

    def train_losses(global_seed):
        np.random.seed(global_seed)
        random.seed(global_seed)
        run_on_small_dataset(
            make_tiny_spec(loss="random_weight"), out=tmp_path / str(global_seed), plugins=plugin_files
        )
        assert np.random.rand() == np.random.RandomState(global_seed).rand()
        return [record.details.loss for record in load_task_records(tmp_path / str(global_seed))]

    assert train_losses(1) == train_losses(2)
