from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.learn import kernels
from cilcore.learn.components.options import LastRelu
from cilcore.learn.kernels.cpu_layers import CpuConv2d
from cilcore.learn.kernels.eligibility import get_output_recorders, has_hooks
from cilcore.learn.parts import Shape, network


def _build_conv_norm(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.ends_in_relu = True
        self.padding = (out_channels - in_channels) // 2
        self.first = _build_conv_norm(in_channels, out_channels, stride=2 if self.padding else 1)
        self.second = _build_conv_norm(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.second(self.first(x).relu_())
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return residual.add_(x).relu_() if self.ends_in_relu else residual.add_(x)

    def extra_repr(self) -> str:
        return f"ends_in_relu={self.ends_in_relu}"


def build_blocks(widths: list[int], last_relu: bool) -> list[BasicBlock]:
    stack = [BasicBlock(in_channels, out_channels) for in_channels, out_channels in pairwise(widths)]
    stack[-1].ends_in_relu = last_relu
    return stack


@network("resnet32")
class ResNet32(nn.Module):
    """He et al.'s 32-layer CIFAR ResNet, with zero-padded shortcuts."""

    kaiming_head = True
    blocks_per_stage = 5

    def __init__(self, shape: Shape, *, last_relu: LastRelu = True) -> None:
        super().__init__()
        widths = [16, *sorted([16, 32, 64] * self.blocks_per_stage)]
        self.stage_names = tuple(f"blocks.{stage * self.blocks_per_stage - 1}" for stage in (1, 2, 3))
        self.stem = _build_conv_norm(shape[2], widths[0])
        self.blocks = nn.Sequential(*build_blocks(widths, last_relu))
        self._original_structure = self._describe_structure()

    def forward(self, x: Tensor) -> Tensor:
        if kernels.supports_input(x) and self.can_use_triton_kernels():
            return self.run_triton_kernels(x)
        return self.blocks(self.stem(x).relu_()).mean((2, 3))

    def list_layers(self) -> dict[str, nn.Module]:
        pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return {"stem": self.stem, "relu": nn.ReLU(), "blocks": self.blocks, "pool": pool}

    def can_use_triton_kernels(self) -> bool:
        """The kernels call no module, return only the blocks' outputs, and have gradients only in training mode."""
        needs_gradients = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())
        return self._describe_structure() == self._original_structure and not any(
            module.training != needs_gradients
            or has_hooks(module, len(get_output_recorders(module)) if isinstance(module, BasicBlock) else 0)
            for module in list(self.modules())[1:]
        )

    def _describe_structure(self) -> str:
        return "".join(f"{nn.Conv2d if type(m) is CpuConv2d else type(m)}{m.extra_repr()}" for m in self.modules())

    def run_triton_kernels(self, x: Tensor) -> Tensor:
        from cilcore.learn.kernels.resnet import Structure, compute_features

        convolutions = [module for module in self.modules() if isinstance(module, nn.Conv2d)]
        norms = [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
        # The stem is layer 0, and each block adds two layers.
        recorded = {2 * index + 2: block for index, block in enumerate(self.blocks) if get_output_recorders(block)}
        modules = list(zip(convolutions, norms, strict=True))
        features, *outputs = compute_features(
            x, Structure(modules, bool(self.blocks[-1].ends_in_relu), tuple(recorded))
        )
        for block, output in zip(recorded.values(), outputs, strict=True):
            for record in get_output_recorders(block):
                record(block, (), output)
        return features


@network("resnet20")
class ResNet20(ResNet32):
    """He et al.'s 20-layer CIFAR ResNet, with zero-padded shortcuts."""

    blocks_per_stage = 3
