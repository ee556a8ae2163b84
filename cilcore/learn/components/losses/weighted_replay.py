from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilcore.learn.components.losses.terms import compute_new_and_replay_losses
from cilcore.learn.parts import DISJOINT_CLASSES, Step, loss


@loss("weighted_replay", skips_first_task=True, requires=DISJOINT_CLASSES)
def compute_weighted_replay_loss(
    step: Step, *, new_weight: Annotated[float, Field(ge=0, le=1)] = 0.8, per_image: bool = False
) -> Tensor:
    """Deep generative replay's loss: fixed weights for the new and replayed images, per group or per image."""
    if per_image:
        weights = torch.where(step.old[step.labels], 1 - new_weight, new_weight)
        return (weights * F.cross_entropy(step.logits, step.labels, reduction="none")).mean()
    new_loss, replay_loss = compute_new_and_replay_losses(step, step.old[step.labels])
    return new_weight * new_loss + (1 - new_weight) * replay_loss
