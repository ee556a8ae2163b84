"""The layers that a recipe is merged from: defaults, presets, methods and grid cells."""

import itertools
import json
import math
from collections import Counter
from functools import cache
from importlib.resources import files
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.spec import limits
from cilcore.spec.catalog import Catalog
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import normalize_name, parse_model, suggest_name
from cilcore.spec.files import parse_document
from cilcore.spec.recipe import FLAT_SECTIONS, ComponentConfig, Recipe
from cilcore.spec.weights import remove_weights_hashes

Layer = dict[str, Any]
LayerGroups = list[list[Layer]]
"""Layers grouped by source, lowest priority first: the preset, the top level, a condition and an arm."""
NON_AXIS_FIELDS = ("name", "levels", "condition", "grid")
SMALL_GENERATOR = {"kind": "wgan_gp", "width": 16, "iterations": 400, "batch_size": 32, "critic_steps": 3}


@cache
def _load_preset_entries() -> dict[str, Layer]:
    return parse_document(files("cilcore.spec").joinpath("presets.yaml").read_text(encoding="utf-8"), "presets")


@cache
def load_presets() -> dict[str, Layer]:
    """Return the spec fields of each preset, by name."""
    return {
        name: {field: value for field, value in entry.items() if field not in ("class_count", "domain_count")}
        for name, entry in _load_preset_entries().items()
    }


def get_preset(name: str | None) -> Layer:
    if name is not None and name not in load_presets():
        raise InvalidInput("preset", f"unknown preset {name[:100]!r}; {suggest_name(name, load_presets())}")
    return {} if name is None else load_presets()[name]


def describe_benchmark_differences(preset: str | None, dataset_name: str, dataset: DatasetInfo) -> list[str]:
    """Return a note for each count of `dataset` that differs from the benchmark's.

    The benchmark is that of `preset`, unless `dataset_name` is another preset's dataset, as in a study of several.
    """
    if preset is None:
        return []
    entries = _load_preset_entries()
    names = {entry["dataset"]: name for name, entry in entries.items()} | {entries[preset]["dataset"]: preset}
    preset = names.get(normalize_name(dataset_name, names), preset)
    counts = [
        ("classes", len(dataset.labels), entries[preset]["class_count"]),
        ("domains", len(dataset.domains or ()), entries[preset].get("domain_count")),
    ]
    return [
        f"Dataset {dataset_name} has {count:,} {noun}, but the benchmark of preset {preset} has {expected_count:,}, "
        "so the results are not comparable with published ones."
        for noun, count, expected_count in counts
        if expected_count not in (None, count)
    ]


