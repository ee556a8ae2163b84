"""Accuracies that depend on which task introduced each class. Every run stores them, so no key depends on them."""

from statistics import harmonic_mean

import torch

from cilcore.learn.parts import Outputs, metric

HAS_CLASS_TASKS = {"scenario != 'domain'": "every task of a domain study has the same classes"}
HAS_SCORED_BASE = HAS_CLASS_TASKS | {"scenario.base == 'keep'": "the base classes of `pretrain` are never scored"}


@metric("task_aware_accuracy", needs_tasks=True, part_of_engine=True, requires=HAS_CLASS_TASKS)
def compute_task_aware_accuracy(scored: Outputs, tasks: list[range]) -> float:
    """Accuracy when only the classes of each image's own task compete."""
    task_of_class = torch.full(scored.logits.shape[1:], -1)
    for task_index, classes in enumerate(tasks):
        task_of_class[classes.start : classes.stop] = task_index
    task_of_class = task_of_class.to(scored.labels.device)
    is_same_task = task_of_class[scored.labels, None] == task_of_class
    predicted = scored.logits.double().nan_to_num().where(is_same_task, -torch.inf).argmax(1)
    return int((predicted == scored.labels).sum()) / len(scored.labels)


@metric("base_accuracy", needs_tasks=True, part_of_engine=True, requires=HAS_SCORED_BASE)
def compute_base_accuracy(scored: Outputs, tasks: list[range]) -> float | None:
    """Accuracy on the images of task 0's classes, among all classes so far."""
    return _compute_accuracy(scored, tasks[0])


@metric("novel_accuracy", needs_tasks=True, part_of_engine=True, requires=HAS_SCORED_BASE)
def compute_novel_accuracy(scored: Outputs, tasks: list[range]) -> float | None:
    """Accuracy on the images of the classes after task 0, among all classes so far."""
    return _compute_accuracy(scored, range(tasks[0].stop, tasks[-1].stop))


@metric("harmonic_accuracy", needs_tasks=True, part_of_engine=True, requires=HAS_SCORED_BASE)
def compute_harmonic_accuracy(scored: Outputs, tasks: list[range]) -> float | None:
    """Harmonic mean of the base and the novel accuracy."""
    base = compute_base_accuracy(scored, tasks)
    novel = compute_novel_accuracy(scored, tasks)
    return None if base is None or novel is None else harmonic_mean([base, novel])


def _compute_accuracy(scored: Outputs, classes: range) -> float | None:
    """Return the accuracy on the images of `classes`, or None if there are none."""
    is_correct = (scored.logits.argmax(1) == scored.labels)[_is_in_classes(scored.labels, classes)]
    return int(is_correct.sum()) / len(is_correct) if len(is_correct) else None


def _is_in_classes(labels: torch.Tensor, classes: range) -> torch.Tensor:
    return (labels >= classes.start) & (labels < classes.stop)
