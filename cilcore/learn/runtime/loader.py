"""Background loading of datasets, so that a slow download does not block the stages of other datasets."""

import threading
import time
from concurrent.futures import Future, wait

import torch

from cilcore.data.dataset_store import DatasetStore
from cilcore.learn.data.dataset import DeviceDataset, ensure_dataset_directory

DATASET_CACHE_SIZE = 2
LOAD_TIMEOUT_SECONDS = 5


class DatasetLoader:
    """A thread-safe cache of a device's datasets."""

    def __init__(self, datasets: DatasetStore, device: torch.device) -> None:
        self._datasets = datasets
        self._device = device
        self._loads: dict[str, Future[DeviceDataset]] = {}
        self._last_request_times: dict[str, float] = {}
        """The time of the latest request for each load that exceeded `LOAD_TIMEOUT_SECONDS`, by content hash."""
        self._lock = threading.Lock()

    def get_dataset(self, content_hash: str, stop: threading.Event) -> DeviceDataset | None:
        """Return the dataset, or None after `LOAD_TIMEOUT_SECONDS` or once `stop` is set. Re-raise a load's error."""
        load = self._get_or_start_load(content_hash)
        deadline = time.monotonic() + LOAD_TIMEOUT_SECONDS
        while not wait([load], 0.1).done:
            if stop.is_set() or time.monotonic() > deadline:
                with self._lock:
                    self._last_request_times[content_hash] = time.monotonic()
                return None
        return load.result()

    def list_pending_hashes(self) -> list[str]:
        """Return the hashes of the datasets whose loads timed out and are still running."""
        with self._lock:
            pending_hashes = [key for key in self._last_request_times if not self._loads[key].done()]
            self._last_request_times |= dict.fromkeys(pending_hashes, time.monotonic())
        return pending_hashes

    def drop_loaded(self) -> None:
        """Evict the loaded datasets, to free their memory and close files that may have been deleted or repaired."""
        with self._lock:
            for key in [key for key, load in self._loads.items() if load.done() and not self._has_recently_failed(key)]:
                self._drop_load(key)

    def _get_or_start_load(self, content_hash: str) -> Future[DeviceDataset]:
        with self._lock:
            if content_hash in self._loads and not self._is_load_valid(content_hash):
                self._drop_load(content_hash)
            if (load := self._loads.pop(content_hash, None)) is None:
                load = Future()
                threading.Thread(
                    target=self._load_dataset, args=(content_hash, load), name="dataset", daemon=True
                ).start()
            elif content_hash in self._last_request_times:
                self._last_request_times[content_hash] = time.monotonic()
            for key in [key for key, cached_load in self._loads.items() if cached_load.done()][::-1][
                DATASET_CACHE_SIZE - 1 :
            ]:
                self._drop_load(key)
            self._loads[content_hash] = load
            return load

    def _is_load_valid(self, content_hash: str) -> bool:
        if not (load := self._loads[content_hash]).done():
            return True
        return self._has_recently_failed(content_hash) if load.exception() else load.result().directory.exists()

    def _has_recently_failed(self, content_hash: str) -> bool:
        """Return whether a slow load failed recently. The stages that waited for it share its error without a retry."""
        is_recent = (
            content_hash in self._last_request_times
            and time.monotonic() - self._last_request_times[content_hash] < LOAD_TIMEOUT_SECONDS
        )
        return is_recent and self._loads[content_hash].exception() is not None

    def _drop_load(self, content_hash: str) -> None:
        del self._loads[content_hash]
        self._last_request_times.pop(content_hash, None)

    def _load_dataset(self, content_hash: str, load: Future[DeviceDataset]) -> None:
        try:
            directory = ensure_dataset_directory(self._datasets, content_hash)
            load.set_result(DeviceDataset(directory, self._datasets.artifacts, self._device))
        except Exception as error:
            load.set_exception(error)
