"""Option defaults that depend on the rest of an arm.

They cannot be the component's defaults, which must preserve the meaning of stored specs that lack the option.
"""

from cilcore.spec.catalog import Catalog
from cilcore.spec.network_sizes import resolve_timm_name
from cilcore.spec.recipe import ComponentConfig, Recipe
from cilcore.spec.resolution.layers import Layer, merge_layers

CROPS = ("none", "crop", "crop_flip", "resized_crop_flip")


def adjust_network_options(arm: Recipe, options: Layer, catalog: Catalog) -> Layer:
    """Return the network's `options`, with arm-specific defaults for those that the arm does not set."""
    if arm.network.kind == "timm" and options["pretrained"]:
        options = options | {"name": resolve_timm_name(options["name"])}
        options = _override_unset_options(arm.network, options, interpolation="model", crop="model")
    return _override_unset_options(arm.network, options, **catalog.get_method_defaults(arm.method).network_defaults)


def adjust_augmentation_options(arm: Recipe, options: Layer, layers: list[Layer]) -> Layer:
    """Return the augmentation's `options`, with `after` defaulting to the last crop that `layers` name."""
    if "after" not in options:
        return options
    crop = ComponentConfig(kind="none")
    merged: Layer = {}
    for layer in layers:
        if isinstance(training := layer.get("training"), dict) and training.get("augment"):
            merged = merge_layers(merged, {"augment": training["augment"]})
            if (augment := ComponentConfig.from_value(merged["augment"])).kind in CROPS:
                crop = augment
    return _override_unset_options(arm.training.augment, options, after=crop.model_dump())


def _override_unset_options(component: ComponentConfig, options: Layer, **overrides: object) -> Layer:
    return options | {
        option: overrides[option] for option in overrides.keys() & options.keys() - component.options.keys()
    }
