"""Triton kernels for ResNet-32, and fast paths for convolution and attention on a CPU.

cuDNN has no fast path for 16 to 64 channels, and its batch norm takes as long as the convolution. In the Triton
kernels, activations are contiguous N x height x width x channels, and weights are out_channels x 3 x 3 x in_channels.
"""

import functools
import logging

import torch
from torch import Tensor

log = logging.getLogger(__name__)
MAX_PIXELS = 2**26  # Offsets are 32-bit.


def supports_input(images: Tensor) -> bool:
    """Return whether the Triton kernels are available and support the device, dtype and size of `images`."""
    if not images.is_cuda or images.dtype != torch.bfloat16 or images.requires_grad or torch.compiler.is_compiling():
        return False
    return 0 < images.numel() // images.shape[1] <= MAX_PIXELS and _is_triton_available()


@functools.cache
def _is_triton_available() -> bool:
    try:
        import triton

        return triton.runtime.driver.active.get_current_target().backend == "cuda"  # Compiles Triton's C module.
    except Exception as error:
        log.warning("Training without the Triton kernels, which need a C compiler: %s", error)
        return False
