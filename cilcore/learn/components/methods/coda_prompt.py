import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.learn.components.methods.prompting import LR_SEARCH, BlockCount, Count, PromptMethod, build_adam_overrides
from cilcore.learn.parts import Architecture, Task, Weight, method


class GrowingRows(nn.Module):
    """One matrix per transformer block. Each task appends rows, and only the newest rows are trainable."""

    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.earlier = nn.Parameter(torch.empty(blocks, 0, width), requires_grad=False)
        self.newest = nn.Parameter(torch.empty(blocks, 0, width))

    def forward(self) -> Tensor:
        return torch.cat([self.earlier, self.newest], dim=1)

    def add_rows(self, count: int) -> None:
        """Append `count` orthonormal rows, orthogonal to as many of the most recent rows as the width allows."""
        self.earlier = nn.Parameter(self(), requires_grad=False)
        blocks, _, width = self.earlier.shape
        rows = torch.cat([self.earlier.cpu(), torch.randn(blocks, count, width)], dim=1)[:, -width:]
        self.newest = nn.Parameter(torch.linalg.qr(rows.mT).Q.mT[:, -count:].contiguous())

    def compute_orthogonality_error(self) -> Tensor:
        """Return the mean squared difference between the rows' Gram matrix and the identity, summed over blocks."""
        rows = self()
        return (rows @ rows.mT - torch.eye(rows.shape[1], device=rows.device)).square().mean((1, 2)).sum()


@method(
    "coda_prompt",
    needs_training=True,
    needs_vit=True,
    masks_absent="old",
    requires={
        "method.blocks <= network.block_count": "each block takes one prompt",
        "method.components <= network.feature_count": "the components are orthogonal",
    },
    overrides=build_adam_overrides(batch_size=128, epochs=20, lr=0.001, schedule="quarter_cosine"),
    search=LR_SEARCH | {"method.components": [5, 10, 20], "method.orthogonality_weight": [0, 0.01, 0.1]},
)
class CodaPrompt(PromptMethod):
    """CODA-Prompt: the prompt is an attention-weighted sum of components, and each task adds new components."""

    def __init__(
        self,
        architecture: Architecture,
        *,
        components: Count = 10,
        blocks: BlockCount = 5,
        length: Count = 4,
        orthogonality_weight: Weight = 0.0,
    ) -> None:
        super().__init__(architecture)
        width = self.feature_count
        self.components = components
        self.orthogonality_weight = orthogonality_weight
        self.attention = GrowingRows(blocks, width)
        self.keys = GrowingRows(blocks, width)
        self.prompts = GrowingRows(blocks, 2 * length * width)

    def grow(self, task: Task) -> None:
        for matrix in (self.attention, self.keys, self.prompts):
            matrix.add_rows(self.components)

    def encode_with_prompts(self, tokens: Tensor, queries: Tensor) -> Tensor:
        attended = queries[:, None, None] * self.attention()
        weights = F.cosine_similarity(attended, self.keys(), dim=3)
        prompts = (weights.transpose(0, 1) @ self.prompts()).unflatten(2, (2, -1, self.feature_count))
        return self.body.encode(tokens, prefixes=dict(enumerate(prompts)))[:, 0]

    def compute_penalty(self, queries: Tensor) -> Tensor:
        return self.orthogonality_weight * (
            self.attention.compute_orthogonality_error()
            + self.keys.compute_orthogonality_error()
            + self.prompts.compute_orthogonality_error()
        )
