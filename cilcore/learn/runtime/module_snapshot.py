"""Comparison of modules by their Python state, which decides whether a module or a training step can be reused."""

import io
import pickle
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn


def get_storage_address(tensor: Tensor) -> int:
    """Return the address of a dense tensor's memory. `data_ptr` would duplicate copy-on-write memory."""
    return int(torch._C._data_address(tensor))  # type: ignore[attr-defined]


class ModuleSnapshot:
    """Everything reachable from `value` except the tensors' elements and the modules' training flags.

    A snapshot of state that cannot be serialized matches no other snapshot.
    """

    def __init__(self, value: Any) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._objects: dict[int, tuple[int, Any]] = {}
        """The index of each visited object, by `id`. The reference prevents another object from getting that `id`."""
        self._storage_indices: dict[int, int] = {}
        try:
            self._description: bytes | None = self._serialize_value(value)
        except Exception:  # A plug-in's `__reduce__` may raise anything.
            self._description = None
        self._training_flags = [module.training for module in self.modules]
        self._addresses = [get_storage_address(tensor) for tensor in self.tensors]

    def has_same_structure(self, other: ModuleSnapshot) -> bool:
        """Return whether the two values compute the same function when their tensors have equal elements."""
        return self._description is not None and self._description == other._description

    def is_identical(self, other: ModuleSnapshot) -> bool:
        """Return whether both snapshots are of the same objects, in the same state and at the same addresses."""
        return (
            self.has_same_structure(other)
            and (self._training_flags, self._addresses) == (other._training_flags, other._addresses)
            and list(map(id, self.modules + self.tensors)) == list(map(id, other.modules + other.tensors))
        )

    def _serialize_value(self, value: Any) -> bytes:
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.fast = True  # The memo would make the bytes depend on which equal strings are one object.
        pickler.persistent_id = self._describe_object  # type: ignore[method-assign]
        pickler.dump(value)
        return file.getvalue()

    def _describe_object(self, value: Any) -> Any:
        """Return the replacement of `value` in the pickle, which is never loaded, or None to pickle `value` itself."""
        if value is None or type(value) in (str, bytes, int, float, bool, tuple, list, dict):
            return None
        match value:
            case set() | frozenset():
                return sorted(map(self._serialize_value, value))
            case weakref.ref():
                return [value()]
            case types.MethodType():
                return value.__func__, value.__self__
            case torch.Generator():
                raise TypeError("the state of a generator cannot be copied between modules")
            case type() | types.ModuleType():
                self._objects.setdefault(id(value), (len(self._objects), value))
                return id(value)
            case nn.Module() | Tensor() | types.FunctionType():
                if id(value) in self._objects:
                    return "reference", self._objects[id(value)][0]
                self._objects[id(value)] = len(self._objects), value
                return self._describe_contents(value)
        return None

    def _describe_contents(self, value: nn.Module | Tensor | types.FunctionType) -> Any:
        if isinstance(value, nn.Module):
            self.modules.append(value)
            # The keys of torch's hook dicts come from a global counter.
            return type(value), {
                name: list(item.values()) if "_hooks" in name and isinstance(item, dict) else item
                for name, item in vars(value).items()
                if name != "training"
            }
        if isinstance(value, Tensor):
            storage_index = self._storage_indices.setdefault(get_storage_address(value), len(self.tensors))
            self.tensors.append(value)
            layout = value.shape, value.stride(), value.storage_offset(), storage_index
            gradient_hooks = value._backward_hooks or {}, value._post_accumulate_grad_hooks or {}
            hooks = [list(hooks.values()) for hooks in gradient_hooks]
            # The compiler marks the tensors that it has seen, which changes no result.
            attributes = {name: item for name, item in vars(value).items() if name != "_dynamo_static_input_type"}
            return type(value), repr((layout, value.dtype, value.device)), value.requires_grad, hooks, attributes
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return id(value.__code__), id(value.__globals__), cells, value.__defaults__, value.__kwdefaults__


@torch.no_grad()
def reuse_module[Module: nn.Module](previous: Module | None, new: Module) -> Module:
    """Return a module that is equal to `new`: `previous` with its tensors overwritten if that suffices, or `new`."""
    if previous is None or not (target := ModuleSnapshot(previous)).has_same_structure(source := ModuleSnapshot(new)):
        return new
    if any(0 in tensor.stride() and tensor.numel() > 1 for tensor in target.tensors):
        return new  # An expanded tensor cannot be written to.
    for target_tensor, source_tensor in zip(target.tensors, source.tensors, strict=True):
        target_tensor.grad = None
        is_frozen = isinstance(target_tensor, nn.Parameter) and not target_tensor.requires_grad
        if not (is_frozen and torch.equal(target_tensor, source_tensor)):  # Writing would end copy-on-write sharing.
            target_tensor.copy_(source_tensor)
    for target_module, source_module in zip(target.modules, source.modules, strict=True):
        target_module.training = source_module.training
    return previous
