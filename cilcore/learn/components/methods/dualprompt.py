from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.components.methods.prompting import (
    LR_SEARCH,
    BlockCount,
    Count,
    PromptMethod,
    build_adam_overrides,
    build_linear_head,
    compute_cosine_similarities,
    create_uniform_parameter,
    find_nearest_keys,
)
from cilcore.learn.parts import Architecture, Task, Weight, method


@method(
    "dualprompt",
    needs_training=True,
    needs_vit=True,
    masks_absent="old",
    requires={"method.expert_blocks + method.general_blocks <= network.block_count": "each block takes one prompt"},
    overrides=build_adam_overrides(batch_size=24, epochs=5, lr=0.001, schedule="constant"),
    search=LR_SEARCH | {"method.expert_length": [5, 10, 20]},
)
class DualPrompt(PromptMethod):
    """DualPrompt: a shared general prompt in the first blocks, and a per-task expert prompt in the next blocks."""

    new_linear = staticmethod(build_linear_head)

    def __init__(
        self,
        architecture: Architecture,
        *,
        general_blocks: Annotated[int, Field(ge=0, le=64)] = 2,
        general_length: Count = 5,
        expert_blocks: BlockCount = 3,
        expert_length: Count = 5,
        pull_weight: Weight = 0.1,
        batch_vote: bool = False,
    ) -> None:
        super().__init__(architecture)
        self.pull_weight = pull_weight
        self.batch_vote = batch_vote
        self.expert_shape = expert_blocks, 2, expert_length, self.feature_count
        self.general = create_uniform_parameter(general_blocks, 2, general_length, self.feature_count)
        self.keys = nn.ParameterList()
        self.experts = nn.ParameterList()

    def grow(self, task: Task) -> None:
        self.keys.requires_grad_(False).append(create_uniform_parameter(self.feature_count))
        self.experts.requires_grad_(False).append(create_uniform_parameter(*self.expert_shape))
        if task.number:
            self.experts[-1].copy_(self.experts[-2])

    def encode_with_prompts(self, tokens: Tensor, queries: Tensor) -> Tensor:
        if self.training:
            expert = self.experts[-1].expand(len(tokens), *self.expert_shape)
        else:  # The task is unknown at test time, so infer it from the nearest key.
            tasks = find_nearest_keys(queries, torch.stack([*self.keys]), 1, self.batch_vote)[:, 0]
            expert = torch.stack([*self.experts])[tasks]
        general = self.general.expand(len(tokens), *self.general.shape)
        return self.body.encode(tokens, prefixes=dict(enumerate([*general.unbind(1), *expert.unbind(1)])))[:, 0]

    def compute_penalty(self, queries: Tensor) -> Tensor:
        """Return the weighted mean cosine distance between `queries` and the current task's key."""
        return self.pull_weight * (1 - compute_cosine_similarities(queries, self.keys[-1][None])).mean()
