"""RAPF: adaptive representation adjustment and parameter fusion (Huang et al., 2024)."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor, nn

from cilcore.learn.parts import (
    CLASS_COVARIANCES,
    DISJOINT_CLASSES,
    Architecture,
    Batch,
    ClipMethod,
    Phase,
    PromptTemplate,
    TaskContext,
    fit_class_gaussians,
    method,
    sample_class_gaussians,
)

RNG_STREAM_REPLAY_ORDER = "replay order"
PHASE = {"epochs": 15, "lr": 1e-3, "schedule": {"kind": "steps", "milestones": [0.266, 0.666]}, "weight_decay": 0}
LR_RANGE = {"low": 1e-4, "high": 1e-2, "log": True}

SampleCount = Annotated[int, Field(ge=1, le=1000)]
Distance = Annotated[float, Field(ge=0, le=2)]


@method(
    "rapf",
    needs_text_encoder=True,
    needs_class_names=True,
    refuses_restart=True,
    extra_values=CLASS_COVARIANCES,
    requires=DISJOINT_CLASSES
    | {
        "network.frozen": "rapf trains on the features of a frozen CLIP",
        "not loss.needs_logits": "sampled features have no stored logits",
        "rebalance == None": "the head consists of text embeddings, which are not trained",
    },
    overrides={
        "selector": "none",
        "training": {"batch_size": 100, "optimizer": "adam", "base": PHASE, "incremental": PHASE},
    },
    search={
        "training.base.lr": LR_RANGE,
        "training.incremental.lr": LR_RANGE,
        "method.threshold": {"low": 0.4, "high": 0.7},
        "method.fusion_bias": {"low": 0.3, "high": 0.9},
    },
)
class Rapf(ClipMethod):
    """RAPF: a linear adapter on frozen CLIP, trained with sampled old features and fused with its previous weights."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        template: PromptTemplate = "a good photo of a {}.",
        replay_classes: SampleCount = 2,
        replay_samples: SampleCount = 20,
        threshold: Distance = 0.55,
        pair_samples: SampleCount = 40,
        margin: Distance = 0.1,
        fusion_bias: Annotated[float, Field(ge=0, le=1)] = 0.6,
    ) -> None:
        super().__init__(architecture, template)
        self.replay_classes = replay_classes
        self.replay_samples = replay_samples
        self.threshold = threshold
        self.pair_samples = pair_samples
        self.margin = margin
        self.fusion_bias = fusion_bias
        self.adapter = nn.Linear(self.feature_count, self.feature_count, bias=False)
        self.means: Tensor = nn.Buffer(torch.empty(0, self.feature_count))
        self.roots: Tensor = nn.Buffer(torch.empty(0, self.feature_count, self.feature_count))
        """Cholesky factors of the classes' covariance matrices."""
        self.pairs: Tensor = nn.Buffer(torch.empty(0, 2, dtype=torch.long))
        """The (old, new) class indices whose text embeddings are closer than `threshold`."""

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.adapter(features))

    def begin_task(self, task: TaskContext) -> None:
        super().begin_task(task)
        old, new = (self.head.weight[classes.start : classes.stop] for classes in (task.old, task.new))
        pairs = (torch.cdist(old, new) < self.threshold).nonzero()
        self.pairs = pairs + pairs.new_tensor([task.old.start, task.new.start])

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        if task.old:
            old_weight = self.adapter.weight.detach().clone()
            yield task.phase(transform=partial(self.append_samples, cycle_old_classes(task), self.pairs[:, 0].tolist()))
            with torch.no_grad():
                self.adapter.weight.copy_(fuse_weights(old_weight, self.adapter.weight, self.fusion_bias))
        else:
            yield task.phase()
        outputs = task.outputs(task.new_images)
        means, roots = fit_class_gaussians(outputs.features, outputs.labels, task.new)
        self.means = torch.cat([self.means, means])
        self.roots = torch.cat([self.roots, roots])

    def append_samples(
        self, old_classes: Iterator[int], paired_classes: list[int], images: Tensor, labels: Tensor, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        """Extend a batch with sampled features of the next `old_classes`, and then of the old class of each pair."""
        counts = [(index, self.replay_samples) for index in itertools.islice(old_classes, self.replay_classes)]
        counts += [(index, self.pair_samples) for index in paired_classes]
        samples = [sample_class_gaussians(self.means[i, None], self.roots[i, None], count, rng) for i, count in counts]
        sample_labels = [labels.new_full((count,), index) for index, count in counts]
        return torch.cat([images.flatten(1), *samples]), torch.cat([labels, *sample_labels])

    def loss(self, batch: Batch) -> Tensor:
        features, logits = self(batch.images)
        if not len(self.pairs):
            return batch.loss(features, logits)
        start = len(logits) - len(self.pairs) * self.pair_samples
        pairs = self.pairs.repeat_interleave(self.pair_samples, dim=0)
        label_cosine, rival_cosine = logits[start:].gather(1, pairs).T / self.logit_scale
        hinge = F.relu(rival_cosine - label_cosine + self.margin).mean()
        replay_batch = batch._replace(images=batch.images[:start], labels=batch.labels[:start])
        return replay_batch.loss(features[:start], logits[:start]) + hinge


def cycle_old_classes(task: TaskContext) -> Iterator[int]:
    """Yield the old classes endlessly, in a new random order in each cycle."""
    rng = task.rng(RNG_STREAM_REPLAY_ORDER)
    while True:
        yield from (task.old.start + torch.randperm(len(task.old), generator=rng, device=rng.device)).tolist()


def fuse_weights(old_weight: Tensor, new_weight: Tensor, bias: float) -> Tensor:
    """Interpolate in the left singular basis of `old_weight`, retaining more of the coordinates that changed more."""
    basis, singular_values, right_vectors = torch.linalg.svd(old_weight)
    old = singular_values[:, None] * right_vectors
    new = basis.T @ new_weight
    change = (new - old).abs()
    mask = (change / change.max().clamp(min=1e-30) + bias).clamp(max=1)
    return basis @ old.lerp(new, mask)
