"""Shared code of the prompt methods, which select prompts by a query: the frozen transformer's image features."""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilcore.jsontypes import Json
from cilcore.learn.parts import MASKED, Batch, VitMethod, autocast

Count = Annotated[int, Field(ge=1, le=256)]
BlockCount = Annotated[int, Field(ge=1, le=64)]
LR_SEARCH: Json = {
    f"training.{phase}.lr": {"low": 1e-4, "high": 0.03, "log": True} for phase in ("base", "incremental")
}


class PromptMethod(VitMethod):
    def encode_with_prompts(self, tokens: Tensor, queries: Tensor) -> Tensor:
        """Return the features of `tokens`, encoded with the prompts that `queries` select."""
        raise NotImplementedError

    def compute_penalty(self, queries: Tensor) -> Tensor | float:
        """Return the term that the method adds to the spec's loss."""
        raise NotImplementedError

    def branches(self) -> Sequence[nn.Module]:
        return [self.body]  # The frozen body computes the queries, so they can be cached.

    def join(self, images: Tensor, branches: Sequence[Tensor]) -> Tensor:
        return self.encode_with_prompts(self.body.tokens(images), queries=branches[0])

    def loss(self, batch: Batch) -> Tensor:
        with autocast(batch.images):
            tokens = self.body.tokens(batch.images)
            queries = self.body.encode(tokens)[:, 0].float()
            features = self.encode_with_prompts(tokens, queries).float()
        # Mask old classes without exemplars: cross-entropy could only decrease their logits.
        logits = self.classify(features).masked_fill(batch.old & (batch.class_counts == 0), MASKED)
        return batch.loss(features, logits) + self.compute_penalty(queries)


def create_uniform_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1))


def build_linear_head(features: int, classes: int) -> nn.Linear:
    """Return a head with timm's initialization. PyTorch's is too noisy for a narrow network and few epochs."""
    head = nn.Linear(features, classes)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head


def compute_cosine_similarities(queries: Tensor, keys: Tensor) -> Tensor:
    """Return a queries x keys matrix. Unlike a matrix product, this stays in fp32 under autocast."""
    return F.cosine_similarity(queries[:, None], keys, dim=2)


def find_nearest_keys(queries: Tensor, keys: Tensor, count: int, vote: bool) -> Tensor:
    """Return the indices of each query's `count` nearest keys or, if `vote`, the batch's most frequent ones."""
    indices = compute_cosine_similarities(queries, keys).topk(count).indices
    if not vote:
        return indices
    votes = (indices[..., None] == torch.arange(len(keys), device=indices.device)).sum((0, 1))
    return votes.argsort(descending=True, stable=True)[:count].expand_as(indices)


def build_adam_overrides(batch_size: int, epochs: int, lr: float, schedule: str) -> Json:
    """Return the spec overrides of an exemplar-free method that trains all tasks with the same Adam settings."""
    phase = {"epochs": epochs, "lr": lr, "schedule": schedule, "weight_decay": 0}
    training = {"optimizer": "adam", "batch_size": batch_size, "base": phase, "incremental": phase}
    return {"selector": "none", "training": training}
