"""The CLIP models that a spec may name."""

from typing import NamedTuple

DEFAULT_CLIP_NAME = "timm/vit_base_patch16_clip_224.openai"
TEST_CLIP_NAME = "test_clip"
"""A tiny model with seeded random weights, which needs no download."""


class ClipEntry(NamedTuple):
    """A model's configuration and tag in open_clip, and the size of its image encoder."""

    architecture: str
    tag: str
    value_count: int
    feature_count: int
    megaflops: int
    input_size: int = 224


CLIP_MODELS = {
    "timm/vit_base_patch32_clip_224.openai": ClipEntry("ViT-B-32", "openai", 87_849_216, 512, 8_820),
    DEFAULT_CLIP_NAME: ClipEntry("ViT-B-16", "openai", 86_192_640, 512, 35_130),
    "timm/vit_large_patch14_clip_224.openai": ClipEntry("ViT-L-14", "openai", 303_966_208, 768, 162_030),
    "timm/vit_large_patch14_clip_336.openai": ClipEntry("ViT-L-14-336", "openai", 304_293_888, 768, 381_920, 336),
    "laion/CLIP-ViT-B-32-laion2B-s34B-b79K": ClipEntry("ViT-B-32", "laion2b_s34b_b79k", 87_849_216, 512, 8_820),
    "laion/CLIP-ViT-B-16-laion2B-s34B-b88K": ClipEntry("ViT-B-16", "laion2b_s34b_b88k", 86_192_640, 512, 35_130),
    "laion/CLIP-ViT-L-14-laion2B-s32B-b82K": ClipEntry("ViT-L-14", "laion2b_s32b_b82k", 303_966_208, 768, 162_030),
    TEST_CLIP_NAME: ClipEntry("", "", 32_384, 16, 1, 16),
}
"""By Hugging Face repository. The list is closed, so a name can refer to no path or URL."""
