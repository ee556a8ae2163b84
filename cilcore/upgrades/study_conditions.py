"""Add conditions to a study that release 0.1.0 or 0.2.0 stored in a database, a bundle or a run directory.

Migration 0005 runs this module, so its output must never change. It therefore has its own copies of the merging and
naming rules of release 0.3.0. A later change of format needs a separate converter.
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json

_MAX_CONDITIONS = 200  # Those releases allowed 200 arms, so only an edited file has more.
_MAX_NAME_LENGTH = 200
_RECIPE_FIELDS = (
    "method", "network", "head", "scenario", "training", "noise", "label_noise", "memory", "selector", "replay",
    "generator", "loss", "rebalance", "corrector",
)  # fmt: skip
_PROBLEM_FIELDS = ("dataset", "dataset_hash", "scenario", "noise", "label_noise")
_CONDITION_AXES = (*_PROBLEM_FIELDS, "memory")
_FLAT_SECTIONS = ("noise", "replay", "rebalance")
_SCENARIO_FIELDS = ("base_classes", "increment", "base", "clean_base", "tasks")
_NOISE_DEFAULTS: Json = {
    "noise.kind": "gaussian",
    "noise.variance": 0.01,
    "noise.amount": 0.05,
    "noise.sigma": 1.0,
    "noise.redraw": True,
    "noise.share": 1.0,
    "noise.on_test": False,
    "noise.seed": 0,
}


@dataclass
class _Condition:
    name: str | None
    levels: Json
    layers: list[Json]
    problem: Json
    """The settings that all of its arms share, by dotted field."""

    @property
    def memory(self) -> Json | None:
        return _merge_layers(*self.layers).get("memory")


def upgrade_study(stored: Json) -> Json:
    """Convert a study to the format of release 0.3.0. Every arm keeps its name and its index.

    Args:
        stored: A mapping with the study's `spec` and `provenance`. It is not modified.

    Returns:
        A mapping with the converted `spec` and `provenance`.

    Raises:
        InvalidInput: `stored` is malformed, or has too many conditions.
    """
    try:
        spec = stored["spec"]
        provenance = dict(stored["provenance"])
        dataset = provenance.pop("dataset")
        top_level = provenance.pop("written", {})
        arms = [arm | {field: spec[field] for field in ("dataset", "dataset_hash")} for arm in spec["arms"]]
        conditions, arm_conditions = _group_arms(arms)
        _assign_condition_names(conditions)
        origin = {
            "document": None,
            "extensions": [],
            "defaults": {spec["dataset_hash"]: _build_defaults(spec, dataset["shape"])},
            # In those releases a method overrode all top-level fields, so it is the upper layer.
            "top": [
                [{field: value for field, value in top_level.items() if field != "method"}],
                [{"method": top_level.get("method")}],
            ],
            "starts": [{"title": None, "levels": c.levels, "layers": c.layers} for c in conditions],
            "own": [],
        }
        recipe = {field: spec[field] for field in _RECIPE_FIELDS if field in spec}
        resolved = [_merge_layers(recipe, *c.layers) | {"name": c.name, "levels": c.levels} for c in conditions]
        arms = [arm | {"condition": c.name, "bound": False} for arm, c in zip(arms, arm_conditions, strict=True)]
        return {
            "spec": spec | {"arms": arms, "conditions": resolved if len(resolved) > 1 else []},
            "provenance": provenance | {"datasets": {dataset["hash"]: dataset}, "origin": origin},
        }
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise InvalidInput("body", f"has a damaged spec or provenance ({type(error).__name__}: {error})") from None


def is_noop_noise(noise: Json) -> bool:
    """Return whether the stored `noise` leaves every image unchanged."""
    strengths = {"salt_pepper": noise["amount"], "blur": noise["sigma"], "poisson": 1}
    return not (strengths.get(noise["kind"], noise["variance"]) and noise["share"])


def _group_arms(arms: list[Json]) -> tuple[list[_Condition], list[_Condition]]:
    """Return the distinct conditions, and the condition of each arm.

    Arms from a grid are grouped first. Any other arm joins the first condition with its problem and its memory.
    """
    cells = [
        {field: level for field, level in arm["levels"].items() if _get_section(field) in _CONDITION_AXES}
        for arm in arms
    ]
    conditions: list[_Condition] = []
    condition_by_arm: dict[int, _Condition] = {}
    for index in sorted(range(len(arms)), key=lambda index: not cells[index]):
        arm = arms[index]
        cell = cells[index]
        problem = _get_problem_settings(arm)
        memory_layers = _to_nested_layers({field: cell[field] for field in cell if _get_section(field) == "memory"})
        memory = _merge_layers(*memory_layers).get("memory", arm["memory"])
        candidates = [condition for condition in conditions if condition.problem == problem]
        matches = [condition for condition in candidates if condition.memory == memory]
        if not matches and not memory_layers:
            matches = candidates
        if not matches:
            if len(conditions) == _MAX_CONDITIONS:
                raise InvalidInput("arms", f"make more than {_MAX_CONDITIONS} conditions, which is the limit")
            is_new_cell = cell and all(condition.levels != cell for condition in conditions)
            layers = [{field: arm[field] for field in _PROBLEM_FIELDS}, *memory_layers]
            matches = [_Condition(_format_name(cell) if is_new_cell else None, cell, layers, problem)]
            conditions += matches
        condition_by_arm[index] = matches[0]
    return conditions, [condition_by_arm[index] for index in range(len(arms))]


def _get_problem_settings(arm: Json) -> Json:
    """Return the arm's scenario and noise by dotted field. Their order and number types determine condition names."""
    problem = {f"scenario.{field}": arm["scenario"][field] for field in _SCENARIO_FIELDS}
    problem["label_noise"] = float(arm["label_noise"])
    noise = None if arm["noise"] is None or is_noop_noise(arm["noise"]) else arm["noise"]
    if noise is None:
        problem["noise"] = None
    else:
        for field, default in _NOISE_DEFAULTS.items():
            value = noise[field.removeprefix("noise.")]
            problem[field] = float(value) if isinstance(default, float) else value
    problem["scenario.clean_base"] &= bool(noise or arm["label_noise"])
    return problem


