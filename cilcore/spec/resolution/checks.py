"""Derive an arm's dependent fields, and reject at submission an arm that could not finish or would not learn."""

from collections.abc import Sequence

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.spec import protocol
from cilcore.spec.catalog import Catalog, get_components, load_builtin_entries
from cilcore.spec.constraints import RecipeVariables
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.network_sizes import Shape, check_timm_name, check_vit_support
from cilcore.spec.recipe import ComponentConfig, Noise, Prediction, Recipe
from cilcore.spec.resolution.scenario_checks import check_scenario
from cilcore.spec.scenario import get_class_names, get_validation_count, split_tasks


def derive_dependent_fields(recipe: Recipe, dataset: DatasetInfo, evaluate_on: str) -> Json:
    """Return the values that follow from an arm's other fields, by dotted field, so that its key includes them."""
    fields: Json = {}
    if recipe.training.incremental.restart:
        fields["training.incremental.divide_lr_by_task"] = False
    # The largest class may come after the last task, in a part of the class order that the key omits.
    needs_class_size = recipe.replay.fills_classes and recipe.replay.per_class is None and recipe.scenario.tasks
    is_class_whole = recipe.scenario.kind == "class"
    if (
        needs_class_size
        and is_class_whole
        and (max_class_size := max(dataset.train_counts)) > min(dataset.train_counts)
    ):
        fields["replay.per_class"] = max_class_size - (
            get_validation_count(max_class_size) if evaluate_on == "validation" else 0
        )
    if recipe.prediction:
        fields["prediction"] = _resolve_prediction(recipe.prediction, recipe.noise)
    return fields


def _resolve_prediction(prediction: Prediction, noise: Noise | None) -> Json | None:
    """Return the effective settings, or None if the only view is the image itself, as in a clean condition."""
    variance = prediction.variance if prediction.noisy_copies else 0
    if variance is None and noise and not noise.is_noop and not noise.on_test:
        if noise.kind != "gaussian":
            raise InvalidInput(
                "prediction.variance", f"is required, since the copies get gaussian noise, not {noise.kind}"
            )
        variance = noise.variance
    if not variance and not prediction.mirror:
        return None
    return {"noisy_copies": prediction.noisy_copies if variance else 0, "variance": variance or None}


def find_missing_exemplars_error(recipe: Recipe, catalog: Catalog) -> InvalidInput | None:
    if recipe.selector.kind == "none":
        for field, (role, component) in reversed(get_components(recipe).items()):
            if catalog.get_entry(role, component, field).needs_exemplars:
                return InvalidInput(field, f"{component.kind} needs exemplars, but the selector is none")
    return None


def check_recipe(recipe: Recipe, dataset: DatasetInfo, order_lengths: set[int]) -> None:
    """Validate `recipe` against `dataset`. `order_lengths` holds the lengths of the study's class orders."""
    if recipe.selector.kind != "none" and recipe.memory is None:
        raise InvalidInput("memory", f"selector {recipe.selector.kind} needs per_class or total, or bytes")
    if recipe.noise and recipe.noise.redraw and recipe.noise.kind != "gaussian":
        raise InvalidInput("noise.redraw", f"only gaussian noise can be redrawn, not {recipe.noise.kind}")
    if recipe.noise and recipe.noise.redraw and recipe.network.is_frozen:
        raise InvalidInput("noise.redraw", "must be false if network.frozen is true, since features are computed once")
    if recipe.prediction and recipe.network.is_frozen:
        raise InvalidInput("prediction", "cannot be set if network.frozen is true, since features are computed once")
    if recipe.rebalance and recipe.rebalance.kind is None:
        raise InvalidInput("rebalance.kind", "should be weight_align, bic or finetune, unless the method sets it")
    channels = dataset.shape[2]
    normalize = recipe.training.normalize
    if normalize and not {len(values) for values in (normalize.mean, normalize.sd) if values != "per_pixel"} <= {
        1,
        channels,
    }:
        message = f"the dataset has {channels} channel(s): give one value for each, or null for the dataset's own"
        raise InvalidInput("training.normalize", message)
    check_scenario(recipe, dataset, order_lengths)


