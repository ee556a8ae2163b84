"""The tasks of a run: their classes, domains and image counts, from the spec and the dataset's metadata alone.

The planner and the engine read the same `ScenarioPlan`. The engine then selects the images (`TaskSequence`).
"""

import math
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, pairwise, permutations
from typing import NamedTuple

import numpy as np

from cilcore.errors import InvalidInput
from cilcore.spec.builtin_datasets import load_builtin_class_names
from cilcore.spec.dataset_info import DatasetInfo, Label
from cilcore.spec.recipe import Scenario

Order = int | list[int]
"""The seed of a permutation of the classes, or a list of indices into the dataset's labels or domains."""

MAX_ENUMERATED_DOMAINS = 8  # With more domains, two random permutations are rarely equal.


def get_class_names(dataset: DatasetInfo) -> list[str] | None:
    """Return the name of each label, or None if a class has only a number."""
    names = load_builtin_class_names().get(dataset.hash) or dataset.class_names or list(map(str, dataset.labels))
    return names if all(any(map(str.isalpha, name)) for name in names) else None


def list_unshuffled_order(dataset: DatasetInfo, scenario: Scenario) -> list[Label]:
    """Return the domains or labels in the order that a numbered order permutes."""
    if scenario.kind == "domain":
        if dataset.domains is None:
            hint = "add it with --domain-level or --domain-column"
            raise InvalidInput("scenario.kind", f"domain needs a dataset with domains; {hint}")
        return list(dataset.domains)
    is_sorted_as_text = scenario.label_order == "text" and get_class_names(dataset) is None
    return sorted(dataset.labels, key=str) if is_sorted_as_text else dataset.labels


def resolve_order(
    order: int | list[Label], dataset: DatasetInfo, scenario: Scenario, field: str = "class_orders"
) -> Order:
    """Convert an item of a spec's `class_orders` to indices. If the names are strings, integers may be indices.

    Raises:
        InvalidInput: A class or domain is unknown or repeated. The error names `field`.
    """
    unshuffled = list_unshuffled_order(dataset, scenario)
    is_domain = scenario.kind == "domain"
    if isinstance(order, int):
        if is_domain:
            return _get_domain_order(order, len(unshuffled))
        if unshuffled == dataset.labels:
            return order
        order = [unshuffled[index] for index in expand_order(order, len(unshuffled))]
    noun, labels, names = ("domain", unshuffled, None) if is_domain else ("class", dataset.labels, dataset.class_names)
    index_by_name = {name: index for index, name in enumerate(names or [])}
    index_by_name |= {str(label): index for index, label in enumerate(labels)}
    if (
        isinstance(labels[0], str)
        and all(isinstance(label, int) for label in order)
        and not index_by_name.keys() >= set(map(str, order))
    ):
        index_by_name = {str(index): index for index in range(len(labels))}  # As papers list their orders.
    indices: dict[int, None] = {}
    for label in order:
        if (index := index_by_name.get(str(label))) is None:
            raise InvalidInput(field, f"the dataset has no {noun} {label!r:.100}")
        if index in indices:
            raise InvalidInput(field, f"{noun} {label!r} is repeated")
        indices[index] = None
    return list(indices)


def expand_order(order: Order, item_count: int) -> list[int]:
    return np.random.RandomState(order).permutation(item_count).tolist() if isinstance(order, int) else order


def _get_domain_order(number: int, domain_count: int) -> list[int]:
    """Return a permutation such that consecutive numbers give distinct ones, until all have been used."""
    if domain_count > MAX_ENUMERATED_DOMAINS:
        return expand_order(number, domain_count)
    return _list_shuffled_permutations(domain_count)[number % math.factorial(domain_count)].tolist()


