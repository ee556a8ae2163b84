"""Counting of a forward pass's floating-point operations, with the formulas of torch's `FlopCounterMode`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils.flop_counter import flop_registry

from cilcore.learn.kernels.cpu_layers import CpuConv2d

_aten = torch.ops.aten
# Earlier versions of torch have no formula for the CPU's fused attention.
_FORMULAS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[_aten._scaled_dot_product_flash_attention],
    **flop_registry,
}


class _FlopCounter(TorchDispatchMode):
    """Affects only the calling thread. `FlopCounterMode` sets global hooks and flags, which other slots would see."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping imports Dynamo, which takes seconds.

    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if formula := _FORMULAS.get(function.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


@torch.no_grad()
def count_flops(function: Callable[..., Any], *inputs: torch.Tensor) -> int:
    """Return the FLOPs of the matrix products, convolutions and attention in `function(*inputs)`."""
    counter = _FlopCounter()
    # With a function mode, `nn.MultiheadAttention` does not use its fused operator, which has no formula.
    with _disable_fast_paths(function), BaseTorchFunctionMode(), counter:
        function(*inputs)
    return counter.total


@contextmanager
def _disable_fast_paths(root: object) -> Iterator[None]:
    """Run every layer of `root` in full. No Triton kernel or token pruning skips a module that has a hook."""
    with ExitStack() as stack:
        for module in root.modules() if isinstance(root, nn.Module) else ():
            stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
            if type(module) is CpuConv2d and "forward" not in vars(module):
                vars(module)["forward"] = partial(nn.Conv2d.forward, module)
                stack.callback(vars(module).pop, "forward")
        yield
