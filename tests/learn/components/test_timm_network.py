"""Preprocessing and weights of the `timm` network."""

import os

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from cilcore.errors import CilError
from cilcore.learn.training.frozen_features import build_backbone
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import bind_component


def preprocess_image(image, **options):
    pixels = transforms.functional.to_tensor(image)[None]
    return (
        bind_component("network", "timm", pretrained=False, **options)((*pixels.shape[2:], 3)).eval().prepare(pixels)[0]
    )


def generate_image(height, width):
    coarse = np.random.default_rng(0).integers(0, 256, (height // 4, width // 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


@pytest.mark.parametrize("shape", [(32, 32), (200, 300), (400, 260)])
def test_preprocessing_matches_timm_transform(shape):
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg("test_vit.r160_in1k").to_dict())
    actual = preprocess_image(generate_image(*shape), name="test_vit.r160_in1k", interpolation="model", crop="model")
    # Pillow rounds to 8-bit values, whose step is 2 / 255 after normalization.
    torch.testing.assert_close(
        actual, timm.data.create_transform(**config)(generate_image(*shape)), atol=3 / 255, rtol=0
    )


def test_options_override_resizing_and_normalization():
    steps = transforms.Resize(64, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(56)
    expected = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize([0, 0.5, 1], 2)])(
        generate_image(32, 32)
    )
    options = {"size": 56, "interpolation": "bicubic", "crop": 0.875, "mean": [0, 0.5, 1], "sd": 2}
    torch.testing.assert_close(
        preprocess_image(generate_image(32, 32), name="test_resnet", **options), expected, atol=1 / 255, rtol=0
    )


def test_center_crop_is_skipped_in_training():
    body = bind_component("network", "timm", name="test_resnet", pretrained=False, size=8, crop=0.5, mean=0, sd=1)(
        (8, 8, 3)
    )
    images = torch.rand(1, 3, 8, 8)
    assert torch.equal(body.train().prepare(images), images)
    assert not torch.equal(body.eval().prepare(images), images)


@pytest.mark.slow
def test_pretrained_features_match_timm():
    try:
        reference = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except OSError as error:
        (pytest.fail if os.environ.get("CIL_TEST_REQUIRE_ALL") else pytest.skip)(f"no pretrained weights: {error}")
    images = torch.rand(2, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    mean, sd = (torch.tensor(reference.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    features, _ = build_backbone(ComponentConfig(kind="timm", name="timm/resnet18.a1_in1k", size=32), (32, 32, 1))(
        images
    )
    torch.testing.assert_close(features, reference((images - mean) / sd), atol=1e-4, rtol=1e-4)


def test_hub_url_is_rejected_as_model_name():
    with pytest.raises(CilError, match="hf-hub:someone/model"):
        build_backbone(ComponentConfig(kind="timm", name="hf-hub:someone/model"), (8, 8, 3))
