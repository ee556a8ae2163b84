import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cilcore.learn.parts import Augmented, Outputs, selector, stop_if_cancelled


@selector("herding")
def select_by_herding(images: Outputs, count: int, generator: Generator, *, augmented: Augmented = True) -> Tensor:
    """iCaRL's herding: greedily approximates the class mean of the L2-normalised features."""
    features = F.normalize(images.features)
    mean = features.mean(0)
    # With r the residual, |r - f|^2 = |r|^2 - 2 r.f + |f|^2, so each iteration costs one matrix-vector product.
    cost = features.square().sum(1)
    residual = torch.zeros_like(mean)
    indices = []
    for _ in range(count):
        stop_if_cancelled()
        residual += mean
        index = torch.addmv(cost, features, residual, alpha=-2).argmin(0, keepdim=True)
        residual -= features[index][0]
        cost.index_fill_(0, index, torch.inf)
        indices.append(index)
    return torch.cat(indices)
