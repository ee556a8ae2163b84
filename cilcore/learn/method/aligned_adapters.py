"""The base class of the methods that train adapters, and then align the head on per-class Gaussians."""

import copy
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.learn.data.task_sequence import Task
from cilcore.learn.method.adapters import Adapter
from cilcore.learn.method.base import Architecture, autocast
from cilcore.learn.method.cosine_head import CosineHead
from cilcore.learn.method.gaussians import fit_class_gaussians, make_alignment_phase
from cilcore.learn.method.outputs import MASKED, ModelOutput, Outputs
from cilcore.learn.method.phase import Batch, Phase
from cilcore.learn.method.task import TaskContext
from cilcore.learn.method.vit import VitMethod

COSINE_SCALE = 20
POOL_SAMPLES_PER_CLASS = 1280


class AlignedAdapterMethod(VitMethod):
    """A method that trains its newest adapters and `head` on a task's classes, and stores a Gaussian for each class.

    A subclass's `phases` calls `record_gaussians` after training, and then yields from `align_head`. A cosine head has
    the constant scale 20.

    Args:
        architecture: As for `Method`.
        bottleneck: As for `Adapter`.

    Attributes:
        adapters: Sets of one adapter for each block, oldest first. Initially there is one set.
        task_classes: The class indices of each scored task so far.
        means: The mean feature of each of the K recorded classes, of shape (K, D).
        roots: The Cholesky factors of their covariance matrices, of shape (K, D, D).
    """

    def __init__(self, architecture: Architecture, bottleneck: int) -> None:
        super().__init__(architecture)
        width = self.body.width
        self.adapters = nn.ModuleList([nn.ModuleList(Adapter(width, bottleneck) for _ in self.body.blocks)])
        self.task_classes = list[range]()
        self.means: Tensor = nn.Buffer(torch.empty(0, width))
        self.roots: Tensor = nn.Buffer(torch.empty(0, width, width))
        if isinstance(self.head, CosineHead):
            self.head.scale.requires_grad_(False).fill_(COSINE_SCALE)

    def grow(self, task: Task) -> None:
        """Record the task's classes, and initialize their rows of `head`."""
        self.task_classes = [*(classes for classes in self.task_classes if classes.start in task.old), task.new]
        self.head.weight[task.new.start : task.new.stop].normal_(std=0.02)
        self.head.bias[task.new.start : task.new.stop] = 0

    def initialize_class_weights(self, task: TaskContext, classes: range) -> None:
        """Do nothing: `grow` initializes the rows."""

    def copy_adapters(self) -> None:
        """Freeze the newest set of adapters, and append a trainable copy of it. Call it in `grow`."""
        self.adapters.append(copy.deepcopy(self.adapters[-1]))
        self.freeze(self.adapters[-2])

    def run_adapters(self, images: Tensor, index: int = -1) -> ModelOutput:
        """Compute the features and the logits of `head` with one set of adapters.

        Args:
            images: Network input, of shape (N, channels, height, width).
            index: The index of the set in `adapters`.

        Returns:
            The features and the unmasked logits.
        """
        with autocast(images):
            features = self.body(images, self.adapters[index]).float()
        return ModelOutput(features, self.head(features))

    def loss(self, batch: Batch) -> Tensor:
        """Apply the spec's `loss` to the logits of the classes that have training images, and add `compute_penalty`."""
        features, logits = self.run_adapters(batch.images)
        loss = batch.loss(features, logits.masked_fill(batch.class_counts == 0, MASKED))
        return loss + self.compute_penalty(features)

    def compute_penalty(self, features: Tensor) -> Tensor | float:
        """Return a term to add to the loss, given the batch's `features` of shape (N, D). The default is 0."""
        return 0.0

    def mask_unscored(self, logits: Tensor) -> Tensor:
        """Return `logits`, of shape (..., C), with `MASKED` for the classes outside `task_classes`."""
        start = self.task_classes[0].start
        stop = self.task_classes[-1].stop
        return F.pad(logits[..., start:stop], (start, logits.shape[-1] - stop), value=MASKED)

    def record_gaussians(self, task: TaskContext, outputs: Outputs, ridge: float = 1e-4) -> None:
        """Append the Gaussians of the task's new classes to `means` and `roots`.

        Args:
            task: The current task.
            outputs: The outputs on the task's new images.
            ridge: As for `fit_class_gaussians`.
        """
        means, roots = fit_class_gaussians(outputs.features, outputs.labels, task.new, ridge)
        self.means = torch.cat([self.means, means])
        self.roots = torch.cat([self.roots, roots])

    def align_head(
        self, task: TaskContext, means: Tensor, epochs: int, lr: float, samples_per_class: int
    ) -> Iterable[Phase]:
        """Train only `head`, with cross-entropy on features sampled from the Gaussians.

        Args:
            task: The current task.
            means: The means of the classes in `task_classes`.
            epochs: The number of epochs.
            lr: The initial learning rate of the cosine schedule. The spec's `lr_factors` do not apply.
            samples_per_class: As for `make_alignment_phase`.

        Yields:
            The phase, unless `epochs` is 0 or the task has no old classes.
        """
        if task.old and epochs:
            yield make_alignment_phase(
                task,
                means,
                self.roots[task.old.start :],
                epochs=epochs,
                samples_per_class=samples_per_class,
                pool_epochs=max(1, POOL_SAMPLES_PER_CLASS // samples_per_class),
                lr=lr,
                lr_factors={},
                parameters=self.head.parameters(),
                loss=self._compute_alignment_loss,
            )

    def _compute_alignment_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.mask_unscored(self.head(batch.images)), batch.labels)
