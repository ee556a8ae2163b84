"""Builders of a task's training set: its new images, plus exemplars or generated images of the old classes."""

from functools import partial

import torch

from cilcore.learn.data.images import ImageSet, SampleIndex
from cilcore.learn.method.memory import compute_class_ranks, shuffle_within_classes
from cilcore.learn.method.task import TaskContext
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.rng_streams import RNG_STREAM_BALANCE, RNG_STREAM_GENERATE, RNG_STREAM_PSEUDO_LABELS
from cilcore.spec.protocol import get_exemplars_per_class

register_replay = partial(registry.register_component, "replay", part_of_engine=True)


def build_training_set(task: TaskContext) -> ImageSet:
    return registry.bind_options("replay", task.recipe.replay.component)(task)


@register_replay("exemplars")
def build_exemplar_replay_set(task: TaskContext) -> ImageSet:
    """The new images, and each exemplar once."""
    return task.make_image_set(task.new_images.samples + task.exemplars.samples)


@register_replay("halves", needs_exemplars=True)
def build_half_replay_set(task: TaskContext) -> ImageSet:
    """The new images, and as many exemplars, which are repeated."""
    if not task.old:
        return task.new_images
    new = task.new_images.samples
    memory = task.exemplars.samples
    # Interleave the classes, so that a final, partial repetition is balanced.
    interleaved = memory.take(compute_class_ranks(memory.labels).argsort(stable=True))
    return task.make_image_set(new + _resize_by_repeating(interleaved, max(new.size, memory.size)))


@register_replay("memory_only", needs_exemplars=True)
def build_memory_only_set(task: TaskContext) -> ImageSet:
    """Only the exemplars, including those of the new classes."""
    return task.select_exemplars()


@register_replay("reals", needs_exemplars=True)
def build_oversampled_set(task: TaskContext) -> ImageSet:
    """The new images, and each old class's exemplars oversampled to `per_class`."""
    memory = task.exemplars.samples
    oversampled = (
        _resize_by_repeating(memory.take(memory.labels == class_index), task.replay_class_size)
        for class_index in memory.labels[memory.labels < task.old.stop].unique().tolist()
    )
    return task.make_image_set(sum(oversampled, task.new_images.samples))


@register_replay("mix", needs_exemplars=True)
def build_mixed_replay_set(task: TaskContext) -> ImageSet:
    """The new images, and each old class's exemplars with generated images up to `per_class`."""
    if not task.old:
        return task.new_images
    new = task.new_images.samples
    if task.recipe.replay.balanced:
        new = shuffle_within_classes(new, task.rng(RNG_STREAM_BALANCE))
        new = new.take(compute_class_ranks(new.labels) < get_exemplars_per_class(task.get_memory(), len(task.old)))
    return _fill_with_generated(task, new + task.exemplars.samples)


@register_replay("gens")
def build_generated_replay_set(task: TaskContext) -> ImageSet:
    """The new images, and generated images of each old class."""
    new = task.new_images.samples
    if task.recipe.replay.balanced:
        return _fill_with_generated(task, new.take(slice(0)))
    return _fill_with_generated(task, new) if task.old else task.new_images


@register_replay("dgr")
def build_dgr_set(task: TaskContext) -> ImageSet:
    """Add samples of the latest generator, which was trained on all earlier ones, labeled by the network."""
    if not (old := task.old):
        return task.new_images
    pixels, class_indices = task.generators.sample_images(
        {old.stop - 1: task.replay_class_size * len(old)}, task.rng(RNG_STREAM_GENERATE)
    )
    generated = task.new_images.take(slice(0)).with_generated(pixels, class_indices)
    logits = task.outputs(generated, purpose=RNG_STREAM_PSEUDO_LABELS).logits
    return task.new_images.with_generated(pixels, old.start + logits[:, old.start : old.stop].argmax(1))


def _resize_by_repeating(samples: SampleIndex, size: int) -> SampleIndex:
    return samples.take(torch.arange(size, device=samples.labels.device) % samples.size)


def _fill_with_generated(task: TaskContext, real_samples: SampleIndex) -> ImageSet:
    classes = range(task.old.start, task.new.stop if task.recipe.replay.balanced else task.old.stop)
    real_counts = torch.bincount(real_samples.labels, minlength=classes.stop).tolist()
    missing_counts = {class_index: max(0, task.replay_class_size - real_counts[class_index]) for class_index in classes}
    return task.make_image_set(real_samples).with_generated(
        *task.generators.sample_images(missing_counts, task.rng(RNG_STREAM_GENERATE))
    )