@cache
def _list_shuffled_permutations(item_count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(np.array(list(permutations(range(item_count)))))


def split_tasks(scenario: Scenario, order_length: int, class_count: int) -> tuple[range, ...]:
    """Return the new classes of each task as a range of class indices, starting with task 0.

    Args:
        scenario: The spec's scenario.
        order_length: The number of classes or domains in the order.
        class_count: The number of classes in the dataset.
    """
    if scenario.kind == "domain":
        stops = [class_count] * order_length
    elif isinstance(scenario.increment, list):
        stops = list(accumulate(([scenario.base_classes] if scenario.base_classes else []) + scenario.increment))
    else:
        stops = [*range(scenario.first_task_size, order_length, scenario.increment), order_length]
    return _make_ranges(*stops[: scenario.tasks and scenario.first_scored_task + scenario.tasks])


@lru_cache(maxsize=64)
def _make_ranges(*stops: int) -> tuple[range, ...]:
    return tuple(range(start, stop) for start, stop in pairwise([0, *stops]))


def get_validation_count(class_size: int) -> int:
    """Return how many training images `evaluate_on: validation` holds out of a class, or of its part in a domain."""
    return max(1, class_size // 10) if class_size > 1 else 0


class TaskSize(NamedTuple):
    new: range
    class_sizes: tuple[int, ...]
    """The task's training images of each class. The last entry is that of class `new.stop - 1`."""
    image_count: int


class ScenarioPlan:
    """The tasks of one order. For a plug-in, the image counts are those of the `class` kind, as an estimate.

    Attributes:
        tasks: The new classes of each task.
        classes: The dataset's index of each class that the tasks cover. Training may use only these, as the key does.
        domains: The dataset's index of each task's domain. Empty unless the kind is `domain`.
    """

    def __init__(self, scenario: Scenario, dataset: DatasetInfo, order: Order, evaluate_on: str = "test") -> None:
        self.scenario = scenario
        self._dataset = dataset
        self._is_validation = evaluate_on == "validation"
        class_count = len(dataset.labels)
        self._order = expand_order(order, class_count)
        self.tasks = split_tasks(scenario, len(self._order), class_count)
        self.domains = self._order[: len(self.tasks)] if scenario.kind == "domain" else []
        self.classes = list(range(class_count)) if self.domains else self._order[: self.tasks[-1].stop]

    def get_domain_name(self, task_index: int) -> str | None:
        return self._dataset.domains[self.domains[task_index]] if self._dataset.domains and self.domains else None

    def get_prefix(self, task_index: int) -> list[int]:
        """Return what identifies the run up to and including a task. Stage keys and seeds hash it."""
        stop = self.tasks[task_index].stop
        prefix = self.classes[:stop] + self.domains[: task_index + 1]
        if self.scenario.imbalance:  # The sizes depend on the rest of the order.
            prefix += self._class_limits[:stop]
        return prefix if self.tasks[task_index] else [*prefix, task_index]

    def get_image_limits(self, task_index: int) -> list[int] | None:
        """Return the maximum number of a task's training images for each class so far, or None if it has none."""
        shots = self.scenario.shots if task_index else None
        stop = self.tasks[task_index].stop
        if self.scenario.imbalance:
            return [min(limit, shots or limit) for limit in self._class_limits[:stop]]
        return [shots] * stop if shots else None

    @cached_property
    def _class_limits(self) -> list[int]:
        imbalance = self.scenario.imbalance
        assert imbalance is not None
        ranks = range(len(self._order)) if imbalance.order == "ordered" else np.argsort(self._order).argsort().tolist()
        max_size = max(self._dataset.train_counts)
        return [max(1, int(max_size * imbalance.ratio ** (rank / max(1, len(ranks) - 1)))) for rank in ranks]

    @cached_property
    def image_counts(self) -> tuple[int, ...]:
        """The `class_sizes` of all tasks, concatenated. Orders with equal counts have equal costs."""
        counts = self._list_counts("train")
        if self._is_validation:
            counts = [count - get_validation_count(count) for count in counts]
        if self.scenario.imbalance:
            counts = list(map(min, counts, self._class_limits))
        if shots := self.scenario.shots:
            counts[len(self.tasks[0]) :] = [min(count, shots) for count in counts[len(self.tasks[0]) :]]
        return tuple(counts)

    def list_task_sizes(self) -> list[TaskSize]:
        task_sizes = []
        for index, new in enumerate(self.tasks):
            start, stop = (index * new.stop, (index + 1) * new.stop) if self.domains else (new.start, new.stop)
            task_sizes.append(TaskSize(new, sizes := self.image_counts[start:stop], sum(sizes)))
        return task_sizes

    def count_evaluation_images(self) -> int:
        """Return the number of images that are scored after the last task."""
        counts = self._list_counts("train" if self._is_validation else "test")
        counts = counts[self.tasks[self.scenario.first_scored_task].start :]
        return sum(map(get_validation_count, counts) if self._is_validation else counts)

    def _list_counts(self, split: str) -> list[int]:
        if self.domains:
            return list(chain(*map(getattr(self._dataset, f"{split}_domain_counts").__getitem__, self.domains)))
        return list(map(getattr(self._dataset, f"{split}_counts").__getitem__, self.classes))

    def list_head_classes(self, task_index: int = -1) -> list[int]:
        """Return the class of each row of the head: those up to a task, then the dataset's remaining classes."""
        return list(dict.fromkeys([*self.classes[: self.tasks[task_index].stop], *range(len(self._dataset.labels))]))
