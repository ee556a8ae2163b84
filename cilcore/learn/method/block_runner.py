"""How a training step runs the blocks of a `Vit`: with bf16 copies of their frozen weights, and possibly compiled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from cilcore.learn.runtime.compilation import compile_function

active_block_runner = ContextVar["BlockRunner | None"]("active_block_runner", default=None)


class BlockRunner:
    """Belongs to one training step. A copy equals the tensor that autocast would compute again in each call.

    Args:
        copies_weights: False if the step may write to frozen weights through `data`, which no version counter records.
    """

    def __init__(self, copies_weights: bool) -> None:
        self.compiles = False
        self._copies_weights = copies_weights
        self._copies: dict[Tensor, nn.Parameter] = {}
        self._copied_versions: dict[Tensor, int] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = active_block_runner.set(self)
        try:
            yield
        finally:
            active_block_runner.reset(token)

    def run_block(self, layers: Sequence[Any], function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Call `function`. It may only pass the parameters of `layers` to operations that autocast runs in bf16."""
        is_bf16 = self._copies_weights and torch.is_autocast_enabled(arguments[-1].device.type)
        originals = [
            (layer, name, parameter)
            for layer in (layers if is_bf16 else ())
            for name, parameter in layer.named_parameters(recurse=False)
            if not parameter.requires_grad
        ]
        for layer, name, parameter in originals:
            layer._parameters[name] = self._get_copy(parameter)
        try:
            return (compile_function(function) if self.compiles else function)(*arguments)
        finally:
            for layer, name, parameter in originals:
                layer._parameters[name] = parameter

    def refresh_copies(self) -> None:
        """Update the copies in place, because a CUDA graph reads their addresses."""
        self._copied_versions.clear()
        for parameter in self._copies:
            self._get_copy(parameter)

    def _get_copy(self, parameter: Tensor) -> nn.Parameter:
        if parameter not in self._copies:
            self._copies[parameter] = nn.Parameter(torch.empty_like(parameter, dtype=torch.bfloat16), False)
        if self._copied_versions.get(parameter) != parameter._version:
            self._copies[parameter].copy_(parameter)
            self._copied_versions[parameter] = parameter._version
        return self._copies[parameter]