def _assign_condition_names(conditions: list[_Condition]) -> None:
    """Name each unnamed condition by the settings that distinguish it. A single condition has no name."""
    if len(conditions) == 1:
        conditions[0].name = None
        return
    problems = [condition.problem for condition in conditions]
    for condition in conditions:
        if condition.name is None:
            levels = _find_distinguishing_levels(condition.problem, problems)
            sections = set(map(_get_section, levels))
            condition.levels = {f: v for f, v in condition.levels.items() if _get_section(f) not in sections} | levels
            condition.name = _format_name(condition.levels) or "default"
    name_counts = Counter[str]()
    for condition in conditions:
        name = str(condition.name)[:_MAX_NAME_LENGTH]
        name_counts[name] += 1
        suffix = f" ({name_counts[name]})" if name and name_counts[name] > 1 else ""
        condition.name = name[: _MAX_NAME_LENGTH - len(suffix)] + suffix


def _find_distinguishing_levels(problem: Json, problems: list[Json]) -> Json:
    levels = {
        field: value
        for field, value in problem.items()
        if any(value != other.get(field, _NOISE_DEFAULTS.get(field, ...)) for other in problems)
    }
    if "noise" not in problem and "noise" not in map(_get_section, levels) and any("noise" in p for p in problems):
        levels["noise"] = problem["noise.kind"]
    if all(other["scenario.base_classes"] == other["scenario.increment"] for other in problems):
        levels.pop("scenario.base_classes", None)
    if "noise" in map(_get_section, levels):
        levels.pop("scenario.clean_base", None)
    return levels


def _format_name(levels: Json) -> str:
    suffix_counts = Counter(field.rpartition(".")[2] for field in levels)
    parts = []
    for field, value in levels.items():
        suffix = field.rpartition(".")[2]
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace('"', "")
        is_kind = isinstance(value, str) and "." not in field
        parts.append(value if is_kind else f"{suffix if suffix_counts[suffix] == 1 else field}={text}")
    return "+".join("clean" if part == "noise=null" else part for part in parts if part)


def _build_defaults(spec: Json, shape: list[int]) -> Json:
    """Return the defaults in effect at submission, with the values that depend on other fields reset."""
    reset: Json = {"scenario.base_classes": None, **({"noise.redraw": None} if spec["noise"] else {})}
    if isinstance(network := spec["network"], dict) and network["kind"] == "timm" and network.get("pretrained"):
        reset |= {"network.interpolation": "bilinear", "network.crop": None}  # An added arm resizes like the others.
        is_small = max(shape[:2]) < 32 or (shape[2] == 1 and max(shape[:2]) <= 40)
        for phase, small_lr in (("base", 0.05), ("incremental", 0.02)):
            reset[f"training.{phase}"] = {"epochs": 10, "lr": small_lr} if is_small else {"epochs": 70, "lr": 0.1}
    recipe = {field: spec[field] for field in _RECIPE_FIELDS if field in spec and field != "method"}
    return _merge_layers(recipe, *_to_nested_layers(reset))


def _get_section(field: str) -> str:
    return field.partition(".")[0]


def _to_nested_layers(settings: Json) -> list[Json]:
    layers = []
    for field in sorted(settings, key=lambda field: field.count(".")):
        value = settings[field]
        for part in reversed(field.split(".")):
            value = {part: value}
        layers.append(value)
    return layers


def _merge_layers(*layers: Json) -> Json:
    merged: Json = {}
    for layer in layers:
        for field, value in layer.items():
            merged[field] = value if field == "memory" else _merge_values(merged.get(field), value, field)
    return merged


def _merge_values(earlier: Any, later: Any, field: str) -> Any:
    if isinstance(earlier, str) and earlier != "none" and isinstance(later, dict):
        earlier = {"kind": earlier}
    if isinstance(earlier, dict) and isinstance(later, str):
        later = {"kind": later}
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    if field not in _FLAT_SECTIONS and "kind" in earlier and later.get("kind", earlier["kind"]) != earlier["kind"]:
        return later
    return _merge_layers(earlier, later)
