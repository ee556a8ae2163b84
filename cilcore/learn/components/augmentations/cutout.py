from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor

from cilcore.learn.components.augmentations.crops import Crop, apply_crop
from cilcore.learn.parts import augmentation

CutoutSize = Annotated[float, Field(ge=0, le=4096)]
"""The side of the square: a pixel count or, below 1, a fraction of the image's shorter side."""


@augmentation("cutout")
def apply_cutout(images: Tensor, generator: Generator, *, size: CutoutSize = 0.5, after: Crop = "crop_flip") -> Tensor:
    """Cutout: sets a square to black. Its center is uniform over the image, so the border may clip it."""
    images = apply_crop(after, images, generator)
    count, height, width, channels = images.shape
    side = round(size * min(height, width) if size < 1 else size)

    def sample_outside_mask(length: int) -> Tensor:
        start = torch.randint(length, (count, 1), generator=generator, device=images.device) - side // 2
        offsets = torch.arange(length, device=images.device) - start
        return (offsets < 0) | (offsets >= side)

    kept_rows = sample_outside_mask(height)
    kept_columns = sample_outside_mask(width).repeat_interleave(channels, dim=1)
    return images * (kept_rows[:, :, None] | kept_columns[:, None, :]).view(images.shape)
