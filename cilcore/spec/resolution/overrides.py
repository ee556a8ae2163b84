"""Find the fields of a spec that a grid axis overrides."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

from cilcore.spec.resolution import layers
from cilcore.spec.resolution.conditions import CONDITION_AXES, get_section
from cilcore.spec.resolution.layers import FLAT_SECTIONS, Layer, flatten_settings


class OverriddenField(TypedDict):
    """Two dotted paths in the spec, such as `arms.0.corrector` and `grid.corrector`."""

    field: str
    axis: str


class _AxisValues(NamedTuple):
    axis: str
    values: list[Any]


def find_overridden_fields(
    top: Layer, conditions: list[Layer], arms: list[Layer], grid: Layer
) -> list[OverriddenField]:
    """List each overridden field of a valid spec once, with the first axis that overrides it."""
    shared_axes = _index_axes({"grid": grid})
    arm_grids = {f"arms.{index}.grid": arm.get("grid", {}) for index, arm in enumerate(arms)}
    arm_axes = _index_axes(arm_grids)
    method_axes = {field: values for field, values in shared_axes.items() if get_section(field) not in CONDITION_AXES}
    matches = [*_match_axes("", top, shared_axes, arm_axes)]
    for index, condition in enumerate(conditions):
        matches += _match_axes(f"conditions.{index}.", condition, shared_axes, arm_axes)
    for index, (arm, (location, arm_grid)) in enumerate(zip(arms, arm_grids.items(), strict=True)):
        matches += _match_axes(f"arms.{index}.", arm, method_axes, _index_axes({location: arm_grid}))
    matches += _match_axes("grid.", layers.flatten_grid(grid), arm_axes)
    return matches


def describe_overridden_fields(overridden: list[OverriddenField]) -> list[str]:
    return [f"The axis {entry['axis']} overrides the value of {entry['field']}." for entry in overridden]


def describe_ignored_axes(arms: list[Layer], grid: Layer) -> list[str]:
    """Return a note for each arm whose own value replaces the levels of an axis that defines conditions."""
    return [
        f"The value of arms.{index}.{field} overrides the axis {axis_values.axis} for that arm."
        for setting, axis_values in _index_axes({"grid": grid}).items()
        if get_section(setting) in CONDITION_AXES
        for index, arm in enumerate(arms)
        for field in flatten_settings(arm)
        if field == setting or get_section(field) == setting == "memory"
    ]


def _index_axes(grids: dict[str, Layer]) -> dict[str, _AxisValues]:
    """Return the values that `grids`, keyed by location, give each setting. `memory` counts as one setting."""
    index: dict[str, _AxisValues] = {}
    for location, grid in grids.items():
        for axis, levels in layers.flatten_grid(grid).items():
            for field, value in (item for level in levels for item in flatten_settings({axis: level}).items()):
                key = "memory" if get_section(field) == "memory" else field
                index.setdefault(key, _AxisValues(f"{location}.{axis}", [])).values.append(value)
    return index


def _match_axes(prefix: str, layer: Layer, *indexes: dict[str, _AxisValues]) -> Iterator[OverriddenField]:
    settings = flatten_settings(layer)

    def is_section_replaced(path: str, value: Any) -> bool:
        """Return whether `value` replaces the section at `path`, as a different kind discards a component's options."""
        return value in (None, "none") if path in FLAT_SECTIONS else value != settings.get(path)

    for field in settings:
        paths = list(accumulate(field.split("."), "{}.{}".format))
        for path, axis_values in ((path, index[path]) for index in indexes for path in paths if path in index):
            if path == field or any(is_section_replaced(path, value) for value in axis_values.values):
                yield {"field": prefix + field, "axis": axis_values.axis}
                break
