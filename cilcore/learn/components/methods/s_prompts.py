"""S-Prompts (Wang et al., 2022), in its variant for a vision transformer, S-iPrompts."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor, nn

from cilcore.learn.parts import MASKED, Architecture, Batch, Task, TaskContext, VitMethod, autocast, method

Count = Annotated[int, Field(ge=1, le=256)]
PHASE = {"epochs": 30, "lr": 0.01, "schedule": "cosine"}
TRAINING = {"batch_size": 128, "base": PHASE | {"weight_decay": 5e-4}, "incremental": PHASE | {"weight_decay": 2e-4}}
LR_RANGE = {"low": 1e-3, "high": 0.3, "log": True}
RNG_STREAM_CLUSTERING = "k-means"


class Expert(nn.Module):
    """The prompt of one task, the k-means centers of its images, and the classes without an image in it."""

    def __init__(self, length: int, center_count: int, width: int, class_count: int) -> None:
        super().__init__()
        self.prompt = nn.Linear(width, length, bias=False).weight
        self.centers: Tensor = nn.Buffer(torch.zeros(center_count, width))
        self.is_absent: Tensor = nn.Buffer(torch.ones(class_count, dtype=torch.bool))


@method(
    "s_prompts",
    needs_training=True,
    needs_vit=True,
    masks_absent="all",
    refuses_restart=True,
    grows_features=True,
    requires={"not rebalance": "each task has its own head", "head == 'linear'": "the heads are linear"},
    passes="2 * epochs + 1",
    overrides={"selector": "none", "training": TRAINING},
    search={"training.base.lr": LR_RANGE, "training.incremental.lr": LR_RANGE, "method.length": [5, 10, 20]},
)
class SPrompts(VitMethod):
    """S-Prompts: a prompt and a head for each task, selected by the k-means center that is nearest to the image.

    The features are those of the prompted transformer, followed by the one-hot index of the selected task.
    """

    def __init__(self, architecture: Architecture, *, length: Count = 10, center_count: Count = 5) -> None:
        super().__init__(architecture)
        self.length = length
        self.center_count = center_count
        self.experts: Any = nn.ModuleList()
        self.earlier_heads = nn.ModuleList()

    def grow(self, task: Task) -> None:
        if self.experts:
            self.freeze(self.experts)
            self.freeze(self.earlier_heads.append(self.head))
            self.head = self.new_head(self.feature_count)
        self.experts.append(Expert(self.length, self.center_count, self.feature_count, self.architecture.classes))

    @torch.no_grad()
    def begin_task(self, task: TaskContext) -> None:
        def compute_queries(images: Tensor) -> tuple[Tensor, Tensor]:
            with autocast(images):
                queries = F.normalize(self.body(images).float())
            return queries, self.head(queries)

        expert = self.experts[-1]
        queries = task.outputs(task.new_images, compute_queries).features
        expert.centers.copy_(fit_centers(queries, self.center_count, task.rng(RNG_STREAM_CLUSTERING)))
        expert.is_absent.index_fill_(0, task.training_images.labels, False)

    def loss(self, batch: Batch) -> Tensor:
        task_indices = torch.full_like(batch.labels, len(self.experts) - 1)
        with autocast(batch.images):
            features = self.encode_with_prompts(batch.images, task_indices)
        return batch.loss(features, self.classify(features))

    def branches(self) -> Sequence[nn.Module]:
        return [self.body]

    def join(self, images: Tensor, branches: Sequence[Tensor]) -> Tensor:
        centers = torch.cat([expert.centers for expert in self.experts])
        distances = (F.normalize(branches[0])[:, None] - centers).abs().sum(2)
        return self.encode_with_prompts(images, distances.argmin(1) // self.center_count)

    def encode_with_prompts(self, images: Tensor, task_indices: Tensor) -> Tensor:
        tokens = self.body.tokens(images)
        # Unlike indexing, `F.embedding` accumulates its gradient in a deterministic order.
        prompts = F.embedding(task_indices, torch.stack([expert.prompt.flatten() for expert in self.experts]))
        tokens = torch.cat([tokens[:, :1], prompts.unflatten(1, (self.length, -1)), tokens[:, 1:]], dim=1)
        is_selected = task_indices[:, None] == torch.arange(len(self.experts), device=images.device)
        return torch.cat([self.body.encode(tokens)[:, 0].float(), is_selected.float()], dim=1)

    def classify(self, features: Tensor) -> Tensor:
        prompted, is_selected = features.split([self.feature_count, len(self.experts)], dim=1)
        logits = [
            head(prompted).masked_fill(expert.is_absent, MASKED)
            for head, expert in zip([*self.earlier_heads, self.head], self.experts, strict=True)
        ]
        return (torch.stack(logits, dim=1) * is_selected[:, :, None]).sum(1)


def fit_centers(points: Tensor, count: int, generator: Generator) -> Tensor:
    """Return the best of ten runs of k-means. Centers are repeated if there are fewer than `count` clusters."""
    from scipy.cluster.vq import kmeans  # Imported lazily, because only this method needs it.

    seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
    centers, _ = kmeans(points.cpu().numpy(), min(count, len(points)), iter=10, rng=seed)
    return torch.from_numpy(centers)[torch.arange(count) % len(centers)]
