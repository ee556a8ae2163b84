"""The conditions of a study: the problem settings within which its arms are compared.

They come from `conditions`, from grid axes in `CONDITION_AXES`, and from arms that differ in data or scenario.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.spec import limits
from cilcore.spec.recipe import Noise
from cilcore.spec.resolution import layers
from cilcore.spec.resolution.layers import Layer
from cilcore.spec.study import Arm

PROBLEM_FIELDS = ("dataset", "dataset_hash", "scenario", "noise", "label_noise")
"""Arms that differ in any of these fields are not comparable, so they belong to different conditions."""
CONDITION_AXES = (*PROBLEM_FIELDS, "memory")
"""`memory` defines a condition if the grid varies it, and belongs to the method if an arm sets it."""
NOISE_KINDS_BY_STRENGTH = {
    "noise.variance": ["gaussian", "speckle"],
    "noise.amount": ["salt_pepper"],
    "noise.sigma": ["blur"],
}


class BaseLayers(BaseModel):
    """The layers that all arms of one condition inherit."""

    title: str | None = None
    """The condition's name in `conditions`."""
    levels: Layer = {}
    layers: list[Layer] = []


@dataclass(eq=False)
class ConditionBuilder:
    """A condition to which arms are still being assigned."""

    base: BaseLayers
    problem: Layer
    name: str | None
    source_field: str = ""
    """The spec field that defines it, for error messages."""
    parent: ConditionBuilder | None = None


def get_section(field: str) -> str:
    return field.partition(".")[0]


def split_grid(grid: Layer) -> tuple[Layer, Layer]:
    """Return the axes that produce conditions, and those that produce arms."""
    axes = layers.flatten_grid(grid)
    condition_axes = {field: values for field, values in axes.items() if get_section(field) in CONDITION_AXES}
    return condition_axes, {field: values for field, values in axes.items() if field not in condition_axes}


def build_base_layers(entries: list[Layer], grid: Layer) -> list[tuple[str, BaseLayers, str]]:
    """Return the source field, base layers and name of each entry of `conditions` in each cell of `grid`."""
    bases = []
    cells = layers.expand_grid(grid)
    if len(memory_axes := [axis for axis in cells[0] if get_section(axis) == "memory"]) > 1:
        hint = "use one axis, such as `memory: [{per_class: 20}, {total: 2000}]`"
        raise InvalidInput(f"grid.{memory_axes[1]}", f"would replace the budget of {memory_axes[0]}; {hint}")
    if (count := max(1, len(entries)) * len(cells)) > limits.MAX_CONDITIONS:
        raise InvalidInput("grid", f"makes {count:,} conditions; the limit is {limits.MAX_CONDITIONS}")
    grid_fields = {field for cell in cells for field in layers.flatten_settings(cell)}
    for index, entry in enumerate(entries or [{}]):
        fields = {field: value for field, value in entry.items() if field not in ("name", "levels")}
        effective_settings = {
            field: value
            for field, value in layers.flatten_layer(fields).items()
            if field.removesuffix(".kind") not in grid_fields
        }
        title = str(entry.get("name") or "+".join(layers.format_level_names(effective_settings))) or None
        for cell in cells:
            base = BaseLayers(
                title=title, levels=entry.get("levels", {}) | cell, layers=[fields, *layers.to_nested_layers(cell)]
            )
            bases.append((f"conditions.{index}" if entries else "", base, format_condition_name(title, cell)))
    return bases


def get_problem_settings(arm: Arm) -> Layer:
    """Return the effective `PROBLEM_FIELDS` of `arm` by dotted field. They are equal for comparable arms."""
    noise = None if arm.noise is None or arm.noise.is_noop else arm.noise.model_dump()
    fields = {"dataset_hash": arm.dataset_hash, "scenario": arm.scenario.model_dump(), "label_noise": arm.label_noise}
    problem = layers.flatten_layer(fields | {"noise": noise})
    problem["scenario.clean_base"] &= bool(noise or arm.label_noise)
    return problem


