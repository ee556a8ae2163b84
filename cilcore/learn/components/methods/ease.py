import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.parts import (
    DISJOINT_CLASSES,
    AdapterMethod,
    Architecture,
    Bottleneck,
    Task,
    TaskContext,
    Weight,
    method,
)

PHASE = {"epochs": 20, "lr": 0.025, "schedule": "cosine", "weight_decay": 5e-4}
LR_RANGE = {"low": 2e-3, "high": 0.2, "log": True}


@method(
    "ease",
    needs_vit=True,
    masks_absent="all",
    refuses_restart=True,
    grows_features=True,
    passes="2 * epochs + task + 1",
    requires=DISJOINT_CLASSES,
    overrides={
        "selector": "none",
        "head": "cosine",
        "training": {"batch_size": 48, "base": PHASE, "incremental": PHASE},
    },
    search={
        "training.base.lr": LR_RANGE,
        "training.incremental.lr": LR_RANGE,
        "method.alpha": {"low": 0.01, "high": 1, "log": True},
    },
)
class Ease(AdapterMethod):
    """EASE: each task's adapters define a subspace, where old prototypes are estimated from similar classes."""

    def __init__(self, architecture: Architecture, *, bottleneck: Bottleneck = 64, alpha: Weight = 0.1) -> None:
        super().__init__(architecture, bottleneck)
        self.alpha = alpha
        self.task_classes = list[slice]()

    @property
    def prototypes(self) -> Tensor:
        """A view of the head's weight, of shape classes x subspaces x width."""
        return self.head.weight.unflatten(1, (len(self.task_classes), -1))

    def grow(self, task: Task) -> None:
        self.task_classes.append(slice(task.new.start, task.new.stop))
        self.add_adapters()

    @torch.no_grad()
    def end_task(self, task: TaskContext) -> None:
        """Estimate each old class's prototypes in the subspaces that were added after its task."""
        super().end_task(task)
        prototypes = self.prototypes
        for subspace, subspace_classes in enumerate(self.task_classes):
            measured = prototypes[subspace_classes.start : task.new.stop]
            for old_task, old_classes in enumerate(self.task_classes[:subspace]):
                similarity = F.normalize(prototypes[old_classes, old_task]) @ F.normalize(measured[:, old_task]).T
                prototypes[old_classes, subspace] = similarity.softmax(1) @ measured[:, subspace]

    def classify(self, features: Tensor) -> Tensor:
        """Sum cosine similarities over subspaces. A class's own task has weight 1, and the others sum to `alpha`."""
        task_count = len(self.task_classes)
        subspace_weights = features.new_full(
            (self.architecture.classes, task_count, 1), self.alpha / max(1, task_count - 1)
        )
        for task_index, classes in enumerate(self.task_classes):
            subspace_weights[classes, task_index] = 1
        directions = F.normalize(features.unflatten(1, (task_count, -1)), dim=2)
        return F.linear(directions.flatten(1), (subspace_weights * F.normalize(self.prototypes, dim=2)).flatten(1))
