from functools import partial
from typing import Annotated

import torch
from pydantic import Field

from cilcore.learn.parts import Predictor, Review, corrector, linear, uncorrected, widened


@corrector("lda", needs_exemplars=True)
def fit_lda(review: Review, *, shrinkage: Annotated[float, Field(gt=0, le=1)] = 0.3) -> Predictor:
    """Linear discriminant analysis of the exemplars' features, with the covariance shrunk to a scaled identity."""
    if not review.old:
        return uncorrected
    exemplars = review.exemplars()
    features = exemplars.features.double()
    all_means = exemplars.class_means(features)
    centered = features - all_means[exemplars.labels]
    means = all_means[review.old.start : review.new.stop]
    covariance = centered.T @ centered / len(centered)
    scaled_identity = covariance.diagonal().mean().clamp(min=1e-12) * torch.eye(
        len(covariance), device=covariance.device
    )
    weight = torch.linalg.solve(covariance.lerp(scaled_identity.double(), shrinkage), means.T).T
    bias = -(weight * means).sum(1) / 2
    return partial(linear, **widened(weight.float(), bias.float(), review.old.start, len(all_means)))
