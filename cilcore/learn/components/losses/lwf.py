import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.components.losses.terms import compute_distillation_term
from cilcore.learn.components.options import Temperature, Weight
from cilcore.learn.parts import MASKED, Step, loss


@loss("lwf", needs_teacher=True, skips_first_task=True, masks_absent="old")
def compute_lwf_loss(step: Step, *, weight: Weight = 1.0, temperature: Temperature = 2.0) -> Tensor:
    """Learning without Forgetting: cross-entropy over the new classes plus distillation over the old ones."""
    # Mask old classes without exemplars: cross-entropy could only decrease their logits.
    cross_entropy = F.cross_entropy(step.logits.masked_fill(step.old & (step.class_counts == 0), MASKED), step.labels)
    return cross_entropy + weight * compute_distillation_term(step, temperature)
