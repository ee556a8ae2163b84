"""The gradient of a critic's score with respect to its input, in a form with a cheap second derivative.

Autograd's double backward of a convolution is a dilated convolution with an image-sized kernel, and that of a ReLU
backpropagates zeros through the entire critic. This module uses transposed convolutions and masks instead.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def compute_input_gradient(critic: nn.Module, images: Tensor) -> Tensor:
    with _DoubleBackwardMode():
        scores = critic(images.requires_grad_())[:, 0]
    return torch.autograd.grad(scores.sum(), images, create_graph=True)[0]


class _DoubleBackwardMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.conv2d and len(args) == 7 and isinstance(args[4], tuple) and args[5:] == ((1, 1), 1):
            device = args[0].device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else args[0].dtype
            return _Convolution.apply(*(t if t is None else t.to(dtype) for t in args[:3]), *args[3:5])
        if function in (F.relu, F.leaky_relu) and not kwargs["inplace"]:
            return _LeakyRelu.apply(args[0], kwargs.get("negative_slope", 0.0))
        return function(*args, **kwargs)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return F.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight) = ctx.saved_tensors
        (stride, padding) = ctx.geometry
        if torch.is_grad_enabled():  # True only in the first backward pass, which has `create_graph=True`.
            output_padding = [(x.shape[2 + d] + 2 * padding[d] - weight.shape[2 + d]) % stride[d] for d in range(2)]
            return F.conv_transpose2d(gradient, weight, None, stride, padding, output_padding), None, None, None, None
        conv_arguments = [len(weight)], stride, padding, (1, 1), False, (0, 0), 1
        return (
            *torch.ops.aten.convolution_backward(gradient, x, weight, *conv_arguments, ctx.needs_input_grad[:3]),
            None,
            None,
        )


class _LeakyRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, negative_slope: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.leak = negative_slope
        return F.leaky_relu(x, negative_slope)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.leaky_relu_backward(gradient, ctx.saved_tensors[0].detach(), ctx.leak, False), None
