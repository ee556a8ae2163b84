"""Serialization of a predictor as tensors: `<function>.<keyword>` for each argument, and a marker `<function>.`."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cilcore.errors import CilError
from cilcore.learn import parts
from cilcore.learn.parts import Predictor
from cilcore.learn.plugins import registry
from cilcore.spec.recipe import ComponentConfig


def to_tensors(predict: Predictor) -> dict[str, Tensor]:
    """Return the predictor's tensors, or {} if it cannot be serialized, as a closure cannot."""
    bound = partial(predict)  # Flattens a partial of a partial.
    is_plain = inspect.isfunction(bound.func) and bound.func.__qualname__.isidentifier() and not bound.args
    if not (is_plain and all(isinstance(value, Tensor) for value in bound.keywords.values())):
        return {}
    return {
        f"{_get_stored_name(bound.func)}.{name}": tensor
        for name, tensor in {"": torch.zeros(1), **bound.keywords}.items()
    }


def from_tensors(corrector: ComponentConfig, tensors: dict[str, Tensor]) -> Predictor:
    """Rebuild a predictor. `tensors` can name only a function of the corrector's module or of `parts`."""
    name = next(iter(tensors)).partition(".")[0]
    module_globals = registry.get_component("corrector", corrector).code.__globals__
    modules = module_globals["__name__"], parts.__name__
    functions = (
        value for value in module_globals.values() if inspect.isfunction(value) and value.__module__ in modules
    )
    if (function := {_get_stored_name(function): function for function in functions}.get(name)) is None:
        raise CilError(f"corrector {corrector.kind} has no predictor {name!r}")
    return partial(function, **{keyword: t for key, t in tensors.items() if (keyword := key.partition(".")[2])})


def _get_stored_name(function: Callable[..., Tensor]) -> str:
    return str(getattr(function, "stored_name", function.__name__))
