"""Reads images and labels from array files: .npz, .npy, MNIST's idx format, and official CIFAR and SVHN files."""

import gzip
import hashlib
import math
import pickle
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from cilcore.data import limits
from cilcore.data.options import ReadOptions, SplitName, split_words
from cilcore.data.readers.archives import open_zip_tree
from cilcore.data.readers.arrays import ArraySplit, NamedArray, build_array_samples
from cilcore.data.readers.source import Source, has_split_keyword
from cilcore.data.readers.tree import CORRUPTION_ERRORS, FileTree, reject_corruption
from cilcore.data.samples import Samples, format_truncated_list, select_test_split
from cilcore.errors import InvalidInput

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "lbl", "lbls"}
PICKLE_ERROR_MESSAGE = "is a pickle, which can run any code, and its checksum is not that of an official CIFAR file"
_NAMES_WORDS = {"class", "classes", "label", "names", "fine", "coarse"}
_IDX = re.compile(r"idx\d[-.]ubyte(\.gz)?$")
_PICKLE = re.compile(r"(^|/)(train|test|meta|batches\.meta|\w*data_batch_\d+|test_batch)$|\.(pkl|pickle|p|pt|pth)$")
_SVHN = re.compile(r"(train|test)_32x32\.mat$")
# Published checksums of the CIFAR-10, CIFAR-100 and SVHN files.
OFFICIAL_MD5_SUMS = {
    *("c99cafc152244af753f735de768cd75f", "d4bba439e000b95fd0a9bffe97cbabec", "54ebc095f3ab1f0389bbae665268c751"),
    *("634d18415352ddfa80567beed471001a", "482c414d41f54cd18b22e5b47cb7c3cb", "40351d587109b95175f43aff81a1287e"),
    *("5ff9c542aee3614f3951f8cda6e48888", "16019d7e3df5f24257cddd939b257f8d", "f0ef6b0ae62326f3e7ffdfab6717acfc"),
    *("7973b15100ade9c7d40fb424638fde48", "e26dedcc434d2e4c54c9b2d4a06d8373", "eb5a983be6a315427106f1b164d9cef3"),
}


class _ArrayEntry(NamedTuple):
    file: str
    key: str
    content: Path | np.ndarray
    """A path is opened lazily, so an unused array is never parsed."""

    @property
    def name(self) -> str:
        return ":".join(filter(None, (self.file, self.key)))

    def infer_role(self) -> str | None:
        """Return "images", "labels", "names" or None. For np.savez's default keys, use the file name or the order."""
        name_words = set(split_words(self.file.rpartition("/")[2] if self.key in ("", "arr_0") else self.key))
        if name_words & {"names", "classes"}:
            return "names" if name_words <= _NAMES_WORDS else None
        if name_words & _LABEL_WORDS or self.key == "arr_1":
            return "labels"
        return "images" if name_words & _IMAGE_WORDS or self.key == "arr_0" else None

    def get_shared_tokens(self) -> list[str]:
        """Return the words and numbers in the name that an image array shares with its label array."""
        tokens = re.findall(r"[a-z]+|\d+", re.sub(r"idx\d|arr_\d", "", self.name.lower()))
        return [word for word in tokens if word not in _IMAGE_WORDS | _LABEL_WORDS]

    def infer_split(self, options: ReadOptions) -> SplitName | None:
        parts = [self.key, *reversed(self.file.replace("t10k", "test").replace("data_batch", "train").split("/"))]
        return next(filter(None, map(options.infer_split, parts)), None)

    def load_array(self) -> NamedArray:
        """Memory-map the array, to avoid loading it into memory."""
        try:
            values = np.lib.format.open_memmap(self.content, "r") if isinstance(self.content, Path) else self.content
        except (*CORRUPTION_ERRORS, OverflowError, TokenError) as error:
            pickle_message = "contains Python objects, which are never unpickled; save numbers, or .astype(str)"
            message = pickle_message if "Python objects" in str(error) else f"cannot be read ({error})"
            raise InvalidInput(self.name, message) from None
        return NamedArray(self.name, np.asarray(values))