def check_class_names(recipe: Recipe, catalog: Catalog, dataset_name: str, dataset: DatasetInfo) -> None:
    for entry in catalog.get_used_entries([recipe]):
        if entry.needs_class_names and get_class_names(dataset) is None:
            message = f"{entry.kind} needs class names, but {dataset_name} has classes with only a number"
            raise InvalidInput(
                "dataset",
                f"{message}; name the class directories, use text labels, or add `class_names` to the .npz file",
            )


def check_component_compatibility(recipe: Recipe, catalog: Catalog, shape: Shape) -> None:
    replay = recipe.replay
    rebalance = recipe.rebalance
    if replay.uses_generators and (recipe.generator is None or recipe.network.is_frozen or recipe.label_noise):
        raise InvalidInput(
            "replay", f"{replay.kind} needs a generator, a network that is not frozen, and no label noise"
        )
    if replay.kind == "dgr" and recipe.generator and catalog.get_entry("generator", recipe.generator).per_task:
        raise InvalidInput("generator", f"dgr needs an unconditional generator, not {recipe.generator.kind}")
    if catalog.get_entry("loss", recipe.loss).needs_logits and (replay.uses_generators or replay.kind == "memory_only"):
        raise InvalidInput("replay", f"{recipe.loss.kind} needs stored logits, which {replay.kind} does not replay")
    if rebalance and rebalance.kind == "bic" and replay.kind != "exemplars":
        raise InvalidInput("rebalance", f"bic holds exemplars out, so it needs `replay: exemplars`, not {replay.kind}")
    scenario = recipe.scenario
    if not (scenario.adds_classes or catalog.has_trait(recipe, "repeats_classes")):
        message = f"should not contain 0, since the tasks of scenario {scenario.kind} have no images of old classes"
        raise InvalidInput("scenario.increment", message)
    components = get_components(recipe)
    if (head := catalog.get_entry(*components["head"])).normalizes_rows:
        for field, (role, component) in components.items():
            if catalog.get_entry(role, component).needs_linear_head:
                raise InvalidInput(field, f"{component.kind} uses the rows' norms, which a {head.kind} head ignores")
    if recipe.network.kind == "timm":
        is_from_file = recipe.network.options.get("weights")  # Then timm need not have weights for the model.
        check_timm_name(recipe.network.model_copy(update={"pretrained": False} if is_from_file else {}))
    if method := recipe.method_class:
        _check_network_support(method, recipe.network, catalog)
        if recipe.training.incremental.restart and catalog.get_entry("method", method).refuses_restart:
            message = f"must be false: a restart would discard the state that {method.kind} stores for the old classes"
            raise InvalidInput("training.incremental.restart", message)
    RecipeVariables(recipe, catalog, shape).check_requirements()


def reject_undefined_metrics(recipe: Recipe, tasks: Sequence[range]) -> None:
    for metric in recipe.metrics:
        if metric.kind in ("novel_accuracy", "harmonic_accuracy") and not any(tasks[1:]):
            raise InvalidInput("metrics", f"{metric.kind} needs novel classes, but only task 0 adds classes")


def reject_single_class_softmax(
    recipe: Recipe, catalog: Catalog, dataset: DatasetInfo, order_lengths: set[int]
) -> None:
    """Raise if a task would train a softmax over one class. `order_lengths` holds the class orders' lengths."""
    scenario = recipe.scenario
    has_old_classes = (
        recipe.selector.kind != "none" or recipe.replay.uses_generators or catalog.has_trait(recipe, "repeats_classes")
    )
    for order_length in sorted(order_lengths):
        tasks = split_tasks(scenario, order_length, len(dataset.labels))
        first_scored_class = tasks[scenario.first_scored_task].start
        for task_index, task in enumerate(tasks):
            seen_count = task.stop - min(task.start, first_scored_class)
            present_count = seen_count if has_old_classes else len(task)
            is_base = task_index == 0 and not protocol.is_first_task_in_trajectory(recipe)
            if has_zero_cross_entropy(recipe, catalog, present_count, seen_count, len(dataset.labels), is_base):
                is_base_invalid = task_index == 0 and scenario.increment != 1
                field = "scenario.base_classes" if is_base_invalid else "scenario.increment"
                if task_index == 0:
                    hint = "set scenario.base_classes to 2 or more"
                else:
                    hint = "give the task 2 or more classes (scenario.increment may be a list)"
                    hint += ", or set a selector so that old classes compete" if seen_count > 1 else ""
                message = f"only 1 class competes in task {task_index}, so its cross-entropy is 0 and nothing trains"
                raise InvalidInput(field, f"{message}; {hint}")


