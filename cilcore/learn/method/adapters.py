"""Adapters for a frozen vision transformer, and the base class of the methods that train them."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.method.base import Architecture, autocast
from cilcore.learn.method.cosine_head import CosineHead
from cilcore.learn.method.outputs import MASKED
from cilcore.learn.method.phase import Batch
from cilcore.learn.method.task import TaskContext
from cilcore.learn.method.vit import VitMethod

Bottleneck = Annotated[int, Field(ge=1, le=4096)]


class Adapter(nn.Module):
    """AdaptFormer's bottleneck, parallel to a block's MLP. Its initial output is zero.

    Args:
        width: The width of a token.
        bottleneck: The width between `down` and `up`.
        scale: The factor of the output.
        dropout: The dropout probability after the ReLU.
    """

    def __init__(self, width: int, bottleneck: int, scale: float = 0.1, dropout: float = 0.1) -> None:
        super().__init__()
        self.scale = scale
        self.dropout = dropout
        self.down = nn.Linear(width, bottleneck)
        self.up = nn.Linear(bottleneck, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.scale * self.up(F.dropout(self.down(tokens).relu(), self.dropout, self.training))


class AdapterMethod(VitMethod):
    """A method that trains its newest adapters through `training_head`, and predicts with prototypes in `head`.

    A subclass calls `add_adapters` in `grow`. The features concatenate those of every set of adapters.

    Args:
        architecture: As for `Method`.
        bottleneck: As for `Adapter`.
    """

    def __init__(self, architecture: Architecture, bottleneck: int) -> None:
        super().__init__(architecture)
        self.bottleneck = bottleneck
        self.adapters = nn.ModuleList()

    def add_adapters(self) -> None:
        """Freeze the existing adapters, add one to every block, and pad the prototypes with zeros."""
        if self.adapters:
            self.freeze(self.adapters[-1])
        self.adapters.append(nn.ModuleList(Adapter(self.body.width, self.bottleneck) for _ in self.body.blocks))
        self.training_head = self.new_head(self.body.width)
        previous_head = self.head
        if isinstance(self.training_head, CosineHead):
            self.training_head.scale.fill_(1)
        self.head = CosineHead(len(self.branches()) * self.body.width, self.architecture.classes).requires_grad_(False)
        self.head.weight.zero_()
        if len(self.adapters) > 1:
            self.head.weight[:, : previous_head.in_features] = previous_head.weight

    def branches(self) -> list[Callable[[Tensor], Tensor]]:
        return [partial(self.body, adapters=adapters) for adapters in self.adapters]

    def loss(self, batch: Batch) -> Tensor:
        with autocast(batch.images):
            features = self.branches()[-1](batch.images).float()
        logits = self.training_head(features).masked_fill(batch.class_counts == 0, MASKED)
        return batch.loss(features, logits, self.training_head)

    def initialize_class_weights(self, task: TaskContext, classes: range) -> None:
        """Do nothing: `end_task` computes the prototypes."""

    @torch.no_grad()
    def end_task(self, task: TaskContext) -> None:
        outputs = task.get_new_outputs(augmented=False)
        rows = slice(task.new.start, task.new.stop)
        self.head.weight[rows] = outputs.class_means(outputs.features)[rows]