def is_array_file(name: str) -> bool:
    return name.endswith((".npz", ".npy")) or any(kind.search(name) for kind in (_IDX, _PICKLE, _SVHN))


def read_array_files(source: Source) -> Samples:
    tree = source.tree
    options = source.options
    files = options.filter_skipped(filter(is_array_file, sorted(tree.files)))
    redundant_gzip_files = {f"{name}.gz" for name in files}  # torchvision keeps MNIST's files compressed and not.
    unique_files = (name for name in files if name not in redundant_gzip_files)
    arrays = [array for name in unique_files for array in _iter_arrays(tree, name, source.temporary_directory)]
    image_arrays = _find_image_arrays(arrays, options)
    test_split, _ = select_test_split([split for _, split in image_arrays])
    image_arrays = [(array, split) for array, split in image_arrays if (split, test_split) != ("val", "test")]
    if options.domain_level:
        raise InvalidInput("domain_level", "arrays have no directories; name the array of domains with --domain-column")
    domains = [_find_column_array(x, arrays, options, "domain") for x, _ in image_arrays if options.domain_column]
    label_candidates = [array for array in arrays if array.name not in {domain.name for domain in domains}]
    labels = [_find_column_array(x, label_candidates, options, "label") for x, _ in image_arrays]
    # CIFAR-100 has the names of its fine and of its coarse labels.
    names = [a for a in arrays if a.infer_role() == "names" and ("coarse" in a.key) == ("coarse" in labels[0].key)][:1]
    splits = [
        ArraySplit(x.load_array(), y.load_array(), split == test_split, domains[i].load_array() if domains else None)
        for i, ((x, split), y) in enumerate(zip(image_arrays, labels, strict=True))
    ]
    samples = build_array_samples(splits, names[0].load_array() if names else None, options.bits)
    samples.labels_from = format_truncated_list((y.name for y in labels), 3)
    samples.split_from = format_truncated_list((x.name for x, _ in image_arrays), 3)
    if test_split is None:
        for array in (array for array in label_candidates if not array.infer_role()):
            if has_split_keyword(array.key) or options.infer_split(array.key) in ("val", "test"):
                hint = "save each split's own arrays, such as x_test and y_test"
                raise InvalidInput(array.name, f"appears to define a split; {hint}")
        source.reject_unread_split(sorted(tree.files.keys() - files))
    if unused := {a.name for a in arrays} - {
        a.name for a in (*labels, *domains, *names, *(x for x, _ in image_arrays))
    }:
        samples.notes.append(f"Arrays left out: {format_truncated_list(sorted(unused))}.")
    return samples


def _find_image_arrays(arrays: list[_ArrayEntry], options: ReadOptions) -> list[tuple[_ArrayEntry, SplitName]]:
    """Return the image arrays, training split first. An array without a split is "train" if no other array is."""
    candidates = [(array, array.infer_split(options)) for array in arrays if array.infer_role() == "images"]
    has_train = any(split == "train" for _, split in candidates)
    image_arrays: list[tuple[_ArrayEntry, SplitName]] = [
        (x, split or "train") for x, split in candidates if split or not has_train
    ]
    has_train_labels = any(array.infer_role() == "labels" and array.infer_split(options) == "train" for array in arrays)
    if not image_arrays or (has_train_labels and all(split != "train" for _, split in image_arrays)):
        names = format_truncated_list((array.name for array in arrays), 10)
        raise InvalidInput("x_train", f"is missing from the arrays, which are {names}")
    for split in {split for _, split in image_arrays}:
        names_by_signature = {
            (*filter(str.isalpha, x.get_shared_tokens()), x.load_array().values.shape[1:]): x.name
            for x, array_split in image_arrays
            if array_split == split
        }
        if len(names_by_signature) > 1:
            message = f"{format_truncated_list(names_by_signature.values())} look like different datasets"
            raise InvalidInput("dataset", f"{message}; exclude all but one with --skip")
    return sorted(image_arrays, key=lambda entry: entry[1] != "train")


