from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from cilcore.learn.parts import (
    CLASS_COVARIANCES,
    DISJOINT_CLASSES,
    AlignedAdapterMethod,
    Architecture,
    Bottleneck,
    Phase,
    TaskContext,
    method,
    scale_means_by_age,
)

PHASE = {"lr": 0.01, "schedule": "cosine", "weight_decay": 5e-4}
TRAINING = {"batch_size": 48, "base": PHASE | {"epochs": 20}, "incremental": PHASE | {"epochs": 10}}
LR_RANGE = {"low": 1e-3, "high": 0.1, "log": True}


@method(
    "ssiat",
    needs_vit=True,
    masks_absent="all",
    refuses_restart=True,
    passes="2 * epochs + (2 if task else 1)",
    extra_values=CLASS_COVARIANCES,
    requires=DISJOINT_CLASSES,
    overrides={"selector": "none", "head": "cosine", "training": TRAINING},
    search={"training.base.lr": LR_RANGE, "training.incremental.lr": LR_RANGE, "method.alignment_lr": LR_RANGE},
)
class Ssiat(AlignedAdapterMethod):
    """SSIAT: one set of adapters trains in every task, and old class means follow the features' semantic shift."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        bottleneck: Bottleneck = 64,
        sigma: Annotated[float, Field(ge=1e-3, le=1e6)] = 4.0,
        alignment_epochs: Annotated[int, Field(ge=0, le=100)] = 5,
        alignment_lr: Annotated[float, Field(gt=0, le=100)] = 0.01,
    ) -> None:
        super().__init__(architecture, bottleneck)
        self.sigma = sigma
        self.alignment_epochs = alignment_epochs
        self.alignment_lr = alignment_lr

    def embed(self, images: Tensor) -> Tensor:
        return self.body(images, self.adapters[0])

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        outputs_before = task.get_new_outputs(augmented=False) if task.old else None
        yield task.phase()
        outputs = task.get_new_outputs(augmented=False)
        if outputs_before is not None:
            self.means = self.means + self.estimate_shift(outputs_before.features, outputs.features)
        self.record_gaussians(task, outputs, ridge=1e-3)
        means = scale_means_by_age(self.means, self.task_classes)
        yield from self.align_head(task, means, self.alignment_epochs, self.alignment_lr, samples_per_class=256)

    def estimate_shift(self, features_before: Tensor, features_after: Tensor) -> Tensor:
        """Average the shift of the new images' features, weighted by a Gaussian kernel around each old class mean."""
        weights = (-torch.cdist(self.means, features_before).square() / (2 * self.sigma**2)).exp() + 1e-5
        return weights @ (features_after - features_before) / weights.sum(1, keepdim=True)
