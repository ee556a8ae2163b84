from collections.abc import Iterable
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor, nn

from cilcore.learn.parts import (
    MASKED,
    Architecture,
    Batch,
    Method,
    Phase,
    TaskContext,
    Temperature,
    Weight,
    autocast,
    copy_module,
    method,
)

PHASE = {"lr": 0.1, "schedule": "cosine", "weight_decay": 5e-4}
COMPRESSION_EPOCH_RATIO = 130 / 170
COMPRESSION_EPOCHS = f"(method.compression_epochs or {COMPRESSION_EPOCH_RATIO:.4f} * epochs)"
Beta = Annotated[float, Field(ge=0, le=0.9999)]


def compute_class_weights(class_counts: Tensor, beta: float) -> Tensor:
    """Return the inverse effective number of each class's images, scaled to mean 1. An absent class has weight 1."""
    is_present = class_counts > 0
    weights = (1 - beta) / (1 - beta ** class_counts.clamp(min=1))
    return torch.where(is_present, weights * is_present.sum() / (weights * is_present).sum(), 1)


class Booster(nn.Module):
    """A trainable copy of the backbone, a head on the old and new features, and a head on the new features alone."""

    def __init__(self, model: Method, old_class_count: int, generator: Generator) -> None:
        super().__init__()
        class_count, width = model.head.weight.shape
        self.body = copy_module(model.body)
        self.head = nn.utils.skip_init(nn.Linear, 2 * width, class_count, device=generator.device)
        self.auxiliary = nn.utils.skip_init(nn.Linear, width, class_count, device=generator.device)
        for head in self.head, self.auxiliary:
            nn.init.kaiming_uniform_(head.weight, nonlinearity="linear", generator=generator)
            nn.init.zeros_(head.bias)
        with torch.no_grad():
            self.head.weight[:old_class_count, :width] = model.head.weight[:old_class_count]
            self.head.bias[:old_class_count] = model.head.bias[:old_class_count]

    def forward(self, images: Tensor, old_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new features, and the logits of the boosted model."""
        with autocast(images):
            features = self.body(images).float()
        return features, self.head(torch.cat([old_features, features], dim=1))


@method(
    "foster",
    needs_training=True,
    skips_first_task=True,
    needs_images=True,
    needs_exemplars=True,
    needs_teacher=True,
    refuses_restart=True,
    needs_task_count=True,
    requires={"head == 'linear'": "foster extends a linear head"},
    # Compression runs the student's three passes, the booster and the teacher.
    passes=f"3 * epochs + 5 * {COMPRESSION_EPOCHS} if task else 3 * epochs",
    extra_epochs=f"{COMPRESSION_EPOCHS} if task else 0",
    overrides={
        "selector": {"kind": "herding", "augmented": False},
        "training": {
            "batch_size": 128,
            "augment": {"kind": "autoaugment", "cutout": 0.5},
            "base": PHASE | {"epochs": 200},
            "incremental": PHASE | {"epochs": 170},
        },
    },
    search={
        "training.incremental.lr": {"low": 1e-3, "high": 0.3, "log": True},
        "method.last_beta": {"low": 0.9, "high": 0.99},
        "method.compression_beta": {"low": 0.9, "high": 0.99},
    },
)
class Foster(Method):
    """FOSTER: boosts the frozen model with a second backbone, then distills the two into one."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        first_beta: Beta = 0.98,
        last_beta: Beta = 0.94,
        compression_beta: Beta = 0.97,
        compression_epochs: Annotated[int, Field(ge=1, le=10_000)] | None = None,
        distillation_weight: Weight = 1.0,
        temperature: Temperature = 2.0,
    ) -> None:
        super().__init__(architecture)
        self.first_beta = first_beta
        self.last_beta = last_beta
        self.compression_beta = compression_beta
        self.compression_epochs = compression_epochs
        self.distillation_weight = distillation_weight
        self.temperature = temperature

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        if not task.old:
            yield task.phase()
            return
        # These attributes exist only during the task, so the stored and scored model has one backbone.
        self.booster = Booster(self, task.old.stop, task.rng("booster"))
        progress = min(1, (task.number - 1) / max(1, task.task_count - 2))
        self.beta = self.first_beta + progress * (self.last_beta - self.first_beta)
        boosting = task.phase(parameters=list(self.booster.parameters()), loss=self.compute_boosting_loss)
        yield boosting
        self.freeze(self.booster)
        epochs = self.compression_epochs or round(COMPRESSION_EPOCH_RATIO * boosting.epochs)
        yield task.phase(epochs=epochs, weight_decay=0.0, loss=self.compute_compression_loss)
        del self.booster, self.beta

    def compute_boosting_loss(self, batch: Batch) -> Tensor:
        """Sum the paper's logits alignment, feature enhancement and distillation terms."""
        assert batch.teacher is not None
        old_features, old_logits = batch.teacher(batch.images)
        features, logits = self.booster(batch.images, old_features)
        alignment = batch.loss(features, logits / compute_class_weights(batch.class_counts, self.beta))
        enhancement = batch.loss(features, self.booster.auxiliary(features))
        targets = (old_logits / self.temperature).masked_fill(~batch.old, MASKED).softmax(1)
        distillation = F.cross_entropy((logits / self.temperature).masked_fill(~batch.old, MASKED), targets)
        return alignment + enhancement + self.distillation_weight * distillation

    def compute_compression_loss(self, batch: Batch) -> Tensor:
        """Distill the boosted model, with its probabilities weighted towards the classes with few images."""
        assert batch.teacher is not None
        _, boosted_logits = self.booster(batch.images, batch.teacher(batch.images).features)
        log_weights = compute_class_weights(batch.class_counts, self.compression_beta).log()
        targets = (boosted_logits / self.temperature + log_weights + batch.mask).softmax(1)
        return F.cross_entropy(self(batch.images).logits / self.temperature + batch.mask, targets)
