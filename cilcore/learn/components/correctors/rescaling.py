from functools import partial

import torch
from torch import Tensor

from cilcore.learn.components.options import Weight
from cilcore.learn.method.rebalancing import compute_alignment_factor
from cilcore.learn.parts import NEW_CLASSES, Predictor, Review, corrector, store_as, uncorrected


@corrector("weight_align", needs_training=True, needs_linear_head=True, requires=NEW_CLASSES)
def fit_weight_alignment(review: Review) -> Predictor:
    """Weight aligning at prediction only: scales new classes' logits by the ratio of old to new mean weight norms."""
    if not review.old:
        return uncorrected
    scale = torch.ones_like(review.head_bias)
    scale[review.new.start : review.new.stop] = compute_alignment_factor(review.head_weight, review.old, review.new)
    return partial(predict_adjusted, scale=scale, offset=torch.zeros_like(scale))


@corrector("logit_adjust", needs_exemplars=True, needs_training=True)
def fit_logit_adjustment(review: Review, *, strength: Weight = 1.0) -> Predictor:
    """Subtracts the log of each class's count in the task's training set. Absent classes are never predicted."""
    if not review.old:
        return uncorrected
    counts = review.class_counts
    return partial(
        predict_adjusted,
        scale=torch.ones_like(counts),
        offset=torch.where(counts > 0, -strength * counts.log(), -torch.inf),
    )


@store_as("adjusted")
def predict_adjusted(features: Tensor, logits: Tensor, *, scale: Tensor, offset: Tensor) -> Tensor:
    return logits * scale + offset
