from functools import partial

import torch
from torch import Tensor

from cilcore.learn.parts import NEW_CLASSES, Predictor, Review, corrector, store_as

# A ratio of mean logits is unstable when they are near zero or negative, as in a poorly trained network.
MIN_MEAN_LOGIT = 1.0


@corrector("il2m", needs_exemplars=True, needs_training=True, kept_values=[["classes"]] * 2, requires=NEW_CLASSES)
def fit_il2m(review: Review) -> Predictor:
    """IL2M: rescales old classes' logits by the statistics recorded when they were learned."""
    images = review.new_images()
    exemplars = review.exemplars()
    old = slice(review.old.start, review.old.stop)
    new = slice(review.new.start, review.new.stop)

    initial_means = review.note("own_logit", torch.ones_like(review.head_bias))
    confidence = review.note("confidence", torch.ones_like(review.head_bias))
    initial_means[new] = images.class_means(images.own_logits())[new].clamp(min=MIN_MEAN_LOGIT)
    confidence[new] = images.logits.amax(1).mean().clamp(min=MIN_MEAN_LOGIT)

    current_means = exemplars.class_means(exemplars.own_logits()).clamp(min=MIN_MEAN_LOGIT)
    scale = torch.ones_like(current_means)
    scale[old] = (initial_means / current_means * confidence[new.stop - 1] / confidence)[old]
    return partial(predict_rescaled, scale=scale, old=torch.arange(old.start, old.stop, device=scale.device))


@store_as("rescaled")
def predict_rescaled(features: Tensor, logits: Tensor, *, scale: Tensor, old: Tensor) -> Tensor:
    is_old = (logits.argmax(1, keepdim=True) == old).any(1, keepdim=True)  # ONNX has no `isin`.
    return torch.where(is_old, logits, logits * scale)
