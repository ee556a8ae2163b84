"""Downloads built-in datasets and converts continuum datasets. Slow third-party imports are deferred."""

import logging
import os
import ssl
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from cilcore.data.digits import write_digits
from cilcore.data.limits import CHUNK_BYTES
from cilcore.data.options import ReadOptions
from cilcore.data.readers.arrays import ArraySplit, build_array_samples, build_split_samples
from cilcore.data.readers.encoded_images import EncodedImage, EncodedImageReader
from cilcore.data.readers.sources import open_samples
from cilcore.data.samples import Samples
from cilcore.data.writing.writer import write_dataset, write_info
from cilcore.errors import CilError, InvalidInput
from cilcore.file_lease import FileLease
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS, TINY_IMAGENET_MD5
from cilcore.spec.dataset_info import DatasetInfo

DOWNLOAD_TIMEOUT_SECONDS = 30.0
_recent_timeouts: dict[Path, tuple[float, str]] = {}
"""The monotonic time and the error message of the last timeout, by download directory."""


class OfficialFile(NamedTuple):
    urls: list[str]
    md5: str


def fetch_builtin(name: str, target: Path, download_directory: Path) -> DatasetInfo:
    """Download and decode a built-in dataset.

    Args:
        name: Key of `BUILTIN_DATASETS`.
        target: Empty output directory.
        download_directory: Cache of the official files.

    Returns:
        The dataset's info, with the hash declared in `BUILTIN_DATASETS`.

    Raises:
        InvalidInput: `name` is not a built-in dataset.
        CilError: The download failed, or the shape or image counts differ from `BUILTIN_DATASETS`.
    """
    if name not in BUILTIN_DATASETS:
        raise InvalidInput("dataset", f"{name} is not built in; choose from {', '.join(BUILTIN_DATASETS)}")
    expected = BUILTIN_DATASETS[name]
    actual = _write_builtin(name, target, download_directory)
    for attribute in ("shape", "train_counts", "test_counts"):
        if getattr(actual, attribute) != getattr(expected, attribute):
            raise CilError(
                f"{name} in {download_directory} does not have the official {attribute}; "
                f"{_format_manual_add_hint(name)}"
            )
    return write_info(actual.model_copy(update={"hash": expected.hash, "labels": expected.labels}), target)


def _write_builtin(name: str, target: Path, download_directory: Path) -> DatasetInfo:
    if name == "digits":
        return write_digits(target)
    from torchvision.datasets import FashionMNIST

    directory = download_directory / name
    files = _download_official_files(name, directory)
    with (
        TemporaryDirectory(dir=target) as temporary_directory,
        open_samples(files[0] if len(files) == 1 else directory, ReadOptions(), Path(temporary_directory)) as samples,
    ):
        if name == "fashion_mnist":  # Its files contain no class names.
            samples.class_names = dict(enumerate(FashionMNIST.classes))
        samples.notes = []
        return write_dataset(samples, target)


def list_official_files(name: str) -> list[OfficialFile]:
    """Return the mirror URLs and checksums, mostly from torchvision, whose own downloader has no timeout."""
    from torchvision import datasets

    if name == "tinyimagenet":
        return [OfficialFile(["https://cs231n.stanford.edu/tiny-imagenet-200.zip"], TINY_IMAGENET_MD5)]
    if name == "svhn":
        return [OfficialFile([url], md5) for url, _, md5 in map(datasets.SVHN.split_list.get, ("train", "test"))]
    if name.startswith("cifar"):
        cifar = getattr(datasets, name.upper())
        return [OfficialFile([cifar.url], cifar.tgz_md5)]
    mnist = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
    return [OfficialFile([mirror + file for mirror in mnist.mirrors], md5) for file, md5 in mnist.resources]


def _download_official_files(name: str, directory: Path) -> list[Path]:
    start_time = time.monotonic()
    with ExitStack() as stack:  # The lease is held until a timeout is recorded.
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLease(directory / ".lease"))
            # Callers that waited for the lease during a timeout fail immediately instead of timing out in turn.
            failed_at, message = _recent_timeouts.get(directory, (0, ""))
            if message and start_time - failed_at < DOWNLOAD_TIMEOUT_SECONDS:
                raise CilError(message)
            for partial_file in directory.glob("tmp*"):  # A killed process leaves pooch's temporary file.
                partial_file.unlink(missing_ok=True)
            return [_download_file(file, directory) for file in list_official_files(name)]
        except OSError as error:
            message = f"could not download {name} ({_format_error(error)}); {_format_manual_add_hint(name)}"
            if _is_timeout(error):
                _recent_timeouts[directory] = time.monotonic(), message
            raise CilError(message) from error