def get_dataset_defaults(name: str, dataset: DatasetInfo) -> Layer:
    height, width, channels = dataset.shape
    scenario = {"increment": max(2, len(dataset.labels) // 10)}
    if max(height, width) < 32 or (channels == 1 and max(height, width) <= 40):
        training = {"batch_size": 32, "base": {"epochs": 10, "lr": 0.05}, "incremental": {"epochs": 10, "lr": 0.02}}
        return {"network": "convnet", "scenario": scenario, "training": training, "generator": SMALL_GENERATOR}
    if max(height, width) <= 40:
        # Mirroring does not preserve a digit's class.
        augment = "crop" if normalize_name(name, ["svhn"]) == "svhn" else "crop_flip"
        return {"network": "resnet32", "scenario": scenario, "training": {"augment": augment}}
    training = {"batch_size": 64, "augment": "resized_crop_flip"}
    # Of a whole photo at 256 pixels, the network reads 224, as is usual for ImageNet.
    network = {"kind": "resnet18", "crop": 0.875} if dataset.margin and height == 256 else "resnet18"
    return {"network": network, "scenario": scenario, "training": training}


def get_network_defaults(network: ComponentConfig) -> Layer:
    """Return the training defaults of a pretrained `network`, which needs a lower learning rate than a new one."""
    if network.kind not in ("timm", "clip") or network.options.get("pretrained") is False:
        return {}
    phase = {"epochs": 10, "lr": 0.1 if network.is_frozen else 0.01}
    return {"training": {"base": phase, "incremental": phase}}


def insert_method_layer(groups: LayerGroups, catalog: Catalog) -> list[Layer]:
    """Flatten `groups`, and insert the last method's overrides below the group that names the method."""
    method, group_index = find_method(groups)
    lower_layers = [*itertools.chain(*groups[:group_index]), get_method_overrides(method, groups, catalog)]
    network = merge_field("network", lower_layers).get("network")
    if catalog.needs_images(method) and isinstance(network, dict) and network.get("frozen"):
        lower_layers.append({"network": {"frozen": False}})
    return [*lower_layers, *itertools.chain(*groups[group_index:])]


def get_method_overrides(method: ComponentConfig | None, groups: LayerGroups, catalog: Catalog) -> Layer:
    """Return the fields that `method` sets in the arm that `groups` describe."""
    arm_layers = list(itertools.chain(*groups))
    defaults = catalog.get_method_defaults(method)
    if defaults.noisy_overrides and (noise := parse_model(Recipe, merge_field("noise", arm_layers)).noise):
        is_redrawn = noise.resolve_redraw(parse_model(Recipe, merge_field("network", arm_layers)).network)
        if noise.kind == "gaussian" and noise.variance and noise.share == 1 and is_redrawn and not noise.on_test:
            return defaults.overrides | defaults.noisy_overrides
    return defaults.overrides


def find_method(groups: LayerGroups) -> tuple[ComponentConfig | None, int]:
    """Return the last method with its options, and the index of the group that sets its kind."""
    method_entries = [
        (layer["method"], group_index)
        for group_index, group in enumerate(groups)
        for layer in group
        if "method" in layer
    ]
    kind_group_indices = [
        group_index for method, group_index in method_entries if not isinstance(method, dict) or "kind" in method
    ]
    if not method_entries:
        return None, 0
    return parse_model(Recipe, merge_layers(*({"method": method} for method, _ in method_entries))).method, max(
        kind_group_indices, default=0
    )


def find_dataset_reference(groups: LayerGroups) -> tuple[str | None, str | None]:
    """Return the last dataset name, and the hash that is set in the same or a later layer."""
    name = None
    dataset_hash = None
    for layer in itertools.chain(*groups):
        if layer.get("dataset") not in (None, name):
            name = layer["dataset"]
            dataset_hash = None
        dataset_hash = layer.get("dataset_hash", dataset_hash)
    return name, dataset_hash


def merge_layers(*layers: Layer) -> Layer:
    """Merge `layers` recursively, later over earlier. `memory` and a component of another kind are replaced whole."""
    merged: Layer = {}
    for layer in layers:
        for field, value in layer.items():
            merged[field] = value if field == "memory" else _merge_values(merged.get(field), value, field)
    return merged


def merge_field(field: str, layers: list[Layer]) -> Layer:
    """Merge only the top-level `field` of `layers`."""
    return merge_layers(*({field: layer[field]} for layer in layers if field in layer))


def _merge_values(earlier: Any, later: Any, field: str) -> Any:
    if isinstance(earlier, str) and earlier != "none" and isinstance(later, dict):
        earlier = {"kind": earlier}
    if isinstance(earlier, dict) and isinstance(later, str):
        later = {"kind": later}
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    if "kind" in earlier and later.get("kind", earlier["kind"]) != earlier["kind"]:
        if field not in FLAT_SECTIONS:
            return later
        earlier = {name: value for name, value in earlier.items() if name in FLAT_SECTIONS[field].model_fields}
    return merge_layers(earlier, later)


def expand_grid(grid: Layer, field: str = "grid") -> list[Layer]:
    """Return every combination of the axes' values, each as a mapping from dotted field to value."""
    try:
        axes = flatten_grid(grid)
    except InvalidInput as error:
        raise InvalidInput(field + error.field.removeprefix("grid"), error.cause) from None
    if (count := math.prod(map(len, axes.values()))) > limits.MAX_ARMS_PER_CONDITION:
        raise InvalidInput(
            field, f"makes {min(count, 10**18):,} combinations; the limit is {limits.MAX_ARMS_PER_CONDITION}"
        )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def flatten_grid(grid: Layer, prefix: str = "") -> dict[str, list[Any]]:
    """Return the values of each axis, by dotted field."""
    axes: dict[str, list[Any]] = {}
    for name, values in grid.items():
        field = f"{prefix}{name}"
        if field.count(".") >= limits.MAX_NESTING_DEPTH or field.split(".")[0] in NON_AXIS_FIELDS:
            raise InvalidInput(f"grid.{field[:100]}", "cannot be an axis")
        if not (isinstance(values, dict) or (isinstance(values, list) and values)):
            raise InvalidInput(f"grid.{field}", "should be a list of one or more values")
        new_axes = flatten_grid(values, f"{field}.") if isinstance(values, dict) else {field: values}
        if duplicates := axes.keys() & new_axes.keys():
            raise InvalidInput(f"grid.{min(duplicates)}", "is given twice, dotted and nested")
        axes |= new_axes
        if len(axes) > limits.MAX_AXES:
            raise InvalidInput("grid", f"has more than {limits.MAX_AXES} axes")
    return axes


def to_nested_layers(cell: Layer) -> list[Layer]:
    """Convert dotted fields to nested layers. Shallow fields come first, so that a kind never replaces its options."""
    layers = []
    for field in sorted(cell, key=lambda field: field.count(".")):
        value = cell[field]
        for part in reversed(field.split(".")):
            value = {part: value}
        layers.append(value)
    return layers


def flatten_layer(layer: Layer, prefix: str = "") -> Layer:
    """Return the leaf values of `layer` by dotted field. This inverts `to_nested_layers`."""
    flat: Layer = {}
    for field, value in layer.items():
        flat |= flatten_layer(value, f"{prefix}{field}.") if isinstance(value, dict) else {f"{prefix}{field}": value}
    return flat


def flatten_settings(layer: Layer) -> Layer:
    """Flatten `layer` like `flatten_layer`, with each `FIELD.kind` shortened to `FIELD`."""
    return {field.removesuffix(".kind"): value for field, value in flatten_layer(layer).items()}


def is_within(field: str, path: str) -> bool:
    """Return whether the dotted `field` is the setting or component at `path`, or one of its options."""
    return f"{field}.".startswith(f"{path.removesuffix('.kind')}.")


def format_level_names(cell: Layer) -> list[str]:
    """Return the parts that `cell` adds to an arm's name, such as ["herding", "bic_an", "variance=0.1"]."""
    suffix_counts = Counter(field.rpartition(".")[2] for field in cell)
    return [
        value
        if isinstance(value, str) and "." not in field
        else f"{_get_short_field_name(field, suffix_counts)}={_format_compact_json(value)}"
        for field, value in cell.items()
    ]


def _get_short_field_name(field: str, suffix_counts: Counter[str]) -> str:
    suffix = field.rpartition(".")[2]
    return suffix if suffix_counts[suffix] == 1 else field


def _format_compact_json(value: Any) -> str:
    return remove_weights_hashes(json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace('"', ""))
