"""The network's outputs on a batch, and on a set of images."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

MASKED = -1e4
"""The logit of a masked class. It is finite, because infinity would make distillation losses NaN."""


class _FeaturesAndLogits(NamedTuple):
    features: Tensor
    logits: Tensor


class ModelOutput(_FeaturesAndLogits):
    """The result of calling a method or its teacher on N images. It unpacks as `features, logits`.

    Attributes:
        features: The features, of shape (N, D), in float32.
        logits: The unmasked logits, of shape (N, C), in float32.
        feature_maps: The output of each requested module by name, in call order, in float32 and in the module's layout.
    """

    feature_maps: Mapping[str, Tensor] = MappingProxyType({})


class Outputs(NamedTuple):
    """The network's outputs in eval mode on N images.

    Attributes:
        features: The features, of shape (N, D).
        logits: The logits of all C classes of the dataset, of shape (N, C), with `MASKED` added for masked classes.
        labels: The class index of each image, of shape (N,).
    """

    features: Tensor
    logits: Tensor
    labels: Tensor

    def own_logits(self) -> Tensor:
        """Return the logit of each image's label, of shape (N,)."""
        return self.logits.gather(1, self.labels[:, None])[:, 0]

    def margins(self) -> Tensor:
        """Return the logit of each image's label minus the highest other logit, of shape (N,).

        If all other classes are masked, nothing is subtracted.
        """
        best_other_logit = self.logits.scatter(1, self.labels[:, None], MASKED).amax(1)
        return self.own_logits() - torch.where(best_other_logit > MASKED / 2, best_other_logit, 0)

    def class_means(self, values: Tensor) -> Tensor:
        """Average per-image values by class.

        Args:
            values: A tensor of shape (N, ...), such as `features`.

        Returns:
            The means, of shape (C, ...). The row of a class without images is 0.
        """
        class_count = self.logits.shape[1]
        sums = values.new_zeros(class_count, *values.shape[1:]).index_add_(0, self.labels, values)
        counts = torch.bincount(self.labels, minlength=class_count).clamp(min=1)
        return sums / counts.view(-1, *[1] * (values.dim() - 1))

    def copy(self) -> Outputs:
        """Return a copy with cloned tensors."""
        return Outputs(*(tensor.clone() for tensor in self))
