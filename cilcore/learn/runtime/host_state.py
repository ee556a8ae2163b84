"""Detection of Python state that changes between training steps, which a CUDA graph would treat as constant."""

import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cilcore.learn.runtime.module_snapshot import get_storage_address

_HOST_GENERATOR_TYPES = random.Random, np.random.Generator, np.random.RandomState
_MONITORING_TOOL_ID = 4  # sys.monitoring reserves 0, 1, 2 and 5 for debuggers, coverage, profilers and optimizers.


def _trace_operations(function: Callable[[], Any], device: torch.device) -> list[str]:
    """Call `function`, and describe all that a graph would fix: its operations, constants and input addresses."""
    with _OperationRecorder(device) as recorder:
        function()
    return recorder.operations


def trace_constant_operations(function: Callable[[], Any], device: torch.device) -> list[str] | None:
    """Call `function` three times, and return its trace, or None if it uses a host RNG or its trace varies.

    Only one thread may call this at a time.
    """
    # The recorder is not monitored, because its first use imports modules that draw random numbers.
    if _uses_host_generator(function):
        return None
    operations = _trace_operations(function, device)
    return operations if operations == _trace_operations(function, device) else None


def _uses_host_generator(function: Callable[[], Any]) -> bool:
    """Monitor calls to host RNGs, since two recordings can miss a random number that only selects a rare branch."""
    monitoring = sys.monitoring
    calling_threads = set[int]()

    def on_call(_code: Any, _offset: int, callee: Any, first_argument: Any) -> None:
        if any(isinstance(owner, _HOST_GENERATOR_TYPES) for owner in (first_argument, getattr(callee, "__self__", 0))):
            calling_threads.add(threading.get_ident())

    monitoring.use_tool_id(_MONITORING_TOOL_ID, "cilcore")
    monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.CALL, on_call)
    monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.CALL)
    try:
        function()
    finally:
        monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(_MONITORING_TOOL_ID)
    return threading.get_ident() in calling_threads


class _OperationRecorder(TorchDispatchMode):
    """Records each operation on `device`, with the values that it reads from the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations: list[str] = []
        self._device_type = device.type
        self._origins: dict[int, str] = {}
        """For each storage, the operation that allocated it, or its address if it existed before the recording."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        arguments = tree_leaves((args, kwargs))
        if not any(map(self._is_device_tensor, (*arguments, *tree_leaves(result)))):
            return result
        is_literal = function is torch.ops.aten.lift_fresh.default and result.is_cpu
        operands = result.tolist() if is_literal else list(map(self._describe_argument, arguments))
        self.operations.append(repr((function, operands)))
        input_ids = set() if is_literal else set(map(_get_storage_id, filter(self._is_device_tensor, arguments)))
        for index, storage_id in enumerate(map(_get_storage_id, filter(self._is_device_tensor, tree_leaves(result)))):
            if storage_id not in input_ids:
                self._origins[storage_id] = f"{len(self.operations)}.{index}"
        return result

    def _is_device_tensor(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.device.type == self._device_type and value.layout == torch.strided

    def _describe_argument(self, argument: Any) -> Any:
        if self._is_device_tensor(argument):
            origin = self._origins.get(_get_storage_id(argument)) or get_storage_address(argument)
            return origin, argument.storage_offset(), argument.shape, argument.stride(), argument.dtype
        if torch.is_tensor(argument):
            return argument.tolist() if argument.is_cpu else argument.shape
        return argument if isinstance(argument, int | float | str | torch.dtype) else None


def _get_storage_id(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]
