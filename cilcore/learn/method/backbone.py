"""Access to a network's layers by name: replacing them, extending them, and reading their inputs and outputs."""

import copy
import fnmatch
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cilcore.errors import CilError
from cilcore.learn.kernels.cpu_layers import convert_convolutions
from cilcore.learn.kernels.eligibility import record_output
from cilcore.learn.method.splitting import split_network
from cilcore.spec.fields import suggest_name
from cilcore.spec.network_sizes import Shape

Pattern = str | Sequence[str]
Part = Literal["q", "k", "v"] | None
_PARTS = "q", "k", "v"
_WHOLE_LAYER = "all"
_ADDED_CONTAINERS = {"parallel", "parametrizations"}


class Activations(NamedTuple):
    """The tensors that `Backbone.capture` records, by module name in call order, from each module's latest call."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class Backbone:
    """A view of a network that addresses its modules by name. It has no state: every edit is made in the network.

    A timm model has timm's names. A `pattern` is a name or a list of names, in which `*` and `[0-5]` match within one
    dotted component, and `**` matches any number of components. A `part` is `"q"`, `"k"` or `"v"`, a third of the rows
    of a `qkv` layer, or None for a whole layer.

    Edit the modules only in `Method.__init__` and `Method.grow`. Added modules are trainable even in a frozen network.

    Args:
        network: A module from images to features, or a part of one.
        shape: The height, width and channels of the images. Only `split` needs it.

    Attributes:
        model: The module to which names are relative: the submodule `network.model_path` if that attribute exists, as
            for a timm network, and otherwise `network`.

    Raises:
        CilError: From every method, if a pattern matches no module or a matched layer does not have `part`.
    """

    def __init__(self, network: nn.Module, shape: Shape | None = None) -> None:
        self._network = network
        self._shape = shape
        self._model_path: str = getattr(network, "model_path", "")
        self.model: Any = network.get_submodule(self._model_path)

    @property
    def stage_names(self) -> list[str]:
        """The modules that end the stages: the network's `stage_names`, or those of timm's `feature_info`."""
        if hasattr(self.model, "stage_names"):
            return list(self.model.stage_names)
        if not hasattr(self.model, "feature_info"):
            raise CilError(f"{type(self.model).__name__} has no attribute `stage_names`; pass module names instead")
        return [stage["module"] for stage in self.model.feature_info]

    @torch._disable_dynamo  # Unlike `torch.compiler.disable`, it does not import the compiler.
    def find_modules(self, pattern: Pattern) -> dict[str, nn.Module]:
        """Return the modules that match `pattern` by name, in the network's order."""
        paths = {name: name.split(".") for name, _ in self.model.named_modules(remove_duplicate=False) if name}
        paths = {name: path for name, path in paths.items() if _ADDED_CONTAINERS.isdisjoint(path)}
        matched_names: set[str] = set()
        for text in [pattern] if isinstance(pattern, str) else pattern:
            components = text.split(".")
            if not (names := [name for name, path in paths.items() if _matches_path(components, path)]):
                raise CilError(f"no module of the network matches {text!r}; {suggest_name(text, paths)}")
            matched_names.update(names)
        return {name: self.model.get_submodule(name) for name in paths if name in matched_names}

    def get_weights(self, pattern: Pattern, part: Part = None) -> dict[str, Tensor]:
        """Return the rows `part` of each matched layer's weight. They are views, unless the weight is parametrized."""
        layers = self._find_layers(pattern, part)
        if name := next((name for name, layer in layers.items() if getattr(layer, "weight", None) is None), None):
            raise CilError(f"module {name!r} has no weight")
        return {name: _select_part(layer.weight, part, 0) for name, layer in layers.items()}

    def replace_modules(self, pattern: Pattern, build: Callable[[Any], nn.Module]) -> dict[str, nn.Module]:
        """Replace each matched module.

        Args:
            pattern: The modules to replace.
            build: Returns the replacement of a module, which may wrap it.

        Returns:
            The replacements by name.
        """
        replacements = {name: build(module) for name, module in self.find_modules(pattern).items()}
        for name in reversed(replacements):  # Submodules first, since replacing their parent changes their names.
            self.model.set_submodule(name, replacements[name])
        return replacements

    def add_parallel(
        self, pattern: Pattern, build: Callable[[Any], nn.Module], part: Part = None
    ) -> dict[str, nn.Module]:
        """Give each matched layer a parallel module, which receives the layer's input and adds to its output.

        Args:
            pattern: The layers to extend.
            build: Returns the parallel module of a layer.
            part: The third of the layer's output to which the module adds.

        Returns:
            The new modules by layer name.

        Raises:
            CilError: If a layer is a container, or the network reads its weight without calling it.
        """
        added = {}
        for name, layer in self._find_layers(pattern, part).items():
            if isinstance(layer, nn.Sequential | nn.ModuleList):
                raise CilError(f"{name!r} is a container and cannot have a parallel module; use replace_modules")
            if self._is_bypassed(name):
                raise CilError(f"the network uses the weight of {name!r} without calling it; use parametrize_weights")
            added[name] = build(layer)
            if not hasattr(layer, "parallel"):
                layer.parallel = nn.ModuleDict()
                layer.register_forward_hook(_add_parallel_outputs, prepend=True)
            if (key := part or _WHOLE_LAYER) not in layer.parallel:
                layer.parallel[key] = nn.ModuleList()
            layer.parallel[key].append(added[name])
        return added

    def get_parallel(self, pattern: Pattern, part: Part = None) -> dict[str, list[Any]]:
        """Return the modules that `add_parallel` added to `part` of each matched layer, oldest first."""
        layers = self._find_layers(pattern, part).items()
        return {name: list(dict(getattr(m, "parallel", {})).get(part or _WHOLE_LAYER, ())) for name, m in layers}

    def remove_parallel(self, pattern: Pattern) -> None:
        """Remove all parallel modules of the matched layers."""
        for layer in self._find_layers(pattern, None).values():
            if hasattr(layer, "parallel"):
                layer.parallel.clear()

    def parametrize_weights(
        self, pattern: Pattern, build: Callable[[Tensor], nn.Module], part: Part = None
    ) -> dict[str, nn.Module]:
        """Compute each matched layer's weight with a module, after any earlier parametrizations.

        Args:
            pattern: The layers to parametrize.
            build: Receives the rows `part` of a weight, and returns a module that maps them to their replacement.
            part: The rows to replace.

        Returns:
            The new modules by layer name.
        """
        added = {name: build(weight.detach()) for name, weight in self.get_weights(pattern, part).items()}
        for name, module in added.items():
            layer = self.model.get_submodule(name)
            convert_convolutions(layer)  # Its class cannot change once it is parametrized.
            parametrization = _PartParametrization(module.to(layer.weight.device), part)
            parametrize.register_parametrization(layer, "weight", parametrization)
        return added

    def get_parametrizations(self, pattern: Pattern, part: Part = None) -> dict[str, list[Any]]:
        """Return the modules that `parametrize_weights` added to `part` of each matched layer, oldest first."""
        return {
            name: [item.module for item in _list_parametrizations(layer) if item.part == part]
            for name, layer in self._find_layers(pattern, part).items()
        }

    def merge_weights(self, pattern: Pattern) -> None:
        """Store the current value of each matched layer's parametrized weight, and remove its parametrizations."""
        for layer in self.find_modules(pattern).values():
            if parametrize.is_parametrized(layer, "weight"):
                # Removal deletes a property of the layer's generated class, which the teacher's copy shares.
                layer.__class__ = type(type(layer).__name__, type(layer).__bases__, dict(vars(type(layer))))
                layer.get_submodule("parametrizations").eval()
                parametrize.remove_parametrizations(layer, "weight")

    def split(self, name: str) -> tuple[nn.Module, nn.Sequential]:
        """Split the network after a module. The network is unchanged, and shares its layers with the two parts.

        Args:
            name: The last module of the first part, such as one of `stage_names`.

        Returns:
            `lower` and `upper`, such that `upper(lower(images))` equals the network's features.

        Raises:
            CilError: If the network is not a sequence of layers at `name`, or the constructor received no `shape`.
        """
        self.find_modules(name)
        if self._shape is None:
            raise CilError("`split` needs the image shape; use Backbone(network, self.architecture.shape)")
        return split_network(self._network, self._model_path, name, self._shape)

    @contextmanager
    def capture(self, *, inputs: Pattern = (), outputs: Pattern = ()) -> Iterator[Activations]:
        """Record the inputs and outputs of modules, with their gradients, within the context.

        Args:
            inputs: The modules whose first argument to record.
            outputs: The modules whose result to record.

        Yields:
            The tensors, which each forward pass replaces.

        Raises:
            CilError: On exit, if a matched module was not called.
        """
        activations = Activations({}, {})
        requests = (self.find_modules(inputs), activations.inputs), (self.find_modules(outputs), activations.outputs)
        with ExitStack() as hooks:
            for name, module in requests[0][0].items():
                hooks.enter_context(module.register_forward_pre_hook(partial(_record_input, activations, name)))
            for name, module in requests[1][0].items():
                hooks.enter_context(module.register_forward_hook(partial(record_output, activations.outputs, name)))
            yield activations
        if missing := [name for modules, recorded in requests for name in modules if name not in recorded]:
            raise CilError(f"cannot capture module {missing[0]!r}, because the forward pass did not call it")

    def _find_layers(self, pattern: Pattern, part: Part) -> dict[str, Any]:
        if part not in (None, *_PARTS):
            raise CilError(f"part is {part!r}, but must be 'q', 'k', 'v' or None")
        layers = self.find_modules(pattern)
        for name, layer in layers.items() if part else ():
            attention = self._get_parent(name)
            # timm's attention modules with these attributes order the rows by head.
            is_interleaved = hasattr(attention, "key_dim") or getattr(attention, "head_first", False)
            if not (name.endswith("qkv") and isinstance(layer, nn.Linear)) or is_interleaved:
                raise CilError(f"{name!r} has no part {part!r}: it is not a linear `qkv` layer of three row blocks")
        return layers

    def _is_bypassed(self, name: str) -> bool:
        """Detect the layers whose weight the parent passes to `F.linear`, as in Swin V2, BEiT and EVA."""
        parent = self._get_parent(name)
        has_separate_bias = getattr(parent, "q_bias", None) is not None and not getattr(
            parent, "qkv_bias_separate", False
        )
        return isinstance(parent, nn.MultiheadAttention) or (name.endswith("qkv") and has_separate_bias)

    def _get_parent(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a deep copy whose frozen parameters share memory with the originals until either is modified.

    A hook that is a closure over `module` or its contents refers to the copy's instead.

    Args:
        module: The module to copy.
    """
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and not parameter.requires_grad:
            with suppress(RuntimeError):  # Sparse tensors and memory that NumPy owns do not support copy-on-write.
                memo[id(parameter)] = nn.Parameter(torch._lazy_clone(parameter.detach()), requires_grad=False)
    duplicate = copy.deepcopy(module, memo)
    for submodule in duplicate.modules():
        for hooks in (submodule._forward_pre_hooks, submodule._forward_hooks):
            hooks.update({key: _rebind_closure(hook, memo) for key, hook in hooks.items()})
    return duplicate


def _rebind_closure(hook: Any, copies: dict[int, Any]) -> Any:
    """Return `hook` with each variable and default replaced by its copy. `deepcopy` does not copy functions."""
    if not isinstance(hook, types.FunctionType):
        return hook
    values = [cell.cell_contents for cell in hook.__closure__ or ()]
    closure = tuple(types.CellType(copies.get(id(value), value)) for value in values)
    defaults = tuple(copies.get(id(value), value) for value in hook.__defaults__ or ())
    rebound = types.FunctionType(hook.__code__, hook.__globals__, hook.__name__, defaults, closure)
    rebound.__kwdefaults__ = {key: copies.get(id(value), value) for key, value in (hook.__kwdefaults__ or {}).items()}
    return rebound


class _PartParametrization(nn.Module):
    def __init__(self, module: nn.Module, part: Part) -> None:
        super().__init__()
        self.module = module
        self.part = part

    def forward(self, weight: Tensor) -> Tensor:
        if self.part is None:
            return self.module(weight)
        chunks = zip(_PARTS, weight.chunk(3), strict=True)
        return torch.cat([self.module(rows) if part == self.part else rows for part, rows in chunks])


def _list_parametrizations(layer: Any) -> list[_PartParametrization]:
    parametrizations = layer.parametrizations.weight if parametrize.is_parametrized(layer, "weight") else ()
    return [item for item in parametrizations if isinstance(item, _PartParametrization)]


def _matches_path(pattern: list[str], path: list[str]) -> bool:
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_matches_path(pattern[1:], path[start:]) for start in range(len(path) + 1))
    return bool(path) and fnmatch.fnmatchcase(path[0], pattern[0]) and _matches_path(pattern[1:], path[1:])


def _select_part(tensor: Tensor, part: str | None, dim: int) -> Tensor:
    size = tensor.shape[dim] // 3
    return tensor if part is None else tensor.narrow(dim, _PARTS.index(part) * size, size)


def _add_parallel_outputs(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    for part, modules in layer.parallel.items():
        for module in modules:
            update = module(arguments[0])
            if part == _WHOLE_LAYER:
                output = output + update
            elif update.shape[-1] == (width := output.shape[-1] // 3):
                _select_part(output, part, -1).add_(update)
            else:
                raise CilError(f"a parallel module of part={part!r} must output {width} values, not {update.shape[-1]}")
    return output


def _record_input(activations: Activations, name: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
    record_output(activations.inputs, name, module, (), arguments[0])
