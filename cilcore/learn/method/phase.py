"""A training phase, and the arguments of loss functions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.data.images import ImageSet
from cilcore.learn.method.scalars import ScalarMeans
from cilcore.spec.recipe import ComponentConfig


class Step(NamedTuple):
    """The argument of a `@loss` function: the network's outputs on one training batch of N images.

    Shapes are the same in every task, so that one CUDA graph can be replayed. Select classes by masking, not slicing.

    Attributes:
        features: The features, of shape (N, D).
        logits: The logits of all C classes of the dataset, of shape (N, C), with the class mask added.
        labels: The class index of each image, of shape (N,).
        old: Whether each class belongs to an earlier scored task, of shape (C,).
        class_counts: The number of images of each class in the phase's training set, of shape (C,).
        scale: The factor by which a cosine head multiplies its cosines. It is 1 for a linear head.
        stored_logits: With `needs_logits`, the logits stored with each exemplar, of shape (N, C), in which later
            classes are masked. Other rows are 0.
        teacher_features: With `needs_teacher`, the features of the network from the end of the previous task. Otherwise
            None.
        teacher_logits: The unmasked logits of that network, or None.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    old: Tensor
    class_counts: Tensor
    scale: Tensor | float
    stored_logits: Tensor
    teacher_features: Tensor | None
    teacher_logits: Tensor | None


class Batch(NamedTuple):
    """The argument of `Method.loss`: one training batch. Its tensors are overwritten before every step.

    Attributes:
        images: Network input, of shape (N, channels, height, width), or rows of the inputs of `ImageSet.of`.
        labels: The class index of each image, of shape (N,).
        indices: The index of each image in the source of the phase's image set, of shape (N,).
        stored_logits: See `Step.stored_logits`.
        mixup_lambda: Under mixup or CutMix, the weight of each image in its blend with the preceding image of the
            batch. Otherwise None.
        mask: The class mask to add to logits, of shape (C,): `MASKED` for a masked class and 0 for the others.
        old: See `Step.old`.
        class_counts: See `Step.class_counts`.
        teacher: With `needs_teacher`, a frozen copy of the method from the end of the previous task. Otherwise None.
        criterion: The spec's `loss`.
        latest_logits: If the spec's `loss` has `records_logits`, the buffer into which `loss` copies the logits.
        head: The method's classifier head. `loss` reads its `scale` when no `head` is passed.
        sample_ids: The index of each image among the dataset's training images, of shape (N,). It is the same in every
            epoch, task and run. A generated image has -1, and a row of `ImageSet.of` has its row index.
        criterion_needs_teacher: Whether the spec's `loss` reads the teacher's outputs.
        scalars: The running means of `log_scalar`.
    """

    images: Tensor
    labels: Tensor
    indices: Tensor
    stored_logits: Tensor
    mixup_lambda: Tensor | None
    mask: Tensor
    old: Tensor
    class_counts: Tensor
    teacher: nn.Module | None
    criterion: Callable[[Step], Tensor]
    latest_logits: Tensor | None = None
    head: nn.Module | None = None
    sample_ids: Tensor = torch.zeros(0, dtype=torch.long)
    criterion_needs_teacher: bool = True
    scalars: ScalarMeans | None = None

    def log_scalar(self, name: str, tensor: Tensor | float) -> None:
        """Add a value to the epoch's mean of `name`, which the run's details report. It does not synchronize.

        Args:
            name: The name of the value, of at most 64 characters.
            tensor: A tensor with one element, or a number. Its gradient is not tracked.

        Raises:
            CilError: If `name` is invalid or is the 101st name, or `tensor` does not have one element.
        """
        if self.scalars is not None:
            self.scalars.add_value(name, tensor)

    def loss(
        self,
        features: Tensor,
        logits: Tensor,
        head: nn.Module | None = None,
        teacher_output: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Apply the spec's `loss`, with the class mask, the teacher's outputs and mixed labels.

        Args:
            features: The features of `images`, of shape (N, D).
            logits: The unmasked logits of `images`, of shape (N, C).
            head: The head that computed `logits`, if it is not the method's `head`.
            teacher_output: The result of `teacher(images)`, if the caller has computed it already.

        Returns:
            The scalar loss.
        """
        scale = getattr(self.head if head is None else head, "scale", 1.0)
        if teacher_output is None and self.teacher is not None and self.criterion_needs_teacher:
            with torch.no_grad():
                teacher_output = self.teacher(self.images)
        step = Step(
            features,
            logits + self.mask,
            self.labels,
            self.old,
            self.class_counts,
            scale,
            self.stored_logits,
            *(teacher_output or (None, None)),
        )
        if self.latest_logits is not None:
            self.latest_logits.copy_(step.logits.detach())
        if self.mixup_lambda is None:
            return self.criterion(step)
        partner_step = step._replace(labels=self.labels.roll(1), stored_logits=self.stored_logits.roll(1, 0))
        return self.mixup_lambda * self.criterion(step) + (1 - self.mixup_lambda) * self.criterion(partner_step)


@dataclass(frozen=True)
class Phase:
    """A sequence of training epochs with a new optimizer. Create one with `TaskContext.phase`.

    Attributes:
        images: The training set. A phase with no images is skipped.
        epochs: The number of epochs. A phase with 0 epochs is skipped.
        lr: The learning rate, before the factors of `schedule` and `lr_factors`.
        schedule: The learning rate schedule's kind and options.
        weight_decay: The optimizer's weight decay.
        optimizer: The optimizer's kind and options.
        lr_factors: Learning rate multipliers by module or parameter name. The longest matching name applies.
        batch_size: The number of images in every batch.
        parameters: The parameters to train, which must belong to the method. The default is all that are not frozen.
        loss: A function from a `Batch` to the scalar to minimize. The default is `Method.loss`.
        sampler: `(labels, generator) -> rows`, the rows of `images` for one epoch, in order. The default is a random
            permutation.
        transform: `(images, labels, generator) -> (images, labels)`, applied to every batch. Its results must have the
            same shapes for all batches.
        seed_name: Phases of a task with the same `seed_name` use the same random numbers. By default each phase has
            different ones.
        warmup_epochs: The learning rate of epoch e, from 1, is also multiplied by `min(1, e / (warmup_epochs + 1))`.
        max_grad_norm: The limit of the L2 norm of all gradients together, applied after `before_optimizer_step`. None
            for no limit.
    """

    images: ImageSet
    epochs: int
    lr: float
    schedule: ComponentConfig
    weight_decay: float
    optimizer: ComponentConfig
    lr_factors: Mapping[str, float]
    batch_size: int
    parameters: Iterable[Tensor] | None = None
    loss: Callable[[Batch], Tensor] | None = None
    sampler: Callable[[Tensor, Generator], Tensor] | None = None
    transform: Callable[[Tensor, Tensor, Generator], tuple[Tensor, Tensor]] | None = None
    seed_name: str | None = None
    warmup_epochs: int = 0
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        if self.warmup_epochs < 0:
            raise CilError(f"Phase.warmup_epochs is {self.warmup_epochs}, but must be at least 0")
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise CilError(f"Phase.max_grad_norm is {self.max_grad_norm}, but must be positive or None")
