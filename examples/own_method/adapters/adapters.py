"""An example method plug-in: per-task adapters in a frozen vision transformer, trained with AdamW."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from cilcore.learn.parts import MASKED, Architecture, Batch, Task, TaskContext, VitMethod, autocast, method

PHASE = {"epochs": 5, "lr": 1e-3}


@method(
    "adapters",
    needs_vit=True,
    masks_absent="all",
    overrides={"selector": "none", "training": {"optimizer": "adamw", "base": PHASE, "incremental": PHASE}},
    search={"method.rank": [4, 16, 64], "training.incremental.lr": {"low": 1e-4, "high": 1e-2, "log": True}},
)
class Adapters(VitMethod):
    """Trains new adapters for each task, and classifies by class prototypes in that task's feature space."""

    def __init__(self, architecture: Architecture, *, rank: PositiveInt = 16) -> None:
        super().__init__(architecture)
        self.rank = rank
        self.adapters = nn.ModuleList()
        self.prototypes = nn.Buffer(torch.zeros(architecture.classes, self.body.width))
        self.task_of_class = nn.Buffer(torch.zeros(architecture.classes, dtype=torch.long))

    def grow(self, task: Task) -> None:
        self.freeze(self.adapters)
        self.adapters.append(nn.ModuleList(build_adapter(self.body.width, self.rank) for _ in range(self.body.depth)))
        self.task_of_class[task.new.start : task.new.stop] = task.number

    def loss(self, batch: Batch) -> Tensor:
        with autocast(batch.images):
            features = self.body(batch.images, self.adapters[-1]).float()
        return batch.loss(features, self.head(features).masked_fill(batch.class_counts == 0, MASKED))

    def branches(self) -> list[Callable[[Tensor], Tensor]]:
        return [partial(self.body, adapters=adapters) for adapters in self.adapters]

    def end_task(self, task: TaskContext) -> None:
        outputs = task.outputs(task.new_images.without_augmentation())
        new = slice(task.new.start, task.new.stop)
        self.prototypes[new] = F.normalize(outputs.class_means(outputs.features[:, -self.body.width :])[new])

    def classify(self, features: Tensor) -> Tensor:
        by_task = F.normalize(features.unflatten(1, (len(self.adapters), -1)), dim=2)
        return (by_task[:, self.task_of_class] * self.prototypes).sum(2)


def build_adapter(width: int, rank: int) -> nn.Module:
    down = nn.Linear(width, rank)
    up = nn.Linear(rank, width, bias=False)
    nn.init.zeros_(up.weight)
    return nn.Sequential(down, nn.ReLU(), up)
