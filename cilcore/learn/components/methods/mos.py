import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.parts import (
    CLASS_COVARIANCES,
    DISJOINT_CLASSES,
    AlignedAdapterMethod,
    Architecture,
    Batch,
    Bottleneck,
    Phase,
    Task,
    TaskContext,
    Weight,
    autocast,
    method,
)

PHASE = {"epochs": 20, "lr": 0.03, "schedule": "cosine", "weight_decay": 5e-4}
TRAINING = {"batch_size": 48, "lr_factors": {"head": 0.1}, "base": PHASE, "incremental": PHASE}
LR_RANGE = {"low": 3e-3, "high": 0.2, "log": True}
SEARCH = {
    "training.base.lr": LR_RANGE,
    "training.incremental.lr": LR_RANGE,
    "method.merge_momentum": {"low": 0.003, "high": 0.5, "log": True},
}
GRAM_TEMPERATURE = 0.8
RETRIEVAL_ROUNDS = 4


@method(
    "mos",
    needs_vit=True,
    masks_absent="all",
    refuses_restart=True,
    passes="2 * epochs + (2 if task else 1)",
    extra_values=CLASS_COVARIANCES,
    requires=DISJOINT_CLASSES | {"loss != 'lucir'": "the teacher's features are wider than the student's"},
    overrides={"selector": "none", "training": TRAINING},
    search=SEARCH,
)
class Mos(AlignedAdapterMethod):
    """MOS: merges each task's adapters with the earlier ones, and retrieves an image's adapters by self-refinement."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        bottleneck: Bottleneck = 16,
        merge_momentum: Annotated[float, Field(ge=0, le=1)] = 0.1,
        orthogonality: Weight = 0.1,
        alignment_epochs: Annotated[int, Field(ge=0, le=100)] = 30,
        alignment_lr: Annotated[float, Field(gt=0, le=100)] = 0.005,
    ) -> None:
        super().__init__(architecture, bottleneck)
        self.merge_momentum = merge_momentum
        self.orthogonality = orthogonality
        self.alignment_epochs = alignment_epochs
        self.alignment_lr = alignment_lr
        self.prototypes: Tensor = nn.Buffer(torch.zeros(architecture.classes, self.body.width))
        """The class means of the first adapters' features."""
        self.task_of_class: Tensor = nn.Buffer(torch.zeros(architecture.classes, dtype=torch.long), persistent=False)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.task_of_class[: task.new.stop] = task.task_of_class
        if task.number:
            self.copy_adapters()

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        yield task.phase()
        images = task.new_images.without_augmentation()
        outputs = task.outputs(images, self.run_adapters)
        self.record_gaussians(task, outputs)
        if task.number:
            outputs = task.outputs(images, partial(self.run_adapters, index=0))
        rows = slice(task.new.start, task.new.stop)
        self.prototypes[rows] = outputs.class_means(outputs.features)[rows]
        means = self.means[task.old.start :]
        yield from self.align_head(task, means, self.alignment_epochs, self.alignment_lr, samples_per_class=240)

    def compute_penalty(self, features: Tensor) -> Tensor:
        """Penalize the inner products between different rows of the old class means and the batch's features."""
        rows = torch.cat([self.means, features])
        return -self.orthogonality * (rows @ rows.T / GRAM_TEMPERATURE).log_softmax(1).diagonal().mean()

    def after_optimizer_step(self, batch: Batch) -> None:
        """Move the newest adapters towards the mean of the earlier ones."""
        *earlier_sets, newest = (list[Tensor](adapters.parameters()) for adapters in self.adapters)
        if earlier_sets and batch.images.dim() == 4:  # An alignment batch has features, and trains no adapter.
            torch._foreach_mul_(newest, 1 - self.merge_momentum)
            for earlier in earlier_sets:
                torch._foreach_add_(newest, earlier, alpha=self.merge_momentum / len(earlier_sets))

    def branches(self) -> list[Callable[[Tensor], Tensor]]:
        return [partial(self.body, adapters=adapters) for adapters in self.adapters]

    def join(self, images: Tensor, branches: Sequence[Tensor]) -> Tensor:
        """Concatenate the features of the first adapters and of the retrieved ones."""
        features = torch.stack(list(branches), 1)
        with autocast(features):  # Retrieval is in float32.
            logits = self.mask_unscored(torch.stack([self.head(branch) for branch in branches], 1))
            tasks = self.task_of_class[self.compare_prototypes(branches[0]).argmax(1, keepdim=True)]
        predicted_tasks = self.task_of_class[logits.argmax(2)]
        for _ in range(RETRIEVAL_ROUNDS - 1):  # A task whose adapters predict one of its classes is a fixed point.
            tasks = predicted_tasks.gather(1, tasks)
        retrieved = features.gather(1, tasks[..., None].expand(-1, -1, self.body.width))
        return torch.cat([branches[0], retrieved[:, 0]], 1)

    def compare_prototypes(self, features: Tensor) -> Tensor:
        """Return the cosine to each prototype, multiplied by the number of tasks."""
        return self.mask_unscored(len(self.adapters) * F.linear(F.normalize(features), F.normalize(self.prototypes)))

    def classify(self, features: Tensor) -> Tensor:
        """Return the logarithm of the mean of the prototypes' softmax and the head's."""
        first, retrieved = features.chunk(2, 1)
        logits = torch.stack([self.compare_prototypes(first), self.mask_unscored(self.head(retrieved))])
        return logits.log_softmax(2).logsumexp(0) - math.log(2)
