from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.components.methods.prompting import (
    LR_SEARCH,
    Count,
    PromptMethod,
    build_adam_overrides,
    build_linear_head,
    compute_cosine_similarities,
    create_uniform_parameter,
    find_nearest_keys,
)
from cilcore.learn.parts import Architecture, Weight, method


@method(
    "l2p",
    needs_training=True,
    needs_vit=True,
    masks_absent="old",
    requires={"method.chosen <= method.pool": "the prompts are chosen from the pool"},
    overrides=build_adam_overrides(batch_size=16, epochs=5, lr=0.001875, schedule="constant"),
    search=LR_SEARCH | {"method.length": [5, 10, 20], "method.pool": [10, 20, 30]},
)
class L2p(PromptMethod):
    """L2P (learning to prompt): prepends the prompts whose keys are nearest to the image's query to its tokens."""

    new_linear = staticmethod(build_linear_head)

    def __init__(
        self,
        architecture: Architecture,
        *,
        pool: Count = 10,
        chosen: Count = 5,
        length: Count = 5,
        pull_weight: Weight = 0.1,
        batch_vote: Literal["never", "training", "always"] = "training",
    ) -> None:
        super().__init__(architecture)
        self.top_k = chosen
        self.pull_weight = pull_weight
        self.batch_vote = batch_vote
        self.keys = create_uniform_parameter(pool, self.feature_count)
        self.prompts = create_uniform_parameter(pool, length * self.feature_count)

    def select_prompts(self, queries: Tensor) -> Tensor:
        vote = self.batch_vote == "always" or (self.batch_vote == "training" and self.training)
        return find_nearest_keys(queries, self.keys, self.top_k, vote)

    def encode_with_prompts(self, tokens: Tensor, queries: Tensor) -> Tensor:
        # Unlike indexing, `F.embedding` accumulates its gradient in a deterministic order.
        prompts = F.embedding(self.select_prompts(queries), self.prompts).view(len(tokens), -1, self.feature_count)
        transformer = self.backbone.model
        if transformer.pos_embed is not None and not transformer.no_embed_class:
            prompts = prompts + transformer.pos_embed[:, :1]  # The class token's position embedding.
        return self.body.encode(torch.cat([prompts, tokens], dim=1), keep=prompts.shape[1]).mean(1)

    def compute_penalty(self, queries: Tensor) -> Tensor:
        """Return the weighted mean, over `queries`, of the summed cosine distances to the selected keys."""
        distances = 1 - compute_cosine_similarities(queries, self.keys).gather(1, self.select_prompts(queries))
        return self.pull_weight * distances.sum(1).mean()
