import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.components.losses.terms import compute_distillation_term
from cilcore.learn.components.options import Temperature, Weight
from cilcore.learn.parts import MASKED, Step, loss


@loss("balanced_softmax", needs_exemplars=True, skips_first_task=True, masks_unseen=True, masks_absent="all")
def compute_balanced_softmax_loss(step: Step, *, strength: Weight = 1.0) -> Tensor:
    """Cross-entropy with the log of each class's count in the training set added to its logit."""
    prior = (strength * step.class_counts.clamp(min=1).log()).masked_fill(step.class_counts == 0, MASKED)
    return F.cross_entropy(step.logits + prior, step.labels)


@loss(
    "balanced_distillation",
    needs_exemplars=True,
    needs_teacher=True,
    skips_first_task=True,
    masks_unseen=True,
    masks_absent="all",
)
def compute_balanced_distillation_loss(
    step: Step, *, strength: Weight = 1.0, weight: Weight = 1.0, temperature: Temperature = 2.0
) -> Tensor:
    """Balanced softmax plus distillation over the old classes."""
    return compute_balanced_softmax_loss(step, strength=strength) + weight * compute_distillation_term(
        step, temperature
    )
