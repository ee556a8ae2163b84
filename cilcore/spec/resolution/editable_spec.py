"""Convert a study back to an editable spec, and list the fields in which its arms differ."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.spec.catalog import Catalog, get_components, load_builtin_entries
from cilcore.spec.recipe import ComponentConfig, Noise, Rebalance, Recipe
from cilcore.spec.resolution import conditions, layers, searches
from cilcore.spec.resolution.layers import Layer, merge_layers
from cilcore.spec.resolution.resolve import SHARED_FIELDS, SpecOrigin
from cilcore.spec.study import Arm, ResolvedArm, SearchSpace, Study


class ArmDifferences(BaseModel):
    name: str
    condition: str | None
    differs: Json
    """The arm's values of the fields in which the study's arms differ, by dotted field. It omits searched ones."""
    search: SearchSpace
    """The range or the choices of each field that the arm searches."""
    chosen: Json | None
    """The searched fields' values in the best trial. Null until the search has finished."""


def list_arm_differences(
    study: Study, has_winner: Callable[[int], bool] = lambda arm_index: False
) -> list[ArmDifferences]:
    """Return each arm's differences. `has_winner` tells whether the search of the arm at an index has finished."""
    rows = [_flatten_fixed_fields(arm, has_winner(index)) for index, arm in enumerate(study.arms)]
    values = defaultdict(set)
    for row in rows:
        for field, value in row.items():
            values[field].add(repr(value))
    # A field that some arms lack differs, except a default option of noise or rebalance, which most kinds ignore.
    defaults = layers.flatten_layer({"noise": Noise().model_dump(), "rebalance": Rebalance().model_dump()})
    default_options = {field: value for field, value in defaults.items() if not field.endswith(".kind")}
    shared_fields = set(values).intersection(*rows)

    def is_different(field: str, value: Any) -> bool:
        return len(values[field]) > 1 or (
            field not in shared_fields and value not in (None, default_options.get(field))
        )

    return [
        ArmDifferences(
            name=arm.name,
            condition=arm.condition,
            differs={field: value for field, value in row.items() if is_different(field, value)},
            search=arm.search or {},
            chosen=searches.get_searched_values(arm.model_copy(update={"search_start": None}))
            if has_winner(index)
            else None,
        )
        for index, (arm, row) in enumerate(zip(study.arms, rows, strict=True))
    ]


def _flatten_fixed_fields(arm: ResolvedArm, has_winner: bool) -> Json:
    """Return the fields that the arm does not search. A searched component has options once it is chosen."""
    searched = {path.removesuffix(".kind") for path in arm.search or ()}
    return {
        field: value
        for field, value in _flatten_arm(arm).items()
        if field.removesuffix(".kind") not in searched
        and (has_winner or not any(layers.is_within(field, path) for path in searched))
    }


def _flatten_arm(arm: Arm) -> Json:
    fields = layers.flatten_layer(arm.model_dump(mode="json", include={"dataset", *Recipe.model_fields}))
    kinds = {
        field: component.kind
        for field, (_, component) in get_components(arm).items()
        if field not in layers.FLAT_SECTIONS
    }
    return {
        field.removesuffix(".kind") if field.removesuffix(".kind") in kinds else field: value
        for field, value in fields.items()
    }


def build_editable_spec(study: Study, origin: SpecOrigin) -> Json:
    """Return the submitted document with its extensions or, if it is not stored, a spec that gives the same arms."""
    spec = dict(origin.document or _rebuild_spec(study, origin))
    for extension in origin.extensions if origin.document else []:
        if extension.get("arms") or extension.get("grid"):
            condition_axes, arm_axes = conditions.split_grid(spec.get("grid", {}))
            arms = _add_axes(spec.get("arms"), arm_axes) + _add_axes(extension.get("arms"), extension.get("grid", {}))
            spec |= {"grid": condition_axes, "arms": arms}
    for field, start in (("class_orders", 1), ("seeds", 0)):
        if origin.document is None or any(extension.get(field) for extension in origin.extensions):
            values = getattr(study, field)
            spec[field] = len(values) if values == list(range(start, start + len(values))) else values
    if study.stopping and isinstance(spec.get("class_orders"), int):
        spec["class_orders"] = study.stopping.model_dump(exclude_defaults=True)
    return spec


def build_replica_spec(study: Study, origin: SpecOrigin) -> Json:
    """Return the resolved spec, with each searching arm and its inherited layers in their unresolved form.

    A resolved arm has the best trial's values and the defaults that follow from them, so its search would differ.
    """
    spec = study.model_dump(mode="json")
    if not any(arm.search for arm in study.arms):
        return spec
    if len(origin.own) != len(study.arms) or len(origin.starts) != max(1, len(study.conditions)):
        raise InvalidInput("provenance.origin", "does not describe the spec's arms and conditions")
    for index, (arm, arm_layers) in enumerate(zip(spec["arms"], origin.own, strict=True)):
        if arm["search"]:
            fixed_fields = ("name", "condition", "levels", "dataset", "dataset_hash", "search", "precision")
            spec["arms"][index] = merge_layers(*arm_layers) | {
                field: arm[field] for field in fixed_fields if field in arm
            }
    bases = spec["conditions"] or [spec | {"name": None}]
    spec["conditions"] = [
        merge_layers(*base_layers.layers, {field: base[field] for field in ("name", "dataset", "dataset_hash")})
        | {"levels": base_layers.levels}
        for base_layers, base in zip(origin.starts, bases, strict=True)
    ]
    return {field: spec[field] for field in spec if field not in SHARED_FIELDS} | merge_layers(*origin.top[-1])


