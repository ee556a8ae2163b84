"""Decodes image files with Pillow."""

import mmap
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, PREFIXES, TiffImageFile

from cilcore.data import limits, pixels
from cilcore.data.parallel import map_batches
from cilcore.data.readers.tree import FileTree
from cilcore.data.samples import ImageReader, ProgressCallback, Shape, format_truncated_list
from cilcore.errors import CilError, InvalidInput
from cilcore.extras import require_extra

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif", ".hif", ".jxl", ".jp2"),
)
# Camera raw files are TIFF containers whose first image is a thumbnail.
_EXCLUDED_SUFFIXES = (".dng", ".cr2", ".nef", ".nrw", ".arw", ".orf", ".pef", ".srw", ".thm", ".txt", ".json", ".cls")
_MAGIC = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|BM.{4}\0{4}|GIF8[79]a|II\*\0|MM\0\*|RIFF.{4}WEBP|P[56]\s\d+ \d+\s|\xff\x0a"
    rb"|\0{3}\x0c(JXL |jP  )|.{4}ftyp(avi[fs]|hei[cxms]|hev[cx]|m[is]f1)"
)
# Pillow would also open formats such as EPS, which run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
PngImagePlugin.MAX_TEXT_CHUNK = 64 * limits.MIB  # The default of 1 MiB rejects a large color profile.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


class EncodedImage(NamedTuple):
    name: str
    read: Callable[[], bytes]


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def list_images(tree: FileTree, names: Iterable[str]) -> list[str]:
    """Return the `names` with an image suffix, whose corruption must be reported, or with the content of an image."""

    def has_image_magic(name: str) -> bool:
        with suppress(InvalidInput):
            return bool(_MAGIC.match(next(iter(tree.files[name]()), b"")))
        return False

    return [n for n in names if is_image(n) or (not n.lower().endswith(_EXCLUDED_SUFFIXES) and has_image_magic(n))]


class EncodedImageReader(ImageReader):
    """An `ImageReader` over image files. If `bits` is None, `count_shapes` infers it from the 16-bit files."""

    def __init__(self, encoded_images: Sequence[EncodedImage], bits: int | None = None) -> None:
        self.encoded_images = encoded_images
        self.bits = bits

    def count_shapes(self, progress: ProgressCallback | None = None) -> Counter[Shape]:
        """Count the shapes, and report all invalid files in one error. Only 16-bit files are fully decoded."""
        shapes: Counter[Shape] = Counter()
        errors_by_name: dict[str, str] = {}
        max_values: list[int] = []
        count = len(self.encoded_images)
        for batch in map_batches(lambda index: partial(_inspect_image, *self._load_file(index)), count, 256):
            shapes.update(shape for shape, _, _ in batch if shape)
            max_values += [max_value for _, max_value, _ in batch if max_value is not None]
            errors_by_name |= {error.field: error.cause for _, _, error in batch if error}
            if progress:
                progress(shapes.total(), count)
        if errors_by_name:
            first, *others = sorted(errors_by_name)
            suffix = f"; also unusable: {format_truncated_list(others)}" if others else ""
            raise InvalidInput(first, errors_by_name[first] + suffix)
        self.bits = (self.bits or pixels.infer_bit_depth(max(max_values))) if max_values else None
        return shapes

    def get_read_task(self, index: int, shape: Shape, margin: int) -> Callable[[], bytes]:
        return partial(_decode_image, *self._load_file(index), shape, margin, self.bits or 16)

    def _load_file(self, index: int) -> tuple[str, bytes]:
        name, read = self.encoded_images[index]
        return name, read()


def _inspect_image(name: str, content: bytes) -> tuple[Shape | None, int | None, InvalidInput | None]:
    """Return the shape and the maximum 16-bit color value, or else the error."""
    try:
        with _open_image(name, content) as image:
            shape = _get_oriented_shape(image)
            if not _is_sixteen_bit(image):
                return shape, None, None
            values = _decode_sixteen_bit(content, image)
            return shape, int((values[..., :3] if image.mode == "RGBA" else values).max()), None
    except InvalidInput as error:
        return None, None, error


def _decode_image(name: str, content: bytes, shape: Shape, margin: int, bits: int) -> bytes:
    with _open_image(name, content) as image:
        # A JPEG decodes several times faster at a fraction of its size; twice the target keeps the quality.
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * max(shape[:2]),) * 2)
        return pixels.fit_image(_to_oriented_eight_bit(name, content, image, bits), shape, margin)


@contextmanager
def _open_image(name: str, content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(_transcode(name, content)), formats=_list_formats(content)) as image:
            limits.check_pixels(name, image.height, image.width)
            yield image
    except CilError:
        raise
    except Image.DecompressionBombError:
        raise InvalidInput(name, f"is over the limit of {limits.MAX_PIXELS:,} pixels for one image") from None
    except UnidentifiedImageError:
        raise InvalidInput(name, "is corrupt or not an image") from None
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file.
        raise InvalidInput(name, f"is corrupt ({error})") from None


def _list_formats(content: bytes) -> tuple[str, ...]:
    if content[4:8] != b"ftyp" or content[8:11] == b"avi":
        return _FORMATS
    with require_extra("images"):
        from pillow_heif import HeifImageFile, is_supported
    if "HEIF" not in Image.OPEN:
        Image.register_open("HEIF", HeifImageFile, is_supported)
    return ("AVIF", "HEIF")


