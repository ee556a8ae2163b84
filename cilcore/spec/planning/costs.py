"""Estimate a stage's arithmetic from its components' declared passes, and the features of a frozen network."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from cilcore.spec import protocol
from cilcore.spec.byte_budget import estimate_memory
from cilcore.spec.catalog import Catalog
from cilcore.spec.constraints import RecipeVariables
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.network_sizes import TRAINING_PASSES
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.stages import StageConfig, estimate_image_flops
from cilcore.spec.scenario import ScenarioPlan, TaskSize


class TrainingCost(NamedTuple):
    images: int
    gigaflops: float


class FeatureSet(NamedTuple):
    """The features of a frozen network for one split. All stages with an equal `key` share them, class by class."""

    key: str
    image_counts: dict[int, int]
    """By class index."""
    image_gigaflops: float


class StageCostEstimator:
    """Estimates the cost of a base or a trajectory for any class order."""

    def __init__(self, config: StageConfig, dataset: DatasetInfo, catalog: Catalog) -> None:
        recipe = config.recipe
        self._config = config
        self._dataset = dataset
        self._catalog = catalog
        self._variables = RecipeVariables(recipe, catalog, config.shape)
        self._method = catalog.get_entry("method", recipe.method) if recipe.method else None
        self._has_teacher = catalog.has_trait(recipe, "needs_teacher")
        self._pass_gigaflops = estimate_image_flops(config, catalog) / TRAINING_PASSES / 1e9
        self._get_task_factors = cache(self._compute_task_factors)
        self._training_costs: dict[tuple[int, ...], TrainingCost] = {}

    def estimate_training(self, plan: ScenarioPlan) -> TrainingCost:
        # If all classes have the same size, every class order hits the same cache entry.
        if (cost := self._training_costs.get(plan.image_counts)) is None:
            cost = self._training_costs[plan.image_counts] = self._compute_training_cost(plan.list_task_sizes())
        return cost

    def _compute_training_cost(self, tasks: list[TaskSize]) -> TrainingCost:
        memory = estimate_memory(self._config.recipe, self._catalog, self._dataset, [task.new for task in tasks])
        recipe = self._config.recipe.model_copy(update={"memory": memory})
        is_base = self._config.kind == "base"
        scenario = self._catalog.get_entry("scenario", recipe.scenario.component)
        if expression := scenario.task_images:
            old_count = 0
            for index, task in enumerate(tasks):
                variables = {"task": index, "new_images": task.image_count, "old_images": old_count}
                count = self._variables.evaluate(expression, scenario, _to_count, **variables)
                tasks[index] = task._replace(image_count=round(count))
                old_count += task.image_count if index >= recipe.scenario.first_scored_task else 0
        image_count = 0
        pass_count = 0.0
        for phase in protocol.list_phases(recipe, tasks, is_base):
            epochs, passes = self._get_task_factors(phase.task_index, phase.epochs, phase.is_rebalancing)
            image_count += round(epochs * phase.epoch_images)
            pass_count += passes * phase.epoch_images
        return TrainingCost(image_count, pass_count * self._pass_gigaflops)

    def _compute_task_factors(self, task_index: int, epochs: int, is_rebalancing: bool) -> tuple[float, float]:
        """Return the number of epochs, and of forward passes for each image."""

        def evaluate_trait(trait: str, default: int) -> float:
            if self._method is None or is_rebalancing or (expression := getattr(self._method, trait)) is None:
                return default
            return self._variables.evaluate(expression, self._method, _to_count, task=task_index, epochs=epochs)

        total_epochs = epochs + evaluate_trait("extra_epochs", 0)
        teacher_passes = epochs if self._has_teacher and task_index else 0
        return total_epochs, evaluate_trait("passes", round(TRAINING_PASSES * total_epochs)) + teacher_passes

    def list_feature_sets(self, classes: list[int]) -> tuple[FeatureSet, ...]:
        """Return the frozen features that a run needs for the learned `classes`."""
        config = self._config
        recipe = config.recipe
        if not recipe.network.is_frozen:
            return ()
        noise = recipe.noise and recipe.noise.model_dump(exclude={"redraw", "on_test"})
        test_noise = noise if recipe.noise and recipe.noise.on_test else None
        sources = [("test" if config.evaluate_on == "test" else "train", test_noise)]
        if not recipe.method or recipe.training.base.epochs or recipe.training.incremental.epochs:
            sources.append(("train", noise))
        size = self._catalog.get_full_network_size(recipe.network, config.shape)
        gigaflops = size.flops_per_pixel * config.shape[0] * config.shape[1] / TRAINING_PASSES / 1e9
        counts = {"train": self._dataset.train_counts, "test": self._dataset.test_counts}
        return tuple(
            FeatureSet(
                compute_digest(config.dataset_hash, recipe.network.model_dump(), config.compute.precision, *source),
                {class_index: counts[source[0]][class_index] for class_index in classes},
                gigaflops,
            )
            for source in sources
        )


def _to_count(value: float) -> float:
    if not 0 <= value <= 1e9:
        raise ValueError(f"{value} is not between 0 and 1e9")
    return value


def sum_feature_costs(feature_sets: Iterable[FeatureSet]) -> TrainingCost:
    """Return the number of images in `feature_sets` and their cost, counting shared features once."""
    merged: dict[str, FeatureSet] = {}
    for features in {id(features): features for features in feature_sets}.values():
        merged.setdefault(features.key, features._replace(image_counts={})).image_counts.update(features.image_counts)
    counts = [(sum(features.image_counts.values()), features.image_gigaflops) for features in merged.values()]
    return TrainingCost(sum(count for count, _ in counts), sum(count * gigaflops for count, gigaflops in counts))
