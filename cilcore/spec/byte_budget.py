"""Storage sizes for `memory.bytes` and checkpoints. The planner estimates them, and the engine measures them."""

import math
from collections.abc import Sequence
from statistics import fmean

from cilcore.errors import InvalidInput
from cilcore.spec.catalog import Catalog
from cilcore.spec.constraints import RecipeVariables
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.recipe import Memory, Recipe

VALUE_BYTES = 4
ESTIMATE_TOLERANCE = 0.05
"""The largest fraction by which the planner overestimates a built-in network."""


def count_corrector_bytes(recipe: Recipe, catalog: Catalog, feature_count: int, class_count: int) -> int:
    """Return the size of the tensors that the corrector declares as `kept_values`."""
    dimensions = recipe.corrector.options | {"features": feature_count, "classes": class_count}
    tensors = catalog.get_entry("corrector", recipe.corrector).kept_values or []
    return VALUE_BYTES * sum(math.prod(dimensions[dimension] for dimension in tensor) for tensor in tensors)


def count_bytes_per_exemplar(recipe: Recipe, catalog: Catalog, dataset: DatasetInfo) -> int:
    """Return the size of an image's 8-bit pixels, and of its logits if the loss stores them."""
    return dataset.image_bytes + VALUE_BYTES * len(dataset.labels) * catalog.get_entry("loss", recipe.loss).needs_logits


def get_min_exemplars_per_class(recipe: Recipe) -> int:
    if recipe.selector.kind == "none":
        return 0
    return 2 if recipe.rebalance and recipe.rebalance.kind == "bic" else 1


def describe_exceeded_budget(recipe: Recipe, model_bytes: int, exemplar_bytes: int, task_index: int) -> str:
    """Explain that the model, and the fewest exemplars of all classes with size `exemplar_bytes`, do not fit."""
    message = f"is {recipe.max_bytes:,}, but the model alone needs {model_bytes:,} bytes after task {task_index}"
    if per_class := get_min_exemplars_per_class(recipe):
        message += f", and {per_class} exemplar(s) of each class need {exemplar_bytes:,} more"
    return f"{message}; raise the budget, or use a smaller network"


def estimate_extra_values(
    recipe: Recipe, catalog: Catalog, dataset: DatasetInfo, tasks: Sequence[range], task_index: int
) -> int:
    """Return the `extra_values` that the method declares after task `task_index` of `tasks`."""
    if not ((method := recipe.method_class) and (entry := catalog.get_entry("method", method)).extra_values):
        return 0
    variables = RecipeVariables(recipe, catalog, dataset.shape)
    class_count = sum(map(len, tasks[recipe.scenario.first_scored_task : task_index + 1]))
    return max(0, variables.evaluate(entry.extra_values, entry, round, task=task_index, classes=class_count))


def _estimate_model_bytes(
    recipe: Recipe, catalog: Catalog, dataset: DatasetInfo, tasks: Sequence[range], task_index: int
) -> int:
    """Estimate the size of everything but exemplars and generators."""
    size = catalog.get_full_network_size(recipe.network, dataset.shape)
    class_count = len(dataset.labels)
    extra_values = estimate_extra_values(recipe, catalog, dataset, tasks, task_index)
    value_count = size.values + size.features * class_count + extra_values
    return VALUE_BYTES * value_count + count_corrector_bytes(recipe, catalog, size.features, class_count)


def estimate_memory(recipe: Recipe, catalog: Catalog, dataset: DatasetInfo, tasks: Sequence[range]) -> Memory | None:
    """Return `recipe.memory`, with a byte budget replaced by the mean number of exemplars that the tasks replay."""
    if recipe.max_bytes is None:
        return recipe.memory
    task_indices = range(max(1, len(tasks) - 1))
    model_bytes = fmean(_estimate_model_bytes(recipe, catalog, dataset, tasks, index) for index in task_indices)
    exemplar_bytes = count_bytes_per_exemplar(recipe, catalog, dataset)
    return Memory.model_construct(total=int(max(0, recipe.max_bytes - model_bytes) // exemplar_bytes))


def check_byte_budget(recipe: Recipe, catalog: Catalog, dataset: DatasetInfo, tasks: Sequence[range]) -> None:
    """Raise `InvalidInput` if the budget is certain to be exceeded. Otherwise the engine decides by measurement."""
    if recipe.max_bytes is None or recipe.network.options.get("size"):
        return
    if any(
        entry.role in ("network", "method") and "+" in entry.version for entry in catalog.get_used_entries([recipe])
    ):
        return  # A plug-in's options may make its network smaller than the manifest's measurement.
    model_bytes = _estimate_model_bytes(recipe, catalog, dataset, tasks, len(tasks) - 1)
    exemplar_count = get_min_exemplars_per_class(recipe) * sum(map(len, tasks[recipe.scenario.first_scored_task :]))
    exemplar_bytes = exemplar_count * count_bytes_per_exemplar(recipe, catalog, dataset)
    if (1 - ESTIMATE_TOLERANCE) * model_bytes + exemplar_bytes > recipe.max_bytes:
        raise InvalidInput(
            "memory.bytes", describe_exceeded_budget(recipe, model_bytes, exemplar_bytes, len(tasks) - 1)
        )