def _transcode(name: str, content: bytes) -> bytes:
    """Rewrite what Pillow cannot read in full: JPEG XL, and 16-bit TIFF that is planar or gray with alpha."""
    if content.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL ")):
        with require_extra("images"):
            from imagecodecs import jpegxl_decode, png_encode

        # The decoder reports no size in advance, but rejects an image that exceeds the output buffer.
        buffer: Any = mmap.mmap(-1, 4 * limits.MAX_PIXELS)
        return bytes(png_encode(jpegxl_decode(content, 0, out=buffer), level=0))
    if not content.startswith(tuple(PREFIXES)):
        return content
    import tifffile

    page = tifffile.TiffFile(BytesIO(content)).pages.first
    color_count = {1: 1, 2: 3, 5: 4}.get(page.photometric)  # Gray, RGB and CMYK.
    if page.bitspersample != 16 or page.sampleformat != 1 or color_count is None:
        return content
    extra_kinds = page.extrasamples or (2,) * (page.samplesperpixel > color_count)
    alpha_kinds = [kind for kind in extra_kinds[:1] if kind in (1, 2)]  # Associated and unassociated alpha.
    if not (alpha_kinds if color_count == 1 else page.planarconfig == tifffile.PLANARCONFIG.SEPARATE):
        return content
    limits.check_pixels(name, page.imagelength, page.imagewidth)
    limits.check_expansion(len(content), page.nbytes)
    # Pillow reads a 16-bit gray PNG with alpha as RGBA too.
    channels = [0, 0, 0, 1] if color_count == 1 else list(range(color_count + len(alpha_kinds)))
    samples = np.moveaxis(page.asarray(), page.axes.index("S"), 2)[..., channels]
    tags = [(ExifTags.Base.Orientation, "H", 1, page.tags.valueof("Orientation", 1), False)]
    file = BytesIO()
    tifffile.imwrite(file, samples, photometric=max(2, page.photometric), extrasamples=alpha_kinds, extratags=tags)
    return file.getvalue()


def _get_orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # Corrupt EXIF data does not affect the pixels.
        return image.getexif().get(ExifTags.Base.Orientation)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Rotate `image`. `exif_transpose` also serializes the other tags, which can be corrupt, so they are removed."""
    image.load()
    if (orientation := _get_orientation(image)) not in range(2, 9):
        return image
    image = image.copy()
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _get_oriented_shape(image: Image.Image) -> Shape:
    channels = 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3
    # `getexif` decodes an entire PNG that has no EXIF data.
    if "exif" in image.info and _get_orientation(image) in _TRANSPOSED_ORIENTATIONS:
        return image.width, image.height, channels
    return image.height, image.width, channels


def _is_sixteen_bit(image: Image.Image) -> bool:
    is_gray = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    return is_gray or _get_deep_color_mode(image) is not None


def _get_deep_color_mode(image: Image.Image) -> str | None:
    """Return the mode of a multichannel 16-bit image, which Pillow truncates to 8 bits, or None."""
    arguments = image.tile[0].args if isinstance(image, ImageFile) and image.tile else None
    if image.format == "PPM":  # Pillow scales a smaller declared maximum correctly.
        return "RGB" if arguments == ("RGB", 65535) else None
    match = re.search(r"\b(RGB[AaX]?|CMYK|LA);16[BLN]", str(arguments))
    return match[1] if match else None


def _decode_sixteen_bit(content: bytes, image: Image.Image) -> NDArray[np.uint16]:
    if (mode := _get_deep_color_mode(image)) is None:
        return np.asarray(_apply_orientation(image)).astype(np.uint16)
    assert isinstance(image, ImageFile)
    tile = image.tile[0]
    if image.format == "PPM":  # As a gray image of three times the width, it keeps all 16 bits.
        header = f"{'P2' if tile.codec_name == 'ppm_plain' else 'P5'} {3 * image.width} {image.height} 65535\n"
        with Image.open(BytesIO(header.encode() + content[tile.offset :])) as gray:
            return np.asarray(gray).astype(np.uint16).reshape(image.height, image.width, 3)
    if mode == "LA":  # Pillow has no little-endian raw mode for it, but its four bytes fit in RGBA.
        return _decode_with_raw_mode(content, "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16)
    # Pillow keeps only the high byte of a sample. Given the other byte order, it keeps the low byte.
    orders = "BL" if ";16B" in str(tile.args) else "LB"
    high_bytes, low_bytes = (_decode_with_raw_mode(content, f"{mode.upper()};16{order}") for order in orders)
    return (high_bytes.astype(np.uint16) << 8 | low_bytes).astype(np.uint16)


def _decode_with_raw_mode(content: bytes, raw_mode: str) -> NDArray[np.uint8]:
    with Image.open(BytesIO(_transcode("", content)), formats=_FORMATS) as image:
        assert isinstance(image, ImageFile)
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(_apply_orientation(image))


def _to_oriented_eight_bit(name: str, content: bytes, image: Image.Image, bits: int) -> Image.Image:
    """Apply the EXIF orientation and scale to 8 bits. Pillow's conversion would clip values above 255."""
    values: NDArray[Any]
    deep_color_mode = _get_deep_color_mode(image)
    if _is_sixteen_bit(image) and (bits < 16 or deep_color_mode is None):
        values = _decode_sixteen_bit(content, image)
    else:
        image = _apply_orientation(image)
        if image.mode not in ("I", "F"):
            return image
        values = np.asarray(image)
    if image.mode == "RGBA":
        mode = "RGBa" if deep_color_mode == "RGBa" else "RGBA"
        return Image.fromarray(pixels.scale_rgba(values, bits), mode).convert("RGBA")
    scaled = pixels.to_uint8(values, pixels.infer_scale(name, values, bits))
    # Pillow inverts a WhiteIsZero TIFF only up to 8 bits.
    is_inverted = isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
    scaled = 255 - scaled if is_inverted and values.dtype == np.uint16 else scaled
    return Image.fromarray(scaled, image.mode if deep_color_mode else None)
