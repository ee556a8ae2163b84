"""Launch the kernels of one convolution with its batch norm and ReLU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from cilcore.learn.kernels import convolution, norm, tiles
from cilcore.learn.kernels.launch import launch_kernel


class ReluBackwardBuffers(NamedTuple):
    """A layer's forward results, and output buffers for the gradient at its ReLU's input and that gradient's sums."""

    activation: Tensor
    raw: Tensor
    gradient: Tensor
    sums: Tensor


def _get_sample_shape(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tuple(tensor.shape[1:])


def _count_pixels(tensor: Tensor) -> int:
    return tensor.numel() // tensor.shape[3]


def _plan_elementwise_launch(tensor: Tensor) -> tuple[tuple[int], dict[str, int]]:
    pixels_per_program = tiles.NORM_VALUES_PER_PROGRAM // tensor.shape[3]
    pixel_count = _count_pixels(tensor)
    return (cdiv(pixel_count, pixels_per_program),), {"pixels": pixel_count, "PIXELS": pixels_per_program}


class Layer:
    def __init__(
        self,
        conv: nn.Conv2d,
        batch_norm: nn.BatchNorm2d,
        weights: Tensor,
        source: Tensor,
        is_stem: bool,
        has_relu: bool,
    ) -> None:
        """`weights` are the weights of `conv`, in the dtype of the input `source`."""
        self._weights = weights
        self.source = source
        self._norm = batch_norm
        self._has_relu = has_relu
        stride = conv.stride[0]
        (count, height, width, channels) = source.shape
        self._shape = count, cdiv(height, stride), cdiv(width, stride), conv.out_channels
        self._geometry = {"SOURCE": _get_sample_shape(source), "TARGET": self._shape[1:], "STRIDE": stride}
        self._tile_key = tiles.STEM if is_stem else (channels, stride)

    def _get_norm_state(self) -> tuple[Tensor | float | None, ...]:
        batch_norm = self._norm
        return (
            batch_norm.weight,
            batch_norm.bias,
            batch_norm.running_mean,
            batch_norm.running_var,
            batch_norm.num_batches_tracked,
            batch_norm.eps,
            batch_norm.momentum,
        )

    def _plan_tiled_launch(self, tensor: Tensor, tile: tiles.Tile, steps: int = 1) -> tuple[int, dict[str, Any]]:
        """Return the program count that covers `tensor`, and the kernel arguments. A group never spans two rows."""
        tile = tile._replace(GROUP=1) if tensor.shape[2] % tile.GROUP else tile
        program_count = cdiv(_count_pixels(tensor), tile.GROUP * tile.ROWS * steps)
        return program_count, {"pixels": _count_pixels(tensor), **self._geometry, **tile._asdict()}

    def run_inference(self, shortcut: Tensor | None) -> Tensor:
        out = self.source.new_empty(self._shape)
        program_count, arguments = self._plan_tiled_launch(out, tiles.FORWARD[self._tile_key])
        tensors = self.source, self._weights, self._get_norm_state(), shortcut, out
        launch_kernel(
            convolution.infer_layer,
            (program_count,),
            *tensors,
            SHORTCUT=_get_sample_shape(shortcut),
            RELU=self._has_relu,
            **arguments,
        )
        return out

    def run_convolution(self, sums: Tensor) -> None:
        self._raw = self.source.new_empty(self._shape)
        self._sums = sums
        program_count, arguments = self._plan_tiled_launch(self._raw, tiles.FORWARD[self._tile_key])
        launch_kernel(
            convolution.convolve_with_sums, (program_count,), self.source, self._weights, self._raw, sums, **arguments
        )

    def apply_batch_norm(self, shortcut: Tensor | None) -> Tensor:
        self._activation = torch.empty_like(self._raw)
        grid, arguments = _plan_elementwise_launch(self._raw)
        tensors = self._raw, self._sums, self._get_norm_state(), shortcut, self._activation
        launch_kernel(
            norm.apply_batch_norm,
            grid,
            *tensors,
            SIZE=self._shape[1:],
            SHORTCUT=_get_sample_shape(shortcut),
            RELU=self._has_relu,
            **arguments,
        )
        return self._activation

    def allocate_backward_buffers(self, sums: Tensor) -> ReluBackwardBuffers:
        return ReluBackwardBuffers(self._activation, self._raw, torch.empty_like(self._raw), sums)

    def backpropagate_output(self, gradient: Tensor, buffers: ReluBackwardBuffers) -> None:
        """Store the gradient of the pooled output in `buffers`, or add that of the whole output to them."""
        kernel = norm.compute_pooling_gradient if gradient.dim() == 2 else norm.add_feature_map_gradient
        grid, arguments = _plan_elementwise_launch(self._raw)
        launch_kernel(
            kernel, grid, gradient.contiguous(), tuple(buffers), SIZE=self._shape[1:], RELU=self._has_relu, **arguments
        )

    def compute_norm_gradients(
        self, buffers: ReluBackwardBuffers, weight_gradient: Tensor, bias_gradient: Tensor
    ) -> Tensor:
        out = torch.empty_like(self._raw)
        grid, arguments = _plan_elementwise_launch(out)
        inputs = buffers.gradient, buffers.sums, self._raw, self._sums, self._norm.weight, self._norm.eps
        launch_kernel(
            norm.compute_norm_gradients,
            grid,
            *inputs,
            out,
            weight_gradient,
            bias_gradient,
            C=self._shape[3],
            **arguments,
        )
        return out

    def compute_input_gradient(
        self, gradient: Tensor, shortcut: Tensor | None, previous_layer: ReluBackwardBuffers
    ) -> None:
        program_count, arguments = self._plan_tiled_launch(self.source, tiles.INPUT_GRADIENT[self._tile_key])
        launch_kernel(
            convolution.compute_input_gradient,
            (program_count,),
            gradient,
            self._weights,
            shortcut,
            tuple(previous_layer),
            **arguments,
        )

    def compute_weight_gradient(self, gradient: Tensor, out: Tensor) -> None:
        tile, steps = tiles.WEIGHT_GRADIENT[self._tile_key]
        program_count, arguments = self._plan_tiled_launch(gradient, tile, steps)
        grid = program_count, cdiv(3 * (arguments["GROUP"] + 2) * self.source.shape[3], tile.TERMS)
        launch_kernel(convolution.compute_weight_gradient, grid, self.source, gradient, out, steps, **arguments)
