"""Resolve a spec into a study with every default filled in, and extend or shrink a study."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from cilcore.errors import ErrorCollector, InvalidInput, NotFound
from cilcore.spec import limits
from cilcore.spec.catalog import Catalog
from cilcore.spec.dataset_info import DatasetInfo, Label
from cilcore.spec.fields import parse_model, suggest_name
from cilcore.spec.recipe import Recipe
from cilcore.spec.resolution import checks, conditions, layers, searches, study_checks
from cilcore.spec.resolution.arms import ArmBuilder, locate_error_field
from cilcore.spec.resolution.conditions import BaseLayers, ConditionBuilder, ConditionSet
from cilcore.spec.resolution.layers import Layer, LayerGroups, merge_layers
from cilcore.spec.resolution.name_normalization import normalize_names
from cilcore.spec.resolution.overrides import (
    OverriddenField,
    describe_ignored_axes,
    describe_overridden_fields,
    find_overridden_fields,
)
from cilcore.spec.resolution.recipes import DatasetFinder, RecipeMerger
from cilcore.spec.scenario import list_unshuffled_order
from cilcore.spec.study import (
    SCHEMA_KEY,
    Compute,
    Condition,
    Extension,
    Overrides,
    ResolvedArm,
    ResolvedTuning,
    Spec,
    StoppingRule,
    Study,
    Tuning,
)
from cilcore.spec.weights import WeightsResolver, pin_weights, reject_weights

BF16_MIN_PIXELS = 28 * 28  # On smaller images a CPU loses more to the casts than bf16 gains.
MAX_THREADS = 8
FIXED_ARMS_MESSAGE = (
    "a stopping rule fixes its arms and seeds at submission; submit a new spec, which reuses the runs so far"
)
SHARED_FIELDS = set(Overrides.model_fields) - {"name"}


@dataclass(frozen=True)
class Environment:
    """The components, datasets and devices of the service or machine that will run a study."""

    catalog: Catalog
    find_dataset: DatasetFinder
    has_bf16: Mapping[str, bool]
    """Native bf16 support of "cpu" and, if there is a GPU, of "cuda"."""
    cores: int = 1
    """Number of CPU cores available to one stage."""
    notes: tuple[str, ...] = ()
    """Messages for a study whose device or precision is `auto`."""
    resolve_weights: WeightsResolver = reject_weights


class SpecOrigin(BaseModel):
    """The unresolved layers of a study, so that an arm added later inherits the same settings as the others."""

    document: Layer | None = None
    """The submitted spec. None after an arm was removed, and for studies of release 0.2.0 and earlier."""
    extensions: list[Layer] = []
    defaults: dict[str, Layer]
    """The defaults at submission, by dataset hash."""
    top: LayerGroups
    """The layers of the preset and of the top level."""
    starts: list[BaseLayers]
    """The base layers of each condition."""
    own: list[list[Layer]] = []
    """The unresolved layers of each arm. Empty for an arm without a search."""

    def get_arm_groups(self, study: Study, index: int) -> LayerGroups:
        names = [condition.name for condition in study.conditions] or [None]
        return [*self.top, self.starts[names.index(study.arms[index].condition)].layers, self.own[index]]


@dataclass(frozen=True)
class ResolvedStudy:
    study: Study
    datasets: dict[str, DatasetInfo]
    """The study's datasets, by hash."""
    notes: list[str]
    origin: SpecOrigin
    search_probes: list[Recipe]
    """Arms at the extremes of the search spaces. They may use components that no arm uses yet."""
    overridden: list[OverriddenField]
    merger: RecipeMerger = dataclasses.field(compare=False)
    """Its cache holds the arms in `search_probes`."""

    @property
    def dataset(self) -> DatasetInfo:
        """The dataset of the first condition."""
        return self.datasets[self.study.dataset_hash]


def normalize_spec(document: Any, catalog: Catalog) -> tuple[Layer, Layer]:
    """Validate `document` as a `Spec`. Return its preset, and the document with normalized names."""
    limits.check_document(document)
    if isinstance(document, dict):
        document = normalize_names({field: value for field, value in document.items() if field != SCHEMA_KEY}, catalog)
    return layers.get_preset(parse_model(Spec, document).preset), document


