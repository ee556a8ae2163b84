"""Properties of the arms of a resolved spec: display identity, grid levels, evaluation data and metrics."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.results.metrics import AVERAGE_NAMES, METRICS
from cilcore.spec.recipe import Scenario
from cilcore.spec.resolution.conditions import get_cross_condition_name
from cilcore.spec.scenario import split_tasks
from cilcore.stats.formatting import format_list
from cilcore.stats.responses import ArmIdentity, OrderUnit

_ABSENT = object()


def build_arm_identities(spec: Json) -> list[ArmIdentity]:
    rows = [get_cross_condition_name(arm, spec) for arm in spec["arms"]]
    color_indices = {row: index for index, row in enumerate(dict.fromkeys(rows))}
    condition_axes = {condition["name"]: condition["levels"] for condition in spec["conditions"]}
    return [
        ArmIdentity(
            condition=arm["condition"],
            name=arm["name"],
            row=row,
            bound=arm["bound"],
            colour=color_indices[row],
            levels={
                axis: level
                for axis, level in get_arm_levels(arm).items()
                if axis not in condition_axes.get(arm["condition"], ())
            },
        )
        for arm, row in zip(spec["arms"], rows, strict=True)
    ]


def get_arm_levels(arm: Json) -> dict[str, str]:
    return {axis: format_level(value) for axis, value in arm["levels"].items()}


def build_grid_levels(arms: Mapping[int, tuple[Json, ArmIdentity]]) -> dict[int, dict[str, str]]:
    """Return the factor levels of the arms in the grid, which are the arms with the most common set of axes.

    Named arms or conditions that are crossed with the grid form an additional axis.
    """
    counts = Counter(frozenset(arm["levels"]) for arm, _ in arms.values())
    axes = max(counts, key=lambda axes: (counts[axes], len(axes)))
    members = {key: member for key, member in arms.items() if member[0]["levels"].keys() == axes}
    grid = {key: get_arm_levels(arm) for key, (arm, _) in members.items()}
    rows = {key: (identity.row, identity.levels) for key, (_, identity) in members.items()}
    conditions = {
        key: (
            str(identity.condition),
            {axis: level for axis, level in grid[key].items() if axis not in identity.levels},
        )
        for key, (_, identity) in members.items()
    }
    for axis, named_levels in {"arm": rows, "condition": conditions}.items():
        if len({name for name, _ in named_levels.values()}) > len(
            {frozenset(levels.items()) for _, levels in named_levels.values()}
        ):
            for key, (name, levels) in named_levels.items():
                grid[key][axis] = name.rsplit("+", len(levels))[0]  # Strip one name suffix per level.
    return grid


def get_order_unit(spec: Json) -> OrderUnit:
    """Return what the study's `class_orders` permute."""
    return "domain_order" if all(arm["scenario"].get("kind") == "domain" for arm in spec["arms"]) else "class_order"


def count_scored_classes(arm: Json, orders: Sequence[int | list[Any]], dataset: Json) -> dict[int, int]:
    """Map the index of each scored task of the longest of `orders` to the number of classes evaluated after it."""
    scenario = Scenario(**arm["scenario"])
    item_count = len(dataset["domains" if scenario.kind == "domain" else "labels"])
    order_length = max(item_count if isinstance(order, int) else len(order) for order in orders)
    first = scenario.first_scored_task
    tasks = split_tasks(scenario, order_length, len(dataset["labels"]))[first:]
    return {task_index: task.stop - tasks[0].start for task_index, task in enumerate(tasks, first)}


def find_arms_by_levels(arms: Sequence[Json], levels: Iterable[str]) -> list[int]:
    """Return the indices of the `arms` that match all `levels`, each of the form AXIS=VALUE."""
    indices = list(range(len(arms)))
    for level in levels:
        axis, equals, level_text = level.partition("=")
        if not (axis and equals):
            raise InvalidInput("level", f"should be AXIS=VALUE, such as selector=herding, not {level!r:.100}")
        _validate_level(arms, axis, level_text)
        indices = [index for index in indices if _is_level_match(_get_axis_value(arms[index], axis), level_text)]
        if not indices:
            raise InvalidInput("level", f"no arm matches both {level!r:.100} and the preceding levels")
    return indices


def _validate_level(arms: Sequence[Json], axis: str, level_text: str) -> None:
    values = [value for arm in arms if (value := _get_axis_value(arm, axis)) is not _ABSENT]
    if not values:
        axes = list(dict.fromkeys(level_name for arm in arms for level_name in arm["levels"]))
        hint = f"the grid has {format_list(axes, limit=10)}" if axes else "name a field of the arms, such as selector"
        raise InvalidInput("level", f"there is no axis {axis!r:.100}; {hint}")
    if not any(_is_level_match(value, level_text) for value in values):
        level_name = list(dict.fromkeys(map(format_level, values)))
        raise InvalidInput(
            "level", f"no arm has {axis} {level_text!r:.100}; choose from {format_list(level_name, limit=10)}"
        )


def _get_axis_value(arm: Json, axis: str) -> Any:
    """Return the arm's grid level on `axis`, or its field at that dotted path if it is outside the grid."""
    if axis in arm["levels"]:
        return arm["levels"][axis]
    value: Any = arm
    for field in axis.split("."):
        value = value.get(field, _ABSENT) if isinstance(value, Mapping) else _ABSENT
    return value


def _is_level_match(value: Any, level_text: str) -> bool:
    if value is _ABSENT:
        return False
    if level_text == format_level(value) or (isinstance(value, Mapping) and value.get("kind") == level_text):
        return True
    try:
        return bool(json.loads(level_text) == value)
    except ValueError, RecursionError:
        return False


def format_level(value: Any) -> str:
    """Format a level as it appears in the generated name of a grid arm."""
    if value is None:
        return "none"
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace('"', "")


def get_scoring_fields(arm: Json) -> Json:
    """Return the fields that determine the evaluation data. Arms are comparable only if these fields are equal."""
    test_noise = arm["noise"] if arm["noise"] and arm["noise"]["on_test"] else {}
    scenario = {"kind": "class", "label_order": "natural"} | arm["scenario"]  # Earlier releases lack these fields.
    training_fields = ("clean_base", "shots", "shot_list", "imbalance")
    return (
        {"dataset_hash": arm["dataset_hash"]}
        | {f"scenario.{field}": value for field, value in scenario.items() if field not in training_fields}
        | {"noise.on_test": bool(test_noise)}
        | {f"noise.{field}": value for field, value in test_noise.items()}
    )


def find_differing_fields(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the fields that are present in all `rows` and have more than one value."""
    shared = [field for field in rows[0] if all(field in row for row in rows)] if rows else []
    return [field for field in shared if any(row[field] != rows[0][field] for row in rows)]


def list_metrics(spec: Json) -> tuple[str, ...]:
    """Return the names of the standard metrics, followed by those that any arm adds and their averages."""
    kinds = (kind for arm in spec["arms"] for kind in get_added_metrics(arm))
    return (*METRICS, *dict.fromkeys(name for kind in kinds for name in (kind, AVERAGE_NAMES.get(kind, kind))))


def get_added_metrics(arm: Json) -> Json:
    """Map the name of each metric in the arm's `metrics` field to its configuration."""
    return {metric if isinstance(metric, str) else metric["kind"]: metric for metric in arm.get("metrics", ())}
