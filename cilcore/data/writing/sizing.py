"""Selects the common shape of a dataset's stored images."""

import math
from collections import Counter
from statistics import median_low

from cilcore.data import limits
from cilcore.data.samples import ImageReader, ProgressCallback, Shape

MAX_UNRESIZED_SIDE = 256
MAX_SQUARE_SIDE = 224
MAX_PHOTO_SIDE = 256
MARGIN_FRACTION = 1 / 4  # Of the side. The margins of a photo up to 3:2 are not compressed.
CENTRE_CROP_NOTE = "(shorter side, centre crop)"


def choose_shape(
    images: ImageReader, size: int | None, progress: ProgressCallback | None = None
) -> tuple[Shape, int, list[str]]:
    """Return the stored shape, the column count of each margin, and notes on any resizing or bit depth conversion."""
    shapes = images.count_shapes(progress)
    notes = []
    if images.bits not in (None, 16):
        notes.append(f"The 16-bit images were read as {images.bits}-bit values. Use --bits to choose another depth.")
    channels = max(shape[2] for shape in shapes)
    sizes = {shape[:2] for shape in shapes}
    height, width = min(sizes)
    if len(sizes) == 1 and (size == height == width or (size is None and max(height, width) <= MAX_UNRESIZED_SIDE)):
        return (height, width, channels), 0, notes
    has_margins = size is None and any(rows != columns for rows, columns in sizes)
    median_side = median_low(min(shape[:2]) for shape in Counter(shapes).elements())
    side = size or max(limits.SIZES[0], min(median_side, MAX_PHOTO_SIDE if has_margins else MAX_SQUARE_SIDE))
    original_size = f"{width} x {height} pixels" if len(sizes) == 1 else f"{len(sizes):,} different sizes"
    result = f"a shorter side of {side} and kept whole" if has_margins else f"{side} x {side} {CENTRE_CROP_NOTE}"
    hint = "" if size else " Give a size to store squares of that size."
    margin = math.ceil(MARGIN_FRACTION * side) if has_margins else 0
    return (side, side, channels), margin, [*notes, f"Images of {original_size} were resized to {result}.{hint}"]
