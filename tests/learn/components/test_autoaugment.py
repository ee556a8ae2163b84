"""AutoAugment, Cutout, and the scale of the resized crop."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms.autoaugment import _apply_op

from cilcore.learn.components.augmentations import autoaugment
from tests.support.engine import bind_component

ORACLE = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10, fill=128)


def make_images(count, shape=(20, 26, 3)):
    return torch.randint(20, 230, (count, *shape), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def augment_images(kind, images, **options):
    return bind_component("augmentation", kind, **options)(images, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", autoaugment.OPERATIONS)
def test_operation_matches_pillow_at_every_magnitude(name, channels):
    magnitudes, is_signed = ORACLE._augmentation_space(10, (20, 26))[name]
    indices = torch.arange(-9, 10)
    images = make_images(len(indices), (20, 26, channels))
    factor = 1.003 if name == "ShearY" else 1  # Avoids coordinates exactly on the boundary of two pixels.
    actual = autoaugment.OPERATIONS[name](images, (factor * indices / 9).view(-1, 1, 1, 1))
    for image, result, index in zip(images, actual, indices.tolist(), strict=True):
        magnitude = float(magnitudes[abs(index)]) if magnitudes.dim() else 0.0
        magnitude *= -factor if is_signed and index < 0 else factor
        pillow_image = Image.fromarray(image.squeeze().numpy())
        expected = _apply_op(pillow_image, name, magnitude, transforms.InterpolationMode.NEAREST, [128] * channels)
        errors = np.abs(result.squeeze().int().numpy() - np.array(expected))
        if name == "Rotate":  # Pillow computes the coordinates in fixed point.
            assert (errors > 0).mean() < 0.005
        else:
            assert errors.max() <= (name in ("Brightness", "Color", "Contrast", "Sharpness", "AutoContrast"))


def test_operations_are_drawn_per_image_with_the_policy_probabilities(monkeypatch):
    levels_by_name = {name: [] for name in autoaugment.OPERATIONS}
    for name, drawn in levels_by_name.items():
        monkeypatch.setitem(
            autoaugment.OPERATIONS, name, lambda images, levels, drawn=drawn: drawn.append(levels) or images
        )
    augment_images("autoaugment", make_images(100_000, (1, 1, 1)), after="none")
    steps = [step for sub_policy in ORACLE.policies for step in sub_policy]
    for name, drawn in levels_by_name.items():
        levels = torch.cat(drawn)
        chances, indices = np.array([(chance, index or 0) for other, chance, index in steps if other == name]).T
        assert len(levels) == pytest.approx(100_000 * chances.sum() / 25, rel=0.1)
        assert 9 * levels.abs().mean().item() == pytest.approx(np.average(indices, weights=chances), abs=0.15)
        assert levels.mean().abs() < 0.06


def test_gpu_code_path_equals_cpu_code_path(monkeypatch):
    images = make_images(300, (8, 9, 3))
    expected = augment_images("autoaugment", images, cutout=0.5)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(augment_images("autoaugment", images, cutout=0.5), expected)
    assert torch.equal(images, make_images(300, (8, 9, 3)))


@pytest.mark.slow
def test_autoaugment_reads_no_tensor_value_on_the_host():
    images = make_images(4).to("meta")
    assert bind_component("augmentation", "autoaugment", cutout=0.5)(images, None).shape == images.shape


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 3)])
def test_autoaugment_accepts_tiny_images_after_a_resized_crop(shape):
    images = make_images(200, shape)
    assert augment_images("autoaugment", images, cutout=0.5, after="resized_crop_flip").shape == images.shape


@pytest.mark.parametrize("size", [4, 0.5])
def test_cutout_erases_a_clipped_square_around_every_center(size):
    images = make_images(1, (8, 9, 3))
    planes = images[0].permute(2, 0, 1)
    expected = [
        transforms.functional.erase(planes, max(y - 2, 0), max(x - 2, 0), min(y + 2, 4), min(x + 2, 4), 0)
        for y in range(8)
        for x in range(9)
    ]
    actual = augment_images("cutout", images.expand(1000, -1, -1, -1), size=size, after="none")
    assert torch.equal(actual.permute(0, 3, 1, 2).unique(dim=0), torch.stack(expected).unique(dim=0))


def test_resized_crop_scale_bounds_the_area_also_in_after():
    coordinates = torch.stack(torch.meshgrid(torch.arange(40), torch.arange(40), indexing="ij"), dim=2)
    images = coordinates.byte().expand(500, -1, -1, -1)
    crops = augment_images("resized_crop_flip", images, scale=[0.2, 0.3])
    areas = (crops.amax((1, 2)) - crops.amin((1, 2)) + 1).prod(1) / 40**2
    assert [areas.min(), areas.mean(), areas.max()] == pytest.approx([0.2, 0.25, 0.3], abs=0.015)
    after = {"kind": "resized_crop_flip", "scale": [0.2, 0.3]}
    assert torch.equal(augment_images("cutout", images, size=0, after=after), crops)
