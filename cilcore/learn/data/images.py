"""Image sets, and the pipeline from indices to network input: gather, add noise, augment, normalize."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cilcore.learn.data.prefetch import prefetch_rows
from cilcore.learn.data.resized_crop import ResizedCropper
from cilcore.spec.dataset_info import MARGIN_HEADER_BYTES
from cilcore.spec.network_sizes import Shape

# Pixel values per preprocessing chunk: fits the CPU cache, or amortizes the GPU's kernel launches.
CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**25}


class Mixed(NamedTuple):
    """The result of an augmentation registered with `mixes=True`.

    Training blends each image, and its label, with the preceding image of the batch (`images.roll(1, 0)`).

    Attributes:
        images: The images before blending, of shape (N, height, width, channels), with values from 0 to 255.
        kept: The weight of each image in its blend, of shape (height, width) or a scalar.
    """

    images: Tensor
    kept: Tensor


class SampleIndex(NamedTuple):
    """Indices into an `ImageSource`, with labels (indices in the class order) and optional stored logits."""

    indices: Tensor
    labels: Tensor
    logits: Tensor | None = None

    def __add__(self, other: SampleIndex) -> SampleIndex:  # type: ignore[override]
        indices = torch.cat([self.indices, other.indices])
        labels = torch.cat([self.labels, other.labels])
        if (template := other.logits if self.logits is None else self.logits) is None:
            return SampleIndex(indices, labels)
        blocks = [
            template.new_zeros(samples.size, template.shape[1]) if samples.logits is None else samples.logits
            for samples in (self, other)
        ]
        return SampleIndex(indices, labels, torch.cat(blocks))

    def take(self, rows: Tensor | slice) -> SampleIndex:
        return SampleIndex(self.indices[rows], self.labels[rows], None if self.logits is None else self.logits[rows])

    @property
    def size(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class ImageSource:
    """Stored pixels and their preprocessing. If `scale` is None, rows are returned unchanged."""

    pixels: Tensor
    scale: Tensor | None = None
    shift: Tensor | float = 0.0
    dtype: torch.dtype = torch.float32
    augment: Callable[[Tensor, Generator], Tensor | Mixed] | None = None
    mixes: bool = False
    """Whether `augment` returns `Mixed`."""
    noise_sd: Tensor | None = None
    """Per-image standard deviation of noise that is redrawn on every read, or None."""
    sample_ids: Tensor | None = None
    """The index of each row among the dataset's training images, or -1 if generated. None if it is the row index."""

    cropper: ResizedCropper | None = None
    """The first step of the augmentation, if it reads `margins` or changes the size of the images."""
    margins: Tensor | None = None
    """For each row, the part of the photo outside `pixels`. Only `cropper` reads it."""

    def get_sample_ids(self, indices: Tensor) -> Tensor:
        return indices if self.sample_ids is None else self.sample_ids[indices]

    @property
    def shape(self) -> Shape:
        return self.pixels.shape[1], self.pixels.shape[2], self.pixels.shape[3]

    def get_chunk_size(self, device: torch.device, multiple: int = 8) -> int:
        """Return the number of images to preprocess at once, as a multiple of `multiple`."""
        output_values = math.prod(self.cropper.size) * self.shape[2] if self.cropper else 0
        return multiple * max(1, CHUNK_VALUES[device.type] // (multiple * max(self.pixels[0].numel(), output_values)))

    def gather_pixels(self, indices: Tensor) -> Tensor:
        return _gather_rows(self.pixels, indices)

    def gather_margins(self, indices: Tensor) -> Tensor | None:
        return None if self.margins is None else _gather_rows(self.margins, indices)

    def read(self, indices: Tensor, rng: Generator) -> tuple[Tensor, Tensor | None]:
        """Return a channels-last N x C x H x W batch, and `Mixed.kept` if the augmentation mixes images."""
        return self._preprocess(indices, rng, self.gather_pixels(indices), self.gather_margins(indices))

    def read_chunks(self, indices: Tensor, chunk_size: int, rng: Generator) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield `read` of each chunk of `indices`. Arrays that are not on the GPU are read ahead of it."""
        arrays = {"images": self.pixels, "margins": self.margins}
        host_arrays = {name: array for name, array in arrays.items() if array is not None and not array.is_cuda}
        chunks = indices.split(chunk_size)
        if not (indices.is_cuda and host_arrays and self.scale is not None):
            yield from (self.read(chunk, rng) for chunk in chunks)
            return
        with closing(prefetch_rows(list(host_arrays.values()), indices, chunk_size)) as prefetched:
            for chunk, host_rows in zip(chunks, prefetched, strict=True):
                rows = dict(zip(host_arrays, host_rows, strict=True))
                images = rows["images"] if "images" in rows else self.gather_pixels(chunk)
                margins = rows["margins"] if "margins" in rows else self.gather_margins(chunk)
                yield self._preprocess(chunk, rng, images, margins)

    def _preprocess(
        self, indices: Tensor, rng: Generator, images: Tensor, margins: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        mix_weights = None
        if self.scale is None:
            return images, None
        if self.noise_sd is not None:
            images = add_gaussian_noise(images, self.noise_sd[indices], rng)
            if margins is not None:  # It is a copy of the stored rows.
                strips = margins[:, MARGIN_HEADER_BYTES:]
                strips.copy_(add_gaussian_noise(strips[:, None, None], self.noise_sd[indices], rng).flatten(1))
        if self.cropper:
            images = self.cropper(images, margins, rng)
        if self.augment:
            augmented = self.augment(images, rng)
            images, mix_weights = augmented if isinstance(augmented, Mixed) else (augmented, None)
        scale, shift = self.scale, self.shift
        if self.cropper and self.cropper.size != self.shape[:2]:  # Their rows are equal, one for each stored column.
            scale, shift = (torch.as_tensor(rows)[:1].repeat(images.shape[2], 1) for rows in (scale, shift))
        return images.float().mul_(scale).add_(shift).to(self.dtype).permute(0, 3, 1, 2), mix_weights


@dataclass(frozen=True)
class ImageSet:
    """Labeled images for training or inference."""

    source: ImageSource
    samples: SampleIndex

    @classmethod
    def of(cls, inputs: Tensor, labels: Tensor) -> ImageSet:
        """Wrap tensors that bypass preprocessing, such as sampled features.

        Args:
            inputs: One row per sample, passed to the loss unchanged.
            labels: Class index of each row, on the training device.

        Returns:
            An image set over all rows.
        """
        return cls(ImageSource(inputs), SampleIndex(torch.arange(len(labels), device=labels.device), labels))

    def __len__(self) -> int:
        return self.samples.size

    @property
    def labels(self) -> Tensor:
        """The index of each image's class in the class order."""
        return self.samples.labels

    def take(self, rows: Tensor | slice) -> ImageSet:
        """Select a subset without copying pixels.

        Args:
            rows: Indices, boolean mask or slice, relative to this set.

        Returns:
            An image set with the same preprocessing.
        """
        return ImageSet(self.source, self.samples.take(rows))

    def without_augmentation(self) -> ImageSet:
        """Return the same images without augmentation. Noise is still applied."""
        return ImageSet(replace(self.source, augment=None, mixes=False, cropper=None, margins=None), self.samples)

    def with_view(self, view: Callable[[Tensor], Tensor]) -> ImageSet:
        """Return the same images with the deterministic transform `view` as their augmentation."""
        return ImageSet(
            replace(self.without_augmentation().source, augment=lambda pixels, _: view(pixels)), self.samples
        )

    def with_generated(self, pixels: Tensor, labels: Tensor) -> ImageSet:
        """Return a copy with the generated `pixels` and `labels` appended. They receive no additional noise."""
        source = self.source
        indices = self.samples.indices
        noise_sd = None if source.noise_sd is None else F.pad(source.noise_sd[indices], (0, len(labels)))
        sample_ids = F.pad(source.get_sample_ids(indices), (0, len(labels)), value=-1)
        pixels = torch.cat([source.gather_pixels(indices), pixels])
        if (margins := source.gather_margins(indices)) is not None:
            margins = F.pad(margins, (0, 0, 0, len(labels)))
        source = replace(source, pixels=pixels, margins=margins, noise_sd=noise_sd, sample_ids=sample_ids)
        rows = torch.arange(len(source.pixels), device=labels.device)
        return ImageSet(source, SampleIndex(rows, torch.cat([self.labels, labels])))


def _gather_rows(array: Tensor, indices: Tensor) -> Tensor:
    return array.index_select(0, indices.to(array.device)).to(indices.device)


def add_gaussian_noise(images: Tensor, sd: Tensor, rng: Generator) -> Tensor:
    """Add noise with per-image standard deviation `sd` (on a scale of 0 to 1), then clip and floor."""
    noise = torch.randn(images.shape, generator=rng, device=images.device)
    return noise.mul_(255 * sd.view(-1, 1, 1, 1)).add_(images).clamp_(0, 255).to(torch.uint8)
