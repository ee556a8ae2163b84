from collections.abc import Callable
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Generator, Tensor

from cilcore.learn.data.resized_crop import AREA_RANGE, ResizedCropper, get_image_sizes, sample_boxes
from cilcore.learn.parts import augmentation
from cilcore.spec.fields import omit_from_key_if

PADDING = 4

AreaFraction = Annotated[float, Field(gt=0, le=1)]
AreaRange = Annotated[tuple[AreaFraction, AreaFraction], omit_from_key_if(list(AREA_RANGE))]
"""The two bounds of a crop's fraction of the image area, in either order."""
Padding = Annotated[int, Field(ge=0, le=256), omit_from_key_if(0)]
"""The number of black pixels that are added to each side before the crop."""
Fused = Annotated[bool, omit_from_key_if(False)]
"""Whether the crop is resized directly to the network's input size, as that of a whole photo always is."""


@augmentation("none", part_of_engine=True)
def skip_augmentation(images: Tensor, generator: Generator) -> Tensor:
    """No augmentation."""
    return images


@augmentation("crop")
def crop_images(images: Tensor, generator: Generator) -> Tensor:
    """Pads by 4 pixels and crops at random, without flipping. For images such as digits."""
    return _pad_and_crop(images, generator, flip_choices=1)


@augmentation("crop_flip", part_of_engine=True)
def crop_and_flip(images: Tensor, generator: Generator) -> Tensor:
    """Pads by 4 pixels, crops at random, and flips horizontally with probability 0.5."""
    return _pad_and_crop(images, generator, flip_choices=2)


def _pad_and_crop(images: Tensor, generator: Generator, flip_choices: int) -> Tensor:
    count, height, width, _ = images.shape
    padded = F.pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))
    is_flipped, top, left = (
        torch.randint(choices, (count,), generator=generator, device=images.device)
        for choices in (flip_choices, 2 * PADDING + 1, 2 * PADDING + 1)
    )
    rows = top[:, None] + torch.arange(height, device=images.device)
    columns = torch.arange(width, device=images.device)
    columns = left[:, None] + torch.where(is_flipped[:, None] == 1, columns.flip(0), columns)
    image_indices = torch.arange(count, device=images.device)[:, None, None]
    pixel_indices = (image_indices * padded.shape[1] + rows[:, :, None]) * padded.shape[2] + columns[:, None, :]
    return padded.flatten(0, 2).index_select(0, pixel_indices.flatten()).view(images.shape)


@augmentation("resized_crop_flip", part_of_engine=True)
def resize_crop_and_flip(
    images: Tensor, generator: Generator, *, scale: AreaRange = AREA_RANGE, padding: Padding = 0, fused: Fused = False
) -> Tensor:
    """Resizes a random crop to the image size, and flips horizontally with probability 0.5."""
    # `Preprocessing` runs its own `ResizedCropper` instead if the crop is `fused` or the dataset has margins.
    _, height, width, _ = images.shape
    if padding:
        return ResizedCropper((height, width), scale, padding)(images, None, generator)
    boxes = sample_boxes(get_image_sizes(images, None), scale, generator, has_central_fallback=False)

    def compute_grid_coordinates(axis: int, side: int) -> Tensor:
        length = boxes.lengths[:, axis, None]
        centers = (torch.arange(side, device=images.device) + 0.5) * length / side
        return 2 * (boxes.starts[:, axis, None] + torch.minimum(centers.clamp(min=0.5), length - 0.5)) / side - 1

    ys = compute_grid_coordinates(0, height)
    xs = compute_grid_coordinates(1, width)
    xs = torch.where(boxes.is_flipped, xs.flip(1), xs)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
    planes = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    return planes.permute(0, 2, 3, 1).contiguous()


class ResizedCrop(BaseModel, extra="forbid"):
    kind: Literal["resized_crop_flip"]
    scale: AreaRange = AREA_RANGE
    padding: Padding = 0
    fused: Fused = False


Crop = Literal["none", "crop", "crop_flip", "resized_crop_flip"] | ResizedCrop
"""The augmentations that another augmentation's `after` option can apply first."""
CROPS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "none": skip_augmentation,
    "crop": crop_images,
    "crop_flip": crop_and_flip,
    "resized_crop_flip": resize_crop_and_flip,
}


def apply_crop(crop: Crop, images: Tensor, generator: Generator) -> Tensor:
    if isinstance(crop, ResizedCrop):
        return resize_crop_and_flip(images, generator, scale=crop.scale, padding=crop.padding)
    return CROPS[crop](images, generator)
