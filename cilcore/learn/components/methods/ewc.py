from collections.abc import Iterable

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from cilcore.learn.parts import MASKED, Architecture, Batch, Method, TaskContext, Weight, method

SEARCH = {"method.strength": {"low": 1, "high": 1e4, "log": True}, "training.incremental.lr": [0.003, 0.01, 0.03, 0.1]}


@method(
    "ewc",
    version=2,
    needs_training=True,
    skips_first_task=True,
    masks_absent="old",
    extra_values="2 * network.value_count",
    overrides={"selector": "none"},
    search=SEARCH,
)
class Ewc(Method):
    """Elastic weight consolidation: penalises each weight's change in proportion to its Fisher information."""

    def __init__(self, architecture: Architecture, *, strength: Weight = 100.0, samples: PositiveInt = 500) -> None:
        super().__init__(architecture)
        self.strength = strength
        self.samples = samples
        self.anchor = nn.Buffer(flatten_tensors(self.parameters()).detach())
        self.stiffness = nn.Buffer(torch.zeros_like(self.anchor))
        """Each weight's penalty coefficient: `strength` times the diagonal Fisher information, summed over tasks."""

    def loss(self, batch: Batch) -> Tensor:
        features, logits = self(batch.images)
        # Mask old classes without exemplars: cross-entropy could only decrease their logits.
        classification_loss = batch.loss(features, logits.masked_fill(batch.old & (batch.class_counts == 0), MASKED))
        return (
            classification_loss
            + (self.stiffness * (flatten_tensors(self.parameters()) - self.anchor).square()).sum() / 2
        )

    def end_task(self, task: TaskContext) -> None:
        rows = torch.randperm(len(task.new_images), generator=task.rng("fisher"), device=task.mask.device)
        images = task.new_images.take(rows[: self.samples])
        fisher = torch.zeros_like(self.anchor)
        for image, label in task.batches(images, size=1):
            negative_log_likelihood = F.cross_entropy(self(image)[1] + task.mask, label)
            fisher += flatten_tensors(
                torch.autograd.grad(negative_log_likelihood, list(self.parameters()), materialize_grads=True)
            ).square()
        # With a coefficient above 1 / lr, one step overshoots the anchor, and training can diverge.
        self.stiffness.add_(self.strength * fisher / len(images)).clamp_(max=1 / task.recipe.training.incremental.lr)
        self.anchor.copy_(flatten_tensors(self.parameters()).detach())


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
