"""The `Backbone` operations that a timm architecture does not support, for the planner, which cannot import torch."""

from functools import cache
from importlib.resources import files

from cilcore.spec.recipe import ComponentConfig

LIMITATIONS = "lacks_feature_maps", "lacks_split"


@cache
def _load_limitations() -> dict[str, list[str]]:
    lines = files("cilcore.spec").joinpath("timm_limitations.txt").read_text(encoding="utf-8").splitlines()
    return {architecture: limitations for architecture, *limitations in map(str.split, lines)}


def has_limitation(network: ComponentConfig, limitation: str) -> bool:
    name = network.options["name"] if network.kind == "timm" else ""
    return limitation in _load_limitations().get(name.removeprefix("timm/").partition(".")[0], ())
