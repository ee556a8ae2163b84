"""Stores a whole photo at a constant size: its centre square, and a row of bytes for the two margins beside it.

A row starts with three little-endian int32 values: the lengths in pixels of the leading and of the trailing margin,
and whether the photo is a portrait, whose margins are stored transposed. Then follow side x (2 * `margin`) x channels
pixels, of which the first `margin` columns precede the square. A longer margin is compressed into its columns, and
a shorter one fills those next to the square. A row of zeros describes a square image.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cilcore.spec.dataset_info import MARGIN_HEADER_BYTES

Pixels = NDArray[np.uint8]
_MAX_RESIZED_LENGTH = 4096


def split_photo(image: Image.Image, side: int, margin: int) -> bytes:
    """Return the centre square followed by the row of margins. The square equals torchvision's resize and crop."""
    is_portrait = image.height > image.width
    length = side * max(image.size) // min(image.size)
    leading = round((length - side) / 2)
    trailing = length - side - leading
    if length <= _MAX_RESIZED_LENGTH:  # Resizing only a range can round differently, but needs less memory.
        image = image.resize((side, length) if is_portrait else (length, side), Image.Resampling.BICUBIC)

    def resize_range(start: int, stop: int, column_count: int) -> Pixels:
        low, high = (position * max(image.size) / length for position in (start, stop))
        if is_portrait:
            resized = image.resize((side, column_count), Image.Resampling.BICUBIC, (0, low, image.width, high))
        else:
            resized = image.resize((column_count, side), Image.Resampling.BICUBIC, (low, 0, high, image.height))
        return np.atleast_3d(np.asarray(resized))

    def resize_margin(start: int, stop: int) -> Pixels:
        strip = resize_range(start, stop, min(margin, stop - start))
        return strip.swapaxes(0, 1) if is_portrait else strip

    # Unused columns repeat the photo's edge, so that a blur does not darken it.
    strips = resize_margin(0, leading or 1), resize_margin(length - (trailing or 1), length)
    columns = np.arange(margin)
    pixels = np.hstack(
        [strips[0].take(columns - margin + strips[0].shape[1], 1, mode="clip"), strips[1].take(columns, 1, mode="clip")]
    )
    header = np.array([leading, trailing, is_portrait], "<i4")
    return resize_range(leading, leading + side, side).tobytes() + header.tobytes() + pixels.tobytes()


def join_margins(square: Pixels, row: Pixels) -> Pixels:
    """Return the stored columns of a photo, in landscape orientation."""
    is_portrait = row[:MARGIN_HEADER_BYTES].view("<i4")[2]
    leading, trailing = np.hsplit(row[MARGIN_HEADER_BYTES:].reshape(len(square), -1, square.shape[2]), 2)
    return np.hstack([leading, square.swapaxes(0, 1) if is_portrait else square, trailing])


def replace_margins(row: Pixels, columns: Pixels) -> Pixels:
    """Return `row` with the margins of `columns`, a modified result of `join_margins`."""
    margin = (columns.shape[1] - len(columns)) // 2
    return np.concatenate([row[:MARGIN_HEADER_BYTES], np.hstack([columns[:, :margin], columns[:, -margin:]]).ravel()])
