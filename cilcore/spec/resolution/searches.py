"""Validate an arm's search space at submission, and build the arm for a point of that space."""

from collections.abc import Iterable, Iterator
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.spec import limits
from cilcore.spec.catalog import Catalog
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import normalize_numbers, parse_model
from cilcore.spec.recipe import ComponentConfig, Recipe
from cilcore.spec.resolution import checks, layers
from cilcore.spec.resolution.conditions import CONDITION_AXES, get_section
from cilcore.spec.resolution.layers import Layer, LayerGroups
from cilcore.spec.resolution.recipes import RecipeMerger
from cilcore.spec.scenario import list_unshuffled_order
from cilcore.spec.study import Arm, ResolvedArm, SearchRange, SearchSpace, Tuning

METHOD_COMPONENT_FIELDS = {"selector", "loss", "corrector"}
SEARCH_FIELDS = ("search", "search_start")


def check_validation_cost(arms: Iterable[LayerGroups], merger: RecipeMerger) -> None:
    """Raise `InvalidInput`, before any arm is built, if validating `arms` and their searches would take too long."""
    value_count = 0
    character_count = 0
    for groups in arms:
        probe_count = _count_checked_values(groups, merger.catalog)
        value_count += probe_count
        if value_count > limits.MAX_SEARCHED_VALUES:
            message = f"the searches of all conditions have more than {limits.MAX_SEARCHED_VALUES:,} values to check"
            raise InvalidInput("arms", f"{message}; a range or a list of numbers counts as 2")
        character_count += len(repr(groups)) + probe_count * len(repr(_strip_search(groups)))
        character_count += (1 + probe_count) * merger.listed_class_count
        limits.check_expanded_size(character_count, "arms")


def _count_checked_values(groups: LayerGroups, catalog: Catalog) -> int:
    """Count the probe values of an arm's search, plus one for the arm itself."""
    search = layers.merge_field("search", groups[-1]).get("search")
    try:
        if search == "default":
            search = catalog.get_method_defaults(layers.find_method(groups)[0]).search
        space = parse_model(Arm, {"search": search}).search if search else None
    except InvalidInput:  # Building the arm reports this error with its location.
        return 0
    return 1 + sum(len(get_probe_values(domain)) for domain in space.values()) if isinstance(space, dict) else 0


def _strip_search(groups: LayerGroups) -> LayerGroups:
    *lower_groups, arm_layers = groups
    return [
        *lower_groups,
        [{field: layer[field] for field in layer if field not in SEARCH_FIELDS} for layer in arm_layers],
    ]


def resolve_search_space(arm: Arm, groups: LayerGroups, cell: Layer, merger: RecipeMerger) -> SearchSpace:
    """Return the search space of `arm`. Every probe value must give a valid arm; invalid default ranges are dropped."""
    is_default = arm.search == "default"
    space = {}
    if is_default and not (defaults := merger.catalog.get_method_defaults(arm.method).search):
        raise InvalidInput("search", "`default` needs a method that has default ranges; write your own")
    raw_space = parse_model(Arm, {"search": defaults}).search if is_default else arm.search
    assert isinstance(raw_space, dict)
    for field, domain in raw_space.items():
        try:
            space[field] = _resolve_domain(field, domain, groups, cell, merger)
        except InvalidInput as error:
            if not is_default:
                raise InvalidInput(f"search.{field[:100]}", error.cause) from None
    if not space:
        raise InvalidInput("search", "none of the method's default ranges fits this arm; write your own")
    return space


def _resolve_domain(
    field: str, domain: SearchRange | list[Any], groups: LayerGroups, cell: Layer, merger: RecipeMerger
) -> SearchRange | list[Any]:
    def build_probe(value: Any) -> Arm:
        arm = _build_arm(groups, {field: value}, merger)
        merger.check_competition(arm)
        return arm

    if get_section(field) in CONDITION_AXES or get_section(field) not in Recipe.model_fields or field.count(".") > 4:
        raise InvalidInput("", "is not a field of a method, so it cannot be searched; use a grid to vary it")
    if any(layers.is_within(setting, field) for setting in layers.flatten_settings(cell)):
        raise InvalidInput("", "is an axis of the grid too")
    if len({build_probe(value).model_dump_json() for value in get_probe_values(domain)}) == 1:
        raise InvalidInput("", "changes nothing in this arm")
    if field.removesuffix(".kind") == "method":
        _check_methods_differ([build_probe(value) for value in get_probe_values(domain)], groups[-1])
    if isinstance(domain, list):
        return normalize_numbers(domain)
    try:
        build_probe(domain.low + min(0.5, (domain.high - domain.low) / 2))
    except InvalidInput:
        return domain.model_copy(update={"whole": True})
    if domain.whole and not all(isinstance(end, int) for end in get_probe_values(domain)):
        raise InvalidInput("", "should start and end at whole numbers")
    return domain.model_copy(update={"whole": bool(domain.whole)})


