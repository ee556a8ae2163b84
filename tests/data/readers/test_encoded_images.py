import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from cilcore.data import limits
from tests.support.dataset_sources import (
    assert_invalid_input,
    encode_image,
    make_image_files,
    make_random_pixels,
    write_zip,
)


@pytest.fixture
def decode_image(decode_dataset, source):
    """Return a function that decodes a dataset of copies of one file, and returns the first image."""

    def decode_one(content, **options):
        files = {f"{label}/{number}.png": content for label in "ab" for number in range(2)}
        return decode_dataset(write_zip(source, files), **options).load_images("train")[0]

    return decode_one


def make_solid_image(mode, color):
    return Image.new(mode, (8, 8), color)


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (make_solid_image("L", 90), "JPEG", [90]),
        (make_solid_image("1", 1), "BMP", [255]),
        (make_solid_image("RGB", "red").quantize(), "GIF", [255, 0, 0]),
        (make_solid_image("RGBA", (0, 0, 255, 255)), "PNG", [0, 0, 255]),
        (make_solid_image("RGBA", (0, 0, 255, 0)), "PNG", [255, 255, 255]),
        (make_solid_image("LA", (0, 128)), "PNG", [127]),
        (make_solid_image("CMYK", (255, 0, 0, 0)), "JPEG", [0, 255, 255]),
        (make_solid_image("I;16", 100 * 257), "PNG", [100]),
        (make_solid_image("I;16", 200), "TIFF", [200]),
        (make_solid_image("I;16", 4095), "PNG", [255]),
        (make_solid_image("I;16", 100 * 257), "PPM", [100]),
        (make_solid_image("F", 0.2), "TIFF", [51]),
    ],
)
def test_each_image_mode_keeps_its_color(decode_image, image, format, expected):
    assert decode_image(encode_image(image, format))[4, 4].tolist() == expected


def test_bit_depth_is_inferred_from_the_maximum_of_all_files(decode_dataset, source):
    files = {
        f"{value}/{n}.png": encode_image(make_solid_image("I;16", value)) for value in (200, 1023) for n in range(2)
    }
    decoded = decode_dataset(write_zip(source, files))
    assert decoded.load_images("train")[:, 0, 0, 0].tolist() == [50, 255]
    assert "read as 10-bit" in decoded.notes
    assert decode_dataset(source, bits=12).load_images("train")[:, 0, 0, 0].tolist() == [12, 64]


def test_ten_bit_color_keeps_its_levels(decode_image):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = (b"\0" + struct.pack(">3H", 1023, 200, 4) * 8) * 8
    chunks = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    assert decode_image(b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks)))[4, 4].tolist() == [255, 50, 1]


def test_grayscale_images_are_converted_to_rgb_in_a_color_dataset(decode_dataset, source):
    decoded = decode_dataset(write_zip(source, make_image_files("color") | make_image_files("gray", shape=(8, 8))))
    gray = decoded.load_images("train", "gray")
    assert decoded.info.shape == (8, 8, 3)
    assert np.array_equal(gray[..., 0], gray[..., 2])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_rotation_is_applied(decode_image, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    left_is_white = np.zeros((16, 32), dtype=np.uint8)
    left_is_white[:, :16] = 255
    upright = decode_image(encode_image(left_is_white, format, exif=exif))
    assert upright.shape == (32, 16, 1)
    assert (upright[:16].min(), upright[16:].max()) == (255, 0)


def test_size_option_crops_the_center_and_preserves_the_aspect_ratio(decode_image):
    white_middle = np.zeros((64, 256), dtype=np.uint8)
    white_middle[:, 64:192] = 255
    assert np.array_equal(decode_image(encode_image(white_middle, "JPEG"), size=8), np.full((8, 8, 1), 255))


def test_mixed_sizes_take_the_median_shorter_side(decode_dataset, source):
    files = (
        make_image_files("a", shape=(10, 50))
        | make_image_files("b", shape=(30, 20))
        | make_image_files("c", shape=(90, 90))
    )
    decoded = decode_dataset(write_zip(source, files))
    assert decoded.info.shape == (20, 20, 1)
    assert "3 different sizes were resized to a shorter side of 20" in decoded.notes


def test_large_images_are_downscaled_by_default(decode_image):
    assert decode_image(encode_image(make_random_pixels(300, 400), "JPEG")).shape == (256, 256, 1)
    assert decode_image(encode_image(make_random_pixels(300, 300), "JPEG")).shape == (224, 224, 1)


@pytest.mark.parametrize(("owner", "name"), [(limits, "MAX_PIXELS"), (Image, "MAX_IMAGE_PIXELS")])
def test_image_over_the_pixel_limit_is_rejected(decode_image, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, 10)
    with assert_invalid_input("a/0.png", "limit"):
        decode_image(encode_image(make_random_pixels(8, 8)))
