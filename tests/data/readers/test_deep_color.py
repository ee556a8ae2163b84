"""Every layout of 16-bit samples decodes to the same pixels as its 8-bit equivalent."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from cilcore.data.readers.arrays import ArrayImageReader, NamedArray
from cilcore.data.readers.encoded_images import EncodedImage, EncodedImageReader
from tests.support.dataset_sources import assert_invalid_input, encode_image, make_random_pixels

# The width and height are not multiples of the tile size.
HEIGHT = 20
WIDTH = 24
PHOTOMETRIC = {"L": "minisblack", "LA": "minisblack", "RGB": "rgb", "RGBA": "rgb", "CMYK": "separated"}
TIFF_STORAGE = [
    {},
    {"rowsperstrip": 7, "compression": "zlib"},
    {"tile": (16, 16)},
    {"tile": (16, 16), "compression": "zlib", "predictor": True},
    {"compression": "zlib", "predictor": True, "bigtiff": True},
]


def decode_pixels(content):
    images = EncodedImageReader([EncodedImage("image", lambda: content)])
    [shape] = images.count_shapes()
    return np.frombuffer(images.read(0, shape), np.uint8).reshape(shape)


def make_samples(mode, bits, alpha_bits=None):
    """Return random 16-bit samples, and the pixels that their 8-bit equivalent decodes to."""
    values = make_random_pixels(HEIGHT, WIDTH, len(mode))
    depths = [(alpha_bits or bits) if band == "A" else bits for band in mode]
    samples = np.rint(values / 255 * (2 ** np.array(depths) - 1)).astype(np.uint16)
    image = Image.frombytes(mode, (WIDTH, HEIGHT), values.tobytes())
    return samples, decode_pixels(encode_image(image.convert("RGBA") if mode == "LA" else image, "TIFF"))


def encode_png(samples):
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[samples.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    header = b"IHDR" + struct.pack(">2I5B", WIDTH, HEIGHT, 16, color_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, b"IDAT" + zlib.compress(rows), b"IEND")
    )


def encode_tiff(samples, mode, planarconfig, **options):
    defaults = {"photometric": PHOTOMETRIC[mode], "extrasamples": ["unassalpha"] if "A" in mode else None}
    if mode != "L":
        defaults["planarconfig"] = planarconfig
    samples = np.moveaxis(samples, 2, 0) if planarconfig == "separate" else samples
    tifffile.imwrite(file := io.BytesIO(), samples.squeeze(), **defaults | options)
    return file.getvalue()


@pytest.mark.parametrize(("bits", "alpha_bits"), [(12, 12), (12, 16), (16, 16)])
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_png_decodes_like_its_8_bit_equivalent(mode, bits, alpha_bits):
    samples, expected = make_samples(mode, bits, alpha_bits)
    assert (decode_pixels(encode_png(samples)) == expected).all()


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("mode", PHOTOMETRIC)
def test_tiff_decodes_like_its_8_bit_equivalent(mode, byteorder, planarconfig):
    for bits in (12, 16):
        samples, expected = make_samples(mode, bits)
        for storage in TIFF_STORAGE:
            content = encode_tiff(samples, mode, planarconfig, byteorder=byteorder, **storage)
            np.testing.assert_array_equal(decode_pixels(content), expected, err_msg=f"{bits} bits, {storage}")


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("mode", ["LA", "RGB"])
def test_tiff_orientation_is_applied(mode, planarconfig):
    samples, expected = make_samples(mode, 12)
    content = encode_tiff(samples, mode, planarconfig, extratags=[(274, "H", 1, 6, True)])
    np.testing.assert_array_equal(decode_pixels(content), np.rot90(expected, -1))


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("extra_sample", "expected"), [("assocalpha", [255, 204, 204]), ("unspecified", [51, 0, 0])])
def test_only_an_alpha_sample_is_transparency(planarconfig, extra_sample, expected):
    samples = np.full((HEIGHT, WIDTH, 4), [819, 0, 0, 819], np.uint16)
    samples[0, 0] = 4095
    content = encode_tiff(samples, "RGBA", planarconfig, extrasamples=[extra_sample])
    assert decode_pixels(content)[4, 4].tolist() == expected


@pytest.mark.parametrize("bits", [12, 16])
def test_a_tiff_whose_zero_is_white_is_inverted(bits):
    samples, pixels = make_samples("L", bits)
    content = encode_tiff(samples, "L", "contig", photometric="miniswhite")
    np.testing.assert_array_equal(decode_pixels(content), 255 - pixels)


@pytest.mark.parametrize(("bits", "maximum"), [(12, 65535), (12, 4095), (16, 65535)])
def test_ppm_decodes_like_its_8_bit_equivalent(bits, maximum):
    samples, expected = make_samples("RGB", bits)
    header = f"\n{WIDTH} {HEIGHT}\n{maximum}\n".encode()
    for content in (
        b"P6" + header + samples.astype(">u2").tobytes(),
        b"P3" + header + b"%d " * samples.size % (*samples.flat,),
    ):
        np.testing.assert_array_equal(decode_pixels(content), expected)


@pytest.mark.parametrize("alpha_bits", [12, 16])
def test_the_alpha_of_an_array_does_not_set_its_depth(alpha_bits):
    samples, expected = make_samples("RGBA", 12, alpha_bits)
    assert ArrayImageReader([NamedArray("x", samples[None])]).read(0, expected.shape) == expected.tobytes()


def test_full_range_color_keeps_its_high_byte():
    """Rounding would change the hash of datasets that are already stored."""
    samples = np.random.default_rng(0).integers(0, 2**16, (HEIGHT, WIDTH, 3), np.uint16)
    for content in (encode_png(samples), *(encode_tiff(samples, "RGB", layout) for layout in ("contig", "separate"))):
        np.testing.assert_array_equal(decode_pixels(content), samples >> 8)


@pytest.mark.parametrize("storage", TIFF_STORAGE[:2])
def test_a_truncated_planar_tiff_is_rejected(storage):
    content = encode_tiff(make_samples("RGB", 12)[0], "RGB", "separate", **storage)
    with assert_invalid_input("image"):
        decode_pixels(content[:-20])