def _find_column_array(images: _ArrayEntry, arrays: list[_ArrayEntry], options: ReadOptions, role: str) -> _ArrayEntry:
    """Return the array that has the `role`, "label" or "domain", of each of `images`."""
    split = images.infer_split(options)
    candidates = [array for array in arrays if array.infer_split(options) == split and array.infer_role() != "images"]
    candidates = [array for array in candidates if array.file == images.file] or candidates
    if column := getattr(options, f"{role}_column"):
        words = set(split_words(column))
        matches = [array for array in candidates if words <= set(split_words(array.name))]
    else:
        matches = [array for array in candidates if array.infer_role() == "labels" and "coarse" not in array.key]
    matches = [array for array in matches if array.key == column] or matches
    matches = [array for array in matches if array.get_shared_tokens() == images.get_shared_tokens()] or matches
    if len(matches) != 1:
        choices = format_truncated_list(array.name for array in matches or candidates) or "no other array"
        raise InvalidInput(
            images.name, f"its {role}s are missing or ambiguous ({choices}); name them with --{role}-column"
        )
    return matches[0]


def _iter_arrays(tree: FileTree, name: str, temporary_directory: Path) -> Iterator[_ArrayEntry]:
    copy = tree.copy_file(name, temporary_directory / f"{uuid4().hex}.npy")
    if name.endswith(".npy"):
        directory, _, key = name.removesuffix(".npy").rpartition("/")
        yield _ArrayEntry(directory, re.sub("(?i)^([xy])(?=train|test|val)", r"\1_", key), copy)
    elif name.endswith(".npz"):
        with open_zip_tree(copy) as npz_tree:
            for member in (member for member in npz_tree.files if member.endswith(".npy")):
                yield from (array._replace(file=name) for array in _iter_arrays(npz_tree, member, temporary_directory))
    elif _IDX.search(name):
        yield _ArrayEntry(name.removesuffix(".gz"), "", _read_idx(name, copy))
    else:
        yield from (
            _ArrayEntry(name, key, np.asarray(values)) for key, values in _load_official_file(name, copy).items()
        )


def _read_idx(name: str, path: Path) -> np.ndarray:
    opener = gzip.open if name.endswith(".gz") else open
    message = "cannot be read as an idx file; it may be truncated ({})"
    with reject_corruption(name, message, struct.error), opener(path, "rb") as file:
        magic, dimensions = struct.unpack(">3sB", file.read(4))
        if magic != b"\0\0\x08":
            raise ValueError("its data type is not uint8")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        limits.check_expansion(path.stat().st_size, math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)


def _load_official_file(name: str, path: Path) -> dict[str, Any]:
    """Load a file whose checksum is in `OFFICIAL_MD5_SUMS`. Unpickling any other file could execute arbitrary code."""
    with path.open("rb") as file:
        if hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() not in OFFICIAL_MD5_SUMS:
            reason = "is not SVHN's official file" if name.endswith(".mat") else PICKLE_ERROR_MESSAGE
            raise InvalidInput(name, f"{reason}; save its arrays with np.savez, or exclude it with --skip")
    if name.endswith(".mat"):
        from scipy.io import loadmat

        svhn = loadmat(path)
        return {"x": np.moveaxis(svhn["X"], 3, 0), "y": svhn["y"] % 10}  # The digit 0 has the label 10.
    batch = pickle.loads(path.read_bytes(), encoding="latin1")
    label_arrays = {
        key: value for key, value in batch.items() if key.endswith(("labels", "names")) and key != "filenames"
    }
    return label_arrays | ({"data": batch["data"].reshape(-1, 3, 32, 32)} if "data" in batch else {})
