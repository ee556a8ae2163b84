"""Checks that a fused path, which does not call every module, skips nothing that a method added."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


def record_output(outputs: dict[str, Any], name: str, _module: nn.Module, _arguments: Any, output: Any) -> None:
    """A forward hook that stores a copy, because a later in-place ReLU or residual sum would overwrite the output."""
    outputs[name] = output.clone() if isinstance(output, Tensor) else output


def get_output_recorders(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the `record_output` hooks of `module`. They change nothing, so a fused path may call them itself."""
    return [hook for hook in module._forward_hooks.values() if isinstance(hook, partial) and hook.func is record_output]


def has_hooks(module: nn.Module, handled_count: int = 0) -> bool:
    """Return whether `module` has over `handled_count` hooks, or an instance attribute that overrides `forward`."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return sum([len(registered) for registered in hooks]) > handled_count or "forward" in vars(module)


def is_customized(module: nn.Module) -> bool:
    """Return whether `module` or a submodule has hooks, or has a class from outside PyTorch and timm."""
    return any(has_hooks(m) or not type(m).__module__.startswith(("torch.", "timm.")) for m in module.modules())


def exposes_attention_weights(attention: nn.Module) -> bool:
    """Return whether a method customized a layer of timm's `attention` that fused attention does not call."""
    return any(is_customized(child) for name, child in attention.named_children() if name in ("attn_drop", "softmax"))
