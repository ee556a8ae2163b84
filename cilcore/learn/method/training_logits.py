"""Recording of the logits of a task's new images during training, which DER++ stores with its exemplars."""

import torch
from torch import Generator, Tensor

from cilcore.learn.method.outputs import MASKED


class TrainingLogits:
    """Records each image's logits from one uniformly sampled epoch, as reservoir sampling over all steps would."""

    def __init__(self, indices: Tensor, class_count: int, epochs: int, rng: Generator) -> None:
        self._sorted_indices, self._rows = indices.sort()
        self._sampled_epochs = 1 + torch.randint(epochs, indices.shape, generator=rng, device=indices.device)
        # Discarded logits go to an extra row, because filtering them would synchronize with the GPU.
        self._logits = torch.full((len(indices) + 1, class_count), MASKED, device=indices.device)

    def record_batch(self, epoch: int, indices: Tensor, logits: Tensor) -> None:
        """Record in every epoch up to an image's sampled one, which may drop the image with its last batch."""
        positions = torch.searchsorted(self._sorted_indices, indices).clamp(max=len(self._sorted_indices) - 1)
        is_recorded = (self._sorted_indices[positions] == indices) & (epoch <= self._sampled_epochs[positions])
        self._logits[torch.where(is_recorded, self._rows[positions], -1)] = logits

    @property
    def logits(self) -> Tensor:
        """One row for each of `indices`. The row of an image that was in no training batch is `MASKED`."""
        return self._logits[:-1]
