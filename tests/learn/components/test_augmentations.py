"""Cropping, color jitter, mixup and CutMix."""

import pytest
import torch
from torchvision.transforms import functional as vision

from cilcore.learn.training.model_state import ModelState
from tests.support.engine import bind_component, run_spec
from tests.support.specs import make_tiny_spec


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_label_weight_matches_pixel_mixing_weight(monkeypatch, kind):
    first_batches = []
    original = ModelState.begin_phase
    monkeypatch.setattr(
        ModelState, "begin_phase", lambda self, *args: first_batches.append(args[:2]) or original(self, *args)
    )
    augment = {"kind": kind, "alpha": 4, "chance": 1, "after": "none"}
    assert run_spec(make_tiny_spec(training=make_tiny_spec()["training"] | {"augment": augment}))[0]["error"] is None
    for phase, batch in first_batches:
        plain = phase.images.without_augmentation().source.read(batch["indices"], None)[0]
        difference = plain - plain.roll(1, 0)
        mix_weights = ((batch["images"] - plain.roll(1, 0)) * difference).sum(0) / difference.square().sum(0)
        assert 0 < batch["mixup_lambda"] < 1
        assert mix_weights.nanmean().item() == pytest.approx(
            batch["mixup_lambda"].item(), abs=1e-4 if kind == "mixup" else 0.12
        )


def test_color_jitter_matches_torchvision():
    image = torch.randint(256, (1, 6, 6, 3), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
    actual = bind_component("augmentation", "colour_jitter", after="none")(image, torch.Generator().manual_seed(0))
    expected = image.permute(0, 3, 1, 2) / 255
    rng = torch.Generator().manual_seed(0)
    for adjust in vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation:
        expected = adjust(expected, torch.empty(1).uniform_(0.6, 1.4, generator=rng).item())
    torch.testing.assert_close(actual.permute(0, 3, 1, 2) / 255, expected, atol=1e-5, rtol=1e-4)


def test_crop_does_not_flip():
    ramp = torch.arange(1, 13, dtype=torch.uint8).view(1, 1, 12, 1).expand(200, 12, 12, 1)
    middles = bind_component("augmentation", "crop")(ramp, torch.Generator().manual_seed(0))[:, 6, 4:8, 0].int()
    assert (middles.diff() == 1).all()
    assert len(middles.unique(dim=0)) == 9