def _pin_weights(document: Any, environment: Environment, *inherited_layers: Any) -> Any:
    """Pin `network.weights`. A network without a kind counts as timm, unless a plug-in with that option is named."""
    text = repr((document, inherited_layers))
    has_other_owner = any(
        role == "network" and kind != "timm" and "weights" in entry.options["properties"] and repr(kind) in text
        for (role, kind), entry in environment.catalog.entries.items()
    )
    return pin_weights(document, environment.resolve_weights, None if has_other_owner else "timm")


def resolve_spec(document: Any, environment: Environment) -> ResolvedStudy:
    """Resolve a spec: merge its layers, expand its grid, fill in every default and validate the result.

    Args:
        document: The spec as plain JSON data.
        environment: The available components, datasets and devices.

    Returns:
        The study, with its datasets, its origin and notes for the user.

    Raises:
        InvalidInput: The spec is invalid or exceeds a limit. The error's `field` is a dotted path in `document`.
    """
    preset, document = normalize_spec(document, environment.catalog)
    document = _pin_weights(document, environment)
    spec = parse_model(Spec, raw_spec := merge_layers(preset, document))
    top = [[{field: layer[field] for field in layer if field in SHARED_FIELDS}] for layer in (preset, document)]
    rule = spec.class_orders if isinstance(spec.class_orders, StoppingRule) else spec.stopping
    requested_orders = spec.class_orders.max if isinstance(spec.class_orders, StoppingRule) else spec.class_orders
    # `unshuffled` is expanded once the arms are known. It has the length of any numbered order.
    orders = _expand_count(1 if requested_orders == "unshuffled" else requested_orders, start_value=1)
    merger = RecipeMerger(environment.catalog, environment.find_dataset, {}, orders, spec.evaluate_on)
    condition_axes, arm_axes = conditions.split_grid(spec.grid)
    bases = conditions.build_base_layers(raw_spec.get("conditions", []), condition_axes)
    limits.check_expanded_size(sum(len(repr((top, base_layers.layers))) for _, base_layers, _ in bases), "conditions")
    condition_set = ConditionSet(
        _create_condition_builder(merger, top, base_layers, name or None, source_field)
        for source_field, base_layers, name in bases
    )
    builder = ArmBuilder(merger, top, condition_set)
    arms = builder.expand_arms(raw_spec.get("arms") or [{}], arm_axes, existing_arms=[])
    datasets = {arm.dataset_hash: merger.datasets[arm.dataset_hash] for arm in arms}
    if requested_orders == "unshuffled":
        orders = [_get_unshuffled_order(arms, datasets)]
    elif isinstance(spec.class_orders, StoppingRule) and "max" not in spec.class_orders.model_fields_set:
        for arm in arms:  # The default `max` may exceed the number of distinct domain orders.
            if arm.scenario.kind == "domain":
                orders = orders[: math.factorial(len(datasets[arm.dataset_hash].domains or ()))]
    compute = _resolve_compute(spec.compute, list(datasets.values()), environment)
    resolved_conditions = _resolve_conditions(merger, top, condition_set)
    first = resolved_conditions[0]
    study = Study(
        **dict(spec)
        | {field: getattr(first, field) for field in SHARED_FIELDS}
        | {
            "name": spec.name or spec.preset or first.dataset,
            "conditions": resolved_conditions if first.name else [],
            "arms": _assign_arm_precisions(arms, spec.compute, compute, datasets, environment),
            "grid": {},
            "tuning": _resolve_tuning(spec.tuning, arms, merger),
            "class_orders": orders,
            "stopping": rule and rule.model_copy(update={"max": len(orders)}),
            "seeds": _expand_count(spec.seeds, start_value=0),
            "compute": compute,
        }
    )
    study_checks.check_flat_class_order(spec.class_orders, datasets)
    study_checks.check_study_size(study, datasets)
    study_checks.check_stopping_alpha(study)
    study_checks.check_stopping_rule(study)
    notes = builder.notes + list(environment.notes if "auto" in (spec.compute.device, spec.compute.precision) else ())
    preset_settings, merged_settings = (
        layers.flatten_layer({field: layer[field] for field in preset if field in SHARED_FIELDS})
        for layer in (preset, raw_spec)
    )
    if changed := [field for field, value in preset_settings.items() if merged_settings.get(field) != value]:
        notes.append(f"The spec overrides the preset's {', '.join(changed)}.")
    for dataset_hash, name in study.reported_datasets.items():
        notes += layers.describe_benchmark_differences(spec.preset, name, datasets[dataset_hash])
    if "memory" in document and all(arm.memory is None for arm in study.arms):
        notes.append("No arm has a selector, so memory is not used.")
    if spec.tuning and not study.tuning:
        notes.append("No arm has a search, so tuning is not used.")
    notes += describe_ignored_axes(raw_spec.get("arms", []), spec.grid)
    used_bases = [condition_builder.base for condition_builder in condition_set.builders]
    origin = SpecOrigin(document=document, defaults=merger.defaults, top=top, starts=used_bases, own=builder.arm_layers)
    overridden = find_overridden_fields(top[-1][0], raw_spec.get("conditions", []), raw_spec.get("arms", []), spec.grid)
    return _finalize_study(study, origin, notes, merger, overridden)


