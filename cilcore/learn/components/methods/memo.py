import torch
from torch import Tensor, nn

from cilcore.learn.parts import NEW_CLASSES, Architecture, ExpandingMethod, Task, Weight, copy_module, method

# The rate falls after epochs 60, 120 and 170 of 200, and after 80, 120 and 150 of 170.
BASE = {"epochs": 200, "schedule": {"kind": "steps", "milestones": [0.3, 0.6, 0.85]}, "weight_decay": 5e-4}
INCREMENTAL = {"epochs": 170, "schedule": {"kind": "steps", "milestones": [0.47, 0.705, 0.88]}, "weight_decay": 2e-4}


@method(
    "memo",
    needs_training=True,
    skips_first_task=True,
    needs_images=True,
    needs_exemplars=True,
    refuses_restart=True,
    grows_features=True,
    requires=NEW_CLASSES
    | {
        "network.stage_count >= 2": "memo splits the network before the last of its `stage_names`",
        "not network.lacks_split": "this timm model does not apply its stages in sequence",
    },
    passes="epochs * (3 + 2 * task / 3)",  # A frozen stage is a third of the network, and runs forward and backward.
    # The last stage has three quarters of a built-in ResNet's weights.
    extra_values="0.75 * task * network.value_count if network in ('resnet32', 'resnet18', 'resnet18_cifar') else 0",
    overrides={
        "selector": {"kind": "herding", "augmented": False},
        "rebalance": "weight_align",
        "training": {"batch_size": 128, "base": BASE | {"lr": 0.1}, "incremental": INCREMENTAL | {"lr": 0.1}},
    },
    search={
        "training.incremental.lr": {"low": 1e-3, "high": 0.3, "log": True},
        "method.auxiliary_weight": {"low": 0.1, "high": 2, "log": True},
    },
)
class Memo(ExpandingMethod):
    """MEMO: all tasks share the early stages, and each task adds a copy of the last stage and freezes the others."""

    def __init__(self, architecture: Architecture, *, auxiliary_weight: Weight = 1.0) -> None:
        super().__init__(architecture, auxiliary_weight)
        self.last_stages = nn.ModuleList()

    def grow(self, task: Task) -> None:
        if task.number == 0:  # The network stays whole, so that the base stage is shared with other methods.
            return
        if not self.last_stages:
            self.body, last_stage = self.backbone.split(self.backbone.stage_names[-2])
            self.last_stages.append(last_stage)
        self.last_stages.append(copy_module(self.last_stages[-1]))
        self.freeze(self.last_stages[-2])
        self.expand_head(task)

    def embed(self, images: Tensor) -> Tensor:
        shared = self.body(images)
        return torch.cat([stage(shared) for stage in self.last_stages], dim=1) if self.last_stages else shared
