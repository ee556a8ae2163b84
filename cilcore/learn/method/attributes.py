"""Access to the values in a module's plain attributes, which its `state_dict` omits.

A leaf is a value inside any nesting of dicts, lists and tuples. Its name is its path, such as `norms[0]`.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def iterate_leaves(value: Any, name: str, registered_ids: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its name, skipping the modules and tensors whose `id` is in `registered_ids`."""
    if id(value) in registered_ids:
        return
    if isinstance(value, dict | list | tuple):
        for _, item_name, item in _list_items(value, name):
            yield from iterate_leaves(item, item_name, registered_ids)
    elif isinstance(value, nn.Module):
        yield from ((f"{name}.{key}", tensor) for key, tensor in (*value.named_parameters(), *value.named_buffers()))
    else:
        yield name, value


def replace_leaves(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` with the leaves named in `tensors` replaced. Dicts, lists and modules are modified in place."""
    if isinstance(value, tuple):
        items = [replace_leaves(item, item_name, tensors) for _, item_name, item in _list_items(value, name)]
        is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_unchanged else getattr(value, "_make", type(value))(items)
    if isinstance(value, dict | list):
        for key, item_name, item in _list_items(value, name):
            value[key] = replace_leaves(item, item_name, tensors)
    elif isinstance(value, nn.Module):
        for leaf_name, leaf in iterate_leaves(value, name, set()):
            leaf.data = replace_leaves(leaf.data, leaf_name, tensors)
    elif (tensor := tensors.get(name)) is not None:
        if isinstance(value, Tensor):
            return tensor.to(value.device, copy=True)
        return tensor.cpu().numpy().copy() if isinstance(value, np.ndarray) else tensor.item()
    return value


def convert_leaf(leaf: Any) -> Tensor | None:
    """Return a tensor, a numeric array or a number as a tensor, and None for any other leaf."""
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if isinstance(leaf, np.ndarray | np.generic | int | float) and (array := np.array(leaf)).dtype.kind in "biufc":
        return torch.from_numpy(array)
    return None


def describe_leaf(leaf: Any) -> str:
    """Return a string that is equal for two leaves if `replace_leaves` can convert one into the other."""
    if convert_leaf(leaf) is not None:
        return "tensor" if isinstance(leaf, Tensor) else "array" if isinstance(leaf, np.ndarray) else "number"
    if isinstance(leaf, set | frozenset):
        return repr(sorted(re.sub(" at 0x[0-9a-f]+", "", repr(item)) for item in leaf))
    return re.sub(" at 0x[0-9a-f]+", "", repr(leaf))


def _list_items(container: dict[Any, Any] | list[Any] | tuple[Any, ...], name: str) -> list[tuple[Any, str, Any]]:
    """Return the key, name and value of each item."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [
        (key, f"{name}[{key if isinstance(key, str | int) else index!r}]", item)
        for index, (key, item) in enumerate(items)
    ]
