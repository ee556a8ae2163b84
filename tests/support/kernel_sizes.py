"""Compile ResNet-32's kernels for a given compute capability, without a GPU, and print their shared memory sizes."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cilcore.learn.components.networks.resnet32 import ResNet32
from cilcore.learn.kernels import layer
from cilcore.learn.method.backbone import Backbone

if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = []
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    layer.launch_kernel = lambda kernel, grid, *args, **kwargs: compiled.append(
        kernel.warmup(*args, grid=grid, **kwargs)
    )
    images = torch.zeros(2, 3, 32, 32, dtype=torch.bfloat16)
    network = ResNet32((32, 32, 3), last_relu=False)
    with Backbone(network).capture(outputs="blocks.14"):
        network.run_triton_kernels(images).sum().backward()
    kernels = [kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel for kernel in compiled]
    print(json.dumps({kernel.hash: kernel.metadata.shared for kernel in kernels}))
