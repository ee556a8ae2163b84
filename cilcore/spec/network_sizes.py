"""Sizes and training costs of networks, for the planner, which cannot import torch."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from pydantic import BaseModel

from cilcore.errors import InvalidInput
from cilcore.spec.clip_models import CLIP_MODELS
from cilcore.spec.fields import suggest_name
from cilcore.spec.recipe import ComponentConfig

Shape = tuple[int, int, int]
"""An image's height, width and channels."""

PROBE_SHAPE = (32, 32, 3)
TRAINING_PASSES = 3  # The backward pass costs twice the forward.
VIT_INCOMPATIBILITIES = {
    "other": "is not an instance of timm's VisionTransformer",
    "distilled": "has a distillation token",
    "pooled": "pools its patch tokens instead of reading a class token",
    "custom_blocks": "has parallel or gated blocks",
}


class NetworkSize(BaseModel):
    """The size of a network. Manifest entries are measured with default options, on images of `PROBE_SHAPE`."""

    values: int
    """Number of values in parameters and buffers, excluding the head."""
    features: int
    flops_per_pixel: int
    """Cost of training on one image, divided by its pixel count."""
    growth: dict[str, float] = {}
    """For each field that depends on the image size, the exponent of the pixel count."""

    def scale_to_shape(self, shape: Shape) -> NetworkSize:
        ratio = shape[0] * shape[1] / (PROBE_SHAPE[0] * PROBE_SHAPE[1])
        scaled_fields = {
            field: max(1, round(getattr(self, field) * ratio**power)) for field, power in self.growth.items()
        }
        return self.model_copy(update=scaled_fields | {"growth": {}})


class _Architecture(NamedTuple):
    value_count: int
    feature_count: int
    input_size: int
    megaflops: int
    family: str
    """`vit`, a key of `VIT_INCOMPATIBILITIES`, or `unpooled` if the output is not one vector per image."""
    tags: list[str]
    """Tags of the pretrained weights, the default first."""


@cache
def _load_timm_architectures() -> dict[str, _Architecture]:
    rows = map(str.split, files("cilcore.spec").joinpath("timm_models.txt").read_text(encoding="utf-8").splitlines())
    return {row[0]: _Architecture(int(row[1]), int(row[2]), int(row[3]), int(row[4]), row[5], row[6:]) for row in rows}


def _find_architecture(network: ComponentConfig) -> _Architecture | None:
    return _load_timm_architectures().get(network.options.get("name", "").removeprefix("timm/").partition(".")[0])


def get_input_size(network: ComponentConfig, shape: Shape) -> tuple[int, int]:
    """Return the height and width to which a built-in `network` resizes or crops images of `shape`."""
    if network.kind == "clip":
        return (CLIP_MODELS[network.options["name"]].input_size,) * 2
    if network.kind == "timm" and (metadata := _find_architecture(network)):
        return (network.options.get("size") or metadata.input_size,) * 2
    fraction = network.options.get("crop", 1) if network.kind == "resnet18" else 1
    return round(shape[0] * fraction), round(shape[1] * fraction)


