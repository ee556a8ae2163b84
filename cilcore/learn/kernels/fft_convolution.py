"""Convolution as a product of Fourier spectra, which needs fewer multiplications than direct convolution.

The transforms are matrix products: on small feature maps they are faster than `torch.fft`, and need no custom backward.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_MAP_SIZE = 16  # The spectra of larger feature maps do not fit in the cache.
TRANSFORM_COST = 50  # Multiplications per spectrum value, as measured with AVX2.
MAX_RELATIVE_COST = 0.75

# Gauss's algorithm: multiplies two complex numbers, as (real, imaginary), with three real multiplications.
IMAGE_COEFFICIENTS = [[1, 1], [1, 0], [0, 1]]
KERNEL_COEFFICIENTS = [[1, 0], [-1, 1], [1, 1]]
PRODUCT_COEFFICIENTS = [[1, 0, -1], [1, 1, 0]]


class Transform(NamedTuple):
    vertical: Tensor
    horizontal: Tensor


_transforms: dict[tuple[int, int], tuple[Transform, Transform, Transform]] = {}  # A dict is traceable by torch.compile.


def is_fft_faster(images: Tensor, weight: Tensor) -> bool:
    """Return whether `convolve_fft` is clearly faster than direct convolution, for a square size-preserving kernel."""
    (count, in_channels, height, side) = images.shape
    (out_channels, _, kernel_size, _) = weight.shape
    period = side + kernel_size // 2
    products = count * in_channels * out_channels
    values = count * (in_channels + out_channels) + in_channels * out_channels
    cost = 3 * period * (period // 2 + 1) * (products + TRANSFORM_COST * values)
    return height == side <= MAX_MAP_SIZE and cost < MAX_RELATIVE_COST * products * (side * kernel_size) ** 2


def convolve_fft(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    count, _, _, side = images.shape
    if (sizes := (side, weight.shape[3])) not in _transforms:
        _transforms[sizes] = _make_transforms(*sizes)
    image_transform, kernel_transform, inverse_transform = _transforms[sizes]
    products = _compute_spectra(images, image_transform) @ _compute_spectra(weight, kernel_transform).mT
    intermediate = inverse_transform.horizontal @ products.view(
        -1, inverse_transform.horizontal.shape[1], count * len(weight)
    )
    output = (inverse_transform.vertical @ intermediate.view(inverse_transform.vertical.shape[1], -1)).view(
        side, side, count, -1
    )
    output = output if bias is None else output + bias
    return output.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _compute_spectra(maps: Tensor, transform: Transform) -> Tensor:
    """Return one matrix over the first two axes of `maps` for each frequency and each of its 3 real multiplications."""
    count, channels, side, _ = maps.shape
    intermediate = transform.vertical @ maps.permute(2, 3, 0, 1).reshape(side, -1)
    return (transform.horizontal @ intermediate.view(-1, 2 * side, count * channels)).view(-1, count, channels)


@torch.inference_mode(False)  # The cached tensors may later be used in training.
def _make_transforms(side: int, kernel_size: int) -> tuple[Transform, Transform, Transform]:
    """Return the image transform, the kernel transform and the inverse transform."""
    period = side + kernel_size // 2  # The convolution is circular, so one zero margin pads both edges.
    frequencies = torch.arange(period, dtype=torch.float64)
    half = period // 2 + 1  # A real signal's spectrum is conjugate symmetric.
    exponents = 2j * math.pi / period * frequencies[:, None]
    image = (-exponents * torch.arange(side)).exp()
    kernel = (exponents * (torch.arange(kernel_size) - kernel_size // 2)).exp()
    hermitian_basis = image[:half] * torch.where(2 * frequencies[:half, None] % period == 0, 1, 2)

    def build_real_transform(basis: Tensor) -> Tensor:
        return torch.view_as_real(basis).mT.flatten(0, 1).float()

    def build_complex_transform(basis: Tensor, coefficients: list[list[int]] | Tensor) -> Tensor:
        real_basis = torch.stack([torch.view_as_real(basis), torch.view_as_real(1j * basis)], 1)
        return (
            torch.einsum("ap,fqtp->faqt", torch.as_tensor(coefficients).double(), real_basis)
            .flatten(2)
            .flatten(0, 1)
            .float()
        )

    return (
        Transform(build_real_transform(image[:half]), build_complex_transform(image, IMAGE_COEFFICIENTS)),
        Transform(build_real_transform(kernel[:half]), build_complex_transform(kernel, KERNEL_COEFFICIENTS)),
        Transform(
            build_real_transform(hermitian_basis).T / period,
            build_complex_transform(image, torch.tensor(PRODUCT_COEFFICIENTS).T).T / period,
        ),
    )
