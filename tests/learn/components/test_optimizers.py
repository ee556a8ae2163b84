"""The fused optimizers, against PyTorch's, and per-module learning rates."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engine import load_task_records, run_spec
from tests.support.specs import make_tiny_spec

TORCH_OPTIMIZERS = """
    @optimizer("sgd_of_torch")
    def sgd(parameters, momentum, weight_decay):
        return torch.optim.SGD(parameters, momentum=momentum, weight_decay=weight_decay)

    @optimizer("nesterov_of_torch")
    def nesterov(parameters, momentum, weight_decay):
        return torch.optim.SGD(parameters, momentum=momentum, weight_decay=weight_decay, nesterov=True)

    @optimizer("adam_of_torch")
    def adam(parameters, momentum, weight_decay, *, eps: float):
        return torch.optim.Adam(parameters, betas=(momentum, 0.999), eps=eps, weight_decay=weight_decay)

    @optimizer("adamw_of_torch")
    def adamw(parameters, momentum, weight_decay, *, eps: float):
        return torch.optim.AdamW(parameters, betas=(momentum, 0.999), eps=eps, weight_decay=weight_decay)
"""


@pytest.mark.parametrize(
    ("kind", "momentum"), [("sgd", 0.9), ("sgd", 0), ("nesterov", 0.9), ("adam", 0.8), ("adamw", 0.9)]
)
def test_optimizer_matches_torch_and_resets_for_each_task(write_plugin, tmp_path, kind, momentum):
    def compute_losses(name):
        phase = {"epochs": 2, "lr": 1e-3, "weight_decay": 0.5}
        options = {"eps": 1e-3} if "adam" in kind else {}
        training = {"optimizer": {"kind": name, **options}, "momentum": momentum, "lr_factors": {"body": 0.5}}
        training |= {"batch_size": 128, "base": phase, "incremental": phase}
        run_spec(make_tiny_spec(training=training), plugins=write_plugin(TORCH_OPTIMIZERS), out=tmp_path / name)
        return [loss for record in load_task_records(tmp_path / name) for loss in record.details.loss]

    assert compute_losses(kind) == pytest.approx(compute_losses(f"{kind}_of_torch"), rel=1e-3)


def test_lr_factors_use_longest_matching_prefix(tmp_path):
    training = make_tiny_spec()["training"] | {"lr_factors": {"body": 1e-30, "body.0": 1}}
    run_spec(make_tiny_spec(training=training), out=tmp_path)
    before, after = (load_file(next(tmp_path.rglob(f"{task}-*.safetensors"))) for task in (1, 2))
    changed = [
        not torch.equal(before[name], after[name])
        for name in (f"network.{m}.weight" for m in ("body.0", "body.3", "head"))
    ]
    assert changed == [True, False, True]
    (result,) = run_spec(make_tiny_spec(training=training | {"lr_factors": {"bdy": 2}}))
    assert "'bdy'" in result["error"]
    assert "'body'" in result["error"]
