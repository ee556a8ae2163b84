from collections.abc import Iterable
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.parts import (
    DISJOINT_CLASSES,
    MASKED,
    Architecture,
    Batch,
    ImageSet,
    Method,
    Phase,
    Task,
    TaskContext,
    method,
    stop_if_cancelled,
)

PHASE = {"schedule": "cosine", "weight_decay": 5e-4}
MAX_NEWTON_STEPS = 50
STEP_SIZE_COUNT = 12


@method(
    "fetril",
    needs_training=True,
    skips_first_task=True,
    refuses_restart=True,
    requires=DISJOINT_CLASSES
    | {
        "head == 'linear'": "fetril fits a linear classifier",
        "not rebalance": "fetril refits its classifier on balanced features",
    },
    passes="1 if task else 3 * epochs + 1",
    overrides={
        "selector": "none",
        "training": {
            "batch_size": 128,
            "augment": {"kind": "autoaugment", "cutout": 0.5},
            "base": PHASE | {"epochs": 200, "lr": 0.1},
            "incremental": PHASE | {"epochs": 50, "lr": 0.05},
        },
    },
    search={
        "training.base.lr": {"low": 0.01, "high": 0.3, "log": True},
        "method.svm_cost": {"low": 0.01, "high": 100, "log": True},
    },
)
class Fetril(Method):
    """FeTrIL: freezes the backbone after task 0, and replays old classes by translating the new classes' features."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        classifier: Literal["svm", "linear"] = "svm",
        svm_cost: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0,
    ) -> None:
        super().__init__(architecture)
        self.uses_svm = classifier == "svm"
        self.svm_cost = svm_cost
        self.means: Tensor = nn.Buffer(torch.zeros(architecture.classes, self.feature_count))

    def grow(self, task: Task) -> None:
        if task.number:
            self.freeze(self.body)

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        if task.number == 0:
            yield task.phase()
        elif not self.uses_svm:
            yield task.phase(ImageSet.of(*self.build_training_features(task)), loss=self.compute_head_loss)

    @torch.no_grad()
    def end_task(self, task: TaskContext) -> None:
        if task.number and not self.uses_svm:
            return
        features, labels = self.build_training_features(task)
        inputs = F.pad(F.normalize(features), (0, 1), value=1).double()
        for label in range(task.old.start, task.new.stop) if self.uses_svm else ():
            solution = fit_svm(inputs, torch.where(labels == label, 1, -1).double(), self.svm_cost)
            self.head.weight[label] = solution[:-1]
            self.head.bias[label] = solution[-1]

    @torch.no_grad()
    def build_training_features(self, task: TaskContext) -> tuple[Tensor, Tensor]:
        """Store the new classes' means, and return their features and the old classes' pseudo-features, with labels."""
        outputs = task.get_new_outputs(augmented=False)
        task_means = outputs.class_means(outputs.features)
        self.means[task.new.start : task.new.stop] = task_means[task.new.start : task.new.stop]
        is_absent = torch.bincount(outputs.labels, minlength=len(self.means)) == 0
        cosines = F.normalize(self.means) @ F.normalize(task_means).T
        nearest_classes = cosines.masked_fill(is_absent, MASKED).argmax(1).tolist()
        features = [outputs.features]
        labels = [outputs.labels]
        for label in task.old:
            nearest = nearest_classes[label]
            features.append(outputs.features[outputs.labels == nearest] - task_means[nearest] + self.means[label])
            labels.append(outputs.labels.new_full((len(features[-1]),), label))
        return torch.cat(features), torch.cat(labels)

    def loss(self, batch: Batch) -> Tensor:
        features = self(batch.images).features
        return batch.loss(features, self.head(features))

    def compute_head_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.head(batch.images) + batch.mask, batch.labels)

    def classify(self, features: Tensor) -> Tensor:
        return self.head(F.normalize(features) if self.uses_svm else features)


def fit_svm(inputs: Tensor, signs: Tensor, cost: float) -> Tensor:
    """Return the w that minimizes |w|²/2 + cost Σ max(0, 1 - sign w·x)², by Newton's method with a line search."""
    weights = inputs.new_zeros(inputs.shape[1])
    ridge = torch.eye(len(weights), dtype=inputs.dtype, device=inputs.device) / (2 * cost)
    step_sizes = 0.5 ** torch.arange(STEP_SIZE_COUNT, dtype=inputs.dtype, device=inputs.device)[:, None]
    margins = torch.zeros_like(signs)
    for _ in range(MAX_NEWTON_STEPS):
        stop_if_cancelled()
        is_active = margins < 1
        active_inputs = inputs[is_active]
        minimizer = torch.linalg.solve(active_inputs.T @ active_inputs + ridge, signs[is_active] @ active_inputs)
        minimizer_margins = signs * (inputs @ minimizer)
        if torch.equal(minimizer_margins < 1, is_active):
            return minimizer
        candidates = weights.lerp(minimizer, step_sizes)
        candidate_margins = margins.lerp(minimizer_margins, step_sizes)
        best = (candidates.square().sum(1) / 2 + cost * (1 - candidate_margins).relu().square().sum(1)).argmin()
        weights = candidates[best]
        margins = candidate_margins[best]
    return weights
