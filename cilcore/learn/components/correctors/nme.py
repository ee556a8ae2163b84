from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.parts import Augmented, Predictor, Review, corrector, linear, widened


@corrector("nme", version=2, needs_exemplars=True)
def fit_nme(review: Review, *, augmented: Augmented = False) -> Predictor:
    """iCaRL's nearest mean of exemplars, on L2-normalised features."""
    exemplars = review.exemplars()
    return _build_nearest_mean_predictor(exemplars.class_means(F.normalize(exemplars.features)), review)


@corrector("prototypes", version=2, kept_values=[["classes", "features"]])
def fit_prototypes(review: Review, *, augmented: Augmented = False) -> Predictor:
    """SimpleCIL's classifier: cosine similarity to each class's mean feature over all its training images."""
    images = review.new_images()
    task_means = images.class_means(images.features)
    means = review.note("means", torch.zeros_like(task_means))  # Also resized if the feature count grows.
    return _build_nearest_mean_predictor(means.lerp_(task_means, review.shares(images.labels)), review)


def _build_nearest_mean_predictor(means: Tensor, review: Review) -> Predictor:
    # The nearest unit vector has the largest dot product, regardless of the feature's norm.
    directions = F.normalize(means[review.old.start : review.new.stop])
    return partial(linear, **widened(directions, directions.new_zeros(len(directions)), review.old.start, len(means)))
