"""RanPAC (McDonnell et al., 2023): ridge regression on a wide random projection of the features."""

from functools import partial
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilcore.errors import CilError
from cilcore.learn.parts import Augmented, Predictor, Review, corrector, linear, store_as, widened

RIDGES = [10.0**power for power in range(-8, 9)]
TRAIN_FRACTION = 0.8


@corrector(
    "ranpac",
    kept_values=[["width", "width"], ["features", "width"], ["width", "classes"]],
    requires={"not method.grows_features": "its statistics need a constant feature count"},
)
def fit_ranpac(
    review: Review,
    *,
    width: Annotated[int, Field(ge=1, le=20_000)] = 10_000,
    ridge: Annotated[float, Field(gt=0, le=1e12)] | Literal["auto"] = "auto",
    augmented: Augmented = False,
) -> Predictor:
    """RanPAC's classifier: ridge regression on a random projection of the features, accumulated over all tasks."""
    (features, logits, labels) = review.new_images()
    state = review.notes
    rng = review.generator
    if not state:
        state["projection"] = torch.randn(features.shape[1], width, generator=rng, device=rng.device)
        state["gram"] = features.new_zeros(width, width)
    if features.shape[1] != len(state["projection"]):
        raise CilError(
            f"ranpac requires a constant feature count, but it changed from {len(state['projection'])} "
            f"to {features.shape[1]}"
        )

    hidden = (features @ state["projection"]).relu_()
    targets = F.one_hot(labels, logits.shape[1]).float()
    gram = state["gram"].addmm_(hidden.T, hidden)
    class_sums = review.note("class_sums", logits.new_zeros(width, logits.shape[1])).addmm_(hidden.T, targets)

    # The Gram matrix is singular with fewer images than `width`, so the ridge must exceed its rounding error.
    min_ridge = torch.finfo(gram.dtype).eps * max(1.0, gram.trace().item())
    ridges = [max(min_ridge, candidate) for candidate in (RIDGES if ridge == "auto" else [ridge])]
    shuffled = torch.randperm(len(labels), generator=rng, device=rng.device)
    best_ridge = ridges[
        int(compute_validation_errors(hidden[shuffled], targets[shuffled], ridges).argmin()) if len(ridges) > 1 else 0
    ]

    regularized = gram.clone()
    regularized.diagonal().add_(best_ridge)
    weight = torch.cholesky_solve(
        class_sums[:, review.old.start : review.new.stop], torch.linalg.cholesky(regularized)
    ).T
    head = widened(weight, weight.new_zeros(len(weight)), review.old.start, logits.shape[1])
    return partial(predict_projected, projection=state["projection"], **head)


def compute_validation_errors(hidden: Tensor, targets: Tensor, ridges: list[float]) -> Tensor:
    """Return each ridge's squared error on the last 20% of the rows, after fitting on the first 80%.

    One eigendecomposition, of the smaller of the two Gram matrices, is reused for all `ridges`.
    """
    train_count = max(1, int(TRAIN_FRACTION * len(hidden)))
    train = hidden[:train_count]
    validation = hidden[train_count:]
    if train_count < hidden.shape[1]:
        gram = train @ train.T
        inputs = validation @ train.T
        outputs = targets[:train_count]
    else:
        gram = train.T @ train
        inputs = validation
        outputs = train.T @ targets[:train_count]
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    inputs = inputs @ eigenvectors
    outputs = eigenvectors.T @ outputs
    predictions = (inputs @ (outputs / (eigenvalues.clamp(min=0) + ridge)[:, None]) for ridge in ridges)
    return torch.stack([(prediction - targets[train_count:]).square().sum() for prediction in predictions])


@store_as("projected")
def predict_projected(features: Tensor, logits: Tensor, *, projection: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear((features @ projection).relu(), logits, weight=weight, bias=bias)
