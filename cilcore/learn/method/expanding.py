"""The base class of methods that add features for each task."""

import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.learn.data.task_sequence import Task
from cilcore.learn.method.base import Architecture, Method
from cilcore.learn.method.phase import Batch


class ExpandingMethod(Method):
    """A method whose `embed` appends `feature_count` features in each task, which an auxiliary loss trains.

    Args:
        architecture: As for `Method`.
        auxiliary_weight: The weight of the auxiliary loss.
    """

    def __init__(self, architecture: Architecture, auxiliary_weight: float) -> None:
        super().__init__(architecture)
        self.auxiliary_weight = auxiliary_weight
        self.first_new_class = 0
        self.auxiliary: nn.Linear | None = None

    def expand_head(self, task: Task) -> None:
        """Widen the head for the added features, and create the auxiliary head of `task`. Call it in `grow`."""
        previous_head = self.head
        self.head = self.new_head(previous_head.in_features + self.feature_count)
        self.head.weight[:, : previous_head.in_features] = previous_head.weight
        self.head.bias.copy_(previous_head.bias)
        # The auxiliary head sees only the added features, and maps all old classes to output 0.
        self.auxiliary = nn.Linear(self.feature_count, 1 + len(task.new))
        self.first_new_class = task.new.start

    def loss(self, batch: Batch) -> Tensor:
        features, logits = self(batch.images)
        if self.auxiliary is None:
            return batch.loss(features, logits)
        auxiliary_logits = self.auxiliary(features[:, -self.feature_count :])
        targets = (batch.labels - self.first_new_class + 1).clamp(min=0)
        return batch.loss(features, logits) + self.auxiliary_weight * F.cross_entropy(auxiliary_logits, targets)
