"""The tasks of a run, with their classes and samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cilcore.data.sample_names import find_train_indices
from cilcore.errors import CilError, InvalidInput
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import SampleIndex
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.rng_streams import (
    RNG_STREAM_EVALUATION_ORDER,
    RNG_STREAM_LABEL_NOISE,
    RNG_STREAM_SCENARIO,
    RNG_STREAM_SUBSAMPLE,
)
from cilcore.learn.runtime.seeds import Seeds
from cilcore.spec import protocol
from cilcore.spec.catalog import get_components
from cilcore.spec.dataset_info import Label
from cilcore.spec.planning.stages import Stage
from cilcore.spec.recipe import Recipe
from cilcore.spec.scenario import ScenarioPlan, TaskSize, get_validation_count


@dataclass(frozen=True)
class Task:
    """The classes of one task, as indices in the class order. It describes no class of a later task.

    Attributes:
        number: Index of the task. Task 0 is the base.
        old: Classes of the earlier scored tasks.
        new: Classes that this task introduces. It is empty after task 0 of a domain study.
        class_names: The name of each class up to `new.stop`, by class index. A class without a name has its label.
    """

    number: int
    old: range
    new: range
    class_names: list[str] = field(default_factory=list, compare=False)
    _task_sizes: tuple[int, ...] = ()
    _task_count: int | None = None

    @property
    def task_of_class(self) -> Tensor:
        """The number of the task that introduced each class, of shape (`new.stop`,), on the CPU."""
        return torch.repeat_interleave(torch.tensor(self._task_sizes))

    @property
    def task_count(self) -> int:
        """The number of tasks of the run, including task 0. A task that `cil learn` adds has `number + 1`.

        Raises:
            CilError: If the method is not registered with `needs_task_count=True`.
        """
        if self._task_count is None:
            raise CilError("task.task_count is not in the cache key; register the method with needs_task_count=True")
        return self._task_count


def make_tasks(
    class_ranges: Sequence[range], first_scored_class: int, class_names: list[str], task_count: int | None
) -> list[Task]:
    """Return a task for each of `class_ranges`. `task_count` is None if the stage key does not cover it."""
    sizes = tuple(map(len, class_ranges))
    return [
        Task(
            number,
            range(min(first_scored_class, new.start), new.start),
            new,
            class_names[: new.stop],
            sizes[: number + 1],
            task_count and max(task_count, number + 1),
        )
        for number, new in enumerate(class_ranges)
    ]


def has_trait(recipe: Recipe, trait: str) -> bool:
    """Return whether a component of `recipe` is registered in this process with the flag `trait`."""
    return any(getattr(registry.get_component(*item).entry, trait) for item in get_components(recipe).values())


@dataclass(frozen=True)
class Candidates:
    """The argument of a `@scenario` function: the images of a task's old and new classes, sorted by class.

    The arrays are read-only.

    Attributes:
        task: The task's number and classes.
        labels: The class index of each training image.
        domains: The domain of each training image, as an index into the sorted names. It is 0 without domains.
        use_counts: For each training image, the number of earlier tasks that selected it.
        evaluation_labels: The class index of each evaluation image.
        evaluation_domains: The domain of each evaluation image.
        rng: A generator that is seeded by the run's seed and the tasks so far.
        domain: The task's domain in the built-in `domain` scenario, and otherwise None.
    """

    task: Task
    labels: np.ndarray
    domains: np.ndarray
    use_counts: np.ndarray
    evaluation_labels: np.ndarray
    evaluation_domains: np.ndarray
    rng: np.random.Generator
    domain: int | None = None


class SampleTable:
    """The stored indices, class indices and domains of the images of `classes`, sorted by class."""

    def __init__(self, indices_by_class: list[np.ndarray], classes: list[int], domains: np.ndarray) -> None:
        groups = [indices_by_class[class_index] for class_index in classes]
        self.indices = np.concatenate(groups)
        self.labels = np.arange(len(groups)).repeat(list(map(len, groups)))
        self.domains = domains[self.indices]
        self.labels.flags.writeable = self.domains.flags.writeable = False

    def find_rows(self, start_class: int, stop_class: int) -> slice:
        return slice(*self.labels.searchsorted([start_class, stop_class]))


class TaskSequence:
    """The tasks of a stage, with their images. Depends only on the prefix of the order that the stage key covers."""

    def __init__(self, stage: Stage, dataset: DeviceDataset) -> None:
        self._stage = stage
        self._dataset = dataset
        self.recipe = stage.setup.recipe
        scenario = self.recipe.scenario
        self._plan = ScenarioPlan(scenario, dataset.info, stage.order, stage.setup.evaluate_on)
        task_count = len(self._plan.tasks) if has_trait(self.recipe, "needs_task_count") else None
        ranges = self._plan.tasks[: 1 if stage.setup.kind == "base" else None]
        first = scenario.first_scored_task
        self.classes = self._plan.classes[: ranges[-1].stop]
        names = stage.setup.class_names or dataset.info.class_names or dataset.info.labels
        self.tasks = make_tasks(ranges, ranges[first].start, [str(names[c]) for c in self.classes], task_count)
        self.scored_tasks = self.tasks[first:]
        self._head_rows = self._plan.list_head_classes(len(ranges) - 1)
        evaluate_on = stage.setup.evaluate_on
        if self._plan.domains and evaluate_on == "validation":
            training_indices, evaluation_indices = _hold_out_by_domain(dataset)
        else:
            training_indices, evaluation_indices = dataset.get_class_indices(evaluate_on)
        self._training = SampleTable(training_indices, self.classes, dataset.get_domains("train"))
        evaluation_domains = dataset.get_domains("test" if evaluate_on == "test" else "train")
        self._evaluation = SampleTable(evaluation_indices, self.classes, evaluation_domains)
        self._training_rows: list[np.ndarray] = []
        self._evaluation_rows: list[np.ndarray] = []
        self.task_sizes: list[TaskSize] = []
        use_counts = np.zeros(len(self._training.indices), np.int32)
        for task in self.tasks:
            self._select_images(task, use_counts)
            use_counts[self._training_rows[-1]] += 1

    def _select_images(self, task: Task, use_counts: np.ndarray) -> None:
        """Run the scenario's function, validate its result, and append the task's rows and size."""
        component = self.recipe.scenario.component
        tables = self._training, self._evaluation
        training, evaluation = (table.find_rows(task.old.start, task.new.stop) for table in tables)
        candidates = Candidates(
            task,
            self._training.labels[training],
            self._training.domains[training],
            np.broadcast_to(use_counts[training], use_counts[training].shape),  # A read-only view.
            self._evaluation.labels[evaluation],
            self._evaluation.domains[evaluation],
            self._make_rng(task, RNG_STREAM_SCENARIO),
            self._plan.domains[task.number] if self._plan.domains else None,
        )
        result = registry.bind_options("scenario", component)(candidates)
        training_mask, evaluation_mask = result if isinstance(result, tuple) else (result, None)
        context = f"scenario {component.kind}, task {task.number}"
        rows = training.start + _find_selected_rows(training_mask, len(candidates.labels), f"{context}: the training")
        rows = self._subsample_rows(task, rows)
        labels = self._training.labels[rows]
        if labels[0] < task.new.start and not registry.get_component("scenario", component).entry.repeats_classes:
            raise CilError(f"{context} has images of old classes; register it with repeats_classes=True")
        first_class = min(labels[0], task.new.start)
        class_sizes = np.bincount(labels - first_class, minlength=task.new.stop - first_class).tolist()
        if not self._plan.domains and 0 in class_sizes[task.new.start - first_class :]:
            raise CilError(f"{context} must select a training image of each new class")
        if evaluation_mask is None:
            evaluation_labels = candidates.evaluation_labels
            evaluation_mask = evaluation_labels >= task.new.start if task.new else np.isin(evaluation_labels, labels)
        self._training_rows.append(rows)
        self._evaluation_rows.append(
            evaluation.start
            + _find_selected_rows(evaluation_mask, len(candidates.evaluation_labels), f"{context}: the evaluation")
        )
        self.task_sizes.append(TaskSize(task.new, tuple(class_sizes), len(rows)))

    def _subsample_rows(self, task: Task, rows: np.ndarray) -> np.ndarray:
        """Apply `shots` and `imbalance`. The images of a smaller limit are a subset of those of a larger one."""
        if (limits := self._plan.get_image_limits(task.number)) is None:
            return rows
        scenario = self.recipe.scenario
        labels = self._training.labels[rows]
        if not (scenario.shot_list and self._stage.setup.evaluate_on == "test"):  # Listed images may be held out.
            shuffled = rows[np.lexsort((self._make_rng(task, RNG_STREAM_SUBSAMPLE).random(len(rows)), labels))]
            return np.sort(shuffled[np.arange(len(rows)) - labels.searchsorted(labels) < np.array(limits)[labels]])
        is_listed = np.isin(self._training.indices[rows], self._listed_indices)
        counts = np.bincount(labels[is_listed], minlength=task.new.stop)
        for class_index, label in zip(task.new, self.get_labels(task.new), strict=True):
            if counts[class_index] != scenario.shots:
                message = f"has {counts[class_index]} images of class {label!r}, but `shots` is {scenario.shots}"
                raise InvalidInput("scenario.shot_list", f"{message}; check the class order and the dataset's source")
        return rows[is_listed]

    @cached_property
    def _listed_indices(self) -> list[int]:
        return find_train_indices(self._dataset.directory, self.recipe.scenario.shot_list or [])

    def _make_rng(self, task: Task, purpose: str) -> np.random.Generator:
        return np.random.default_rng(self.get_seeds(task).derive_seed(purpose))

    def get_seeds(self, task: Task) -> Seeds:
        return Seeds(self._stage.seed, self._plan.get_prefix(task.number), self._dataset.device)

    def get_domain_name(self, task: Task) -> str | None:
        return self._plan.get_domain_name(task.number)

    def count_training_images(self) -> int:
        """Return the total number of images that the stage's training steps process."""
        phases = protocol.list_phases(self.recipe, self.task_sizes, self._stage.setup.kind == "base")
        return sum(phase.epochs * phase.epoch_images for phase in phases)

    def count_earlier_samples(self, task_index: int) -> list[int]:
        """Return, for each class of the tasks before `task_index`, its number of training images in those tasks."""
        counts = np.zeros(self.tasks[task_index - 1].new.stop if task_index else 0, np.int64)
        for new, sizes, _ in self.task_sizes[:task_index]:
            counts[new.stop - len(sizes) : new.stop] += np.array(sizes, np.int64)
        return counts.tolist()

    def list_training_indices(self) -> np.ndarray:
        """Return the stored index of every image that a task trains on."""
        return self._training.indices[np.unique(np.concatenate(self._training_rows))]

    def get_labels(self, class_indices: Iterable[int]) -> list[Label]:
        return [self._dataset.info.labels[self._head_rows[class_index]] for class_index in class_indices]

    def get_class_names(self, class_indices: range) -> list[str] | None:
        names = self._dataset.info.class_names
        return names and [names[self.classes[class_index]] for class_index in class_indices]

    def get_new_samples(self, task: Task) -> SampleIndex:
        rows = self._training_rows[task.number]
        labels = self._training.labels[rows]
        if self.recipe.label_noise and (task.number or not self.recipe.scenario.clean_base):
            labels = _add_label_noise(labels, self.recipe.label_noise, self._make_rng(task, RNG_STREAM_LABEL_NOISE))
        return self._to_sample_index(self._training.indices[rows], labels)

    def get_evaluation_samples(self, task: Task) -> SampleIndex:
        """Return the evaluation images of the scored tasks up to `task`, each once."""
        rows = self._pool_evaluation_rows(task)
        return self._to_sample_index(self._evaluation.indices[rows], self._evaluation.labels[rows])

    def get_evaluation_rows(self, task: Task) -> list[Tensor]:
        """Return, for each scored task up to `task`, the rows of its images in `get_evaluation_samples(task)`."""
        pooled_rows = self._pool_evaluation_rows(task)
        positions = np.zeros(len(self._evaluation.indices), np.int64)
        positions[pooled_rows] = np.arange(len(pooled_rows))
        rows_by_task = self._evaluation_rows[self.scored_tasks[0].number : task.number + 1]
        rows = torch.from_numpy(positions[np.concatenate(rows_by_task)]).to(self._dataset.device)
        return list(rows.split(list(map(len, rows_by_task))))

    def _pool_evaluation_rows(self, task: Task) -> np.ndarray:
        """Return the rows shuffled, because class order would leak labels to a method that votes within a batch."""
        rows = np.unique(np.concatenate(self._evaluation_rows[self.scored_tasks[0].number : task.number + 1]))
        return rows[self._make_rng(task, RNG_STREAM_EVALUATION_ORDER).permutation(len(rows))]

    def _to_sample_index(self, indices: np.ndarray, labels: np.ndarray) -> SampleIndex:
        return SampleIndex(*(torch.from_numpy(array).to(self._dataset.device) for array in (indices, labels)))


