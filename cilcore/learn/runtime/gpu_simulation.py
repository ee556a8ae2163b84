"""Simulation on a CPU of the two ways in which a GPU runs code differently: device placement and CUDA graphs.

Each context patches the process, so no other study may run meanwhile.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cilcore.errors import CilError
from cilcore.learn.runtime import graphs
from cilcore.learn.runtime.execution_slot import ExecutionSlot

_GPU = torch.device("cpu")
_HOST = torch.device("cpu", 0)  # The index distinguishes it from `_GPU`, which is the engine's device.
_CROSS_DEVICE_FUNCTIONS = {
    *("copy_", "_foreach_copy_", "__setitem__", "__set__", "__deepcopy__", "_has_compatible_shallow_copy_type"),
    *("view_as", "reshape_as", "expand_as", "backward", "grad"),
}


@contextmanager
def simulate_device_placement() -> Iterator[None]:
    """Make stages raise a `CilError` where a GPU would, for a tensor or a generator on the wrong device."""
    run_in_slot = ExecutionSlot.run

    def run_with_placement(slot: ExecutionSlot, thread_count: int, function: Callable[[], None]) -> None:
        def run_in_mode() -> None:
            with _PlacementMode():
                function()

        run_in_slot(slot, thread_count, run_in_mode)

    with patch.object(ExecutionSlot, "run", run_with_placement), patch.object(torch, "Generator", _PlacedGenerator):
        yield


class _PlacedGenerator(torch.Generator):
    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._is_on_gpu = device == _GPU

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return _GPU if self._is_on_gpu else _HOST


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or hasattr(tensor.untyped_storage(), "is_on_simulated_gpu")


def _make_placement_error(message: str) -> CilError:
    """Prefix `message` with the innermost line of the call stack that is outside torch and this module."""
    excluded_paths = __file__, f"{Path(torch.__file__).parent}/"
    frame = next(frame for frame in traceback.extract_stack()[::-1] if not frame.filename.startswith(excluded_paths))
    return CilError(f"{Path(frame.filename).name}, line {frame.lineno}: {message}")


class _PlacementMode(TorchFunctionMode):
    """Marks the storages that would be on a GPU, and applies torch's rules for combining devices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function == Tensor.device.__get__:
            return _GPU if _is_on_gpu(args[0]) else _HOST
        if function == Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return not _is_on_gpu(args[0])
        if name == "_parse_to":
            return function(*args, **kwargs)
        inputs = _list_tensors((args, kwargs))
        device = self._get_requested_device(name, args, kwargs)
        if device is None:
            self._validate_inputs(name, inputs)
        is_on_gpu = any(map(_is_on_gpu, inputs)) if device is None else device == _GPU
        generator = kwargs.get("generator")
        if isinstance(generator, _PlacedGenerator) and (generator.device == _GPU) != is_on_gpu:
            locations = ("the GPU", "the CPU") if is_on_gpu else ("the CPU", "the GPU")
            raise _make_placement_error("{} creates a tensor on {} with a generator on {}".format(name, *locations))

        if device is not None:
            args, kwargs = tree_map(lambda value: _GPU if isinstance(value, torch.device) else value, (args, kwargs))
        result = function(*args, **kwargs)
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        is_transfer = device is not None and isinstance(result, Tensor) and _is_on_gpu(result) != is_on_gpu
        if is_transfer and _list_tensors(result) and id(result.untyped_storage()) in input_storages:
            result = result.clone()
        for tensor in _list_tensors(result) if is_on_gpu else ():
            if id(storage := tensor.untyped_storage()) not in input_storages:
                storage.is_on_simulated_gpu = True  # type: ignore[attr-defined]
        return result

    def _get_requested_device(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        target = "cpu" if name == "cpu" else kwargs.get("device")
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], Tensor | torch.device | str):
            target = args[1]
        if isinstance(target, Tensor):
            return _GPU if _is_on_gpu(target) else _HOST
        return None if target is None else _GPU if target == _GPU else _HOST

    def _validate_inputs(self, name: str, inputs: list[Tensor]) -> None:
        if name in _CROSS_DEVICE_FUNCTIONS or not any(map(_is_on_gpu, inputs)):
            return
        if name in ("numpy", "__array__"):
            raise _make_placement_error("a tensor on the GPU is converted to a NumPy array; call .cpu() first")
        operands = inputs[:1] if name in ("__getitem__", "index_put", "index_put_") else inputs  # Indices may be on it.
        if shapes := [tuple(tensor.shape) for tensor in operands if tensor.dim() and not _is_on_gpu(tensor)]:
            raise _make_placement_error(
                f"{name} combines a tensor on the GPU with one of shape {shapes[0]} on the CPU; create it with "
                "device=, or register it as a buffer in `__init__` or `grow`"
            )


@contextmanager
def simulate_graphs() -> Iterator[list[RecordedGraph]]:
    """Make stages capture and replay their steps as they do on a GPU. Yield the list of captured graphs."""
    captured_graphs: list[RecordedGraph] = []

    def capture_graph(step: Callable[[], None], _rng: torch.Generator) -> RecordedGraph:
        with RecordedGraph() as graph:
            step()
        captured_graphs.append(graph)
        return graph

    def is_sync_free(step: Callable[[], None]) -> bool:
        with _HostReadDetector() as detector, RecordedGraph() as graph:
            step()
        return not (detector.has_host_read or graph.has_data_dependent_output())

    with patch.multiple(graphs, supports_graphs=lambda _: True, is_sync_free=is_sync_free, capture_graph=capture_graph):
        yield captured_graphs


class _HostReadDetector(TorchFunctionMode):
    """Detects the reads that synchronize with a GPU but are no operation on a CPU."""

    has_host_read = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_host_read |= getattr(function, "__name__", "") in ("cpu", "tolist", "numpy", "__array__")
        return function(*args, **kwargs or {})


class RecordedGraph(TorchDispatchMode):
    """Calling it repeats the recorded operations, on the recorded tensors and constants, without their Python code."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self._calls.append((function, (args, kwargs or {}), result))
        return result

    def has_data_dependent_output(self) -> bool:
        """Return whether an operation returns a number, or a shape, that depends on a tensor's elements."""
        for function, (args, _), _ in self._calls:
            if function is torch.ops.aten.index.Tensor:
                if any(index is not None and index.dtype == torch.bool for index in args[1]):
                    return True
            elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
                return True
        return False

    @torch.no_grad()
    def __call__(self) -> None:
        values: dict[int, Tensor] = {}
        for function, arguments, recorded in self._calls:
            args, kwargs = tree_map(lambda value: values.get(id(value), value), arguments)
            outputs = zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=False)
            values.update({id(old): new for old, new in outputs if isinstance(old, Tensor)})
