"""Saves samples as a manifest file that decodes to the same dataset."""

import csv
import os
from pathlib import Path

from PIL import Image

from cilcore.data.readers.arrays import ArrayImageReader
from cilcore.data.readers.converters import MANIFEST_COLUMNS, MANIFEST_SUFFIX
from cilcore.data.readers.encoded_images import EncodedImageReader
from cilcore.data.samples import Samples
from cilcore.errors import InvalidInput


def check_manifest_path(path: Path) -> None:
    if not path.name.lower().endswith(MANIFEST_SUFFIX):
        raise InvalidInput("save_manifest", f"must end in {MANIFEST_SUFFIX}, which marks a manifest, not {path.name!r}")
    for existing_path in filter(Path.exists, (path, _get_image_directory(path))):
        raise InvalidInput("save_manifest", f"{existing_path} exists and may contain corrections; use another path")


def write_manifest(samples: Samples, source: Path, path: Path) -> None:
    """Write one row for each image. An image that is not a local file is extracted to a directory beside `path`."""
    root = source if source.is_dir() else source.parent
    has_test_split = any(samples.is_test)
    path.parent.mkdir(parents=True, exist_ok=True)
    directory = path.parent.resolve()
    # Excel requires the byte order mark to read UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(MANIFEST_COLUMNS)
        for index, (label, is_test) in enumerate(zip(samples.labels, samples.is_test, strict=True)):
            image = _locate_image(samples, index, root, _get_image_directory(path))
            relative_path = Path(os.path.relpath(image.parent.resolve() / image.name, directory)).as_posix()
            split = ("test" if is_test else "train") if has_test_split else ""
            domain = samples.domains[index] if samples.domains else None
            # The prefix also keeps a spreadsheet from evaluating a file name that starts with "=".
            writer.writerow([f"./{relative_path}", label, split, domain, samples.class_names.get(label)])


def _get_image_directory(path: Path) -> Path:
    return path.with_suffix(".images")


def _locate_image(samples: Samples, index: int, root: Path, output_directory: Path) -> Path:
    """Return the file of image `index`, which is below `root` or else is written to `output_directory`."""
    output_file = output_directory / str(index // 1000) / str(index)
    if isinstance(samples.images, EncodedImageReader):
        name, read = samples.images.encoded_images[index]
        content = read()
        # A member of an archive can have the name of an unrelated local file.
        if os.path.isfile(root / name) and (root / name).read_bytes() == content:  # noqa: PTH113 (it never raises)
            return root / name
        output_file.parent.mkdir(parents=True, exist_ok=True)
        output_file = output_file.with_suffix(suffix if (suffix := Path(name).suffix)[1:].isalnum() else "")
        output_file.write_bytes(content)
        return output_file
    assert isinstance(samples.images, ArrayImageReader)
    shape = samples.images.get_shape(index)
    output_file.parent.mkdir(parents=True, exist_ok=True)
    image = Image.frombytes("L" if shape[2] == 1 else "RGB", (shape[1], shape[0]), samples.images.read(index, shape))
    image.save(output_file := output_file.with_suffix(".png"))
    return output_file
