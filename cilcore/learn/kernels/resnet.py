"""ResNet-32's backbone as one autograd function: a stem, then pairs of layers with a shortcut around each pair."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cilcore.learn.kernels.launch import compile_without_running
from cilcore.learn.kernels.layer import Layer
from cilcore.learn.kernels.norm import SUM_SHARDS

MAX_CHANNELS = 64
_compiled_variants: set[object] = set()


class Structure(NamedTuple):
    modules: list[tuple[nn.Conv2d, nn.BatchNorm2d]]
    last_relu: bool
    output_layers: tuple[int, ...]
    """The indices of the layers whose feature maps are returned, in increasing order."""


def compute_features(images: Tensor, structure: Structure) -> list[Tensor]:
    """Return the pooled features and the requested feature maps, which are differentiable only in training mode."""
    images = images.permute(0, 2, 3, 1).contiguous()
    parameters = [parameter for conv, norm in structure.modules for parameter in (conv.weight, norm.weight, norm.bias)]
    if structure.modules[0][1].training:
        if (variant := (images.device, images.shape[1:], structure[1:])) not in _compiled_variants:
            with compile_without_running(), torch.no_grad():
                _run_backward(*_run_forward(images, structure, is_training=True), structure, parameters)
                _run_forward(images, structure, is_training=False)
            _compiled_variants.add(variant)
        pooled, *feature_maps = _ResNetFunction.apply(images, structure, *parameters)
    else:
        (pooled, *feature_maps), _ = _run_forward(images, structure, is_training=False)
    return [pooled, *(feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps)]


def _allocate_sums(layer_count: int, device: torch.device) -> Tensor:
    return torch.zeros(layer_count, SUM_SHARDS.value * 2 * MAX_CHANNELS, device=device)


def _run_forward(x: Tensor, structure: Structure, is_training: bool) -> tuple[list[Tensor], list[Layer]]:
    modules = structure.modules
    sums = _allocate_sums(len(modules), x.device) if is_training else None
    rows = [conv.weight.permute(0, 2, 3, 1).flatten() for conv, _ in modules]
    weights = torch.cat(rows).to(x.dtype).split([len(row) for row in rows])
    layers: list[Layer] = []
    feature_maps = []
    shortcut: Tensor | None = None
    for index, (conv, norm) in enumerate(modules):
        has_relu = structure.last_relu or index < len(modules) - 1
        layer = Layer(conv, norm, weights[index], x, is_stem=index == 0, has_relu=has_relu)
        residual = None if index % 2 else shortcut
        if sums is None:
            x = layer.run_inference(residual)
        else:
            layer.run_convolution(sums[index])
            x = layer.apply_batch_norm(residual)
            layers.append(layer)
        shortcut = shortcut if index % 2 else x
        if index in structure.output_layers:
            feature_maps.append(x.detach())  # An output that `layers` holds would form a cycle with the autograd node.
    return [x.mean((1, 2), dtype=torch.float32), *feature_maps], layers


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """Launch on a second stream. Only the optimizer reads weight gradients, so they can overlap other kernels."""
    if device.type != "cuda":
        yield
        return
    _get_side_stream(device).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_get_side_stream(device)):
        yield


def _run_backward(
    output_gradients: Sequence[Tensor], layers: list[Layer], structure: Structure, parameters: Sequence[Tensor]
) -> list[Tensor]:
    pooled_gradient = output_gradients[0]
    map_gradients = dict(zip(structure.output_layers, output_gradients[1:], strict=True))
    sizes = [parameter.numel() for parameter in parameters]
    device = pooled_gradient.device
    flat_gradients = torch.zeros(sum(sizes), device=device).split(sizes)
    sums = _allocate_sums(len(layers), device)
    buffers = layers[-1].allocate_backward_buffers(sums[-1])
    shortcut = None
    retained_gradients = []
    layers[-1].backpropagate_output(pooled_gradient, buffers)
    for index, layer in reversed(list(enumerate(layers))):
        if index in map_gradients:
            layer.backpropagate_output(map_gradients[index], buffers)
        conv_gradient, weight_gradient, bias_gradient = flat_gradients[3 * index : 3 * index + 3]
        gradient = layer.compute_norm_gradients(buffers, weight_gradient, bias_gradient)
        retained_gradients.append(gradient)  # The allocator does not track the side stream's reads.
        with _use_side_stream(device):
            layer.compute_weight_gradient(gradient, conv_gradient)
        if index:
            previous_buffers = layers[index - 1].allocate_backward_buffers(sums[index - 1])
            layer.compute_input_gradient(gradient, shortcut if index % 2 else None, previous_buffers)
            shortcut = buffers.gradient
            buffers = previous_buffers
    if device.type == "cuda":
        torch.cuda.current_stream().wait_stream(_get_side_stream(device))
    return list(map(_reshape_gradient, flat_gradients, parameters))


class _ResNetFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, structure: Structure, *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs, layers = _run_forward(images, structure, is_training=True)
        ctx.arguments = layers, structure, parameters
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run_backward(output_gradients, *ctx.arguments)


def _reshape_gradient(gradient: Tensor, parameter: Tensor) -> Tensor:
    return gradient if parameter.dim() == 1 else gradient.view(len(parameter), 3, 3, -1).permute(0, 3, 1, 2)
