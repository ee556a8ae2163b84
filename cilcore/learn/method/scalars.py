"""The values that a method logs with `log_scalar`."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from cilcore.errors import CilError

MAX_NAME_LENGTH = 64
MAX_SCALAR_COUNT = 100


def validate_scalar(name: str, value: Tensor | float, logged_names: Collection[str]) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise CilError(f"log_scalar: {name!r} has the shape {tuple(value.shape)}, but must have 1 element")
    if name in logged_names:
        return
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise CilError(f"log_scalar: the name {name!r:.100} must have 1 to {MAX_NAME_LENGTH} printable characters")
    if len(logged_names) >= MAX_SCALAR_COUNT:
        raise CilError(f"log_scalar: {name!r} exceeds the limit of {MAX_SCALAR_COUNT} names in a task")


def convert_scalar(value: Tensor | float) -> float | None:
    """Return `value` as a JSON number, or None if it is NaN or infinite."""
    number = float(value.detach() if isinstance(value, Tensor) else value)
    return number if math.isfinite(number) else None


class ScalarMeans:
    """Running means by name. The sums and counts are on the device, so that replaying a CUDA graph updates them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor] = {}

    def add_value(self, name: str, value: Tensor | float) -> None:
        validate_scalar(name, value, self._sums)
        if name not in self._sums:
            self._sums[name] = torch.zeros((), device=self._device)
            self._counts[name] = torch.zeros((), dtype=torch.long, device=self._device)
        self._sums[name].add_(value.detach().reshape(()) if isinstance(value, Tensor) else value)
        self._counts[name].add_(1)

    def reset_means(self) -> None:
        for tensor in (*self._sums.values(), *self._counts.values()):
            tensor.zero_()

    def compute_means(self) -> dict[str, float | None]:
        """Return the mean of each name that was logged since `reset_means`."""
        return {name: convert_scalar(self._sums[name] / count) for name, count in self._counts.items() if count}
