"""Builders of small dataset sources, and accessors for the decoded result."""

import io
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import mkdtemp
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from cilcore.data.decode import decode
from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import INFO_FILE, DatasetInfo


@dataclass
class DecodedDataset:
    directory: Path

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo.model_validate_json((self.directory / INFO_FILE).read_bytes())

    @property
    def notes(self) -> str:
        return " ".join(self.info.notes)

    def load_images(self, split, label=None):
        images = np.load(self.directory / f"{split}_images.npy", mmap_mode="r")
        classes = np.load(self.directory / f"{split}_classes.npy")
        return images if label is None else images[classes == self.info.labels.index(label)]


def decode_and_verify(parent_directory, source, **options) -> DecodedDataset:
    """Decode `source` into a new subdirectory, and assert that it contains no temporary file."""
    decoded = DecodedDataset(Path(mkdtemp(dir=parent_directory)))
    assert decode(source, decoded.directory, **options) == decoded.info
    assert {file.suffix for file in decoded.directory.iterdir()} == {".json", ".npy"}
    return decoded


@contextmanager
def assert_invalid_input(field_pattern, *values):
    """Expect an `InvalidInput` whose field matches the glob `field_pattern` and whose cause contains all `values`."""
    with pytest.raises(InvalidInput) as error:
        yield
    assert fnmatchcase(error.value.field, field_pattern), str(error.value)
    assert all(value in error.value.cause for value in values), str(error.value)


def make_random_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encode_image(image, format="PNG", **options) -> bytes:
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def make_image_files(*directories, count=3, shape=(8, 8, 3)) -> dict[str, bytes]:
    """Return `count` distinct PNG files for each of `directories`, by path."""
    names = [f"{directory}/{number}.png" for directory in directories for number in range(count)]
    return {name: encode_image(make_random_pixels(*shape, seed=seed)) for seed, name in enumerate(names)}


def write_directory(path: Path, files: dict[str, bytes]) -> Path:
    """Write `files` below `path`. A name that ends in a slash is an empty directory."""
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (path / name).write_bytes(content)
    return path


def write_photos(path: Path, labels) -> Path:
    """Write landscapes and portraits with a shorter side of 12 pixels. An image depends only on its path."""
    files = {
        f"{split}/{label}/{number}.png": encode_image(
            make_random_pixels(*(12, 14 + number)[:: (-1) ** number], 3, seed=[label, number]) // 4 + 60 * label
        )
        for split, numbers in (("train", range(8)), ("test", range(8, 11)))
        for label in labels
        for number in numbers
    }
    return write_directory(path, files)


def write_zip(path: Path, files: dict[str, bytes]) -> Path:
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_tar(path: Path, files: dict[str, bytes], mode="w:gz", extra=()) -> Path:
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content))
        for member in extra:
            archive.addfile(member)
    return path


def write_npz(path: Path, **arrays) -> Path:
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    return path


def encode_mat(**variables) -> bytes:
    savemat(file := io.BytesIO(), variables)
    return file.getvalue()


def make_tiny_imagenet() -> dict[str, bytes]:
    files = make_image_files("tiny/train/n02/images", "tiny/train/n01/images", "tiny/val/images", "tiny/test/images")
    return files | {
        "tiny/val/val_annotations.txt": b"0.png\tn02\t0\t0\t7\t7\n1.png\tn01\t0\t0\t7\t7\n2.png\tn02\t0\t0\t7\t7\n",
        "tiny/words.txt": b"n00\tentity\nn01\tbullfrog, Rana catesbeiana\nn02\tEgyptian cat\n",
        "tiny/train/n01/n01_boxes.txt": b"",
    }


CONTAINER_WRITERS = [write_directory, write_zip, write_tar]
