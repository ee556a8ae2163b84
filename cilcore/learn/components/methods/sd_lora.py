from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.parts import MASKED, Architecture, Batch, Task, VitMethod, method

QKV_LAYERS = "blocks.*.attn.qkv"
PHASE = {"epochs": 20, "lr": 0.008, "schedule": "constant", "weight_decay": 0}
TRAINING = {"optimizer": "sgd", "momentum": 0.9, "batch_size": 128, "base": PHASE, "incremental": PHASE}
LR_RANGE = {"low": 1e-3, "high": 0.05, "log": True}
SEARCH = {
    "training.base.lr": LR_RANGE,
    "training.incremental.lr": LR_RANGE,
    "method.magnitude": {"low": 0.2, "high": 3, "log": True},
}


class DecoupledUpdate(nn.Module):
    """The sum over tasks of magnitude x B A. Old pairs are normalized, frozen and stacked into one pair of matrices.

    They cannot be merged into the layer's weight, because their magnitudes still train.
    """

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.old_down = nn.Parameter(torch.empty(0, width), requires_grad=False)
        self.old_up = nn.Parameter(torch.empty(width, 0), requires_grad=False)
        self.down = nn.Parameter(torch.empty(rank, width))
        self.up = nn.Parameter(torch.empty(width, rank))

    def add_pair(self, magnitudes: nn.Parameter) -> None:
        """Freeze the direction of the current pair, if any, and initialize a new pair whose product is zero."""
        if len(magnitudes) > 1:
            down, up = (matrix / matrix.norm().clamp(min=1e-12) for matrix in (self.down, self.up))
            self.old_down = nn.Parameter(torch.cat([self.old_down, down]), requires_grad=False)
            self.old_up = nn.Parameter(torch.cat([self.old_up, up], dim=1), requires_grad=False)
        self.magnitudes = magnitudes
        bound = self.down.shape[1] ** -0.5
        self.down = nn.Parameter(torch.empty(self.down.shape).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(self.up.shape))

    def forward(self, tokens: Tensor) -> Tensor:
        down = torch.cat([self.old_down, self.down])
        up = torch.cat([self.old_up, self.up], dim=1).unflatten(1, (-1, self.rank)) * self.magnitudes[:, None]
        return F.linear(F.linear(tokens, down), up.flatten(1))


@method(
    "sd_lora",
    needs_training=True,
    needs_vit=True,
    refuses_restart=True,
    masks_absent="all",
    passes="2 * epochs",
    overrides={"selector": "none", "training": TRAINING},
    search=SEARCH,
)
class SdLora(VitMethod):
    """SD-LoRA: each task adds a low-rank direction to queries and values, and relearns every direction's magnitude."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        rank: Annotated[int, Field(ge=1, le=256)] = 10,
        magnitude: Annotated[float, Field(gt=0, le=100)] = 0.8,
    ) -> None:
        super().__init__(architecture)
        self.initial_magnitude = magnitude
        self.rank = rank

    def grow(self, task: Task) -> None:
        self.magnitudes = nn.Parameter(torch.full((task.number + 1,), self.initial_magnitude))
        for part in ("q", "v"):
            if not task.number:
                self.backbone.add_parallel(QKV_LAYERS, lambda _: DecoupledUpdate(self.body.width, self.rank), part)
            updates: dict[str, Any] = self.backbone.get_parallel(QKV_LAYERS, part)
            for (update,) in updates.values():
                update.add_pair(self.magnitudes)

    def new_linear(self, features: int, classes: int) -> nn.Linear:
        head = nn.Linear(features, classes)
        nn.init.kaiming_uniform_(head.weight, nonlinearity="linear")
        nn.init.zeros_(head.bias)
        return head

    def loss(self, batch: Batch) -> Tensor:
        features, logits = self(batch.images)
        return batch.loss(features, logits.masked_fill(batch.class_counts == 0, MASKED))
