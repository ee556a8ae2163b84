"""Seed derivation. Each random stream has its own generator, so concurrency, resuming and sharing change no result."""

import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from cilcore.spec.planning.keys import compute_digest

_GLOBAL_RNG_LOCK = threading.RLock()


@dataclass(frozen=True)
class Seeds:
    """Derives one task's seeds from the run's seed, the scenario's prefix and a name from `rng_streams`."""

    seed: int
    prefix: list[int]
    device: torch.device

    def derive_seed(self, purpose: str) -> int:
        return int(compute_digest(self.seed, self.prefix, purpose)[:15], 16)

    def make_generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.derive_seed(purpose))


@contextmanager
def fork_global_rng(seed: int) -> Iterator[None]:
    """Seed the global RNGs of torch, NumPy and `random`, and restore their states afterwards.

    It holds a process-wide lock, so calling `DeviceLock.yield_to_writer` within the context can deadlock.
    """
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices=[]):
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def get_global_rng_state() -> bytes:
    """Return a value that changes whenever a global RNG of the host is used."""
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