def _get_unshuffled_order(arms: list[ResolvedArm], datasets: dict[str, DatasetInfo]) -> list[Label]:
    first, *others = (list_unshuffled_order(datasets[arm.dataset_hash], arm.scenario) for arm in arms)
    if any(order != first for order in others):
        raise InvalidInput("class_orders", "unshuffled needs the same labels or domains in every condition")
    return first


def _resolve_tuning(requested: Tuning | None, arms: list[ResolvedArm], merger: RecipeMerger) -> ResolvedTuning | None:
    if not any(arm.search for arm in arms):
        return None
    tuning = requested or Tuning()
    with (collector := ErrorCollector()).collect_errors("tuning.{}".format):
        dataset_hash = tuning.dataset and merger.find_dataset(tuning.dataset, tuning.dataset_hash).hash
    collector.raise_if_any()
    return ResolvedTuning(**dict(tuning) | {"dataset_hash": dataset_hash})


def _finalize_study(
    study: Study, origin: SpecOrigin, notes: list[str], merger: RecipeMerger, overridden: list[OverriddenField]
) -> ResolvedStudy:
    """Validate the extremes of the search spaces, and look up every dataset."""
    tuning = study.tuning or Tuning()
    names = study.reported_datasets
    names |= {tuning.dataset_hash: tuning.dataset} if tuning.dataset and tuning.dataset_hash else {}
    datasets = {dataset_hash: merger.find_dataset(name, dataset_hash) for dataset_hash, name in names.items()}
    search_probes: list[ResolvedArm] = []
    with (collector := ErrorCollector()).collect_errors(lambda field: "tuning.dataset"):
        for index, arm in enumerate(study.arms):
            # Empty values give the submitted arm, whose components the best trial may have replaced.
            for values in [{}, *searches.iter_probes(arm)] if arm.search else []:
                probe = searches.apply_values(arm, origin.get_arm_groups(study, index), values, merger)
                search_probes.append(searches.to_trial_arm(probe, tuning, datasets))
                if dataset := datasets.get(tuning.dataset_hash or ""):
                    checks.check_class_names(probe, merger.catalog, str(tuning.dataset), dataset)
                    checks.reject_single_class_softmax(
                        search_probes[-1],
                        merger.catalog,
                        dataset,
                        {len(list_unshuffled_order(dataset, probe.scenario))},
                    )
    collector.raise_if_any()
    for dataset_hash in {arm.dataset_hash for arm in search_probes}:
        study_checks.check_validation_split(datasets[dataset_hash], "tuning")
    for dataset_hash in study.reported_datasets if study.evaluate_on == "validation" else ():
        study_checks.check_validation_split(datasets[dataset_hash], "evaluate_on")
    warning = searches.find_grid_tuning_warning([{"levels": arm.levels} for arm in study.arms], study.evaluate_on)
    notes = [*describe_overridden_fields(overridden), *notes, *filter(None, [warning])]
    return ResolvedStudy(study, datasets, notes, origin, list(search_probes), overridden, merger)


