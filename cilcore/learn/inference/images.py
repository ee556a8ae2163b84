"""Decode a model's input images to its training shape, with the same conversion that datasets use."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cilcore.data import pixels
from cilcore.data.readers.arrays import ArrayImageReader, NamedArray
from cilcore.data.readers.encoded_images import EncodedImage, EncodedImageReader
from cilcore.data.readers.tree import iter_file_chunks
from cilcore.errors import InvalidInput
from cilcore.results.model_file import ModelCard

ImageInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Images = ImageInput | Iterable[ImageInput]
"""Paths, encoded bytes, PIL images or arrays, of any size: one image, an iterable of images or a batch array."""


def get_bit_depth(card: ModelCard) -> int:
    """Return the bit depth of the training images. It is not inferred from the inputs, which may all be dark."""
    return card.bits or 16


class InputImages:
    def __init__(self, images: Images, card: ModelCard) -> None:
        self._shape = card.shape
        self._margin = card.margin
        self._bits = get_bit_depth(card)
        self._items: Sequence[Any] | np.ndarray
        if hasattr(images, "__array__") and (array := np.asarray(images)).dtype.kind not in "OSU":
            # A 3-D array is one image if its first or last axis can be the channels, otherwise a grayscale batch.
            is_grayscale_batch = array.ndim == 3 and (
                (*array.shape[1:], 1) == card.shape or not {1, 3, 4} & {array.shape[0], array.shape[2]}
            )
            self._items = array if array.ndim > 3 or is_grayscale_batch or not array.size else [array]
        elif isinstance(images, str | bytes | bytearray) or not isinstance(images, Iterable):
            self._items = [images]
        else:
            self._items = list(images)

    def __len__(self) -> int:
        return len(self._items)

    def read_batch(self, indices: Sequence[int], errors: dict[int, InvalidInput] | None = None) -> np.ndarray:
        """Decode the images at `indices`. If `errors` is given, an unreadable image is recorded there and is all
        zeros.
        """
        batch = np.zeros((len(indices), *self._shape), np.uint8)
        for row, index in zip(batch, indices, strict=True):
            try:
                content = self._decode_image(self._items[index], f"image {index}")
                row[:] = np.frombuffer(content, np.uint8, row.size).reshape(self._shape)
            except InvalidInput as error:
                if errors is None:
                    raise
                errors[index] = error
        return batch

    def _decode_image(self, image: Any, name: str) -> bytes:
        match image:
            case str() | os.PathLike():
                encoded_image = EncodedImage(str(image), lambda: b"".join(iter_file_chunks(Path(image))))
            case bytes() | bytearray():
                encoded_image = EncodedImage(name, partial(bytes, image))
            case Image.Image() if image.mode[0] in "IF":  # Pillow's own conversion would clip its values.
                values = np.asarray(ImageOps.exif_transpose(image))
                return self._decode_image(values.astype(np.uint16) if image.mode.startswith("I;16") else values, name)
            case Image.Image():
                return pixels.fit_image(ImageOps.exif_transpose(image), self._shape, self._margin)
            case _ if hasattr(image, "__array__"):
                reader = ArrayImageReader([NamedArray(name, np.asarray(image)[None])], self._bits)
                return reader.read(0, self._shape, self._margin)
            case _:
                raise InvalidInput(name, f"must be a path, bytes, a PIL image or an array, not {type(image).__name__}")
        return EncodedImageReader([encoded_image], self._bits).read(0, self._shape, self._margin)