def _find_selected_rows(mask: object, row_count: int, subject: str) -> np.ndarray:
    array = np.asarray(mask)
    if array.dtype != bool or array.shape != (row_count,):
        raise CilError(f"{subject} mask must be bool of shape ({row_count},), not {array.dtype} of {array.shape}")
    if not array.any():
        raise CilError(f"{subject} mask selects no image")
    return np.flatnonzero(array)


def _hold_out_by_domain(dataset: DeviceDataset) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the training and the validation indices of each class, with the same fraction of every domain."""
    rng = np.random.RandomState(0)
    domains = dataset.get_domains("train")
    indices_by_class = dataset.get_class_indices("test")[0]
    is_held_out = np.zeros(len(domains), bool)
    for indices in indices_by_class:
        for domain in np.unique(domains[indices]):
            shuffled = rng.permutation(indices[domains[indices] == domain])
            is_held_out[shuffled[: get_validation_count(len(shuffled))]] = True
    return (
        [indices[~is_held_out[indices]] for indices in indices_by_class],
        [indices[is_held_out[indices]] for indices in indices_by_class],
    )


def _add_label_noise(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Assign a random other class of `labels` to `fraction` of the samples of each class, rounded down."""
    classes = np.unique(labels)
    noisy = labels.copy()
    for class_index in classes if len(classes) > 1 else ():
        indices = np.flatnonzero(labels == class_index)
        selected_indices = rng.choice(indices, int(fraction * len(indices)), replace=False)
        noisy[selected_indices] = rng.choice(classes[classes != class_index], len(selected_indices))
    return noisy
