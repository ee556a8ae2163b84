import torch
from torch import Generator, Tensor

from cilcore.learn.parts import Augmented, Outputs, selector


@selector("entropy", version=2)
def select_by_entropy(images: Outputs, count: int, generator: Generator, *, augmented: Augmented = False) -> Tensor:
    """The images whose softmax has the highest entropy."""
    return torch.special.entr(images.logits.softmax(1)).sum(1).argsort(descending=True, stable=True)
