from collections.abc import Iterable
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.parts import (
    CLASS_COVARIANCES,
    DISJOINT_CLASSES,
    MASKED,
    Architecture,
    Batch,
    Method,
    Phase,
    Task,
    TaskContext,
    Temperature,
    autocast,
    fit_class_gaussians,
    make_alignment_phase,
    method,
    scale_means_by_age,
)

PHASE = {"epochs": 20, "lr": 0.01, "schedule": {"kind": "steps", "milestones": [0.9]}, "weight_decay": 5e-4}
TRAINING = {"batch_size": 64, "lr_factors": {"body": 0.01}, "base": PHASE, "incremental": PHASE}
LR_RANGE = {"low": 1e-3, "high": 0.1, "log": True}
SEARCH = {
    "training.base.lr": LR_RANGE,
    "training.incremental.lr": LR_RANGE,
    "method.temperature": {"low": 0.02, "high": 0.5, "log": True},
}


@method(
    "slca",
    needs_images=True,
    refuses_restart=True,
    masks_absent="all",
    passes="3 * epochs + 1",
    extra_values=CLASS_COVARIANCES,
    requires=DISJOINT_CLASSES,
    overrides={"selector": "none", "training": TRAINING},
    search=SEARCH,
)
class Slca(Method):
    """SLCA: trains the backbone at a low rate, then aligns the head on features sampled from per-class Gaussians."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        alignment_epochs: Annotated[int, Field(ge=0, le=100)] = 3,
        temperature: Temperature = 0.1,
    ) -> None:
        super().__init__(architecture)
        self.alignment_epochs = alignment_epochs
        self.temperature = temperature
        self.task_heads = nn.ModuleList()
        self.task_classes = list[range]()
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_count))
        self.roots: Tensor = nn.Buffer(torch.empty(0, self.feature_count, self.feature_count))
        """Cholesky factors of the classes' covariance matrices."""

    def grow(self, task: Task) -> None:
        for old_head in self.task_heads:
            self.freeze(old_head)
        self.task_heads.append(head := nn.Linear(self.feature_count, len(task.new)))
        nn.init.normal_(head.weight, std=0.02)
        nn.init.zeros_(head.bias)
        self.task_classes = [*(classes for classes in self.task_classes if classes.start in task.old), task.new]

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        yield task.phase(parameters=[*self.body.parameters(), *self.task_heads.parameters()])
        self.record_class_statistics(task)
        with torch.no_grad():  # Start alignment from the per-task heads, not from the previous alignment.
            for aligned, learned in zip((self.head.weight, self.head.bias), self.concatenate_heads(), strict=True):
                aligned.copy_(learned)
        if task.old and self.alignment_epochs:
            yield make_alignment_phase(
                task,
                scale_means_by_age(self.means, self.task_classes),
                self.roots[task.old.start :],
                epochs=self.alignment_epochs,
                parameters=self.head.parameters(),
                loss=self.compute_alignment_loss,
            )

    def concatenate_heads(self) -> tuple[Tensor, Tensor]:
        weight, bias = (torch.cat([getattr(head, name) for head in self.task_heads]) for name in ("weight", "bias"))
        unseen_count = self.architecture.classes - len(bias)
        return F.pad(weight, (0, 0, 0, unseen_count)), F.pad(bias, (0, unseen_count))

    def loss(self, batch: Batch) -> Tensor:
        with autocast(batch.images):
            features = self.embed(batch.images).float()
        logits = F.linear(features, *self.concatenate_heads()).masked_fill(batch.class_counts == 0, MASKED)
        return batch.loss(features, logits, self.task_heads)

    def record_class_statistics(self, task: TaskContext) -> None:
        outputs = task.get_new_outputs(augmented=False)
        means, roots = fit_class_gaussians(outputs.features, outputs.labels, task.new)
        self.means = torch.cat([self.means, means])
        self.roots = torch.cat([self.roots, roots])

    def compute_alignment_loss(self, batch: Batch) -> Tensor:
        """Return the cross-entropy of the logits divided by their mean per-task norm, which limits overconfidence."""
        logits = self.head(batch.images)
        norms = torch.stack(
            [logits[:, classes.start : classes.stop].norm(dim=1, keepdim=True) for classes in self.task_classes]
        )
        normalized = logits[:, self.task_classes[0].start : self.task_classes[-1].stop] / (norms.mean(0) + 1e-7)
        return F.cross_entropy(normalized / self.temperature, batch.labels - self.task_classes[0].start)
