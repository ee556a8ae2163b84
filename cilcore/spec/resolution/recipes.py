"""Merge layers into one recipe, on top of the defaults for its dataset and its network."""

from collections.abc import Callable
from functools import cache
from typing import Any

from cilcore.errors import ErrorCollector, InvalidInput
from cilcore.spec.byte_budget import check_byte_budget
from cilcore.spec.catalog import Catalog, Role, get_components
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import parse_model
from cilcore.spec.recipe import CLASS_SPLIT_FIELDS, ComponentConfig, Recipe
from cilcore.spec.resolution import checks, layers, option_defaults, study_checks
from cilcore.spec.resolution.layers import Layer, LayerGroups, merge_layers
from cilcore.spec.scenario import split_tasks
from cilcore.spec.study import Arm, Overrides

DatasetFinder = Callable[[str, str | None], DatasetInfo]
"""Finds a dataset by name or, if the second argument is not None, by hash."""


class RecipeMerger:
    def __init__(
        self,
        catalog: Catalog,
        find_dataset: DatasetFinder,
        defaults: dict[str, Layer],
        orders: list[Any],
        evaluate_on: str,
    ) -> None:
        """`defaults` maps dataset hashes to stored defaults, which take precedence over the current ones."""
        self.catalog = catalog
        self.defaults = dict(defaults)
        self.find_dataset = cache(find_dataset)
        self.datasets: dict[str, DatasetInfo] = {}
        self.listed_class_count = sum({len(order) for order in orders if isinstance(order, list)})
        """Sum of the distinct lengths of the explicit class `orders`. Every arm is validated against each length."""
        self._evaluate_on = evaluate_on
        self._arms: dict[str, Arm] = {}
        self._completed_options: dict[str, Layer] = {}
        self._get_order_lengths = study_checks.cache_order_lengths(orders)

    def build_arm(self, groups: LayerGroups) -> Arm:
        """Merge and validate an arm. The result is cached."""
        if (key := repr(groups)) not in self._arms:
            self._arms[key] = self.finalize_arm(self.merge_groups(groups))
        return self._arms[key]

    def _complete_options(self, role: Role, component: ComponentConfig, field: str) -> Layer:
        """Cache `Catalog.complete_options`, which is slow and gets the same components from most arms."""
        if (key := repr((role, component.kind, component.options))) not in self._completed_options:
            self._completed_options[key] = self.catalog.complete_options(role, component, field)
        return self._completed_options[key]

    def check_competition(self, arm: Arm) -> None:
        """Reject an arm without a usable result. `finalize_arm` must not, since it also builds stored trials."""
        dataset = self.datasets[str(arm.dataset_hash)]
        order_lengths = self._get_order_lengths(dataset, arm.scenario)
        checks.reject_untrained_tasks(arm, self.catalog, order_lengths)
        checks.reject_single_class_softmax(arm, self.catalog, dataset, order_lengths)
        for order_length in order_lengths:
            tasks = split_tasks(arm.scenario, order_length, len(dataset.labels))
            checks.reject_undefined_metrics(arm, tasks)
            check_byte_budget(arm, self.catalog, dataset, tasks)

    def finalize_arm(self, arm: Arm) -> Arm:
        """Validate `arm`, and return it with dependent fields derived and unused fields cleared."""
        if error := checks.find_missing_exemplars_error(arm, self.catalog):
            raise error
        dataset = self.datasets[str(arm.dataset_hash)]
        dependent_fields = checks.derive_dependent_fields(arm, dataset, self._evaluate_on)
        arm = parse_model(
            Arm, merge_layers(arm.model_dump(), _clear_unused_fields(arm), *layers.to_nested_layers(dependent_fields))
        )
        checks.check_component_compatibility(arm, self.catalog, dataset.shape)
        checks.check_class_names(arm, self.catalog, str(arm.dataset), dataset)
        checks.check_recipe(arm, dataset, self._get_order_lengths(dataset, arm.scenario))
        return arm

    def merge_groups(self, groups: LayerGroups) -> Arm:
        """Merge `groups` into an arm, and fill in every component's options and the defaults that depend on fields."""
        defaults, dataset_layer = self._resolve_dataset(groups)
        raw_layers = [*layers.insert_method_layer(groups, self.catalog), dataset_layer]
        arm = parse_model(Arm, merge_layers(defaults, *raw_layers))
        if network_defaults := layers.get_network_defaults(arm.network):
            arm = parse_model(Arm, merge_layers(defaults, network_defaults, *raw_layers))
        components = {}
        collector = ErrorCollector()
        for field, (role, component) in get_components(arm).items():
            with collector.collect_errors():
                components[field] = self._complete_options(role, component, field)
        collector.raise_if_any()
        components["network"] = option_defaults.adjust_network_options(arm, components["network"], self.catalog)
        augment = "training.augment"
        components[augment] = option_defaults.adjust_augmentation_options(
            arm, components[augment], [defaults, *raw_layers]
        )
        metrics = [components.pop(f"metrics.{index}") for index in range(len(arm.metrics))]
        if len({metric["kind"] for metric in metrics}) < len(metrics):
            raise InvalidInput("metrics", "names a metric twice")
        derived_fields: Layer = {**components, "metrics": metrics}
        if arm.scenario.kind == "domain":
            _reject_class_split(raw_layers)
        derived_fields["scenario.base_classes"] = (
            arm.scenario.first_task_size
            if isinstance(arm.scenario.increment, int)
            else arm.scenario.base_classes or None
        )
        if arm.noise:
            derived_fields["noise.redraw"] = arm.noise.resolve_redraw(arm.network)
        return parse_model(Arm, merge_layers(arm.model_dump(), *layers.to_nested_layers(derived_fields)))

    def _resolve_dataset(self, groups: LayerGroups) -> tuple[Layer, Layer]:
        """Return the defaults for the dataset that `groups` name, and a layer that pins its hash."""
        name, dataset_hash = layers.find_dataset_reference(groups)
        if name is None:
            raise InvalidInput("dataset", "name a dataset, or a preset that has one")
        parse_model(Overrides, {"dataset": name, "dataset_hash": dataset_hash})
        dataset = self.find_dataset(name, dataset_hash)
        self.datasets[dataset.hash] = dataset
        if dataset.hash not in self.defaults:
            self.defaults[dataset.hash] = merge_layers(
                Recipe().model_dump(), layers.get_dataset_defaults(name, dataset)
            )
        return self.defaults[dataset.hash], {"dataset": name, "dataset_hash": dataset.hash}


def _reject_class_split(raw_layers: list[Layer]) -> None:
    """Raise if a layer sets both `kind: domain` and a class split. An inherited class split is ignored."""
    for scenario in (layer["scenario"] for layer in raw_layers if isinstance(layer.get("scenario"), dict)):
        if scenario.get("kind") == "domain" and (fields := scenario.keys() & CLASS_SPLIT_FIELDS):
            raise InvalidInput(f"scenario.{min(fields)}", "does not apply to `kind: domain`, whose tasks are domains")


def _clear_unused_fields(arm: Arm) -> Layer:
    """Return a layer that clears the fields that `arm` ignores, so that they do not affect stage keys."""
    neutral_values: dict[str, tuple[bool, Any]] = {
        "memory": (arm.selector.kind == "none" and not arm.max_bytes, None),
        "generator": (not arm.replay.uses_generators, None),
        "replay.balanced": (arm.replay.kind not in ("mix", "gens"), False),
        "replay.per_class": (arm.replay.kind != "reals" and not arm.replay.uses_generators, None),
        "training.augment": (arm.network.is_frozen, "none"),
    }
    return merge_layers(
        *layers.to_nested_layers({field: value for field, (is_unused, value) in neutral_values.items() if is_unused})
    )
