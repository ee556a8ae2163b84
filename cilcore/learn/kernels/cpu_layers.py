"""Workarounds for cases in which PyTorch's CPU kernels are incorrect or several times slower than necessary."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.learn.kernels import fft_convolution

MIN_FFT_CHANNELS = 32
MAX_IM2COL_WIDTH = 2  # In output pixels.
# With AVX-512, direct convolution is faster than FFT convolution.
HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
# Emulated bf16 is slower than fp32. `ATEN_CPU_CAPABILITY=avx2` disables AVX-512 on a CPU that has it.
HAS_NATIVE_BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not HAS_ONLY_AVX2


def should_fuse_attention(inputs: Tensor) -> bool:
    """Return False for bf16 on a CPU, where plain matrix products take under half the fused kernel's time."""
    return not (inputs.is_cpu and inputs.dtype == torch.bfloat16)


class CpuConv2d(nn.Conv2d):
    """A `Conv2d` that dispatches CPU inputs to the fastest of direct, im2col and FFT convolution."""

    @staticmethod
    def supports_module(module: nn.Conv2d) -> bool:
        is_plain = type(module) is nn.Conv2d and module.padding_mode == "zeros"
        return is_plain and module.kernel_size != (1, 1) and not isinstance(module.padding, str)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dim() == 4 and not torch.compiler.is_exporting():
            if x.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu"):
                return self._convolve_bf16(x)
            if self._should_use_fft(x):
                return fft_convolution.convolve_fft(x, self.weight, self.bias)
        return super().forward(x)

    def _should_use_fft(self, x: Tensor) -> bool:
        margin = self.kernel_size[0] // 2
        geometry = self.kernel_size, self.padding, self.stride, self.dilation
        keeps_size = geometry == ((2 * margin + 1,) * 2, (margin, margin), (1, 1), (1, 1))
        is_dense = self.groups == 1 and self.in_channels >= MIN_FFT_CHANNELS
        return (
            HAS_ONLY_AVX2
            and x.dtype == torch.float32
            and keeps_size
            and is_dense
            and fft_convolution.is_fft_faster(x, self.weight)
        )

    def _convolve_bf16(self, x: Tensor) -> Tensor:
        (vertical_padding, horizontal_padding) = map(int, self.padding)
        width = x.shape[3]
        stride = self.stride[1]
        padding = horizontal_padding, horizontal_padding, vertical_padding, vertical_padding
        if self.groups == 1 and width <= stride * MAX_IM2COL_WIDTH:  # oneDNN vectorizes along rows.
            return self._convolve_im2col(F.pad(x.permute(0, 2, 3, 1), (0, 0, *padding)))
        if width < stride:  # With implicit padding, oneDNN's AVX-512 weight gradient reads out of bounds here.
            return F.conv2d(F.pad(x, padding), self.weight, self.bias, self.stride, 0, self.dilation, self.groups)
        return super().forward(x)

    def _convolve_im2col(self, padded: Tensor) -> Tensor:
        indices = torch.arange(padded.shape[:3].numel(), device=padded.device).view(padded.shape[:3])
        for axis, size, stride, dilation in zip((1, 2), self.kernel_size, self.stride, self.dilation, strict=True):
            indices = indices.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        patches = padded.flatten(0, 2).index_select(0, indices.flatten()).view(*indices.shape[:3], -1)
        return F.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


def convert_convolutions[Module: nn.Module](root: Module) -> Module:
    """Convert the convolutions to channels-last, like the images, and enable their CPU fast paths.

    Other tensors retain their layout, because a plug-in may call `view` on them.
    """
    for module in root.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
            if CpuConv2d.supports_module(module):
                module.__class__ = CpuConv2d
    return root
