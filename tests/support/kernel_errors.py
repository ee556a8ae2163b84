"""Relative errors of ResNet-32's Triton kernels against the PyTorch modules in float64. Prints them if run."""

import copy
import json
import sys

import torch

from cilcore.learn.components.networks.resnet32 import ResNet32
from cilcore.learn.method.backbone import Backbone


def compute_kernel_errors(
    count, shape, device, dtype, forward=ResNet32.run_triton_kernels, blocks=range(15), has_maps=False
):
    """With `has_maps`, the network lacks its last ReLU, and the loss reads two feature maps, as PODNet's does."""
    torch.manual_seed(0)
    network = ResNet32(shape, last_relu=not has_maps).to(device, memory_format=torch.channels_last)
    network.blocks = torch.nn.Sequential(*(network.blocks[index] for index in blocks))
    map_names = ["blocks.0", f"blocks.{len(blocks) - 1}"] if has_maps else []
    for name, tensor in network.state_dict().items():
        if ".1." in name and tensor.is_floating_point():
            tensor += 0.3 * torch.rand_like(tensor)
    images = torch.randn(count, *shape, device=device).to(dtype).permute(0, 3, 1, 2)
    direction = torch.randn(count, 64, device=device)

    def compute_results(network, forward, images):
        def compute_outputs():
            with Backbone(network).capture(outputs=map_names) as activations:
                return [forward(network, images), *activations.outputs.values()]

        network.eval()
        with torch.no_grad():
            results = {"evaluation": compute_outputs()}
        network.train()
        features, *feature_maps = results["training"] = compute_outputs()
        sum((output.square().mean((1, 2, 3)).sum() for output in feature_maps), (features * direction).sum()).backward()
        return results | {"gradients": [p.grad for p in network.parameters()], "statistics": list(network.buffers())}

    expected = compute_results(copy.deepcopy(network).double(), ResNet32.forward, images.double())
    actual = compute_results(network, forward, images)
    return {
        name: torch.stack(
            [(a - b).double().norm() / b.double().norm() for a, b in zip(actual[name], expected[name], strict=True)]
        )
        .max()
        .item()
        for name in expected
    }


if __name__ == "__main__":
    from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

    # The overflow checks take most of the interpreter's time, and it discards their results unless `debug` is set.
    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)
    count, *shape = map(int, sys.argv[1:])
    print(
        json.dumps(
            compute_kernel_errors(count, tuple(shape), "cpu", torch.float32, blocks=[0, 5, 6, 10, 14], has_maps=True)
        )
    )
