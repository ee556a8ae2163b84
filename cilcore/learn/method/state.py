"""Saving and loading of a method's state, and detection of state that a checkpoint would lose."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.data.task_sequence import Task
from cilcore.learn.kernels.cpu_layers import convert_convolutions
from cilcore.learn.method.attributes import convert_leaf, describe_leaf, iterate_leaves, replace_leaves
from cilcore.learn.method.base import Architecture, Method
from cilcore.learn.method.cosine_head import CosineHead
from cilcore.learn.method.vit import Vit, upgrade_tensor_name
from cilcore.learn.runtime import graphs
from cilcore.learn.runtime.device_errors import describe_error, is_device_error
from cilcore.learn.runtime.seeds import fork_global_rng
from cilcore.results.model_file import add_prefix, filter_by_prefix

_LIBRARIES = ("torch", "torchvision", "timm")
_ENGINE_ATTRIBUTES = {*vars(nn.Module()), "frozen_modules"}
_ATTRIBUTE_PREFIX = "attribute:"


class MethodState:
    """Builds, grows, saves and loads a method, for both training and exported models.

    Loading starts with a replay: constructing the method and calling `grow`, without training. Frozen tensors,
    non-persistent buffers and plain attributes are stored only once `validate_checkpoint_coverage` finds that they
    differ from a replay.
    """

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._architecture = architecture
        self._device = device
        self._build_method()

    def _create_method(self) -> Method:
        """Build with a fixed seed, so that even random tensors that `__init__` freezes need not be stored."""
        return self._architecture.build_method(seed=0).to(self._device)

    def _build_method(self) -> None:
        self.method: Method = self._create_method()
        self._reproducible_tensors = {
            id(tensor): tensor for module in self.method.frozen_modules for tensor in _get_direct_tensors(module)
        }
        self._grown_task_count = 0
        self._tasks: Sequence[Task] = ()
        self._replay: MethodState | None = None
        self._stored_attributes = set[str]()
        self._snapshot_transient_state()

    def initialize_weights(self, seed: int) -> None:
        """Reset to new weights, before any task. The plain method's tensors keep their addresses for CUDA graphs."""
        if self._architecture.method and self._grown_task_count:
            self._build_method()
        initial_state = self._architecture.build_method(seed).state_dict()
        stored = self.get_checkpoint_tensors()
        self.method.load_state_dict({name: initial_state[name] for name in stored}, strict=False)

    def grow(self, tasks: Sequence[Task], seeds: Sequence[int] = ()) -> None:
        """Call `Method.grow` for each of `tasks` that it has not been called for.

        Args:
            tasks: The run's tasks, from task 0.
            seeds: A seed for each task. Not needed if `load_weights` follows.
        """
        for task in tasks[self._grown_task_count :] if self._architecture.method else ():
            seed = seeds[task.number] if seeds else 0
            device_rng = torch.Generator(self._device).manual_seed(seed)
            with fork_global_rng(seed), graphs.override_cuda_rng(device_rng), torch.no_grad():
                self.method.grow(task)
            self.method.frozen_modules.intersection_update(self.method.modules())  # Release the removed modules.
            convert_convolutions(self.method).to(self._device)
            self._grown_task_count += 1
            self._tasks = tasks
            self._snapshot_transient_state()

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint stores. They share memory with the method."""
        tensors = self.method.state_dict(keep_vars=True)
        weights = {
            name: tensor.detach() for name, tensor in tensors.items() if id(tensor) not in self._reproducible_tensors
        }
        attributes = self._get_attribute_tensors() if self._stored_attributes else {}
        return weights | {name: t.to(self._device) for name, t in attributes.items() if name in self._stored_attributes}

    def get_all_tensors(self) -> dict[str, Tensor]:
        """Return every tensor that a checkpoint may store, whether or not a replay reproduces it."""
        registered = (
            *self.method.named_parameters(remove_duplicate=False),
            *self.method.named_buffers(remove_duplicate=False),
        )
        return {name: tensor.detach() for name, tensor in registered} | self._get_attribute_tensors()

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load checkpoint tensors, adding or resizing buffers to match. Tensors not in `weights` are unchanged."""
        if isinstance(self.method.body, Vit):
            weights = {upgrade_tensor_name(name): tensor for name, tensor in weights.items()}
        attributes = filter_by_prefix(_ATTRIBUTE_PREFIX, weights)
        for module, attribute, name in self._iterate_attributes() if attributes else ():
            vars(module)[attribute] = replace_leaves(vars(module)[attribute], name, attributes)
        self._stored_attributes.update(add_prefix(_ATTRIBUTE_PREFIX, attributes))
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(_ATTRIBUTE_PREFIX)}

        current_state = self.method.state_dict(keep_vars=True)
        for name, tensor in weights.items():
            self._reproducible_tensors.pop(id(current_state.get(name)), None)
            is_compatible = name in current_state and (current_state[name].shape, current_state[name].dtype) == (
                tensor.shape,
                tensor.dtype,
            )
            if not (is_compatible or isinstance(current_state.get(name), nn.Parameter)):
                path, _, buffer = name.rpartition(".")
                try:
                    module = self.method.get_submodule(path)
                    module.register_buffer(buffer, torch.empty_like(tensor, device=self._device))
                except (AttributeError, KeyError) as error:
                    raise CilError(
                        f"the method has no tensor {name}, which the checkpoint stores; with `skips_first_task`, "
                        "replace, parametrize or split layers only in `grow` of later tasks"
                    ) from error
        self.method.load_state_dict(weights, strict=False)
        self._snapshot_transient_state()

    def count_buffer_bytes(self) -> int:
        """Return the size of the method's buffers outside its networks and heads."""
        modules = (m for name, m in self._iterate_custom_modules() if name.partition(".")[0] not in ("body", "head"))
        counted_modules = (module for module in modules if not isinstance(module, CosineHead))
        return sum(buffer.nbytes for module in counted_modules for buffer in module.buffers(recurse=False))

    def count_bytes(self) -> int:
        """Return the size of all of the method's tensors and arrays, including frozen ones, counting each once."""
        values = *self.method.parameters(), *self.method.buffers(), *self._get_attribute_leaves().values()
        arrays = {id(value): value for value in values if isinstance(value, Tensor | np.ndarray)}
        return sum(math.prod(array.shape) * array.itemsize for array in arrays.values())

    def validate_checkpoint_coverage(self) -> None:
        """Mark every tensor that a replay does not reproduce for storage in checkpoints.

        Raises:
            CilError: If the method has state that neither a checkpoint nor a replay can restore.
        """
        current = self._describe_transient_state()
        snapshot = self._transient_snapshot
        if changed := sorted(
            name for name in current.keys() | snapshot.keys() if current.get(name) != snapshot.get(name)
        ):
            raise CilError(
                f"{changed[0]} changed during a task but is not in state_dict(), so resuming cannot restore it; "
                "register it as a buffer or parameter, or set it in `grow`"
            )
        if self._architecture.method:
            replay = self._update_replay()
            self._check_structure(replay)
            self._store_differences(replay)

    def _update_replay(self) -> MethodState:
        self._replay = self._replay or MethodState(self._architecture, self._device)
        try:
            self._replay.grow(self._tasks)
        except Exception as error:
            if is_device_error(error):
                raise
            raise CilError(
                f"`grow` fails on untrained weights, as when a model loads: {describe_error(error)}"
            ) from error
        return self._replay

    def _check_structure(self, replay: MethodState) -> None:
        actual = self._describe_structure()
        replayed = replay._describe_structure()
        if names := sorted(name for name in actual.keys() | replayed.keys() if actual.get(name) != replayed.get(name)):
            raise CilError(
                f"{names[0]} differs when `grow` runs on untrained weights, as when a model loads; only the values of "
                "tensors and numbers may depend on trained weights or random numbers, so register it as a buffer"
            )

    def _store_differences(self, replay: MethodState) -> None:
        """Mark differing tensors permanently, so that a resumed run's checkpoints have the same keys."""
        stored_names = self.get_checkpoint_tensors().keys()
        replayed = replay.get_all_tensors()
        for name, tensor in self.get_all_tensors().items():
            if name in stored_names or (name in replayed and _is_identical(tensor, replayed[name])):
                continue
            if name.startswith(_ATTRIBUTE_PREFIX):
                self._stored_attributes.add(name)
                continue
            path, _, attribute = name.rpartition(".")
            module = self.method.get_submodule(path)
            self._reproducible_tensors.pop(id(registered := getattr(module, attribute)), None)
            if not isinstance(registered, nn.Parameter):
                module.register_buffer(attribute, registered, persistent=True)

    def _snapshot_transient_state(self) -> None:
        self._transient_snapshot = self._describe_transient_state()

    def _describe_transient_state(self) -> dict[str, Any]:
        """Describe the state that only `__init__` and `grow` may change."""
        description = self._describe_modules()
        for module, attribute, name in self._iterate_attributes():
            description[f"attribute {name}"] = _summarize_value(vars(module)[attribute], name)
        return description

    def _describe_structure(self) -> dict[str, Any]:
        """Describe the state that `load_weights` cannot change."""
        leaves = self._get_attribute_leaves()
        return self._describe_modules() | {f"attribute {name}": describe_leaf(leaf) for name, leaf in leaves.items()}

    def _describe_modules(self) -> dict[str, Any]:
        method = self.method
        description: dict[str, Any] = {
            f"module {name}": m in method.frozen_modules for name, m in method.named_modules()
        }
        parameters = method.named_parameters()
        return description | {f"parameter {name}": (p.shape, p.dtype, p.requires_grad) for name, p in parameters}

    def _get_attribute_tensors(self) -> dict[str, Tensor]:
        tensors = {name: convert_leaf(leaf) for name, leaf in self._get_attribute_leaves().items()}
        return {_ATTRIBUTE_PREFIX + name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _get_attribute_leaves(self) -> dict[str, Any]:
        registered_ids = set(map(id, (*self.method.modules(), *self.method.parameters(), *self.method.buffers())))
        leaves: dict[str, Any] = {}
        for module, attribute, name in self._iterate_attributes():
            leaves.update(iterate_leaves(vars(module)[attribute], name, registered_ids))
        return leaves

    def _iterate_attributes(self) -> Iterator[tuple[nn.Module, str, str]]:
        """Yield the module, the local name and the qualified name of each plain attribute."""
        for path, module in self._iterate_custom_modules() if self._architecture.method else ():
            for attribute in vars(module).keys() - _ENGINE_ATTRIBUTES:
                yield module, attribute, f"{path}.{attribute}".lstrip(".")

    def _iterate_custom_modules(self) -> Iterator[tuple[str, nn.Module]]:
        modules = self.method.named_modules()
        return ((name, m) for name, m in modules if type(m).__module__.partition(".")[0] not in _LIBRARIES)


def _get_direct_tensors(module: nn.Module) -> list[Tensor]:
    """Return the module's own tensors, including the originals of parametrized ones."""
    owners = module, *getattr(module, "parametrizations", {}).values()
    return [tensor for owner in owners for tensor in (*owner.parameters(recurse=False), *owner.buffers(recurse=False))]


def _copy_bytes(tensor: Tensor) -> Tensor:
    return (
        tensor.detach()
        .to_dense()
        .resolve_conj()
        .clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
    )


def _is_identical(first: Tensor, second: Tensor) -> bool:
    """Compare bytes, which works in every dtype and treats equal NaNs as equal."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(_copy_bytes(first), _copy_bytes(second).to(first.device))


def _summarize_value(value: Any, name: str) -> Any:
    """Return a summary of `value` that compares equal while `value` is unchanged."""
    match value:
        case nn.Module() | nn.Parameter() if _is_trainable(value):
            raise CilError(
                f"{name} holds a trainable parameter that is not registered, so it is neither trained nor saved; "
                "use nn.ModuleList or nn.ParameterList"
            )
        case Tensor():
            return value.shape, zlib.crc32(_copy_bytes(value).cpu().numpy().data)
        case np.ndarray():
            return value.tobytes()
        case dict():
            return [(key, _summarize_value(item, name)) for key, item in value.items()]
        case list() | tuple() | set():
            return [_summarize_value(item, name) for item in value]
        case _:
            return repr(value)


def _is_trainable(value: nn.Module | Tensor) -> bool:
    return value.requires_grad if isinstance(value, Tensor) else any(p.requires_grad for p in value.parameters())
