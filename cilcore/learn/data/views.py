"""Test-time augmentation: the views that a recipe's `prediction` averages over."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from cilcore.spec.network_sizes import Shape
from cilcore.spec.recipe import Prediction


class Views(nn.Module):
    """Mirrored and noisy views. All images share fixed noise patterns, so predictions do not depend on the batch."""

    patterns: Tensor

    def __init__(self, prediction: Prediction, shape: Shape) -> None:
        super().__init__()
        self._prediction = prediction
        # Model files depend on these values, and NumPy guarantees that RandomState's stream is stable.
        draws = np.random.RandomState(0).standard_normal((prediction.noisy_copies, *shape))
        patterns = torch.tensor(255 * (prediction.variance or 0) ** 0.5 * draws, dtype=torch.float32)
        self.register_buffer("patterns", patterns, persistent=False)

    def list_transforms(self) -> list[Callable[[Tensor], Tensor]]:
        """Return one function per view. Each maps uint8 N x H x W x C pixels to the same type and shape."""
        copies = range(self._prediction.noisy_copies) or [None]
        return [partial(self._apply_view, copy, side) for copy in copies for side in range(1 + self._prediction.mirror)]

    def _apply_view(self, copy: int | None, is_mirrored: int, pixels: Tensor) -> Tensor:
        pixels = pixels.flip(2) if is_mirrored else pixels
        return pixels if copy is None else (pixels + self.patterns[copy]).clamp(0, 255).to(torch.uint8)


def average_outputs(outputs: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the mean features and logits, accumulating one view at a time."""
    (features, logits) = next(outputs := iter(outputs))
    count = 1
    for view_features, view_logits in outputs:
        features = features + view_features
        logits = logits + view_logits
        count = count + 1
    return features / count, logits / count
