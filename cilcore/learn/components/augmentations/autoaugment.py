"""AutoAugment on a batch. Each operation takes uint8 images and one signed level from -1 to 1 for each image."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cilcore.learn.components.augmentations.colour import convert_to_grayscale
from cilcore.learn.components.augmentations.crops import Crop, apply_crop
from cilcore.learn.components.augmentations.cutout import CutoutSize, apply_cutout
from cilcore.learn.parts import augmentation

MAX_MAGNITUDE_INDEX = 9
MAX_SHEAR = 0.3
MAX_TRANSLATION = 150 / 331  # As a fraction of the side.
MAX_ROTATION = math.radians(30)
MAX_ENHANCEMENT = 0.9
FILL_VALUE = 128


@augmentation("autoaugment")
def apply_autoaugment(
    images: Tensor, generator: Generator, *, cutout: CutoutSize = 0, after: Crop = "crop_flip"
) -> Tensor:
    """AutoAugment: applies a random sub-policy of CIFAR-10's policy to each image, then Cutout of size `cutout`."""
    images = apply_crop(after, images, generator)
    images = images.round().byte() if images.is_floating_point() else images
    policy = _load_policy(images.device)
    choices = torch.randint(policy[0][1].shape[1], (len(images),), generator=generator, device=images.device)
    for names, table in policy:
        name_indices, probabilities, levels = table[:, choices]
        apply_draws, sign_draws = torch.rand(2, len(images), generator=generator, device=images.device)
        levels = torch.where(sign_draws < 0.5, -levels, levels).view(-1, 1, 1, 1)
        for index, name in enumerate(names):
            is_selected = (name_indices == index) & (apply_draws < probabilities)
            images = _apply_to_selected(OPERATIONS[name], images, levels, is_selected)
    return apply_cutout(images, generator, size=cutout, after="none") if cutout else images


@functools.cache
def _load_policy(device: torch.device) -> list[tuple[list[str], Tensor]]:
    """Return, for each of the two steps, its operation names and a (name index, probability, level) x 25 table."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy  # Imported lazily, because it takes a second.

    policy = []
    for steps in zip(*AutoAugment(AutoAugmentPolicy.CIFAR10).policies, strict=True):
        names = sorted({name for name, _, _ in steps})
        rows = [(names.index(name), chance, (index or 0) / MAX_MAGNITUDE_INDEX) for name, chance, index in steps]
        policy.append((names, torch.tensor(rows, device=device).T))
    return policy


def _apply_to_selected(
    operation: Callable[[Tensor, Tensor], Tensor], images: Tensor, levels: Tensor, is_selected: Tensor
) -> Tensor:
    if not images.is_cpu:  # Indexing by a mask would synchronize with the host.
        return torch.where(is_selected.view(-1, 1, 1, 1), operation(images, levels), images)
    rows = is_selected.nonzero()[:, 0]
    return images.index_copy(0, rows, operation(images[rows], levels[rows])) if len(rows) else images


def _build_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the y and the x of the pixel centers, which broadcast to (N, height, width, 1)."""
    ys, xs = (torch.arange(side, device=images.device) + 0.5 for side in images.shape[1:3])
    return ys.view(1, -1, 1, 1), xs.view(1, 1, -1, 1)


def _sample_nearest(images: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Return the pixels at the coordinates `ys` and `xs`, and `FILL_VALUE` outside the image."""
    count, height, width, _ = images.shape
    padded = F.pad(images, (0, 0, 1, 1, 1, 1), value=FILL_VALUE)
    rows = (ys + 1).clamp(0, height + 1).long()
    columns = (xs + 1).clamp(0, width + 1).long()
    image_indices = torch.arange(count, device=images.device).view(-1, 1, 1, 1)
    pixel_indices = (image_indices * (height + 2) + rows) * (width + 2) + columns
    return padded.flatten(0, 2).index_select(0, pixel_indices.flatten()).view(images.shape)


def _shear_vertically(images: Tensor, levels: Tensor) -> Tensor:
    ys, xs = _build_coordinates(images)
    return _sample_nearest(images, ys + MAX_SHEAR * levels * xs, xs)


def _translate_images(images: Tensor, levels: Tensor, axis: int) -> Tensor:
    ys, xs = _build_coordinates(images)
    shift = (MAX_TRANSLATION * images.shape[axis] * levels).trunc()
    return _sample_nearest(images, ys - shift, xs) if axis == 1 else _sample_nearest(images, ys, xs - shift)


def _rotate_images(images: Tensor, levels: Tensor) -> Tensor:
    ys, xs = _build_coordinates(images)
    center_y, center_x = (side / 2 for side in images.shape[1:3])
    sine = (MAX_ROTATION * levels).sin()
    cosine = (MAX_ROTATION * levels).cos()
    source_ys = center_y + cosine * (ys - center_y) + sine * (xs - center_x)
    source_xs = center_x + cosine * (xs - center_x) - sine * (ys - center_y)
    return _sample_nearest(images, source_ys, source_xs)


def _enhance_images(images: Tensor, levels: Tensor, build_neutral: Callable[[Tensor], Tensor]) -> Tensor:
    """Interpolate or extrapolate from a neutral version of the images, as Pillow's `ImageEnhance` does."""
    pixels = images.float()
    return build_neutral(pixels).lerp(pixels, 1 + MAX_ENHANCEMENT * levels).clamp_(0, 255).byte()


def _compute_mean_luma(pixels: Tensor) -> Tensor:
    return convert_to_grayscale(pixels).mean((1, 2), keepdim=True)


def _smooth_interior(pixels: Tensor) -> Tensor:
    """Apply Pillow's 3x3 `SMOOTH` filter, whose center has weight 5. It leaves the border unchanged."""
    row_sums = pixels[:, :-2] + pixels[:, 1:-1] + pixels[:, 2:]
    box_sums = row_sums[:, :, :-2] + row_sums[:, :, 1:-1] + row_sums[:, :, 2:]
    smoothed = pixels.clone()
    smoothed[:, 1:-1, 1:-1].mul_(4).add_(box_sums).div_(13).round_()
    return smoothed


def _posterize_images(images: Tensor, levels: Tensor) -> Tensor:
    dropped_bits = (4 * levels.abs()).round().byte()
    return images >> dropped_bits << dropped_bits


def _solarize_images(images: Tensor, levels: Tensor) -> Tensor:
    thresholds = (255 * (1 - levels.abs()) - 1e-3).ceil().byte()  # The offset absorbs the level's rounding error.
    return torch.where(images >= thresholds, ~images, images)


def _apply_torchvision(images: Tensor, levels: Tensor, name: str) -> Tensor:
    """Apply an operation without a level, which torchvision computes separately for each image of a batch."""
    from torchvision.transforms.v2 import functional

    return getattr(functional, name)(images.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)


OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ShearY": _shear_vertically,
    "TranslateY": functools.partial(_translate_images, axis=1),
    "TranslateX": functools.partial(_translate_images, axis=2),
    "Rotate": _rotate_images,
    "Brightness": functools.partial(_enhance_images, build_neutral=torch.zeros_like),
    "Color": functools.partial(_enhance_images, build_neutral=convert_to_grayscale),
    "Contrast": functools.partial(_enhance_images, build_neutral=_compute_mean_luma),
    "Sharpness": functools.partial(_enhance_images, build_neutral=_smooth_interior),
    "Posterize": _posterize_images,
    "Solarize": _solarize_images,
    "AutoContrast": functools.partial(_apply_torchvision, name="autocontrast"),
    "Equalize": functools.partial(_apply_torchvision, name="equalize"),
    "Invert": lambda images, levels: ~images,
}
