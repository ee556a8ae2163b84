import math
from typing import Annotated

from pydantic import Field, NonNegativeInt

from cilcore.learn.parts import schedule

RELATIVE_THRESHOLD = 1e-4


@schedule("plateau")
def compute_plateau_factor(
    losses: list[float],
    epochs: int,
    *,
    patience: NonNegativeInt = 10,
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1,
) -> float:
    """Multiplies the learning rate by `factor` when the training loss has not improved for over `patience` epochs."""
    scale = 1.0
    best_loss = math.inf
    bad_epoch_count = 0
    for loss in losses:
        bad_epoch_count += 1
        if loss < best_loss * (1 - RELATIVE_THRESHOLD):
            best_loss = loss
            bad_epoch_count = 0
        if bad_epoch_count > patience:
            scale = scale * factor
            bad_epoch_count = 0
    return scale
