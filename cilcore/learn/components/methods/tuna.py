import copy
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
    Bottleneck,
    Phase,
    Task,
    TaskContext,
    Weight,
    autocast,
    method,
)

PHASE = {"epochs": 15, "lr": 0.01, "schedule": "cosine", "weight_decay": 5e-4}
TRAINING = {"batch_size": 16, "base": PHASE, "incremental": PHASE}
LR_RANGE = {"low": 1e-3, "high": 0.1, "log": True}


@method(
    "tuna",
    needs_vit=True,
    masks_absent="all",
    refuses_restart=True,
    passes="2 * epochs + 1",
    extra_values=CLASS_COVARIANCES,
    requires=DISJOINT_CLASSES | {"loss != 'lucir'": "the teacher's features are wider than the student's"},
    overrides={"selector": "none", "head": "cosine", "training": TRAINING},
    search={"training.base.lr": LR_RANGE, "training.incremental.lr": LR_RANGE, "method.alignment_lr": LR_RANGE},
)
class Tuna(AlignedAdapterMethod):
    """TUNA: predicts with the task-specific adapters of lowest entropy, and with universal adapters that fuse them."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        bottleneck: Bottleneck = 16,
        orthogonality: Weight = 0.0,
        alignment_epochs: Annotated[int, Field(ge=0, le=100)] = 30,
        alignment_lr: Annotated[float, Field(gt=0, le=100)] = 0.005,
    ) -> None:
        super().__init__(architecture, bottleneck)
        self.orthogonality = orthogonality
        self.alignment_epochs = alignment_epochs
        self.alignment_lr = alignment_lr

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.number:
            self.copy_adapters()
            self.universal_adapters = copy.deepcopy(self.adapters[-1])
            self.freeze(self.universal_adapters)

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        yield task.phase()
        if task.number:
            self.fuse_adapters()
        self.record_gaussians(task, task.outputs(task.new_images.without_augmentation(), self.run_adapters))
        means = self.means[task.old.start :]
        yield from self.align_head(task, means, self.alignment_epochs, self.alignment_lr, samples_per_class=80)

    def compute_penalty(self, features: Tensor) -> Tensor | float:
        """Penalize the mean cosine between the rows of the newest up-projections and those of each earlier task."""
        if not self.orthogonality:
            return 0.0
        mean_rows = torch.stack([compute_mean_rows(adapters) for adapters in self.adapters])
        mean_cosines = (mean_rows[:-1] * mean_rows[-1]).sum(2)
        return self.orthogonality * math.exp(-len(self.adapters)) * mean_cosines.abs().mean(1).sum()

    @torch.no_grad()
    def fuse_adapters(self) -> None:
        """Set each universal weight to the task-specific one of largest magnitude that has the sign of their sum."""
        for name, parameter in self.universal_adapters.named_parameters():
            weights = torch.stack([adapters.get_parameter(name) for adapters in self.adapters])
            parameter.copy_(torch.where(weights.sum(0) > 0, weights.amax(0), weights.amin(0)))

    def branches(self) -> list[Callable[[Tensor], Tensor]]:
        return [partial(self.body, adapters=adapters) for adapters in self.adapters]

    def join(self, images: Tensor, branches: Sequence[Tensor]) -> Tensor:
        """Concatenate the features of the adapters of lowest entropy and of the universal ones."""
        universal = self.body(images, self.universal_adapters).float() if len(branches) > 1 else branches[0]
        features = torch.stack(list(branches), 1)
        with autocast(features):  # Selection is in float32.
            logits = self.mask_unscored(torch.stack([self.head(branch) for branch in branches], 1))
        entropies = -(logits.softmax(2) * logits.log_softmax(2)).sum(2, keepdim=True)
        selected = features.gather(1, entropies.argmin(1, keepdim=True).expand(-1, -1, self.body.width))
        return torch.cat([selected[:, 0], universal], 1)

    def classify(self, features: Tensor) -> Tensor:
        """Return the logarithm of the mean of the two softmaxes."""
        logits = self.mask_unscored(torch.stack([self.head(part) for part in features.chunk(2, 1)]))
        return logits.log_softmax(2).logsumexp(0) - math.log(2)


def compute_mean_rows(adapters: nn.Module) -> Tensor:
    """Return the mean normalized row of each block's up-projection, of shape (blocks, bottleneck)."""
    weights = torch.stack([adapter.get_parameter("up.weight") for adapter in adapters.children()])
    return F.normalize(weights, dim=2).mean(1)