class ConditionSet:
    def __init__(self, builders: Iterable[ConditionBuilder]) -> None:
        self.builders = list(builders)
        self._dataset_names: dict[str | None, str | None] = {}

    def assign_arm(self, arm: Arm, requested: ConditionBuilder, arm_layers: list[Layer]) -> ConditionBuilder:
        """Return the condition of `arm`: `requested`, or another or new one if `arm_layers` change the problem."""
        self._dataset_names[arm.dataset_hash] = arm.dataset
        problem = get_problem_settings(arm)
        settings = _get_non_problem_settings(requested)
        for builder in (requested, *self.builders):
            if builder.problem == problem and _get_non_problem_settings(builder) == settings:
                return builder
        changes = [{field: layer[field] for field in layer if field in PROBLEM_FIELDS} for layer in arm_layers]
        base = requested.base.model_copy(update={"layers": [*requested.base.layers, *changes]})
        self.builders.append(ConditionBuilder(base, problem, None, requested.source_field, parent=requested))
        return self.builders[-1]

    def finalize_conditions(self, used_builders: set[ConditionBuilder]) -> None:
        """Drop unused conditions, and name the others by their distinguishing settings. A single one has no name."""
        self.builders = [builder for builder in self.builders if builder in used_builders]
        if len(self.builders) > limits.MAX_CONDITIONS:
            raise InvalidInput("arms", f"make {len(self.builders):,} conditions; the limit is {limits.MAX_CONDITIONS}")
        if len(self.builders) == 1:
            self.builders[0].name = None
            return
        full_names = {}
        for builder in (builder for builder in self.builders if builder.name is None):
            siblings = [
                sibling for sibling in self.builders if (sibling.parent or sibling) is (builder.parent or builder)
            ]
            levels = self._find_distinguishing_levels(
                builder, [*siblings, builder.parent or builder] if len(siblings) == 1 else siblings
            )
            changed = set(map(get_section, levels))
            inherited_levels = {
                field: value for field, value in builder.base.levels.items() if get_section(field) not in changed
            }
            builder.base = builder.base.model_copy(update={"levels": inherited_levels | levels})
            builder.name, full_names[builder] = (
                format_condition_name(builder.base.title, inherited_levels | named_levels) or "default"
                for named_levels in (_select_named_levels(levels, builder.problem), levels)
            )
        name_counts = Counter(builder.name for builder in self.builders)
        for builder in (builder for builder in full_names if name_counts[builder.name] > 1):
            builder.name = full_names[builder]
        names = [builder.name for builder in self.builders]
        if too_long := next(
            (builder for builder in self.builders if len(str(builder.name)) > limits.MAX_NAME_LENGTH), None
        ):
            raise InvalidInput(
                f"{too_long.source_field or 'conditions'}.name",
                "is required, since the generated name would be too long",
            )
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise InvalidInput("conditions", f"{duplicate!r} is given more than once")

    def _find_distinguishing_levels(self, builder: ConditionBuilder, siblings: list[ConditionBuilder]) -> Layer:
        settings = builder.problem
        problems = [sibling.problem for sibling in siblings]
        noise_defaults = layers.flatten_layer({"noise": Noise(redraw=True).model_dump()})
        levels = {
            field: settings[field]
            for field in settings
            if any(settings[field] != problem.get(field, noise_defaults.get(field, ...)) for problem in problems)
        }
        if (
            "noise" not in settings
            and "noise" not in map(get_section, levels)
            and any("noise" in problem for problem in problems)
        ):
            levels["noise"] = settings["noise.kind"]
        if all(problem.get("scenario.base_classes") == problem.get("scenario.increment") for problem in problems):
            levels.pop("scenario.base_classes", None)
        if levels.keys() & {"noise", *noise_defaults}:
            levels.pop("scenario.clean_base", None)
        if "dataset_hash" in levels:
            levels = {"dataset": self._dataset_names.get(levels.pop("dataset_hash")), **levels}
        return levels


def _select_named_levels(levels: Layer, problem: Layer) -> Layer:
    """Return the `levels` that a condition's name states: a single one, or those that are in effect."""
    if len(levels) == 1:
        return levels
    kind = problem.get("noise.kind")
    neutral_values = {"scenario.base": "keep", "noise.share": 1, "noise.redraw": kind == "gaussian"}
    return {
        "noise" if field == "noise.kind" else field: value
        for field, value in levels.items()
        if field == "noise"
        or (
            (value or None) != (neutral_values.get(field) or None)
            and kind in NOISE_KINDS_BY_STRENGTH.get(field, [kind])
        )
    }


def _get_non_problem_settings(builder: ConditionBuilder) -> tuple[str | None, Layer]:
    """Return the condition's title and its settings outside `PROBLEM_FIELDS`."""
    merged = layers.merge_layers(*builder.base.layers)
    return builder.base.title, {field: value for field, value in merged.items() if field not in PROBLEM_FIELDS}


def format_condition_name(title: str | None, levels: Layer) -> str:
    names = ("clean" if name == "noise=null" else name for name in layers.format_level_names(levels))
    return "+".join(filter(None, [title, *names]))


def get_cross_condition_name(arm: Json, spec: Json) -> str:
    """Return the arm's name without its condition's levels, which names stored by release 0.2.0 include."""
    condition_axes = [
        axis
        for condition in spec.get("conditions", [])
        if condition["name"] == arm["condition"]
        for axis in condition["levels"]
    ]
    names_by_axis = dict(zip(arm["levels"], layers.format_level_names(arm["levels"]), strict=True))
    parts = [part for axis, part in names_by_axis.items() if axis not in condition_axes]
    if not (names_by_axis and arm["name"].endswith(suffix := "+".join(names_by_axis.values()))):
        return arm["name"]
    title = arm["name"].removesuffix(suffix).removesuffix("+")
    return "+".join(filter(None, [title, *parts])) or get_default_arm_name(arm)


def get_default_arm_name(arm: Json) -> str:
    kinds = [_get_kind(arm[field]) for field in ("selector", "replay", "loss", "corrector")]
    parts = [kind for kind in kinds if kind not in ("none", "exemplars", "cross_entropy")]
    return _get_kind(arm["method"]) or "+".join(parts) or "baseline"


def _get_kind(component: Any) -> Any:
    return component["kind"] if isinstance(component, dict) else component
