"""The built-in methods `ewc` and `der`."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from cilcore.learn.components.methods.ewc import Ewc, flatten_tensors
from cilcore.learn.method.base import Architecture
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.engine import run_on_small_dataset, run_spec
from tests.support.specs import make_tiny_spec


@pytest.mark.slow
def test_ewc_shares_base_stage_and_limits_weight_drift(tmp_path):
    def measure_drift(strength):
        run_spec(
            make_tiny_spec(method={"kind": "ewc", "strength": strength, "samples": 40}, selector="none"),
            out=tmp_path,
            replace=True,
        )
        directory = tmp_path / "stages" / gather_bundle([tmp_path]).runs[0].trajectory
        first, second = (load_file(next(directory.glob(f"{task}-*.safetensors"))) for task in (0, 1))
        return (second["network.anchor"] - first["network.anchor"])[:-650].norm()  # Without the head.

    assert measure_drift(1e9) < measure_drift(0) / 2
    assert len(list((tmp_path / "stages").iterdir())) == 3


def test_ewc_fisher_is_mean_squared_per_image_gradient(monkeypatch):
    matches = []
    original = Ewc.end_task

    def end_task(self, task):
        previous_importance = self.stiffness.clone()
        original(self, task)
        ((images, labels),) = task.batches(task.new_images, 10_000)

        def compute_loss(weights, image, label):
            return F.cross_entropy(torch.func.functional_call(self, weights, image[None])[1] + task.mask, label[None])

        gradients_by_name = torch.func.vmap(torch.func.grad(compute_loss), (None, 0, 0))(
            dict(self.named_parameters()), images, labels
        )
        expected = flatten_tensors(gradients.square().mean(0) for gradients in gradients_by_name.values())
        matches.append(torch.allclose(self.stiffness - previous_importance, 0.01 * expected, rtol=1e-2, atol=1e-7))

    monkeypatch.setattr(Ewc, "end_task", end_task)
    run_on_small_dataset(
        make_tiny_spec(method={"kind": "ewc", "strength": 0.01}, selector="none", scenario={"increment": 2, "tasks": 2})
    )
    assert matches == [True, True]


@pytest.mark.slow
def test_der_adds_a_network_for_each_task_and_never_changes_the_earlier_ones(tmp_path):
    training = {"batch_size": 32, "base": {"epochs": 3}, "incremental": {"epochs": 3}}
    (result,) = run_spec(make_tiny_spec(method="der", training=training, memory={"per_class": 20}), out=tmp_path)
    assert result["metrics"]["final_accuracy"] > 0.8
    second, last = (load_file(next(tmp_path.rglob(f"{task}-*.safetensors"))) for task in (1, 2))
    assert all(torch.equal(second[name], last[name]) for name in second if ".body." in name or ".added." in name)
    body = sum(
        p.numel()
        for p in Architecture(ComponentConfig(kind="convnet"), (8, 8, 1), 10).build_method(0).body.parameters()
    )
    assert result["parameters"] == 3 * body + (3 * 64 + 1) * 10 + (64 + 1) * 4
