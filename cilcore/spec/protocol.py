"""Exemplar budgets and step counts, shared by the planner and the engine."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cilcore.spec.recipe import ComponentConfig, Memory, Recipe, Training
from cilcore.spec.scenario import TaskSize


def get_exemplars_per_class(memory: Memory | None, stored_class_count: int) -> int:
    if memory is None:
        return 0
    return memory.per_class or (memory.total or 0) // stored_class_count


def get_replay_class_size(recipe: Recipe, tasks: Sequence[TaskSize]) -> int:
    """Return the number of images to which replay oversamples or generates each old class."""
    return recipe.replay.per_class or max(size for task in tasks for size in task.class_sizes)


def count_steps_per_epoch(training: Training, sample_count: int) -> int:
    full_batch_count, remainder = divmod(sample_count, training.batch_size)
    return max(1, full_batch_count + (remainder > 0 and training.last_batch == "fill"))


def is_first_task_in_trajectory(recipe: Recipe) -> bool:
    """Return whether task 0 uses replay, so that the trajectory trains it and the base stage only initializes."""
    replay = recipe.replay
    return recipe.scenario.base == "keep" and (
        replay.kind == "memory_only" or (replay.kind == "gens" and replay.balanced)
    )


class PlannedPhase(NamedTuple):
    task_index: int
    epochs: int
    epoch_images: int
    """Number of images in all steps of one epoch."""
    is_rebalancing: bool = False


def list_phases(recipe: Recipe, tasks: Sequence[TaskSize], is_base: bool) -> list[PlannedPhase]:
    """Return the training phases of a base stage or a trajectory."""
    training = recipe.training
    if is_base:
        return [PlannedPhase(0, training.base.epochs, _count_epoch_images(training, tasks[0].image_count))]
    replay = recipe.replay
    first_scored_class = tasks[recipe.scenario.first_scored_task].new.start
    replay_class_size = get_replay_class_size(recipe, tasks)
    exemplar_counts = [0, *_count_exemplars(recipe.memory, tasks, first_scored_class)]
    phases = []
    first_index = 0 if is_first_task_in_trajectory(recipe) else 1
    for index, (new, _, new_count) in enumerate(tasks[first_index:], first_index):
        old_class_count = new.start - first_scored_class
        count_before, count_after = exemplar_counts[index : index + 2]
        if replay.balanced and (old_class_count or replay.kind == "gens"):
            new_count = replay_class_size * len(new)
        match replay.kind:
            case "halves":
                sample_count = new_count + (max(new_count, count_before) if old_class_count else 0)
            case "memory_only":
                sample_count = count_after
            case _ if replay.fills_classes:
                sample_count = new_count + replay_class_size * old_class_count
            case _:  # `exemplars`, and the estimate for a plug-in.
                sample_count = new_count + count_before
        phases.append(PlannedPhase(index, training.incremental.epochs, _count_epoch_images(training, sample_count)))
        if recipe.rebalance and recipe.rebalance.kind == "finetune" and old_class_count:
            epoch_images = _count_epoch_images(training, count_after)
            phases.append(PlannedPhase(index, recipe.rebalance.epochs, epoch_images, is_rebalancing=True))
    return phases


def _count_exemplars(memory: Memory | None, tasks: Sequence[TaskSize], first_scored_class: int) -> list[int]:
    """Return the number of stored exemplars after each task."""
    stored = np.zeros(tasks[-1].new.stop, np.int64)
    counts = []
    for new, sizes, _ in tasks:
        stored[new.stop - len(sizes) : new.stop] += np.array(sizes, np.int64)
        scored = stored[first_scored_class : new.stop]
        np.minimum(scored, get_exemplars_per_class(memory, max(1, len(scored))), out=scored)
        counts.append(int(scored.sum()))
    return counts


def _count_epoch_images(training: Training, sample_count: int) -> int:
    return count_steps_per_epoch(training, sample_count) * training.batch_size


def get_generator_groups(recipe: Recipe, per_task: bool, tasks: Sequence[range]) -> list[range]:
    """Return, for each generator of a run, its range of the class order. Only `balanced` replay uses the last task."""
    if not recipe.replay.uses_generators:
        return []
    tasks = tasks[recipe.scenario.first_scored_task : None if recipe.replay.balanced else -1]
    return (
        list(tasks)
        if per_task or recipe.replay.kind == "dgr"
        else [range(index, index + 1) for task in tasks for index in task]
    )


def count_generator_images(generator: ComponentConfig) -> int:
    """Count the real images that the generator's critic processes during training."""
    options = generator.options
    return options["iterations"] * options["critic_steps"] * options["batch_size"]
