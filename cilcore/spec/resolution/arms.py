"""Merge, validate and name the arms of a study in each of its conditions."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial

from cilcore.errors import ErrorCollector, InvalidInput
from cilcore.spec import limits
from cilcore.spec.fields import parse_model, suggest_name
from cilcore.spec.resolution import checks, layers, names, searches
from cilcore.spec.resolution.conditions import ConditionBuilder, ConditionSet, get_section
from cilcore.spec.resolution.layers import Layer, LayerGroups, merge_layers
from cilcore.spec.resolution.recipes import RecipeMerger
from cilcore.spec.study import Arm, ResolvedArm

_LABEL_FIELDS = {"name", "levels", "condition", "search_start"}


@dataclass(frozen=True, eq=False)
class _Variant:
    """An unresolved arm in one grid cell."""

    index: int
    raw_arm: Layer
    cell: Layer
    arm_cell: Layer

    @cached_property
    def layers(self) -> list[Layer]:
        fields = {field: value for field, value in self.raw_arm.items() if field != "grid"}
        return [fields, *layers.to_nested_layers(self.cell), *layers.to_nested_layers(self.arm_cell)]


@dataclass(frozen=True)
class _AssignedArm:
    arm: Arm
    condition: ConditionBuilder
    variant: _Variant


class ArmBuilder:
    def __init__(self, merger: RecipeMerger, top_groups: LayerGroups, conditions: ConditionSet) -> None:
        """`top_groups` holds the layers of the preset and of the top level."""
        self._merger = merger
        self._top_groups = top_groups
        self._conditions = conditions
        self._notes: dict[str, None] = {}
        self._effective_settings: defaultdict[_Variant, Layer] = defaultdict(dict)
        """Each variant's settings that take effect in any condition, so that it has the same name in all of them."""
        self.arm_layers: list[list[Layer]] = []
        """The unresolved layers of each new arm. Empty for an arm without a search."""

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def expand_arms(
        self, raw_arms: list[Layer], grid: Layer, existing_arms: list[tuple[ResolvedArm, ConditionBuilder]]
    ) -> list[ResolvedArm]:
        """Return `existing_arms` followed by the new arms, and finalize the conditions."""
        variants = self._build_variants(raw_arms, grid)
        conditions = self._conditions.builders
        pairs = [
            (variant, condition)
            for condition in conditions
            for variant in variants
            if variant.raw_arm.get("condition") in (None, condition.name)
        ]
        if len(pairs) > limits.MAX_TOTAL_ARMS:
            raise InvalidInput(
                "grid", f"makes {len(pairs):,} arms in all conditions; the limit is {limits.MAX_TOTAL_ARMS:,}"
            )
        searches.check_validation_cost((self._list_groups(*pair) for pair in pairs), self._merger)
        assigned: list[_AssignedArm] = []
        collector = ErrorCollector()
        for variant, condition in pairs:
            with collector.collect_errors(partial(locate_error_field, condition=condition, variant=variant)):
                assigned += filter(None, [self._assign_condition(variant, condition)])
        collector.raise_if_any()
        if not assigned:
            raise InvalidInput("grid", f"no arm is left. {self.notes[0]}")
        self._conditions.finalize_conditions(
            {*(condition for _, condition in existing_arms), *(assignment.condition for assignment in assigned)}
        )
        arms = [arm.model_copy(update={"condition": condition.name}) for arm, condition in existing_arms]
        first_arm_by_content = {_get_content_key(arm): arm for arm in reversed(arms)}
        for assignment in assigned:
            arm = self._build_resolved_arm(assignment)
            original = first_arm_by_content.setdefault(_get_content_key(arm), arm)
            if original is arm or self._should_keep_duplicate(arm, original, assignment.variant):
                arms.append(arm)
                self.arm_layers.append(assignment.variant.layers if arm.search else [])
        return arms

    def _build_variants(self, raw_arms: list[Layer], grid: Layer) -> list[_Variant]:
        variants: list[_Variant] = []
        condition_names = [condition.name for condition in self._conditions.builders if condition.name]
        cells = layers.expand_grid(grid)
        for index, arm in enumerate(raw_arms):
            if arm.get("condition") not in (None, *condition_names):
                message = (
                    f"there is no condition {arm['condition']!r}; {suggest_name(arm['condition'], condition_names)}"
                )
                raise InvalidInput(f"arms.{index}.condition", message)
            arm_cells = layers.expand_grid(arm.get("grid", {}), f"arms.{index}.grid")
            if (count := len(variants) + len(cells) * len(arm_cells)) > limits.MAX_TOTAL_ARMS:
                raise InvalidInput(
                    "grid", f"makes at least {count:,} arms; the limit is {limits.MAX_ARMS_PER_CONDITION}"
                )
            variants += [_Variant(index, arm, cell, arm_cell) for cell in cells for arm_cell in arm_cells]
        return variants

    def _list_groups(self, variant: _Variant, condition: ConditionBuilder) -> LayerGroups:
        return [*self._top_groups, condition.base.layers, variant.layers]

    def _assign_condition(self, variant: _Variant, requested_condition: ConditionBuilder) -> _AssignedArm | None:
        """Build the arm and find its condition. Return None for a grid combination that lacks required exemplars."""
        groups = self._list_groups(variant, requested_condition)
        merged = self._merger.merge_groups(groups)
        if (cell := variant.cell | variant.arm_cell) and (
            error := checks.find_missing_exemplars_error(merged, self._merger.catalog)
        ):
            effective = names.find_effective_settings(variant.layers, merged, merged)
            name, _ = names.build_name_and_levels(merged, variant.raw_arm, cell, effective, ())
            self._notes[f"Left out {name}: {error.cause}."] = None
            return None
        arm = self._merger.finalize_arm(merged)
        self._merger.check_competition(arm)
        if cell or not arm.name:
            self._effective_settings[variant] |= names.find_effective_settings(variant.layers, merged, arm)
        if arm.search:
            space = searches.resolve_search_space(arm, groups, cell, self._merger)
            arm = arm.model_copy(update={"search": space})
        self._record_method_overrides(groups)
        return _AssignedArm(arm, self._conditions.assign_arm(arm, requested_condition, variant.layers), variant)

    def _record_method_overrides(self, groups: LayerGroups) -> None:
        method, group_index = layers.find_method(groups)
        if method is None:
            return
        lower_settings = merge_layers(*(layer for group in groups[1:group_index] for layer in group))
        method_overrides = layers.get_method_overrides(method, groups, self._merger.catalog)
        upper_layers = [layer for group in groups[group_index:] for layer in group]
        with_method = merge_layers(lower_settings, method_overrides, *upper_layers)
        without_method = merge_layers(method_overrides, lower_settings, *upper_layers)
        effective, requested = map(layers.flatten_settings, (with_method, without_method))
        changed = [field for field, value in requested.items() if effective.get(field) != value]
        # The options of a replaced component are not listed.
        if fields := [field for field in changed if field.rpartition(".")[0] not in changed]:
            self._notes[f"Method {method.kind} overrides the {' and '.join(fields)} that all arms were given."] = None

    def _build_resolved_arm(self, assigned: _AssignedArm) -> ResolvedArm:
        arm = assigned.arm
        condition = assigned.condition
        variant = assigned.variant
        # An arm has the same name in every condition, so the name omits the fields that distinguish conditions.
        condition_sections = {get_section(field) for field in condition.base.levels} if condition.name else set()
        cell = variant.cell | variant.arm_cell
        name, arm_levels = names.build_name_and_levels(
            arm, variant.raw_arm, cell, self._effective_settings[variant], condition_sections - {"memory"}
        )
        levels = {axis: arm_levels[axis] for axis in arm.levels} | condition.base.levels
        levels |= {axis: arm_levels[axis] for axis in cell if axis in arm_levels}
        if unused := [axis for axis in cell if axis not in arm_levels]:
            self._notes[f"The grid's {' and '.join(unused)} has no effect on {name}, so it counts once."] = None
        if len(name) > limits.MAX_NAME_LENGTH:  # The hash keeps shortened names distinct.
            suffix = f"~{hashlib.blake2b(name.encode(errors='replace'), digest_size=4).hexdigest()}"
            name = name[: limits.MAX_NAME_LENGTH - len(suffix)] + suffix
        return parse_model(
            ResolvedArm, arm.model_dump() | {"name": name, "condition": condition.name, "levels": levels}
        )

    def _should_keep_duplicate(self, arm: ResolvedArm, original: ResolvedArm, variant: _Variant) -> bool:
        """Return whether to keep a duplicate: one from a grid is dropped, and an explicitly listed one is kept."""
        is_retained = arm.name != original.name and not (variant.cell or variant.arm_cell)
        if arm.name != original.name:
            suffix = "" if is_retained else ", so it counts once"
            self._notes[f"{arm.name} is the same as {original.name}{suffix}."] = None
        return is_retained


def _get_content_key(arm: ResolvedArm) -> tuple[str | None, str]:
    """Return a key that is equal for arms of one condition that train and predict identically."""
    return arm.condition, arm.model_dump_json(exclude=_LABEL_FIELDS if arm.method_class else {*_LABEL_FIELDS, "method"})


def locate_error_field(field: str, condition: ConditionBuilder, variant: _Variant | None = None) -> str:
    """Prefix `field` with the part of the spec that sets it: a grid, an arm, a condition or the top level."""
    locations = [("grid", condition.base.levels), (condition.source_field, merge_layers(*condition.base.layers))]
    if variant:
        arm = f"arms.{variant.index}"
        locations[:0] = [(f"{arm}.grid", variant.arm_cell), ("grid", variant.cell), (arm, variant.raw_arm)]
    paths = [(location, path) for location, layer in locations if location for path in layer]
    # An axis on one option, such as `method.rank`, ranks below the layer that names the component.
    matches = [location for location, path in paths if layers.is_within(field, path)]
    matches += [location for location, path in paths if layers.is_within(path, field)]
    return f"{matches[0]}.{field}" if matches else field
