"""The argument of a method's task hooks."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Generator, Tensor, nn

from cilcore.errors import UntrainableValues
from cilcore.learn.data.images import ImageSet, SampleIndex
from cilcore.learn.data.task_sequence import Task
from cilcore.learn.generative.trained import TrainedGenerators
from cilcore.learn.method import memory
from cilcore.learn.method.outputs import Outputs
from cilcore.learn.method.phase import Phase
from cilcore.learn.method.scalars import convert_scalar, validate_scalar
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.cancellation import stop_if_cancelled
from cilcore.learn.runtime.rng_streams import (
    RNG_STREAM_BATCHES,
    RNG_STREAM_EXEMPLAR_OUTPUTS,
    RNG_STREAM_NEW_OUTPUTS,
    RNG_STREAM_OUTPUTS,
    RNG_STREAM_SELECT,
)
from cilcore.learn.runtime.seeds import Seeds
from cilcore.spec import protocol
from cilcore.spec.recipe import ComponentConfig, Memory, Recipe

ForwardFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


class DivergenceError(UntrainableValues):
    """A loss, weight or logit became NaN or infinite."""

    def __init__(self, subject: str, location: str, lr_description: str) -> None:
        super().__init__(f"{subject} not finite {location}: {lr_description}; try a lower learning rate")


@dataclass
class TaskContext:
    """One task of one run, as passed to `begin_task`, `phases` and `end_task`. It contains no evaluation image.

    Attributes:
        number: The task's index, from 0.
        old: The class indices of earlier scored tasks.
        new: The class indices that this task adds.
        new_images: The task's training images. They include old classes only if the scenario has `repeats_classes`.
        exemplars: The exemplar memory from the previous task, until `select_exemplars` updates it.
        training_images: The new images, plus the old classes as the spec's `replay` provides them.
        recipe: The stage's resolved spec fields.
        mask: The class mask to add to logits, of shape (C,): `MASKED` for a masked class and 0 for the others.
        seeds: The source of the task's seeds.
        method: The method that is being trained.
        generators: The trained generators, for generative replay.
        replay_class_size: The number of images to which replay fills an old class.
        domain: The name of the task's domain in a domain study, and otherwise None.
        earlier_counts: For each class before `new`, its number of training images in earlier tasks.
        training_logits: If the spec's `loss` has `records_logits`, the logits of `new_images` from steps of the first
            phase. Otherwise None.
        selection: Details of the exemplar selection, for the task's record. Empty before the selection.
        scalars: The values of `log_scalar`.
        last_phase: The phase that is training or trained last, or None before the first.
    """

    number: int
    old: range
    new: range
    new_images: ImageSet
    exemplars: ImageSet
    training_images: ImageSet
    recipe: Recipe
    mask: Tensor
    seeds: Seeds
    method: nn.Module
    generators: TrainedGenerators
    replay_class_size: int
    _task: Task
    _get_memory: Callable[[TaskContext], Memory | None]
    domain: str | None = None
    earlier_counts: Sequence[int] = ()
    training_logits: Tensor | None = None
    selection: dict[str, Any] = field(default_factory=dict)
    scalars: dict[str, float | None] = field(default_factory=dict)
    last_phase: Phase | None = None
    _output_cache: dict[tuple[str, bool], Outputs] = field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        """The name of each class up to `new.stop`, by class index. A class without a name has its label."""
        return list(self._task.class_names)

    @property
    def task_of_class(self) -> Tensor:
        """The number of the task that introduced each class, of shape (`new.stop`,), on the training device."""
        return self._task.task_of_class.to(self.mask.device)

    @property
    def task_count(self) -> int:
        """The number of tasks of the run. See `Task.task_count`."""
        return self._task.task_count

    def log_scalar(self, name: str, value: Tensor | float) -> None:
        """Report a value of this task in the run's details. It replaces an earlier value of `name`.

        Args:
            name: The name of the value, of at most 64 characters.
            value: A number, or a tensor with one element.

        Raises:
            CilError: If `name` is invalid or is the 101st name, or `value` does not have one element.
        """
        validate_scalar(name, value, self.scalars)
        self.scalars[name] = convert_scalar(value)

    def rng(self, purpose: str) -> Generator:
        """Create a seeded random generator.

        Args:
            purpose: The name of the random stream. Calls with the same name give the same sequence.

        Returns:
            A generator on the training device, seeded only by the run's seed, the classes so far and `purpose`.
        """
        return self.seeds.make_generator(purpose)

    def phase(self, images: ImageSet | None = None, **changes: Any) -> Phase:
        """Create a training phase with the spec's settings for this task.

        Args:
            images: The training set. The default is `training_images`.
            **changes: Values for other fields of `Phase`. `schedule` and `optimizer` are written as in a spec.

        Returns:
            The phase, for `Method.phases` to yield.

        Raises:
            TypeError: If a keyword is not a field of `Phase`.
        """
        training = self.recipe.training
        incremental = self.recipe.training.incremental
        settings = training.base if self._is_base else incremental
        divisor = max(1, self.number) if settings is incremental and incremental.divide_lr_by_task else 1
        fields = {name: getattr(settings, name) for name in ("epochs", "schedule", "weight_decay", "warmup_epochs")}
        fields |= {name: getattr(training, name) for name in ("optimizer", "lr_factors", "batch_size", "max_grad_norm")}
        fields |= {"lr": settings.lr / divisor, **changes}
        fields |= {name: ComponentConfig.from_value(fields[name]) for name in ("schedule", "optimizer")}
        return Phase(self.training_images if images is None else images, **fields)

    def batches(
        self, images: ImageSet, size: int, purpose: str = RNG_STREAM_BATCHES
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over an image set in order, checking for cancellation after each batch.

        Args:
            images: The images. Augmentation applies unless they come from `without_augmentation`.
            size: The batch size. The last batch may be smaller.
            purpose: The random stream for noise and augmentation.

        Yields:
            The network input and the labels of each batch.
        """
        chunks = images.source.read_chunks(images.samples.indices, size, self.rng(purpose))
        for (inputs, _), labels in zip(chunks, images.labels.split(size), strict=True):
            yield inputs, labels
            stop_if_cancelled()

    @torch.no_grad()
    def outputs(
        self, images: ImageSet, forward: ForwardFunction | None = None, purpose: str = RNG_STREAM_OUTPUTS
    ) -> Outputs:
        """Run the method over an image set without gradients. The method is left in eval mode.

        Args:
            images: One or more images. Augmentation applies unless they come from `without_augmentation`.
            forward: A function from network input to features and logits, to call instead of the method.
            purpose: The random stream for noise and augmentation.

        Returns:
            The features, masked logits and labels, in the order of `images`.

        Raises:
            DivergenceError: If an image's highest logit is not finite.
        """
        self.method.eval()
        batch_size = self.recipe.training.batch_size
        if self.recipe.method:  # Outputs may depend on the batch, so its size must not depend on the device.
            size = batch_size
        else:  # A GPU chunk may not fit in memory. Four batches without gradients need less than a training step.
            size = 4 * batch_size if self.mask.is_cuda else images.source.get_chunk_size(self.mask.device)
        batch_outputs = [(forward or self.method)(batch) for batch, _ in self.batches(images, size, purpose)]
        features, logits = map(torch.cat, zip(*batch_outputs, strict=True))
        if not logits.amax(1).isfinite().all():
            raise self.make_divergence_error("the logits are")
        return Outputs(features, logits + self.mask, images.labels)

    def get_memory(self) -> Memory | None:
        """Return the spec's `memory`, with `bytes` converted to the `total` that fits beside the method's state."""
        return self._get_memory(self)

    def select_exemplars(self) -> ImageSet:
        """Run the spec's selector now instead of after the phases. It runs at most once per task.

        Returns:
            The updated `exemplars`, of old and new classes. Under `selector: none` they are unchanged.

        Raises:
            CilError: If the selector returns too few distinct, valid rows.
        """
        recipe = self.recipe
        if self.selection or recipe.selector.kind == "none":
            return self.exemplars
        start_time = time.perf_counter()
        new_samples = self.new_images.samples
        outputs = self.get_new_outputs(memory.uses_augmented_images("selector", recipe.selector))
        exemplars_per_class = protocol.get_exemplars_per_class(self.get_memory(), len(self.old) + len(self.new))
        recurring_classes = new_samples.labels[new_samples.labels < self.new.start].unique().tolist()
        rows_by_class = memory.select_exemplar_rows(
            recipe.selector, outputs, [*self.new, *recurring_classes], exemplars_per_class, self.rng(RNG_STREAM_SELECT)
        )
        rows = torch.cat(rows_by_class)
        stores_logits = registry.get_component("loss", recipe.loss).entry.needs_logits
        logits = outputs.logits if self.training_logits is None else self.training_logits
        selected = new_samples._replace(logits=logits if stores_logits else None).take(rows)
        if recurring_classes:
            merged = memory.merge_memory(self.exemplars.samples, self.earlier_counts, selected, new_samples.labels)
        else:
            merged = self.exemplars.samples + selected
        self.exemplars = self.make_image_set(memory.truncate_memory(merged, exemplars_per_class))
        # A recurring class shares its budget with earlier tasks, so it may not store all of its selected rows.
        is_stored = torch.isin(new_samples.indices, self.exemplars.samples.indices)
        stored_indices = [new_samples.indices[ranked[is_stored[ranked]]].tolist() for ranked in rows_by_class]
        recurring_indices = {
            class_index: indices
            for class_index, indices in zip(recurring_classes, stored_indices[len(self.new) :], strict=True)
            if indices
        }
        margins = outputs.margins()[rows[is_stored[rows]]]
        self.selection = {
            "chosen": [*stored_indices[: len(self.new)], *recurring_indices.values()],
            "recurring_classes": list(recurring_indices),
            "mean_margin": margins.double().mean().item() if len(margins) else None,
            "selection_seconds": time.perf_counter() - start_time,
        }
        return self.exemplars

    def make_image_set(self, samples: SampleIndex) -> ImageSet:
        """Return an image set of `samples`, which index the source of `new_images`."""
        return ImageSet(self.new_images.source, samples)

    def get_new_outputs(self, augmented: bool) -> Outputs:
        """Return the outputs on `new_images`, with augmentation if `augmented` is true.

        The result is cached and shared with the selector and the correctors, so it must not be modified.
        """
        return self._get_cached_outputs(self.new_images, RNG_STREAM_NEW_OUTPUTS, augmented)

    def get_exemplar_outputs(self, augmented: bool) -> Outputs:
        """Return the cached outputs on `exemplars`, as `get_new_outputs` does for `new_images`."""
        return self._get_cached_outputs(self.exemplars, RNG_STREAM_EXEMPLAR_OUTPUTS, augmented)

    def _get_cached_outputs(self, images: ImageSet, purpose: str, augmented: bool) -> Outputs:
        if (cache_key := (purpose, augmented and images.source.augment is not None)) not in self._output_cache:
            self._output_cache[cache_key] = self.outputs(
                images if augmented else images.without_augmentation(), None, purpose
            )
        return self._output_cache[cache_key]

    def invalidate_output_cache(self) -> None:
        """Discard the cached outputs. The engine calls this whenever it has changed the network."""
        self._output_cache.clear()

    def make_divergence_error(self, subject: str, epoch: int | None = None) -> DivergenceError:
        """Return an error that names `subject`, the task, `epoch`, the highest learning rate and its fields."""
        name = "base" if self._is_base else "incremental"
        location = f"in task {self.number}, epoch {epoch}" if epoch else f"after task {self.number}"
        spec_lr = getattr(self.recipe.training, name).lr
        phase = self.last_phase or self.phase()
        lr_description = f"training.{name}.lr is {spec_lr:g}"
        if phase.lr != spec_lr:
            lr_description = f"this phase's learning rate is {phase.lr:g}, while {lr_description}"
        module, factor = max(phase.lr_factors.items(), key=itemgetter(1), default=("", 1))
        if factor > 1:
            factor_description = f"training.lr_factors.{module} is {factor:g} and {lr_description}"
            lr_description = f"the learning rate of {module} is {phase.lr * factor:g}, since {factor_description}"
        return DivergenceError(subject, location, lr_description)

    @property
    def _is_base(self) -> bool:
        return self.number == 0 and not protocol.is_first_task_in_trajectory(self.recipe)
