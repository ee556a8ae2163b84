"""The CPU fast paths of convolution and attention, against PyTorch's implementations."""

import copy
import random

import pytest
import torch
from torch import nn

from cilcore.learn.kernels import cpu_layers, fft_convolution
from cilcore.learn.kernels.cpu_layers import CpuConv2d, convert_convolutions
from cilcore.learn.method.base import autocast
from cilcore.learn.runtime.execution_slot import use_thread_count
from tests.support.engine import bind_component


def compute_output_and_gradients(layer, images):
    output = layer(images)
    return output, *torch.autograd.grad(output.square().sum(), [images, *layer.parameters()])


@use_thread_count(1)
def test_bf16_convolution_matches_float64():
    """oneDNN's AVX-512 kernel fails this where a row is shorter than the stride."""
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        size, stride, dilation = (
            (rng.choice(choices), rng.choice(choices)) for choices in ((2, 3, 5), (1, 2, 3), (1, 1, 2))
        )
        padding = tuple(
            axis_dilation * (axis_size // 2) for axis_size, axis_dilation in zip(size, dilation, strict=True)
        )
        reference = nn.Conv2d(32, 32, size, stride, padding, dilation, rng.choice((1, 1, 4, 32)), rng.random() < 0.5)
        images = torch.randn(5, 32, rng.randint(1, 5), rng.randint(1, 5)).to(memory_format=torch.channels_last)
        optimized = convert_convolutions(copy.deepcopy(reference))
        rounded = images.bfloat16().requires_grad_()
        assert optimized.state_dict().keys() == reference.state_dict().keys()
        with autocast(rounded):
            results = compute_output_and_gradients(optimized, rounded)
        for actual, expected in zip(
            results, compute_output_and_gradients(reference.double(), images.double().requires_grad_()), strict=True
        ):
            assert (actual - expected).abs().max() < 0.04 * expected.abs().max(), (reference, images.shape)


def record_operators(run):
    with torch.profiler.profile() as profile:
        run()
    return {event.key for event in profile.key_averages()}


@pytest.mark.parametrize(
    ("options", "width", "is_direct"),
    [({}, 2, False), ({}, 3, True), ({"stride": 2}, 4, False), ({"groups": 2}, 1, True)],
)
def test_im2col_is_used_only_for_short_rows(options, width, is_direct):
    layer = convert_convolutions(nn.Conv2d(8, 8, 3, padding=1, **options))
    images = torch.ones(2, 8, 3, width).bfloat16()
    with autocast(images):
        assert ("aten::convolution" in record_operators(lambda: layer(images))) == is_direct


@pytest.fixture
def avx2(monkeypatch):
    monkeypatch.setattr(cpu_layers, "HAS_ONLY_AVX2", True)


@pytest.mark.parametrize("side", [1, 2, 3, 7, 8, 16])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_fft_convolution_matches_float64(side, size, avx2, monkeypatch):
    monkeypatch.setattr(fft_convolution, "MAX_RELATIVE_COST", 1e9)
    monkeypatch.setattr(fft_convolution, "_transforms", {})
    torch.manual_seed(0)
    reference = nn.Conv2d(32, 5, size, padding=size // 2, bias=side % 2 == 0)
    optimized = convert_convolutions(copy.deepcopy(reference))
    images = torch.randn(3, 32, side, side, requires_grad=True)
    with torch.inference_mode():
        assert "aten::convolution" not in record_operators(lambda: optimized(images))
    for actual, expected in zip(
        compute_output_and_gradients(optimized, images),
        compute_output_and_gradients(reference.double(), images.double()),
        strict=True,
    ):
        assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("options", "shape", "in_bf16", "is_direct"),
    [
        ({}, (128, 8, 8), False, False),
        ({}, (128, 8, 8), True, True),
        ({}, (1, 8, 8), False, True),
        ({}, (128, 8, 7), False, True),
        ({"stride": 2}, (128, 8, 8), False, True),
        ({"dilation": 2}, (128, 8, 8), False, True),
        ({"groups": 2}, (128, 8, 8), False, True),
        ({"padding": 0}, (128, 8, 8), False, True),
        ({"kernel_size": 2}, (128, 8, 8), False, True),
    ],
)
def test_fft_is_used_only_where_exact_and_faster(options, shape, in_bf16, is_direct, avx2):
    layer = convert_convolutions(nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1} | options))
    with torch.autocast("cpu", enabled=in_bf16):
        assert (
            "aten::convolution" in record_operators(lambda: layer(torch.ones(shape[0], 64, *shape[1:])))
        ) == is_direct


@pytest.mark.parametrize("options", [{"padding": "same"}, {"padding_mode": "reflect"}])
def test_unsupported_convolution_is_not_replaced(options):
    assert not isinstance(convert_convolutions(nn.Conv2d(256, 8, 3, **options)), CpuConv2d)


@pytest.mark.parametrize(
    ("dtype", "trains", "is_fused"),
    [(torch.bfloat16, True, False), (torch.bfloat16, False, True), (torch.float32, True, True)],
)
def test_fused_attention_is_disabled_only_for_bf16_training(dtype, trains, is_fused):
    torch.manual_seed(0)
    network = bind_component("network", "timm", name="test_vit", pretrained=False)((8, 8, 3)).eval()
    images = torch.rand(2, 3, 8, 8).to(dtype)
    expected = network(images.float())
    with autocast(images), torch.set_grad_enabled(trains):
        assert ("aten::scaled_dot_product_attention" in record_operators(lambda: network(images))) == is_fused
        assert torch.cosine_similarity(network(images).float(), expected).min() > 0.99
