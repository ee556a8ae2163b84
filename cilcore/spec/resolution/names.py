"""Generate an arm's name and levels. Both state only values that are in effect after resolution."""

from collections.abc import Collection
from typing import Any

from cilcore.spec.recipe import Recipe
from cilcore.spec.resolution import conditions, layers
from cilcore.spec.resolution.conditions import CONDITION_AXES, get_section
from cilcore.spec.resolution.layers import Layer, flatten_settings, is_within
from cilcore.spec.study import Arm

UNNAMED_FIELDS = {"name", "levels", "condition", "grid", "bound", "search", "search_start"}
TUNED = "tuned"
DISABLED_VALUES = (None, False, "none")


def find_effective_settings(raw_layers: list[Layer], merged: Arm, resolved: Arm) -> Layer:
    """Return the settings of `raw_layers` that no later layer overrides and that `resolved` uses.

    `merged` is the arm before its unused fields were cleared.
    """
    merged_settings, resolved_settings = (
        flatten_settings(arm.model_dump(exclude=UNNAMED_FIELDS)) for arm in (merged, resolved)
    )
    return {
        field: value
        for field, value in flatten_settings(layers.merge_layers(*raw_layers)).items()
        if value in DISABLED_VALUES
        or (field in resolved_settings and resolved_settings[field] == merged_settings.get(field))
    }


def build_name_and_levels(
    arm: Arm, raw_arm: Layer, cell: Layer, effective: Layer, omitted_sections: Collection[str]
) -> tuple[str, Layer]:
    """Return the name and the levels of the arm that `raw_arm` produces in the grid's `cell`."""
    cell = _filter_settings(cell, effective)
    title, inherited = _split_name(arm)
    levels = _refresh_levels(arm) | cell
    arm_fields = {} if arm.name else {field: raw_arm[field] for field in raw_arm if field not in UNNAMED_FIELDS}
    searched = [
        path for path in arm.search or () if any(is_within(field, path) for field in flatten_settings(arm_fields))
    ]
    fixed = effective.keys() - flatten_settings(cell).keys()
    arm_fields = _filter_settings(
        arm_fields, {field: effective[field] for field in fixed if not any(is_within(field, path) for path in searched)}
    )
    parts = [title]
    for group in (arm_fields, {axis: levels[axis] for axis in [*inherited, *cell]}):
        parts += layers.format_level_names(
            {field: value for field, value in group.items() if get_section(field) not in omitted_sections}
        )
    parts.insert(1 + len(arm_fields), "+".join(map(_format_searched_field, searched)))
    if name := "+".join(filter(None, parts)):
        return name, levels
    tuned = {path.removesuffix(".kind"): _format_searched_field(path) for path in arm.search or ()}
    return conditions.get_default_arm_name(arm.model_dump() | tuned), levels


def _format_searched_field(path: str) -> str:
    return f"{path.removesuffix('.kind').rpartition('.')[2]}={TUNED}"


def _filter_settings(layer: Layer, settings: Layer, prefix: str = "") -> Layer:
    """Return `layer` without the leaves that `settings` lacks or has another value for."""
    filtered: Layer = {}
    for field, value in layer.items():
        if not isinstance(value, dict):
            is_match = settings.get(f"{prefix}{field}".removesuffix(".kind"), ...) == value
            filtered |= {field: value} if is_match else {}
        elif (inner := _filter_settings(value, settings, f"{prefix}{field}.")) or not value:
            filtered[field] = inner
    return filtered


def _split_name(arm: Arm) -> tuple[str | None, list[str]]:
    """Split the name of a resolved arm that is submitted again into its title and the axes that generated the rest."""
    levels = {axis: level for axis, level in arm.levels.items() if get_section(axis) not in CONDITION_AXES}
    suffix = "+".join(layers.format_level_names(levels))
    if arm.name and levels and f"+{arm.name}".endswith(f"+{suffix}"):
        return arm.name.removesuffix(suffix).removesuffix("+"), list(levels)
    return arm.name, []


def _refresh_levels(arm: Arm) -> Layer:
    """Replace each level that the arm's fields contradict, as they may in an edited resolved spec."""
    if not arm.levels:
        return {}
    settings = flatten_settings(arm.model_dump(include=Recipe.model_fields.keys() - CONDITION_AXES))
    settings.pop("network.name", None)  # Resolution appends a tag to a timm name.

    def refresh_level(path: str, level: Any) -> Any:
        if isinstance(level, dict):
            kind = level.get("kind")
            if kind and refresh_level(path, kind) != kind:
                return settings[path]
            return {field: refresh_level(f"{path}.{field}", value) for field, value in level.items()}
        actual = settings.get(path.removesuffix(".kind"), level)
        is_current = level is None or isinstance(level, list) or level == actual or (level, actual) == ("none", None)
        return level if is_current else actual

    return {axis: refresh_level(axis, level) for axis, level in arm.levels.items()}