def extend_study(study: Study, origin: SpecOrigin, document: Any, environment: Environment) -> ResolvedStudy:
    """Add arms, class orders or seeds to `study`. The existing ones keep their indices.

    Args:
        study: The study to extend.
        origin: Its unresolved layers, which new arms inherit in every condition.
        document: An `Extension` as plain JSON data.
        environment: The available components, datasets and devices.

    Raises:
        InvalidInput: The extension is invalid, or adds arms or seeds to a study with a stopping rule.
    """
    limits.check_document(document)
    document = _pin_weights(normalize_names(document, environment.catalog), environment, origin.top, origin.starts)
    extension = parse_model(Extension, document)
    orders = _append_unique(study.class_orders, _expand_count(extension.class_orders or [], start_value=1))
    seeds = _append_unique(study.seeds, _expand_count(extension.seeds or [], start_value=0))
    merger = RecipeMerger(environment.catalog, environment.find_dataset, origin.defaults, orders, study.evaluate_on)
    notes = []
    changes: dict[str, Any] = {"class_orders": orders, "seeds": seeds}
    if study.stopping:
        if extension.arms or extension.grid or seeds != study.seeds:
            raise InvalidInput("seeds" if seeds != study.seeds else "arms", FIXED_ARMS_MESSAGE)
        changes["stopping"] = study.stopping.model_copy(update={"max": len(orders)})
    overridden: list[OverriddenField] = []
    if extension.arms or extension.grid:
        arm_by_condition = {arm.condition: arm for arm in study.arms}
        names = [condition.name for condition in study.conditions] or [None]
        builders = {
            name: ConditionBuilder(base_layers, conditions.get_problem_settings(arm_by_condition[name]), name)
            for name, base_layers in zip(names, origin.starts, strict=True)
        }
        builder = ArmBuilder(merger, origin.top, condition_set := ConditionSet(builders.values()))
        existing_arms = [(arm, builders[arm.condition]) for arm in study.arms]
        arms = builder.expand_arms(document.get("arms") or [{}], extension.grid, existing_arms)
        precisions = {arm.dataset_hash: arm.precision for arm in study.arms}
        changes["arms"] = [
            arm.model_copy(update={"precision": arm.precision or precisions.get(arm.dataset_hash)}) for arm in arms
        ]
        changes["conditions"] = (
            _resolve_conditions(merger, origin.top, condition_set) if len(condition_set.builders) > 1 else []
        )
        changes["tuning"] = study.tuning or _resolve_tuning(None, arms, merger)
        arm_layers = (origin.own or [[]] * len(study.arms)) + builder.arm_layers
        origin = origin.model_copy(
            update={
                "starts": [condition_builder.base for condition_builder in condition_set.builders],
                "defaults": merger.defaults,
                "own": arm_layers,
            }
        )
        notes = builder.notes
        overridden = find_overridden_fields({}, [], document.get("arms", []), extension.grid)
    extended = study.model_copy(update=changes)
    resolved = _finalize_study(
        extended, origin.model_copy(update={"extensions": [*origin.extensions, document]}), notes, merger, overridden
    )
    study_checks.check_flat_class_order(extension.class_orders, resolved.datasets)
    study_checks.check_resolved_study(extended, resolved.datasets)
    if (orders, seeds) != (study.class_orders, study.seeds):
        merger.datasets |= resolved.datasets
        for arm in extended.arms:
            merger.check_competition(arm)
    return resolved


def remove_arm(study: Study, origin: SpecOrigin, name: str) -> tuple[Study, SpecOrigin, list[int]]:
    """Remove the arm `name` from every condition, and any condition that becomes empty.

    Returns:
        The new study, its origin and the former indices of the removed arms.

    Raises:
        NotFound: `study` has no such arm.
        InvalidInput: It is the last arm, or `study` has a stopping rule.
    """
    if study.stopping:
        raise InvalidInput("name", FIXED_ARMS_MESSAGE)
    spec = study.model_dump(mode="json")
    names = [(arm["name"], conditions.get_cross_condition_name(arm, spec)) for arm in spec["arms"]]
    removed_indices = [index for index, arm_names in enumerate(names) if name in arm_names]
    arms = [arm for index, arm in enumerate(study.arms) if index not in removed_indices]
    if not removed_indices:
        raise NotFound(f"there is no arm {name!r:.200}; {suggest_name(name, {row for _, row in names})}")
    if not arms:
        raise InvalidInput("name", f"{name!r} is the last arm; delete the experiment instead")
    retained_indices = [
        index for index, condition in enumerate(study.conditions) if condition.name in {arm.condition for arm in arms}
    ] or [0]
    changes: dict[str, Any] = {
        "conditions": [study.conditions[index] for index in retained_indices] if len(retained_indices) > 1 else []
    }
    changes["arms"] = (
        arms if len(retained_indices) > 1 else [arm.model_copy(update={"condition": None}) for arm in arms]
    )
    changes |= {
        field: getattr(study.conditions[retained_indices[0]], field) for field in SHARED_FIELDS if study.conditions
    }
    bases = [origin.starts[index] for index in retained_indices]
    arm_layers = [layers_of_arm for index, layers_of_arm in enumerate(origin.own) if index not in removed_indices]
    return (
        study.model_copy(update=changes),
        origin.model_copy(update={"document": None, "starts": bases, "own": arm_layers}),
        removed_indices,
    )


