from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Generator, Tensor

from cilcore.learn.components.augmentations.crops import Crop, apply_crop
from cilcore.learn.parts import Mixed, augmentation

Alpha = Annotated[float, Field(gt=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]


@augmentation("mixup", mixes=True)
def apply_mixup(
    images: Tensor, generator: Generator, *, alpha: Alpha = 0.2, chance: Probability = 1.0, after: Crop = "crop_flip"
) -> Mixed:
    """Mixup: interpolates pairs of images and their labels, with one weight per batch from Beta(alpha, alpha)."""
    rng = _derive_numpy_rng(generator)
    mixup_lambda = rng.beta(alpha, alpha) if rng.random() < chance else 1.0
    return Mixed(
        apply_crop(after, images, generator), torch.tensor(mixup_lambda, dtype=torch.float32, device=images.device)
    )


@augmentation("cutmix", mixes=True)
def apply_cutmix(
    images: Tensor, generator: Generator, *, alpha: Alpha = 1.0, chance: Probability = 0.5, after: Crop = "crop_flip"
) -> Mixed:
    """CutMix: pastes a box from another image, and mixes the labels in proportion to the box's area."""
    rng = _derive_numpy_rng(generator)
    mask = torch.ones(images.shape[1:3], device=images.device)
    if rng.random() < chance:
        image_size = np.array(mask.shape)
        half_box_size = (image_size * np.sqrt(1 - rng.beta(alpha, alpha))).astype(int) // 2
        center = rng.integers(image_size)
        (top, left) = np.maximum(center - half_box_size, 0)
        (bottom, right) = center + half_box_size
        mask[top:bottom, left:right] = 0
    return Mixed(apply_crop(after, images, generator), mask)


def _derive_numpy_rng(generator: Generator) -> np.random.Generator:
    """Return a NumPy generator seeded from `generator`, since torch's beta distribution accepts no generator."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=generator.device)))
