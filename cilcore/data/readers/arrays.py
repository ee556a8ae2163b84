"""Builds samples from NumPy arrays of images and labels."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cilcore.data import limits, pixels
from cilcore.data.readers.tree import reject_corruption
from cilcore.data.samples import ImageReader, ProgressCallback, Samples, Shape
from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import Label


class NamedArray(NamedTuple):
    """An array with its name for error messages."""

    name: str
    values: NDArray[Any]


class ArraySplit(NamedTuple):
    images: NamedArray
    labels: NamedArray
    is_test: bool
    domains: NamedArray | None = None

    @classmethod
    def from_arrays(cls, name: str, images: NDArray[Any], labels: NDArray[Any]) -> ArraySplit:
        return cls(NamedArray(f"x_{name}", images), NamedArray(f"y_{name}", labels), name == "test")


class ArrayImageReader(ImageReader):
    """An `ImageReader` over the concatenation of several arrays."""

    def __init__(self, arrays: Sequence[NamedArray], bits: int | None = None) -> None:
        channels_last_arrays = [_to_channels_last(array) for array in arrays]
        uint16_maxima = [int(values[..., :3].max()) for values in channels_last_arrays if values.dtype.name == "uint16"]
        self.bits = (bits or pixels.infer_bit_depth(max(uint16_maxima))) if uint16_maxima else None
        self._arrays = [
            (values, pixels.infer_scale(*array, self.bits))
            for values, array in zip(channels_last_arrays, arrays, strict=True)
        ]

    def count_shapes(self, progress: ProgressCallback | None = None) -> Counter[Shape]:
        shapes: Counter[Shape] = Counter()
        for values, _ in self._arrays:
            count, height, width, channels = values.shape
            shapes[height, width, min(channels, 3)] += count
        return shapes

    def get_shape(self, index: int) -> Shape:
        height, width, channels = self._get_image(index)[0].shape
        return height, width, min(channels, 3)

    def get_read_task(self, index: int, shape: Shape, margin: int) -> Callable[[], bytes]:
        image, scale = self._get_image(index)
        if self.bits and image.dtype.name == "uint16" and image.shape[2] == 4:
            return partial(_fit_array, pixels.scale_rgba(image, self.bits), shape, margin)
        return partial(_fit_array, pixels.to_uint8(image, scale), shape, margin)

    def _get_image(self, index: int) -> tuple[NDArray[Any], float]:
        for values, scale in self._arrays:
            if index < len(values):
                return values[index], scale
            index -= len(values)
        raise IndexError(index)


def build_array_samples(
    splits: Sequence[ArraySplit], class_names: NamedArray | None = None, bits: int | None = None
) -> Samples:
    return build_split_samples(ArrayImageReader([split.images for split in splits], bits), splits, class_names)


def build_split_samples(
    images: ImageReader, splits: Sequence[ArraySplit], class_names: NamedArray | None = None
) -> Samples:
    labels = [label for split in splits for label in _parse_labels(split.labels, split.images)]
    if len({type(label) for label in labels}) > 1:
        raise InvalidInput(splits[-1].labels.name, "one split's labels are numbers and the other's are text")
    is_test = [split.is_test for split in splits for _ in range(len(split.images.values))]
    names = _map_class_names(class_names, sorted(set(labels))) if class_names else {}
    domains = [str(domain) for s in splits if s.domains for domain in _parse_labels(s.domains, s.images)]
    return Samples(images, labels, is_test, names, domains=domains or None)


def _fit_array(image: NDArray[np.uint8], shape: Shape, margin: int) -> bytes:
    if image.shape == shape and not margin:
        return image.tobytes()
    return pixels.fit_image(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), shape, margin)


def _to_channels_last(array: NamedArray) -> NDArray[Any]:
    name, values = array
    if values.size == 0:
        raise InvalidInput(name, "has no images")
    if values.ndim == 3:
        values = values[..., None]
    # Four channels are tried last, so that 3 x 4 x 4 is read as a small color image.
    axes = [axis for counts in ((1, 3), (4,)) for axis in (3, 1) if values.ndim == 4 and values.shape[axis] in counts]
    if not axes:
        raise InvalidInput(
            name, f"has shape {values.shape}; expected N x H x W, N x H x W x C or N x C x H x W with C of 1, 3 or 4"
        )
    values = np.moveaxis(values, axes[0], 3)
    limits.check_entries(len(values))
    limits.check_pixels(name, values.shape[1], values.shape[2])
    return values


def _parse_labels(array: NamedArray, images: NamedArray) -> Sequence[Label]:
    name, values = array
    count = len(images.values)
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "biuf" and len(values) == count:
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise InvalidInput(name, f"has shape {values.shape} and is not one-hot; each image needs exactly one class")
        values = values.argmax(axis=1)
    if values.shape not in ((count,), (count, 1)):
        raise InvalidInput(
            name, f"has shape {values.shape}; expected one label for each of the {count:,} in {images.name}"
        )
    values = values.reshape(count)
    if values.dtype.kind in "SU":
        return _decode_strings(NamedArray(name, values))
    if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values == np.floor(values))).all():
        raise InvalidInput(name, "labels must be integers or strings")
    return [int(value) for value in values.tolist()]


def _decode_strings(array: NamedArray) -> list[str]:
    name, values = array
    with reject_corruption(name, "is not UTF-8 text"):
        texts = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    if (texts == "").any():
        raise InvalidInput(name, f"entry {int(np.argmax(texts == ''))} is empty")
    return [unicodedata.normalize("NFC", text) for text in texts.ravel().tolist()]


def _map_class_names(array: NamedArray, labels: Sequence[Label]) -> dict[Label, str]:
    limits.check_entries(array.values.size)
    names = _decode_strings(array)
    if len(names) == len(labels):
        # Text labels may be listed again as the names, in any order.
        return {} if set(names) == set(labels) else dict(zip(labels, names, strict=True))
    names_by_index: dict[Label, str] = dict(enumerate(names))
    if not names_by_index.keys() >= set(labels):
        raise InvalidInput(array.name, f"has {len(names):,} names for {len(labels):,} classes")
    return names_by_index
