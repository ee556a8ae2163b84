"""Noise and augmentation, against scikit-image and torchvision."""

import numpy as np
import pytest
import torch
from scipy import stats
from skimage.util import random_noise
from torchvision.transforms import RandomResizedCrop

from cilcore.data import noise
from cilcore.learn.components.augmentations.crops import crop_and_flip, resize_crop_and_flip
from cilcore.learn.data.images import add_gaussian_noise
from cilcore.spec.recipe import Noise


def make_generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("variance", [0.001, 0.1, 0.5])
@pytest.mark.parametrize("level", [0, 90, 255])
def test_gaussian_noise_matches_scikit_images_in_distribution(variance, level):
    images = np.full((200, 16, 16, 3), level, np.uint8)
    actual = add_gaussian_noise(torch.from_numpy(images), torch.full([200], variance**0.5), make_generator()).numpy()
    expected = (random_noise(images, "gaussian", 0, var=variance) * 255).astype(np.uint8)
    assert stats.ks_2samp(actual.ravel(), expected.ravel()).statistic < 0.006


def test_zero_noise_preserves_all_pixels():
    image = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    assert (add_gaussian_noise(torch.from_numpy(image)[None], torch.zeros(1), make_generator()).numpy() == image).all()
    assert (noise.add_noise(image, Noise(kind="salt_pepper", amount=0), "train", 0) == image).all()


def test_each_noise_kind_is_deterministic_and_has_the_expected_statistics():
    gray = np.full((64, 64, 3), 128, np.uint8)

    def add_noise(image=gray, index=0, **fields):
        return noise.add_noise(image, Noise(**fields), "train", index)

    assert (add_noise() == add_noise()).all()
    assert (add_noise() != add_noise(index=1)).mean() > 0.9
    assert add_noise(variance=0.01).std() == pytest.approx(25.5, rel=0.03)
    assert add_noise(kind="speckle", variance=0.01).std() == pytest.approx(12.8, rel=0.03)
    assert np.isin(add_noise(kind="salt_pepper", amount=0.2), (0, 255)).mean() == pytest.approx(0.2, abs=0.02)
    ramp = np.tile(np.arange(256, dtype=np.uint8), (400, 1))[..., None]
    assert add_noise(ramp, kind="poisson")[:, 100].std() == pytest.approx(10, rel=0.15)
    dot = np.zeros((9, 9, 3), np.uint8)
    dot[4, 4, 0] = 255
    assert add_noise(dot, kind="blur", sigma=1)[4, 4].tolist() == [int(255 / (2 * np.pi)), 0, 0]
    assert noise.compute_noise_mask(Noise(share=0.3), "train", 1000).sum() == 300


def test_crop_flip_gives_every_window_of_the_padded_image():
    image = torch.randint(1, 256, (10, 12, 3), generator=make_generator(), dtype=torch.uint8)
    padded = np.pad(image.numpy(), ((4, 4), (4, 4), (0, 0)))
    windows = [padded[top : top + 10, left : left + 12] for top in range(9) for left in range(9)]
    expected = {window[:, ::direction].tobytes() for window in windows for direction in (1, -1)}
    assert {
        crop.tobytes() for crop in crop_and_flip(image.expand(3000, -1, -1, -1), make_generator()).numpy()
    } == expected


def test_resized_crops_are_distributed_as_torchvisions():
    rows, columns = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    image = torch.stack([rows, columns], dim=2).to(torch.uint8)
    crops = resize_crop_and_flip(image.expand(4000, -1, -1, -1), make_generator())
    low = crops.amin((1, 2)).round()
    high = crops.amax((1, 2)).round()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        boxes = np.array([RandomResizedCrop.get_params(image[..., 0], (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)])
    for actual, expected in zip(torch.cat([low, high - low + 1], dim=1).T.numpy(), boxes.T, strict=True):
        assert stats.ks_2samp(actual, expected).statistic < 0.04
    assert (crops[:, 0, 0, 1] > crops[:, 0, -1, 1]).float().mean() == pytest.approx(0.5, abs=0.03)