def estimate_pretrained_size(network: ComponentConfig, shape: Shape) -> NetworkSize | None:
    """Return the size of a `timm` or `clip` network, or None for another kind or an unknown name."""
    if network.kind == "clip" and (entry := CLIP_MODELS.get(network.options.get("name", ""))):
        flops_per_pixel = max(1, TRAINING_PASSES * 10**6 * entry.megaflops // (shape[0] * shape[1]))
        return NetworkSize(values=entry.value_count, features=entry.feature_count, flops_per_pixel=flops_per_pixel)
    return estimate_timm_size(network, shape) if network.kind == "timm" else None


def estimate_timm_size(network: ComponentConfig, shape: Shape) -> NetworkSize | None:
    """Return the size of a timm `network`, or None if timm_models.txt lacks its name, as it may for a stored study."""
    if (metadata := _find_architecture(network)) is None:
        return None
    flops = (
        TRAINING_PASSES
        * 1e6
        * metadata.megaflops
        * ((network.options.get("size") or metadata.input_size) / metadata.input_size) ** 2
    )
    flops_per_pixel = max(1, round(flops / (shape[0] * shape[1])))
    return NetworkSize(values=metadata.value_count, features=metadata.feature_count, flops_per_pixel=flops_per_pixel)


def check_timm_name(network: ComponentConfig) -> None:
    """Raise `InvalidInput` if timm lacks the model or its weights, or the model does not pool its output."""
    name = network.options["name"].removeprefix("timm/")
    architectures = _load_timm_architectures()
    architecture, _, tag = name.partition(".")
    if (metadata := architectures.get(architecture)) is None:
        raise InvalidInput("network.name", f"timm has no model {name!r}; {_suggest_architecture(name)}")
    if metadata.family == "unpooled":
        message = f"{architecture} outputs tokens or a feature map, not one feature vector per image"
        raise InvalidInput("network.name", f"{message}; use {architecture.removesuffix('_enc')}")
    if not metadata.tags and (tag or network.options["pretrained"]):
        raise InvalidInput("network.name", f"timm has no pretrained weights for {architecture}")
    if tag and tag not in metadata.tags:
        hint = suggest_name(name, (f"{architecture}.{weights_tag}" for weights_tag in metadata.tags))
        raise InvalidInput("network.name", f"timm has no model {name!r}; {hint}")


def check_vit_support(method: ComponentConfig, network: ComponentConfig) -> None:
    """Raise `InvalidInput` unless `network` supports a `method` that is registered with `needs_vit`."""
    metadata = _find_architecture(network) if network.kind == "timm" else None
    if metadata is None or metadata.family != "vit":
        name = network.options["name"] if metadata else network.kind
        raise InvalidInput(
            "network", describe_unsupported_vit(method.kind, name, metadata.family if metadata else "other")
        )


def describe_unsupported_vit(method: str, network: str, family: str) -> str:
    return (
        f"{method} needs a vision transformer with a class token and standard blocks, but {network} "
        f"{VIT_INCOMPATIBILITIES[family]}; use one such as {{kind: timm, name: vit_base_patch16_224.augreg_in21k}}"
    )


def _suggest_architecture(name: str) -> str:
    """Return a hint for an unknown `name`. A name with a slash is treated as a Hugging Face repository id."""
    architectures = _load_timm_architectures()
    repository = name.rpartition("/")[2].partition(".")[0]
    words = set(re.findall("[a-z]+|[0-9]+", repository.lower())) - {"in", "k", "1", "21", "22"}  # Dataset suffixes.
    matches = [
        candidate for candidate in architectures if words and words <= set(re.findall("[a-z]+|[0-9]+", candidate))
    ]
    if matches:
        shortest = min(matches, key=len)
        hint = f"did you mean {shortest!r}? Its weights are {', '.join(architectures[shortest].tags[:12]) or 'none'}"
    elif not (hint := suggest_name(repository, architectures)).startswith("did"):
        hint = "`timm.list_pretrained()` lists them"
    return f"use timm's name of the model, not its Hugging Face id; {hint}" if "/" in name else hint


def resolve_timm_name(name: str) -> str:
    """Return `name` with the tag of its weights, and with the architecture that those weights were trained with.

    The default tag may differ between versions of timm. timm also lists CLIP weights that need QuickGELU under the
    architecture with GELU, which computes different features.
    """
    architectures = _load_timm_architectures()
    architecture, _, tag = name.removeprefix("timm/").partition(".")
    if not tag and (metadata := architectures.get(architecture)) and metadata.tags:
        tag = metadata.tags[0]
    variant = architecture.replace("_clip_", "_clip_quickgelu_")
    if variant in architectures and tag in architectures[variant].tags:
        architecture = variant
    return f"{architecture}.{tag}" if tag else name.removeprefix("timm/")
