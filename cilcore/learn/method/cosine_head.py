"""The built-in heads: a linear layer, and LUCIR's cosine classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.plugins import registry
from cilcore.spec.recipe import ComponentConfig


@registry.register_component("head", "cosine", part_of_engine=True, normalizes_rows=True)
class CosineHead(nn.Module):
    """Computes `scale` times the cosine to each class's weight row. Rows marked in `settled` get no gradient."""

    bias: Tensor
    settled: Tensor

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.in_features = feature_count
        self.weight = nn.Linear(feature_count, class_count).weight
        self.scale = nn.Parameter(torch.tensor(10.0))
        self.register_buffer("bias", torch.zeros(class_count))
        self.register_buffer("settled", torch.zeros(class_count, 1, dtype=torch.bool))

    def forward(self, features: Tensor) -> Tensor:
        rows = torch.where(self.settled, self.weight.detach(), self.weight)
        return self.scale * F.linear(F.normalize(features), F.normalize(rows))

    @torch.no_grad()
    def initialize_from_means(self, classes: range, mean_features: Tensor) -> None:
        """Freeze the earlier rows, and set the rows of `classes` to `mean_features` scaled to their mean norm."""
        self.settled[: classes.start] = True
        mean_norm = self.weight[: classes.start].norm(dim=1).mean()
        self.weight[classes.start : classes.stop] = mean_norm * F.normalize(mean_features)


@registry.register_component("head", "linear", part_of_engine=True)
def build_linear_head(feature_count: int, class_count: int) -> nn.Linear:
    """A linear layer with a bias."""
    return nn.Linear(feature_count, class_count)


def build_head(head: str | ComponentConfig, feature_count: int, class_count: int) -> nn.Linear | CosineHead:
    config = ComponentConfig.from_value(head)
    module = registry.bind_options("head", config)(feature_count, class_count)
    if not isinstance(module, nn.Linear | CosineHead) or module.bias is None:
        raise CilError(f"head {config.kind} must subclass CosineHead, or nn.Linear with a bias")
    return module