def _download_file(official: OfficialFile, directory: Path) -> Path:
    """Return the cached file, or download it from the first working mirror. pooch verifies it before the rename."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(
        chunk_size=CHUNK_BYTES,
        timeout=DOWNLOAD_TIMEOUT_SECONDS,
        headers={"Accept-Encoding": "identity"},  # The checksum of a .gz file covers its compressed bytes.
        verify=ssl.get_default_verify_paths().cafile or True,  # Prefer the system's certificates to certifi's.
    )
    path = directory / official.urls[0].rpartition("/")[2]
    for url in official.urls:
        try:
            pooch.retrieve(url, f"md5:{official.md5}", path.name, directory, downloader=downloader)
        except OSError as error:  # Includes the exceptions of requests.
            last_error = error
        except ValueError:
            last_error = OSError(f"{path.name} does not have the official MD5 checksum {official.md5}")
        else:
            with suppress(PermissionError):  # pooch creates mode 0600, but several users may share the directory.
                path.chmod(directory.stat().st_mode & 0o666)
            return path
    path.unlink(missing_ok=True)
    raise last_error


def _is_timeout(error: BaseException | None) -> bool:
    """Search the exception chain, because requests wraps a timeout during the body in a `ConnectionError`."""
    return error is not None and (isinstance(error, TimeoutError) or _is_timeout(error.__context__))


def _format_manual_add_hint(name: str) -> str:
    return f"add your own copy with `cil dataset add {name} PATH` and submit again, or give it to `cil run --data`"


def convert_continuum_to_npz(class_name: str, data_path: Path, output_file: Path, *, size: int | None = None) -> None:
    """Write the image dataset `continuum.datasets.<class_name>`, stored in `data_path`, to the .npz `output_file`."""
    samples = _load_continuum_samples(_get_continuum_class(class_name), data_path)
    with TemporaryDirectory(dir=output_file.parent) as temporary_directory, output_file.open("wb") as file:
        info = write_dataset(samples, Path(temporary_directory), size=size)
        arrays: dict[str, Any] = {}
        for split in ("train", "test"):
            arrays[f"x_{split}"] = np.load(f"{temporary_directory}/{split}_images.npy", mmap_mode="r")
            arrays[f"y_{split}"] = np.array(info.labels)[np.load(f"{temporary_directory}/{split}_classes.npy")]
        np.savez(file, **arrays)


def _get_continuum_class(name: str) -> type:
    try:
        from continuum import datasets
    except ImportError as error:
        raise CilError(f"continuum cannot be imported ({error}); run `pip install 'cilcore[continuum]'`") from error
    classes = {key: value for key, value in vars(datasets).items() if hasattr(value, "get_data")}
    if name not in classes:
        raise InvalidInput("continuum", f"no dataset {name}; choose from {', '.join(sorted(classes))}")
    return classes[name]


def _load_continuum_samples(dataset_class: type, data_path: Path) -> Samples:
    train, test = (_load_continuum_split(dataset_class, data_path, split) for split in ("train", "test"))
    # Some, such as ImageFolderDataset, ignore `train` and return everything both times.
    splits = [train] if np.array_equal(train.images.values, test.images.values) else [train, test]
    if train.images.values.ndim > 1:
        return build_array_samples(splits)
    paths = [os.fsdecode(path) for split in splits for path in split.images.values]
    return build_split_samples(
        EncodedImageReader([EncodedImage(path, Path(path).read_bytes) for path in paths]), splits
    )


def _load_continuum_split(dataset_class: type, data_path: Path, split: str) -> ArraySplit:
    try:
        # continuum prints its progress, and standard output is for results.
        with redirect_stdout(sys.stderr):
            dataset = dataset_class(str(data_path), train=split == "train")
            images, labels, _ = dataset.get_data()
    except Exception as error:  # The exception type for missing files differs between datasets.
        raise CilError(f"continuum could not load {dataset_class.__name__}: {_format_error(error)}") from error
    if dataset.data_type.name not in ("IMAGE_ARRAY", "IMAGE_PATH"):
        raise InvalidInput("continuum", f"{dataset_class.__name__} has data type {dataset.data_type.name}, not images")
    return ArraySplit.from_arrays(split, np.asarray(images), np.asarray(labels))


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
