"""Converts images and pixel arrays to uint8 of a given shape."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cilcore.data.margins import split_photo
from cilcore.data.samples import Shape
from cilcore.errors import InvalidInput

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_CHUNK_VALUES = 2**22
# Dividing by 255, or interpolating, can overshoot [0, 1] by a rounding error.
_TOLERANCE = 1e-3


def infer_bit_depth(max_value: int) -> int:
    """Return the smallest sensor bit depth that can represent `max_value`. 16-bit files rarely use all bits."""
    return next(bits for bits in _BIT_DEPTHS if max_value < 2**bits)


def infer_scale(name: str, values: NDArray[np.generic], bits: int | None = None) -> float:
    """Return the factor that scales `values` to 0..255. Raise `InvalidInput` if their range is ambiguous."""
    if values.dtype == np.uint8:
        return 1
    if values.dtype.name == "uint16":
        return 255 / (2 ** (bits or 16) - 1)
    if values.dtype.kind not in "biuf":
        raise InvalidInput(name, f"pixels must be numbers, not {values.dtype}")
    low, high, is_integral = _compute_value_range(name, values)
    if values.dtype.kind in "bf" and low >= -_TOLERANCE and high <= 1 + _TOLERANCE:
        return 255
    if is_integral and low >= 0 and high <= 255:
        return 1
    raise InvalidInput(
        name,
        f"the range of the {values.dtype} pixels, {low:g} to {high:g}, is ambiguous; "
        "save them as uint8 from 0 to 255 or as floats from 0 to 1",
    )


def _compute_value_range(name: str, values: NDArray[np.generic]) -> tuple[float, float, bool]:
    low = np.inf
    high = -np.inf
    is_integral = True
    step = max(1, _CHUNK_VALUES // values[0].size)
    for start in range(0, len(values), step):
        chunk = values[start : start + step].astype(np.float32)
        if not np.isfinite(chunk).all():
            raise InvalidInput(name, "some pixels are NaN or infinite")
        low = min(low, float(chunk.min()))
        high = max(high, float(chunk.max()))
        is_integral = is_integral and bool((chunk == np.rint(chunk)).all())
    return low, high, is_integral


def to_uint8(values: NDArray[np.generic], scale: float) -> NDArray[np.uint8]:
    if values.dtype != np.uint8:
        values = np.rint(values.astype(np.float32) * scale).clip(0, 255)
    return values.astype(np.uint8, copy=False)


def scale_rgba(values: NDArray[np.uint16], bits: int) -> NDArray[np.uint8]:
    """Convert an RGBA image with `bits`-bit color to uint8. Its alpha channel may have a greater bit depth."""
    alpha_bits = max(bits, infer_bit_depth(int(values[..., 3].max())))
    return np.dstack(
        [to_uint8(values[..., :3], 255 / (2**bits - 1)), to_uint8(values[..., 3], 255 / (2**alpha_bits - 1))]
    )


def fit_image(image: Image.Image, shape: Shape, margin: int = 0) -> bytes:
    """Resize the shorter side, center-crop to `shape`, and composite transparency onto white.

    With a positive `margin`, the photo's row of margins follows the pixels.
    """
    height, width, channels = shape
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if margin:
        return split_photo(image, height, margin)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return image.tobytes()
