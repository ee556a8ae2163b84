"""A decoded uint8 dataset on the device, shared by all execution slots."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilcore.artifacts import ArtifactStore
from cilcore.data import noise as stored_noise
from cilcore.data.dataset_store import BUILTIN_NAMES, DatasetStore
from cilcore.data.derived import MARGINS, DerivedCache
from cilcore.data.margins import join_margins, replace_margins
from cilcore.errors import CilError
from cilcore.file_lease import FileLease
from cilcore.learn.data.downloads import fetch_builtin
from cilcore.learn.runtime.cancellation import stop_if_cancelled
from cilcore.spec.dataset_info import INFO_FILE, MARGINS_FILE, DatasetInfo
from cilcore.spec.recipe import Noise, Normalization
from cilcore.spec.scenario import get_validation_count

MAX_RESIDENT_FRACTION = 0.4  # Of free GPU memory. A larger array stays memory-mapped on the host.
STATISTICS_SAMPLE_SIZE = 2**25  # Pixel values sampled for the mean and SD, accurate to three digits.


def ensure_dataset_directory(datasets: DatasetStore, content_hash: str) -> Path:
    """Return the local directory of a dataset. A built-in dataset is downloaded and decoded on first use.

    Raises:
        CilError: The dataset is not stored or is corrupt, or its download failed.
    """
    if datasets.artifacts.directory and (directory := datasets.get_local_directory(content_hash)):
        return directory  # Acquiring the lease would fail on a full disk.
    with FileLease(datasets.directory / f".{content_hash}.lease"):
        if directory := datasets.get_local_directory(content_hash):
            return directory
        if content_hash not in BUILTIN_NAMES:
            raise CilError(f"dataset {content_hash} is no longer stored; add it again with `cil dataset add`")
        datasets.add_dataset(
            lambda target: fetch_builtin(BUILTIN_NAMES[content_hash], target, datasets.directory / "downloads")
        )
    return datasets.directory / content_hash


class DeviceDataset:
    def __init__(
        self, directory: Path, artifacts: ArtifactStore, device: torch.device, info: DatasetInfo | None = None
    ) -> None:
        self.info = info or DatasetInfo.model_validate_json((directory / INFO_FILE).read_bytes())
        self.artifacts = artifacts
        self.device = device
        self.directory = directory
        self._derived = DerivedCache(directory.parent)
        self._arrays: dict[Path, Tensor] = {}
        self._load_lock = threading.Lock()

    def load_pixels(self, split: str, noise: Noise | None = None) -> Tensor:
        """Return the images of `split`. With `noise`, return a cached copy with noise drawn once per image."""
        clean_file = self.directory / f"{split}_images.npy"
        if noise is None:
            return self._load_array(clean_file)

        def iter_noisy_images() -> Iterator[np.ndarray]:
            images = np.load(clean_file, mmap_mode="r")
            for index, is_noisy in enumerate(stored_noise.compute_noise_mask(noise, split, len(images))):
                yield (stored_noise.add_noise(images[index], noise, split, index) if is_noisy else images[index])[None]

        return self._load_cached(self._derived.get_noisy_file(self.info.hash, split, noise), split, iter_noisy_images)

    def load_margins(self, noise: Noise | None = None) -> Tensor | None:
        """Return the margins of the training images, as `load_pixels` does their squares. None if there are none."""
        if not self.info.margin:
            return None
        if noise is None:
            return self._load_array(self.directory / MARGINS_FILE)

        def iter_noisy_rows() -> Iterator[np.ndarray]:
            images = np.load(self.directory / "train_images.npy", mmap_mode="r")
            is_noisy = stored_noise.compute_noise_mask(noise, "train", len(images))
            for index, row in enumerate(np.load(self.directory / MARGINS_FILE, mmap_mode="r")):
                if is_noisy[index]:
                    noisy_columns = stored_noise.add_noise(join_margins(images[index], row), noise, MARGINS, index)
                    yield replace_margins(row, noisy_columns)[None]
                else:
                    yield row[None]

        return self._load_cached(self._derived.get_noisy_file(self.info.hash, MARGINS, noise), "train", iter_noisy_rows)

    def _load_cached(self, file: Path, split: str, generate_chunks: Callable[[], Iterator[np.ndarray]]) -> Tensor:
        """Load `file`. If it is missing, one process writes it from `generate_chunks` under a lease."""
        while True:
            with suppress(FileNotFoundError):  # The file is not yet written, or was evicted.
                return self._load_array(file)
            with FileLease(file.with_suffix(".lease")).acquire(on_wait=stop_if_cancelled):
                if not file.exists():
                    _write_rows(file, sum(getattr(self.info, f"{split}_counts")), generate_chunks())

    def _load_array(self, file: Path) -> Tensor:
        with self._load_lock:
            if file not in self._arrays:
                # Linux refuses a writable private map that exceeds its memory. `from_numpy` warns of a read-only one.
                array = torch.from_dlpack(np.load(file, mmap_mode="r"))
                on_gpu = self.device.type == "cuda"
                fits = on_gpu and array.nbytes < MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(self.device)[0]
                self._arrays[file] = array.to(self.device) if fits else array
            return self._arrays[file]

    def get_class_indices(self, evaluate_on: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the training indices and the evaluation indices of each class."""
        return self._validation_indices if evaluate_on == "validation" else self._test_indices

    def get_domains(self, split: str) -> np.ndarray:
        """Return the index in `info.domains` of each image of `split`, or zeros if the dataset has no domains."""
        counts = np.array(getattr(self.info, f"{split}_domain_counts") or [getattr(self.info, f"{split}_counts")])
        return np.tile(np.arange(len(counts)), counts.shape[1]).repeat(counts.T.ravel())

    @cached_property
    def _test_indices(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        def group_by_class(split: str, counts: list[int]) -> list[np.ndarray]:
            indices = np.argsort(np.load(self.directory / f"{split}_classes.npy"), kind="stable")
            return np.split(indices, np.cumsum(counts)[:-1])

        return group_by_class("train", self.info.train_counts), group_by_class("test", self.info.test_counts)

    @cached_property
    def _validation_indices(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        rng = np.random.RandomState(0)
        parts = [
            np.split(rng.permutation(indices), [get_validation_count(len(indices))])
            for indices in self._test_indices[0]
        ]
        return [np.sort(train_indices) for _, train_indices in parts], [
            np.sort(validation_indices) for validation_indices, _ in parts
        ]

    def _sample_images(self) -> np.ndarray:
        images = np.load(self.directory / "train_images.npy", mmap_mode="r")
        return images[:: max(1, images.size // STATISTICS_SAMPLE_SIZE)]

    @cached_property
    def pixel_means(self) -> np.ndarray:
        return self._sample_images().mean(0) / 255

    @cached_property
    def normalization(self) -> Normalization:
        sample = self._sample_images()
        levels = np.arange(256) / 255
        means = []
        sds = []
        for channel in range(sample.shape[3]):
            counts = np.bincount(sample[..., channel].ravel(), minlength=256)
            means.append(float(np.average(levels, weights=counts)))
            sds.append(max(1e-3, float(np.average((levels - means[-1]) ** 2, weights=counts)) ** 0.5))
        return Normalization(mean=means, sd=sds)


def _write_rows(file: Path, count: int, chunks: Iterator[np.ndarray]) -> None:
    temporary_file = file.with_suffix(
        f".{secrets.token_hex(4)}.draft"
    )  # A process whose lease expired may still be writing.
    for stale_file in file.parent.glob(f"{file.stem}.*draft"):
        stale_file.unlink(missing_ok=True)
    try:
        with temporary_file.open("wb") as rows:
            for number, chunk in enumerate(chunks):
                if number == 0:
                    header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": (count, *chunk.shape[1:])}
                    np.lib.format.write_array_header_1_0(rows, header)
                rows.write(chunk.tobytes())
            rows.flush()
            os.fsync(rows.fileno())
        with suppress(FileNotFoundError):  # The next lease holder removed the temporary file and writes its own.
            temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)
