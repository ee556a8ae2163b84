import torch
from torch import Generator, Tensor

from cilcore.learn.parts import Outputs, selector


@selector("random")
def select_random(images: Outputs, count: int, generator: Generator) -> Tensor:
    """Uniform random sampling without replacement."""
    return torch.randperm(len(images.labels), generator=generator, device=generator.device)
