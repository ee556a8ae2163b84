"""Learning rate schedules, against PyTorch's schedulers."""

import numpy as np
import pytest
import torch

from tests.support.engine import bind_component


@pytest.mark.parametrize(
    ("kind", "options", "oracle"),
    [
        ("plateau", {"patience": 2}, lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=2, eps=0)),
        ("steps", {"milestones": [0.25, 12]}, lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [5, 12])),
        ("cosine", {}, lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 20)),
    ],
)
def test_schedule_matches_torch_scheduler(kind, options, oracle):
    losses = (1 + np.random.default_rng(1).random(20)).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = oracle(optimizer)
    schedule = bind_component("schedule", kind, **options)
    for epoch, loss in enumerate(losses):
        assert schedule(losses[:epoch], 20) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*[loss] if kind == "plateau" else [])
    assert optimizer.param_groups[0]["lr"] < 0.02


@pytest.mark.parametrize("epochs", [2, 8, 256])
def test_warm_restarts_match_torch_after_warm_up_epoch(epochs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    reference = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1, 2, eta_min=0.01)
    expected = [0.1]
    for _ in range(epochs - 1):
        expected += reference.get_last_lr()
        optimizer.step()
        reference.step()
    schedule = bind_component("schedule", "warm_restarts")
    assert [schedule([0.0] * epoch, epochs) for epoch in range(epochs)] == pytest.approx(expected)


def test_warm_restarts_end_at_low_rate_for_any_epoch_count():
    schedule = bind_component("schedule", "warm_restarts")
    assert max(schedule([0.0] * (epochs - 1), epochs) for epochs in range(8, 300)) < 0.2
