import functools
from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor

from cilcore.learn.components.augmentations.crops import Crop, apply_crop
from cilcore.learn.parts import augmentation

Strength = Annotated[float, Field(ge=0, le=1)]
LUMA = (0.2989, 0.587, 0.114)


@augmentation("colour_jitter")
def apply_color_jitter(
    images: Tensor,
    generator: Generator,
    *,
    brightness: Strength = 0.4,
    contrast: Strength = 0.4,
    saturation: Strength = 0.4,
    after: Crop = "crop_flip",
) -> Tensor:
    """Scales each image's brightness, contrast and saturation, in that order, by random factors around 1."""
    images = apply_crop(after, images, generator).float()

    def interpolate_from(neutral: Tensor, strength: float) -> Tensor:
        factor = images.new_empty(len(images), 1, 1, 1).uniform_(1 - strength, 1 + strength, generator=generator)
        return (neutral + factor * (images - neutral)).clamp_(0, 255)

    images = interpolate_from(images.new_zeros(()), brightness)
    images = interpolate_from(convert_to_grayscale(images).mean((1, 2), keepdim=True), contrast)
    return interpolate_from(convert_to_grayscale(images), saturation)


def convert_to_grayscale(images: Tensor) -> Tensor:
    return images if images.shape[3] == 1 else (images @ _get_luma(images.device))[..., None]


@functools.cache
def _get_luma(device: torch.device) -> Tensor:
    """Cached, because copying a constant to a GPU synchronizes with the host."""
    return torch.tensor(LUMA, device=device)
