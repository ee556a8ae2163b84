"""torchvision's RandomResizedCrop and horizontal flip, for whole batches, with constant shapes and no host reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cilcore.spec.dataset_info import MARGIN_HEADER_BYTES

AREA_RANGE = (0.08, 1.0)
MAX_ASPECT = 4 / 3
MAX_ATTEMPTS = 10


class Boxes(NamedTuple):
    """One crop for each of N images. `starts` and `lengths` are in pixels, of shape (N, 2), rows before columns."""

    starts: Tensor
    lengths: Tensor
    is_flipped: Tensor


def sample_boxes(sizes: Tensor, scale: Sequence[float], generator: Generator, has_central_fallback: bool) -> Boxes:
    """Draw a box in each image of `sizes` (N x 2). If no attempt fits, it is the central box or else the image."""

    def sample_uniform(low: float, high: float, column_count: int) -> Tensor:
        return sizes.new_empty(len(sizes), column_count).uniform_(low, high, generator=generator)

    area = sizes.prod(1, keepdim=True) * sample_uniform(min(scale), max(scale), MAX_ATTEMPTS)
    aspect = sample_uniform(math.log(1 / MAX_ASPECT), math.log(MAX_ASPECT), MAX_ATTEMPTS).exp()
    attempts = torch.stack([area / aspect, area * aspect], dim=2).sqrt().round()
    fits = ((attempts >= 1) & (attempts <= sizes[:, None])).all(2)
    has_fit = fits.any(1, keepdim=True)
    first_fit = attempts.gather(1, fits.byte().argmax(1).view(-1, 1, 1).expand(-1, 1, 2))[:, 0]
    fallback = torch.minimum(sizes, (sizes.flip(1) * MAX_ASPECT).round()) if has_central_fallback else sizes
    lengths = torch.where(has_fit, first_fit, fallback)
    draws = torch.cat([sample_uniform(0, 1, 1), sample_uniform(0, 1, 1)], dim=1)
    starts = torch.where(has_fit, draws * (sizes - lengths + 1), (sizes - lengths) / 2).floor()
    return Boxes(starts, lengths, sample_uniform(0, 1, 1) < 0.5)


@dataclass(frozen=True)
class ResizedCropper:
    """Crops images of shape (N, height, width, channels), with their margins if any, and resamples them once.

    Attributes:
        size: The height and width of the output. It must be square if there are margins.
        scale: The bounds of a crop's fraction of the image area.
        padding: Black pixels that are added to each side before the crop.
    """

    size: tuple[int, int]
    scale: Sequence[float] = AREA_RANGE
    padding: int = 0

    def __call__(self, images: Tensor, margins: Tensor | None, generator: Generator) -> Tensor:
        """Return float pixels from 0 to 255. `margins` has the rows that `cilcore.data.margins` describes."""
        sizes = get_image_sizes(images, margins) + 2 * self.padding
        return self.resample_boxes(images, margins, sample_boxes(sizes, self.scale, generator, True))

    def resample_boxes(self, images: Tensor, margins: Tensor | None, boxes: Boxes) -> Tensor:
        count, height, width, channels = images.shape
        starts, lengths, is_flipped = boxes
        row_widths = starts.new_ones(count, height)
        column_widths = starts.new_ones(count, width)
        flips = torch.cat([torch.zeros_like(is_flipped), is_flipped], dim=1)
        if margins is not None:  # Transpose the portraits, so that all margins are on the left and the right.
            margin_lengths, is_portrait = _read_headers(margins)
            starts, lengths, flips = (torch.where(is_portrait, pair.flip(1), pair) for pair in (starts, lengths, flips))
            leading, trailing = margins[:, MARGIN_HEADER_BYTES:].view(count, height, -1, channels).chunk(2, dim=2)
            images = torch.cat([leading, _transpose_selected(images, is_portrait), trailing], dim=2)
            used_counts = margin_lengths.clamp(1, leading.shape[2])[..., None]
            is_used = torch.arange(leading.shape[2], device=images.device) < used_counts
            widths = is_used * margin_lengths[..., None] / used_counts
            column_widths = torch.cat([widths[:, 0].flip(1), column_widths, widths[:, 1]], dim=1)
        row_filter, column_filter = (
            _build_filter(widths, starts[:, axis], lengths[:, axis], flips[:, axis], self.size[axis], self.padding)
            for axis, widths in enumerate((row_widths, column_widths))
        )
        rows = row_filter @ images.flatten(2).float()
        planes = rows.view(count, self.size[0], -1, channels).transpose(2, 3).flatten(1, 2) @ column_filter.mT
        crops = planes.view(count, self.size[0], channels, -1).transpose(2, 3)
        return (crops if margins is None else _transpose_selected(crops, is_portrait)).contiguous()


def get_image_sizes(images: Tensor, margins: Tensor | None) -> Tensor:
    """Return the height and width of each image with its margins, as floats of shape (N, 2)."""
    sizes = torch.stack(
        [torch.full((len(images),), float(side), device=images.device) for side in images.shape[1:3]], 1
    )
    if margins is None:
        return sizes
    margin_lengths, is_portrait = _read_headers(margins)
    return sizes + margin_lengths.sum(1, keepdim=True) * torch.cat([is_portrait, ~is_portrait], dim=1)


def _read_headers(margins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lengths of the margins (N x 2), and whether each photo is a portrait (N x 1)."""
    headers = margins[:, :MARGIN_HEADER_BYTES].flatten().view(torch.int32).view(-1, 3)
    return headers[:, :2].float(), headers[:, 2:] != 0


def _transpose_selected(images: Tensor, is_selected: Tensor) -> Tensor:
    return torch.where(is_selected.view(-1, 1, 1, 1), images.transpose(1, 2), images)


def _build_filter(widths: Tensor, starts: Tensor, lengths: Tensor, flips: Tensor, size: int, padding: int) -> Tensor:
    """Return Pillow's antialiased bilinear resize of one axis of each box, as weights of shape (N, `size`, M).

    `widths` (N x M) is the extent in pixels of each stored row or column, which is 0 for an unused one.
    """
    starts, lengths = starts.view(-1, 1, 1), lengths.view(-1, 1, 1)
    widths = F.pad(widths, (padding, padding), value=1)[:, None]
    offsets = widths.cumsum(2) - widths / 2 - starts
    is_in_box = (offsets + widths / 2 > 0) & (offsets - widths / 2 < lengths)
    fractions = (torch.arange(size, device=widths.device)[:, None] + 0.5) / size
    centers = torch.where(flips.view(-1, 1, 1), fractions.flip(0), fractions) * lengths
    supports = torch.maximum(lengths / size, widths)
    weights = (offsets - centers).abs_().neg_().add_(supports).clamp_(min=0).mul_(is_in_box * widths / supports**2)
    return weights.div_(weights.sum(2, keepdim=True))[..., padding : widths.shape[2] - padding]
