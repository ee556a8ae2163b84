"""Loss terms that several losses share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.parts import MASKED, Step


def compute_distillation_term(step: Step, temperature: float) -> Tensor:
    """Return the cross-entropy against the teacher's softmax at `temperature` over the old classes, or 0 if none."""
    assert step.teacher_logits is not None
    targets = (step.teacher_logits / temperature).masked_fill(~step.old, MASKED).softmax(1)
    return F.cross_entropy((step.logits / temperature).masked_fill(~step.old, MASKED), targets * step.old)


def compute_masked_mean(mask: Tensor, values: Tensor) -> Tensor:
    """Return the sum of `values` where `mask` is true, divided by the count of true entries, or 0 if there are none."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def compute_new_and_replay_losses(step: Step, is_replayed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean cross-entropy of the task's new images and that of the replayed images."""
    losses = F.cross_entropy(step.logits, step.labels, reduction="none")
    return compute_masked_mean(~is_replayed, losses), compute_masked_mean(is_replayed, losses)


def count_old_and_new_classes(step: Step) -> tuple[Tensor, Tensor]:
    return step.old.sum(), ((step.class_counts > 0) & ~step.old).sum()