def _check_methods_differ(arms: list[Arm], arm_layers: list[Layer]) -> None:
    """Raise if the arm's fields override its searched methods, so that one would run under the name of another."""
    methods: dict[str, ComponentConfig | None] = {}
    for arm in arms:
        recipe = arm.model_dump_json(exclude=None if arm.method_class else {"method"})
        if (
            methods.setdefault(recipe, arm.method) != arm.method
            or layers.merge_layers(*arm_layers).keys() >= METHOD_COMPONENT_FIELDS
        ):
            message = "the arm's own fields override those that tell its methods apart, such as selector and loss"
            raise InvalidInput("", f"{message}; remove them or, to repeat a study, submit its bundle")


def get_probe_values(domain: SearchRange | list[Any]) -> list[Any]:
    """Return the values that represent `domain` in checks and costs: for numbers, the extremes and a non-integer."""
    if isinstance(domain, SearchRange):
        return normalize_numbers([domain.low, domain.high])
    if not all(type(value) in (int, float) for value in domain):
        return domain
    extreme_values = normalize_numbers([min(domain), max(domain)])
    fractions = [value for value in domain if value % 1]
    return extreme_values if any(value % 1 for value in extreme_values) else extreme_values + fractions[:1]


def _build_arm(groups: LayerGroups, values: Json, merger: RecipeMerger) -> Arm:
    *lower_groups, arm_layers = _strip_search(groups)
    return merger.build_arm([*lower_groups, [*arm_layers, *layers.to_nested_layers(values)]])


def apply_values(arm: ResolvedArm, groups: LayerGroups, values: Json, merger: RecipeMerger) -> ResolvedArm:
    """Return `arm` rebuilt with `values`, by dotted field. Raise `InvalidInput` if they are incompatible."""
    return arm.model_copy(update=_build_arm(groups, values, merger).get_recipe_fields())


def iter_probes(arm: ResolvedArm) -> Iterator[Json]:
    """Yield `{field: value}` for each probe value of each searched field."""
    return ({field: value} for field, domain in (arm.search or {}).items() for value in get_probe_values(domain))


def get_searched_values(arm: ResolvedArm) -> Json:
    """Return the arm's values of its searched fields, or `search_start`. A component is represented by its kind."""
    fields = layers.flatten_layer(arm.model_dump(mode="json")) | (arm.search_start or {})
    return {field: fields.get(field, fields.get(f"{field}.kind")) for field in arm.search or {}}


def to_trial_arm(arm: ResolvedArm, tuning: Tuning, datasets: dict[str, DatasetInfo]) -> ResolvedArm:
    """Return `arm` on `tuning.dataset`, if that is set."""
    if tuning.dataset_hash is None:
        return arm
    dataset = datasets[tuning.dataset_hash]
    checks.check_recipe(arm, dataset, {len(list_unshuffled_order(dataset, arm.scenario))})
    return arm.model_copy(update={"dataset": tuning.dataset, "dataset_hash": tuning.dataset_hash})


def find_grid_tuning_warning(arms: list[Json], evaluate_on: str) -> str | None:
    """Return a warning if the grid varies a hyperparameter on test images, and None otherwise."""
    values: dict[str, set[str]] = {}
    for field, value in (level for arm in arms for level in arm["levels"].items()):
        if "." in field and not field.endswith(".kind") and get_section(field) not in CONDITION_AXES:
            values.setdefault(field, set()).add(repr(value))
    if evaluate_on != "test" or not (tuned := [field for field in values if len(values[field]) > 1]):
        return None
    return (
        f"The grid tries values of {' and '.join(tuned)} on test images, so its best is optimistic. "
        "A search would choose on validation images."
    )