def has_zero_cross_entropy(
    recipe: Recipe, catalog: Catalog, present_count: int, seen_count: int, class_count: int, is_base: bool = False
) -> bool:
    """Return whether a task trains a softmax in which only one class is unmasked.

    Args:
        present_count: The number of classes that have images in the task's training set.
        seen_count: The number of the task's old and new classes.
        class_count: The number of the head's rows.
        is_base: Whether the base stage trains the task.
    """
    phase = recipe.training.base if is_base else recipe.training.incremental
    if present_count > 1 or not phase.epochs:
        return False
    trains_only_head = recipe.network.is_frozen and recipe.method_class is None
    if trains_only_head and not catalog.get_entry("corrector", recipe.corrector).needs_training:
        return False  # The corrector replaces the head.
    entries = [
        catalog.get_entry(role, component)
        for role, component in get_components(recipe).values()
        if role in ("loss", "method")
    ]
    entries = [entry for entry in entries if not (is_base and entry.skips_first_task)]
    if seen_count == 1:  # With one class in total, only a method that trains each task in isolation is affected.
        return any(entry.role == "method" and entry.masks_absent == "all" for entry in entries)
    masks = {entry.masks_absent for entry in entries}
    # A plug-in that does not declare `masks_absent` may use no softmax, so the trainer checks its loss instead.
    has_known_loss = any(masks) or all(entry in load_builtin_entries() for entry in entries)
    if not has_known_loss or recipe.loss.kind == "sigmoid_distillation":
        return False
    masks_unseen = recipe.training.mask_unseen or any(entry.masks_unseen for entry in entries)
    unmasked_count = seen_count if masks_unseen else class_count
    if "old" in masks:
        unmasked_count -= seen_count - present_count
    return "all" in masks or unmasked_count == 1


def _check_network_support(method: ComponentConfig, network: ComponentConfig, catalog: Catalog) -> None:
    if catalog.get_entry("method", method).needs_vit:
        check_vit_support(method, network)
    if (
        catalog.get_entry("method", method).needs_text_encoder
        and not catalog.get_entry("network", network).has_text_encoder
    ):
        hint = "use one such as {kind: clip, name: timm/vit_base_patch16_clip_224.openai}"
        raise InvalidInput("network", f"{method.kind} needs a text encoder, which {network.kind} lacks; {hint}")
    if catalog.needs_images(method) and network.is_frozen:
        raise InvalidInput("network.frozen", f"{method.kind} runs the network itself, so set it to false")


def reject_untrained_tasks(recipe: Recipe, catalog: Catalog, order_lengths: set[int]) -> None:
    """Raise if a scored task has 0 epochs, and nothing else fits a classifier for its classes."""
    entries = [catalog.get_entry(*part) for part in get_components(recipe).values()]
    if not all(entry.needs_training for entry in entries if entry.role in ("method", "corrector")):
        return
    training = recipe.training
    is_base_scored = recipe.scenario.base == "keep" and not protocol.is_first_task_in_trajectory(recipe)
    has_later_tasks = not is_base_scored or len(split_tasks(recipe.scenario, max(order_lengths), 0)) > 1
    # A cosine head starts the rows of a later task from its class means.
    fits_later_tasks = (recipe.rebalance and recipe.rebalance.kind == "finetune") or (
        is_base_scored
        and not training.incremental.restart
        and recipe.scenario.adds_classes
        and any(entry.normalizes_rows for entry in entries)
    )
    hint = "set 1 or more, or use a method that needs no training, such as simplecil"
    if has_later_tasks and not (training.incremental.epochs or fits_later_tasks):
        raise InvalidInput("training.incremental.epochs", f"with 0 epochs no new class is learned; {hint}")
    if is_base_scored and not training.base.epochs:
        raise InvalidInput("training.base.epochs", f"with 0 epochs task 0 is scored untrained; {hint}")
