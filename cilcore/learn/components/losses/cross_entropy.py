import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.parts import Step, loss


@loss("cross_entropy")
def compute_cross_entropy_loss(step: Step) -> Tensor:
    """Softmax cross-entropy."""
    return F.cross_entropy(step.logits, step.labels)