def _create_condition_builder(
    merger: RecipeMerger, top: LayerGroups, base_layers: BaseLayers, name: str | None, source_field: str
) -> ConditionBuilder:
    """Create a condition and pin its dataset's hash, so that later arms use the same data if the name is reassigned."""
    builder = ConditionBuilder(base_layers, {}, name, source_field)
    if layers.find_dataset_reference([*top, base_layers.layers])[0] is None:
        return builder  # Each arm may name a dataset.
    with (collector := ErrorCollector()).collect_errors(partial(locate_error_field, condition=builder)):
        base = merger.merge_groups([*top, base_layers.layers])
    collector.raise_if_any()
    builder.problem = conditions.get_problem_settings(base)
    builder.base.layers.append({"dataset": base.dataset, "dataset_hash": base.dataset_hash})
    return builder


def _resolve_conditions(merger: RecipeMerger, top: LayerGroups, condition_set: ConditionSet) -> list[Condition]:
    merged = (merger.merge_groups([*top, builder.base.layers]) for builder in condition_set.builders)
    return [
        parse_model(
            Condition, base.model_dump(include=SHARED_FIELDS) | {"name": builder.name, "levels": builder.base.levels}
        )
        for builder, base in zip(condition_set.builders, merged, strict=True)
    ]


def _expand_count(count_or_items: int | list[Any], start_value: int) -> list[Any]:
    return list(range(start_value, start_value + count_or_items)) if isinstance(count_or_items, int) else count_or_items


def _append_unique(items: list[Any], new_items: list[Any]) -> list[Any]:
    existing_reprs = set(map(repr, items))
    return items + [item for item in new_items if repr(item) not in existing_reprs]


def is_bf16_faster(device: str, dataset: DatasetInfo) -> bool:
    return device == "cuda" or dataset.shape[0] * dataset.shape[1] >= BF16_MIN_PIXELS


def _resolve_compute(requested: Compute, datasets: list[DatasetInfo], environment: Environment) -> Compute:
    """Resolve the `auto` values. Precision and thread count affect results, so a worker must not choose them."""
    device = requested.device if requested.device != "auto" else "cuda" if "cuda" in environment.has_bf16 else "cpu"
    is_faster = any(is_bf16_faster(device, dataset) for dataset in datasets)
    precision = "bf16" if is_faster and environment.has_bf16.get(device, True) else "fp32"
    threads = min(environment.cores, MAX_THREADS) if device == "cpu" else 1
    auto_values = {"precision": precision, "threads": threads}
    return requested.model_copy(
        update={"device": device}
        | {field: value for field, value in auto_values.items() if getattr(requested, field) == "auto"}
    )


def _assign_arm_precisions(
    arms: list[ResolvedArm],
    requested: Compute,
    compute: Compute,
    datasets: dict[str, DatasetInfo],
    environment: Environment,
) -> list[ResolvedArm]:
    """Give each arm the precision that a study of only its dataset would have."""
    precision_by_dataset = {
        dataset_hash: _resolve_compute(requested, [dataset], environment).precision
        for dataset_hash, dataset in datasets.items()
    }
    return [
        arm.model_copy(update={"precision": arm.precision or precision_by_dataset[arm.dataset_hash]})
        if precision_by_dataset[arm.dataset_hash] != compute.precision
        else arm
        for arm in arms
    ]
