import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.parts import DISJOINT_CLASSES, Step, loss


@loss("sigmoid_distillation", needs_teacher=True, requires=DISJOINT_CLASSES)
def compute_sigmoid_distillation_loss(step: Step) -> Tensor:
    """iCaRL's original loss: per-class binary cross-entropy, with the teacher's outputs as old classes' targets."""
    assert step.teacher_logits is not None
    one_hot = torch.arange(len(step.old), device=step.old.device) == step.labels[:, None]
    targets = torch.where(step.old, step.teacher_logits.sigmoid(), one_hot)
    return F.binary_cross_entropy_with_logits(step.logits, targets)
