from typing import Annotated

from pydantic import Field

from cilcore.learn.parts import Outputs, metric


@metric("calibration_error", lower_is_better=True)
def compute_calibration_error(scored: Outputs, *, bins: Annotated[int, Field(ge=1, le=1000)] = 15) -> float:
    """Expected calibration error: the mean gap between softmax confidence and accuracy, over equal-width bins."""
    confidence, predicted = scored.logits.double().softmax(1).max(1)
    gaps = confidence - (predicted == scored.labels).double()
    by_bin = gaps.new_zeros(bins).index_add_(0, (confidence * bins).long().clamp(max=bins - 1), gaps)
    return by_bin.abs().sum().item() / len(gaps)
