"""An execution slot: the capacity for one concurrent job, with a CUDA stream and a cache of warmed-up models."""

import contextvars
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from cilcore import __version__
from cilcore.learn.runtime.lock import DeviceLock
from cilcore.spec.planning.stages import StageConfig

CACHE_SIZE = 3


def get_thread_count(config: StageConfig) -> int:
    """Return the stage's CPU thread count, which affects the summation order and so cannot depend on the machine."""
    return 1 if config.compute.threads == "auto" else config.compute.threads


@contextmanager
def use_thread_count(count: int) -> Iterator[None]:
    """Set torch's intra-op thread count within the context, for the calling thread only."""
    previous_count = torch.get_num_threads()  # A thread's first call applies the default, so it must come first.
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


class ExecutionSlot:
    def __init__(self, device: torch.device, lock: DeviceLock) -> None:
        self.device = device
        self.lock = lock
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._cache: dict[str, Any] = {}
        self.preparation_progress: tuple[str, int, int] | None = None
        """The description, completed count and total count of work before training, such as feature extraction."""
        self.on_features: Callable[[int, float], None] = lambda _image_count, _seconds: None
        """Called after the computation of some frozen features."""

    def run(self, thread_count: int, function: Callable[[], None]) -> None:
        """Call `function` with `thread_count` torch threads, on the slot's stream, holding the shared device lock."""

        def run_in_slot() -> None:
            stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
            with use_thread_count(thread_count), self.lock.acquire_shared(), stream:
                function()

        if self._stream:
            torch.cuda.set_device(self.device)  # Each thread starts on GPU 0.
            return run_in_slot()
        # OpenMP retains a thread team per calling thread. With more threads than cores it stops spin-waiting between
        # operations, which costs a sixth of the throughput. A temporary thread frees its team when it exits.
        with ThreadPoolExecutor(1, "stage") as executor:
            return executor.submit(contextvars.copy_context().run, run_in_slot).result()

    def get_or_build[Value](self, key: str, build: Callable[[], Value]) -> Value:
        """Return the value cached under `key`, or cache `build()`. The cache is an LRU of `CACHE_SIZE` entries."""
        if (value := self._cache.pop(key, None)) is None:
            with self.lock.acquire_exclusive() if self._stream else nullcontext():  # Freeing a graph synchronizes.
                while len(self._cache) >= CACHE_SIZE:
                    del self._cache[next(iter(self._cache))]
                value = build()
        self._cache[key] = value
        return value

    def evict_value(self, value: Any) -> None:
        self._cache = {key: cached for key, cached in self._cache.items() if cached is not value}

    def clear_cache(self) -> None:
        self._cache.clear()

    def describe_environment(self, config: StageConfig) -> dict[str, Any]:
        versions = {"cilcore": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
        if config.recipe.network.kind == "timm":
            versions["timm"] = importlib.metadata.version("timm")
        if config.recipe.network.kind == "clip":
            versions["open_clip"] = importlib.metadata.version("open_clip_torch")
        return {
            "device": config.compute.device,
            "device_name": get_device_name(self.device),
            "precision": config.compute.precision,
            "threads": torch.get_num_threads(),
            "versions": versions,
        }
