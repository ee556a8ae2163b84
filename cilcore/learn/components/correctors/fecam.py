"""FeCAM (Goswami et al., 2023): nearest class mean under a per-class Mahalanobis distance."""

from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilcore.errors import CilError
from cilcore.learn.parts import DISJOINT_CLASSES, Augmented, Predictor, Review, corrector, store_as

JITTER = 1e-9  # Keeps the covariance invertible for a class with one image or identical images.


@corrector(
    "fecam",
    kept_values=[["classes", "features", "features"], ["classes", "features"]],
    requires=DISJOINT_CLASSES | {"not method.grows_features": "its statistics need a constant feature count"},
)
def fit_fecam(
    review: Review,
    *,
    shrinkage: Annotated[float, Field(ge=1e-3, le=1e6)] = 1.0,
    off_diagonal: Annotated[float, Field(ge=0, le=1)] = 0.0,
    power: Annotated[float, Field(gt=0, le=1)] = 1.0,
    augmented: Augmented = False,
) -> Predictor:
    """FeCAM's classifier: Mahalanobis distance to each class mean, under the class's shrunk correlation matrix."""
    images = review.new_images()
    state = review.notes
    features = transform_features(images.features, power)
    means = state.get("means", features[:0])
    if features.shape[1] != means.shape[1]:
        raise CilError(
            f"fecam requires a constant feature count, but it changed from {means.shape[1]} to {features.shape[1]}"
        )

    class_features = [features[images.labels == class_index] for class_index in review.new]
    old = slice(review.old.start, review.old.stop)  # New images of an old class update only its mean.
    means = means.lerp(images.class_means(features)[old], review.shares(images.labels)[old])
    state["means"] = torch.cat([means, *(rows.mean(0, keepdim=True) for rows in class_features)])
    new_whitenings = (
        compute_whitening_matrix(compute_correlations(rows.double(), shrinkage, off_diagonal)).float()
        for rows in class_features
    )
    state["whitenings"] = torch.stack([*state.get("whitenings", ()), *new_whitenings])
    return partial(
        predict_mahalanobis, first=images.labels.new_tensor(review.old.start), power=means.new_tensor(power), **state
    )


def transform_features(features: Tensor, power: float | Tensor) -> Tensor:
    """Apply Tukey's power transformation, which reduces skew, and then L2-normalize."""
    return F.normalize(features.sign() * features.abs() ** power)


def compute_correlations(features: Tensor, shrinkage: float, off_diagonal: float) -> Tensor:
    """Return one class's shrunk covariance, normalized to correlations so that distances compare across classes.

    The shrinkage target has the mean variance on its diagonal, and `off_diagonal` times the mean covariance elsewhere.
    """
    centered = features - features.mean(0)
    width = features.shape[1]
    covariance = centered.T @ centered
    identity = torch.eye(width, dtype=features.dtype, device=features.device)
    mean_variance = covariance.diagonal().mean()
    mean_covariance = (covariance.sum() - covariance.trace()) / max(1, width * (width - 1))
    target = mean_variance * identity + off_diagonal * mean_covariance * (1 - identity)
    shrunk = covariance + shrinkage * target + JITTER * identity
    sd = shrunk.diagonal().sqrt()
    return shrunk / sd / sd[:, None]


def compute_whitening_matrix(matrix: Tensor) -> Tensor:
    """Return W such that the norm of `x @ W` is the Mahalanobis norm of x under the covariance `matrix`."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(matrix).T, identity, upper=True)


@store_as("nearness")
def predict_mahalanobis(
    features: Tensor, logits: Tensor, *, means: Tensor, whitenings: Tensor, first: Tensor, power: Tensor
) -> Tensor:
    """Return negative squared distances. `means` and `whitenings` start at the class index `first`."""
    normalized = transform_features(features, power)
    distances = [((normalized - mean) @ matrix).square().sum(1) for mean, matrix in zip(means, whitenings, strict=True)]
    class_indices = first + torch.arange(len(means), device=first.device)
    return torch.full_like(logits, -torch.inf).index_copy(1, class_indices, -torch.stack(distances, dim=1))