def _add_axes(arms: list[Layer] | None, axes: Layer) -> list[Layer]:
    return [arm | ({"grid": axes | arm.get("grid", {})} if axes else {}) for arm in arms or [{}]]


def _rebuild_spec(study: Study, origin: SpecOrigin) -> Json:
    """Build a spec from `study`. An arm that is equal in all conditions is listed once, and any other per condition."""
    spec = study.model_dump(mode="json")
    rows = defaultdict[str, dict[Any, Layer]](dict)
    bases = {condition["name"]: condition for condition in spec["conditions"]} or {None: spec}
    for arm in spec["arms"]:
        name = conditions.get_cross_condition_name(arm, spec)
        rows[name][arm["condition"]] = _rebuild_arm(name, arm, bases[arm["condition"]])
    arms: list[Layer] = []
    for row in rows.values():
        first, *others = row.values()
        is_uniform = len(row) == len(bases) and all(other == first for other in others)
        arms += [first] if is_uniform else [arm | {"condition": condition} for condition, arm in row.items()]
    names = [{"name": condition.name} for condition in study.conditions] or [{}]
    base_settings = [
        merge_layers(*base_layers.layers) | name for base_layers, name in zip(origin.starts, names, strict=True)
    ]
    top = merge_layers(
        *(layer for group in origin.top for layer in group), base_settings[0] if len(base_settings) == 1 else {}
    )
    top |= {field: spec[field] for field in ("name", "description", "evaluate_on", "keep", "tuning") if spec.get(field)}
    return top | {"arms": arms, "conditions": base_settings if len(base_settings) > 1 else []}


def _rebuild_arm(name: str, arm: Json, base: Json) -> Layer:
    """Return the fields that `arm` does not inherit from its condition, method or axes. Omit a generated name."""
    cell = {
        field: level
        for field, level in arm["levels"].items()
        if conditions.get_section(field) not in conditions.CONDITION_AXES
    }
    title = name.removesuffix("+".join(layers.format_level_names(cell))).removesuffix("+")
    labels: Layer = {"name": title, "grid": {field: [level] for field, level in cell.items()}}
    overrides = _get_arm_overrides(arm, base, cell)
    if overrides and not title:  # These fields would become part of the generated name.
        overrides = _get_arm_overrides(arm, base, {})
        labels = {"name": name, "levels": cell}
    labels |= {field: arm.get(field) for field in ("bound", "search", "search_start")}
    return overrides | {field: value for field, value in labels.items() if value}


def _get_arm_overrides(arm: Json, base: Json, cell: Layer) -> Layer:
    ignored = {*conditions.PROBLEM_FIELDS, *(field for field in ("memory", "generator") if arm[field] is None)}
    fields = {field: arm[field] for field in Recipe.model_fields if field not in ignored}
    method_overrides: Json | None = {}
    if "method" in cell or arm["method"] != base["method"]:
        # The condition's fields include its method's overrides, which a different method does not inherit.
        method_overrides = None if base["method"] or not arm["method"] else _get_method_overrides(arm)
    if method_overrides is None:
        return fields
    inherited = merge_layers(base, method_overrides, *layers.to_nested_layers(cell))
    arm_fields = {field: value for field, value in fields.items() if not _is_resolved_from(value, inherited[field])}
    # A pretrained network has different training defaults.
    is_pretrained = layers.get_network_defaults(ComponentConfig.from_value(arm["network"]))
    return arm_fields | ({"training": arm["training"]} if is_pretrained and arm["network"] != base["network"] else {})


def _get_method_overrides(arm: Json) -> Json | None:
    """Return the overrides of the arm's method, or None for a plug-in, whose overrides a study does not store."""
    catalog = Catalog.with_plugins()
    component = ComponentConfig.from_value(arm["method"])
    return (
        layers.get_method_overrides(component, [[arm]], catalog)
        if component.kind in catalog.list_kinds("method")
        else None
    )


def _is_resolved_from(resolved_value: Any, raw_value: Any) -> bool:
    """Return whether `resolved_value` equals `raw_value` apart from default options."""
    if resolved_value == raw_value or raw_value is None:
        return bool(resolved_value == raw_value)
    defaults = (
        _get_default_options(resolved_value["kind"])
        if isinstance(resolved_value, dict) and "kind" in resolved_value
        else {}
    ) or {}
    return bool(merge_layers({"it": defaults or None}, {"it": raw_value})["it"] == resolved_value)


def _get_default_options(kind: str) -> Json | None:
    entries = (entry for entry in load_builtin_entries() if entry.kind == kind)
    return next(
        (
            {"kind": kind} | {option: schema.get("default") for option, schema in entry.options["properties"].items()}
            for entry in entries
        ),
        None,
    )
