"""The logits that DER++ records during training."""

import pytest
import torch

from cilcore.learn.method.training_logits import TrainingLogits
from cilcore.learn.parts import MASKED


def test_each_image_is_recorded_in_uniformly_random_epoch():
    indices = 2 * torch.randperm(3000, generator=torch.Generator().manual_seed(0))
    recorded = TrainingLogits(indices, class_count=2, epochs=3, rng=torch.Generator().manual_seed(0))
    for epoch in (1, 2, 3):
        for batch in torch.arange(1, 6100).split(100):  # Image 0 is never seen, and odd ones are exemplars.
            recorded.record_batch(epoch, batch, torch.stack([batch, torch.full_like(batch, epoch)], dim=1).float())
    recorded_indices, epochs = recorded.logits[indices > 0].T
    assert (
        torch.equal(recorded_indices, indices[indices > 0].float()) and (recorded.logits[indices == 0] == MASKED).all()
    )
    assert torch.bincount(epochs.long()).tolist() == pytest.approx([0, 1000, 1000, 1000], abs=80)
