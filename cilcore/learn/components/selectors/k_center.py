import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cilcore.learn.parts import Augmented, Outputs, selector, stop_if_cancelled


@selector("k_center", version=2)
def select_k_centers(images: Outputs, count: int, generator: Generator, *, augmented: Augmented = False) -> Tensor:
    """Greedy k-center on L2-normalised features: the most central image, then the farthest from those selected."""
    features = F.normalize(images.features)
    indices = [(features - features.mean(0)).norm(dim=1).argmin(0, keepdim=True)]
    min_distances = torch.full_like(features[:, 0], torch.inf)
    for _ in range(count - 1):
        stop_if_cancelled()
        min_distances = min_distances.minimum((features - features[indices[-1]]).norm(dim=1)).index_fill(
            0, indices[-1], -1
        )
        indices.append(min_distances.argmax(0, keepdim=True))
    return torch.cat(indices)
