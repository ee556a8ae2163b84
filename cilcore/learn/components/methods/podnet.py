from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.parts import NEW_CLASSES, Architecture, Batch, Method, Step, Task, Weight, loss, method

PHASE = {"epochs": 160, "lr": 0.1, "schedule": "cosine", "weight_decay": 5e-4}


@loss("nca")
def compute_nca_loss(step: Step, *, margin: Weight = 0.6) -> Tensor:
    """PODNet's NCA loss: the label's logit is reduced by `margin`, and the highest logit replaces it in the sum."""
    is_label = step.labels[:, None] == torch.arange(step.logits.shape[1], device=step.labels.device)
    logits = step.logits - margin * is_label
    denominator = torch.where(is_label, logits.amax(1, keepdim=True), logits).logsumexp(1)
    return (denominator - logits.gather(1, step.labels[:, None])[:, 0]).mean()


class LocalSimilarityHead(nn.Module):
    """Scores a class by the softmax-weighted mean of the cosines to its proxies, times a learned scale."""

    def __init__(self, feature_count: int, class_count: int, proxy_count: int) -> None:
        super().__init__()
        self.proxy_shape = proxy_count, feature_count
        self.task_proxies = nn.ParameterList()
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.bias: Tensor = nn.Buffer(torch.zeros(class_count))  # Only correctors read `bias` and `weight`.

    @property
    def weight(self) -> Tensor:
        return self.scale * self.get_unit_proxies().mean(1)

    def add_classes(self, class_count: int) -> None:
        """Freeze the existing proxies, and add those of `class_count` classes."""
        bound = self.proxy_shape[1] ** -0.5
        self.task_proxies.requires_grad_(False)
        self.task_proxies.append(torch.empty(class_count, *self.proxy_shape).uniform_(-bound, bound))

    def get_unit_proxies(self) -> Tensor:
        """Return the proxies of all classes, of shape (C, proxies, D). Those of later classes are 0."""
        later_class_count = len(self.bias) - sum(len(proxies) for proxies in self.task_proxies)
        padding = self.bias.new_zeros(later_class_count, *self.proxy_shape)
        return torch.cat([*(F.normalize(proxies, dim=2) for proxies in self.task_proxies), padding])

    def forward(self, features: Tensor) -> Tensor:
        cosines = torch.einsum("nd,ckd->nck", F.normalize(features), self.get_unit_proxies())
        return self.scale * (cosines.softmax(2) * cosines).sum(2)


@method(
    "podnet",
    needs_images=True,
    needs_exemplars=True,
    needs_teacher=True,
    refuses_restart=True,
    network_defaults={"last_relu": False},
    requires=NEW_CLASSES
    | {
        "not network.lacks_feature_maps": "this timm model's stages do not return feature maps",
        "network.stage_count >= 1": "podnet distills the outputs of the network's `stage_names`",
        "head == 'linear'": "podnet has its own head",
        "rebalance not in ('weight_align', 'bic')": "they rescale a linear head, but podnet's head has proxies",
    },
    overrides={
        "loss": "nca",
        "selector": {"kind": "herding", "augmented": False},
        "rebalance": {"kind": "finetune", "epochs": 20, "lr_factor": 0.05},
        "training": {"batch_size": 128, "base": PHASE, "incremental": PHASE},
    },
    search={
        "training.incremental.lr": {"low": 1e-3, "high": 0.3, "log": True},
        "method.spatial_weight": {"low": 0.5, "high": 10, "log": True},
        "method.flat_weight": {"low": 0.1, "high": 10, "log": True},
    },
)
class PodNet(Method):
    """PODNet: distills the pooled feature maps of every stage, and classifies by several proxies for each class."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        spatial_weight: Weight = 5.0,
        flat_weight: Weight = 1.0,
        proxy_count: Annotated[int, Field(ge=1, le=100)] = 10,
    ) -> None:
        super().__init__(architecture)
        self.spatial_weight = spatial_weight
        self.flat_weight = flat_weight
        self.stage_names = self.backbone.stage_names
        self.is_channels_last = getattr(self.backbone.model, "output_fmt", "NCHW") == "NHWC"
        self.head: Any = LocalSimilarityHead(self.feature_count, architecture.classes, proxy_count)
        self.distillation_factor = 0.0

    def grow(self, task: Task) -> None:
        self.head.add_classes(len(task.new))
        seen_class_count = len(task.old) + len(task.new)
        self.distillation_factor = (seen_class_count / max(1, len(task.new))) ** 0.5 if task.old else 0.0

    def loss(self, batch: Batch) -> Tensor:
        if not self.distillation_factor:
            return super().loss(batch)
        assert batch.teacher is not None
        student = self(batch.images, feature_maps=self.stage_names)
        teacher = batch.teacher(batch.images, feature_maps=self.stage_names)
        distances = [
            (self.pool_map(student.feature_maps[name]) - self.pool_map(teacher.feature_maps[name])).norm(dim=1)
            for name in self.stage_names
        ]
        spatial_loss = torch.stack(distances).mean()
        flat_loss = 1 - F.cosine_similarity(student.features, teacher.features).mean()
        distillation = self.spatial_weight * spatial_loss + self.flat_weight * flat_loss
        return batch.loss(*student) + self.distillation_factor * distillation

    def pool_map(self, feature_map: Tensor) -> Tensor:
        """Return the unit vector of a squared map's sums over each spatial axis. Tokens are a map of width 1."""
        if feature_map.dim() == 3:
            feature_map = feature_map[:, :, None]
        elif not self.is_channels_last:
            feature_map = feature_map.permute(0, 2, 3, 1)
        squares = feature_map * feature_map
        return F.normalize(torch.cat([squares.sum(1), squares.sum(2)], dim=1).flatten(1))
