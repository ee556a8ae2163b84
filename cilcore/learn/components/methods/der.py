import copy

import torch
from torch import Tensor, nn

from cilcore.learn.parts import NEW_CLASSES, Architecture, ExpandingMethod, Task, Weight, method


@method(
    "der",
    version=2,
    needs_training=True,
    skips_first_task=True,
    needs_exemplars=True,
    grows_features=True,
    extra_values="task * network.value_count",
    passes="epochs * (3 + task)",
    requires=NEW_CLASSES,
    overrides={"selector": {"kind": "herding", "augmented": False}, "rebalance": "weight_align"},
    search={
        "training.incremental.lr": {"low": 1e-3, "high": 0.3, "log": True},
        "method.auxiliary_weight": {"low": 0.1, "high": 2, "log": True},
    },
)
class Der(ExpandingMethod):
    """DER (dynamically expandable representation): each task adds a backbone and freezes the earlier ones."""

    def __init__(self, architecture: Architecture, *, auxiliary_weight: Weight = 1.0) -> None:
        super().__init__(architecture, auxiliary_weight)
        self.added = nn.ModuleList()

    def grow(self, task: Task) -> None:
        if task.number == 0:
            return
        last_backbone = [self.body, *self.added][-1]
        self.added.append(copy.deepcopy(last_backbone))
        self.freeze(last_backbone)
        self.expand_head(task)

    def embed(self, images: Tensor) -> Tensor:
        return torch.cat([network(images) for network in (self.body, *self.added)], dim=1)
