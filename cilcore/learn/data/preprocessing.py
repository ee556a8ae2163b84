"""Selects the noise, augmentation and normalization for a stage's training and evaluation."""

from dataclasses import replace

import torch

from cilcore.data.noise import compute_noise_mask
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import ImageSource
from cilcore.learn.data.resized_crop import AREA_RANGE, ResizedCropper
from cilcore.learn.plugins import registry
from cilcore.spec.network_sizes import get_input_size
from cilcore.spec.planning.stages import StageConfig
from cilcore.spec.recipe import ComponentConfig, Noise, Normalization

IDENTITY_NORMALIZATION = Normalization(mean=[0], sd=[1])
RESIZED_CROP = "resized_crop_flip"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Preprocessing:
    def __init__(self, dataset: DeviceDataset, config: StageConfig) -> None:
        self.dataset = dataset
        self.config = config
        recipe = config.recipe
        normalizes_itself = registry.get_component("network", recipe.network).entry.normalizes_itself
        self.normalization = (
            IDENTITY_NORMALIZATION if normalizes_itself else recipe.training.normalize or dataset.normalization
        )
        # Expand to width x channels, because broadcasting over only three channels is not vectorized.
        means = dataset.pixel_means if self.normalization.mean == "per_pixel" else self.normalization.mean
        mean, sd = (torch.tensor(v, dtype=torch.float32, device=dataset.device) for v in (means, self.normalization.sd))
        sd = sd.expand(config.shape[1:]).contiguous()
        self.scale = 1 / (255 * sd)
        self.shift = -mean / sd

    def build_training_source(self, task: int) -> ImageSource:
        recipe = self.config.recipe
        return self._build_source(
            "train", None if task == 0 and recipe.scenario.clean_base else recipe.noise, is_training=True
        )

    def build_evaluation_source(self) -> ImageSource:
        noise = self.config.recipe.noise
        split = "test" if self.config.evaluate_on == "test" else "train"
        return self._build_source(split, noise if noise and noise.on_test else None, is_training=False)

    def _build_source(self, split: str, noise: Noise | None, is_training: bool) -> ImageSource:
        online_noise = noise if is_training and noise and noise.redraw else None
        pixels = self.dataset.load_pixels(split, None if online_noise else noise)
        noise_sd = None
        if online_noise:
            is_noisy = torch.from_numpy(compute_noise_mask(online_noise, split, len(pixels))).to(self.dataset.device)
            noise_sd = is_noisy * online_noise.variance**0.5
        source = ImageSource(pixels, self.scale, self.shift, DTYPES[self.config.compute.precision], noise_sd=noise_sd)
        augmentation = self.config.recipe.training.augment
        if not is_training or augmentation.kind == "none":
            return source
        if cropper := self._build_cropper(augmentation):
            margins = self.dataset.load_margins(None if online_noise else noise)
            source = replace(source, cropper=cropper, margins=margins)
            has_later_steps = "after" in augmentation.options
            remainder = augmentation.model_dump() | {"after": "none"} if has_later_steps else "none"
            augmentation = ComponentConfig.from_value(remainder)
        mixes = registry.get_component("augmentation", augmentation).entry.mixes
        return replace(source, augment=registry.bind_options("augmentation", augmentation), mixes=mixes)

    def _build_cropper(self, augmentation: ComponentConfig) -> ResizedCropper | None:
        """Return the resized crop that `augmentation` starts with, if it must read margins or is `fused`."""
        after = augmentation.options.get("after")
        crop = ComponentConfig.from_value(after) if isinstance(after, dict) or after == RESIZED_CROP else augmentation
        if crop.kind != RESIZED_CROP or not (self.dataset.info.margin or crop.options.get("fused")):
            return None
        size = self.config.shape[:2]
        if self.normalization.mean != "per_pixel":
            size = get_input_size(self.config.recipe.network, self.config.shape)
        return ResizedCropper(size, crop.options.get("scale", AREA_RANGE), crop.options.get("padding", 0))
