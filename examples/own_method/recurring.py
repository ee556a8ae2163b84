"""A scenario in which classes recur: cil run recurring.yaml --plugin recurring.py"""

from typing import Annotated

import numpy as np
from pydantic import Field

from cilcore.learn.parts import Candidates, scenario

Fraction = Annotated[float, Field(gt=0, le=1)]


@scenario(
    "recurring",
    repeats_classes=True,
    task_images="new_images * scenario.first_share + old_images * (1 - scenario.first_share) * scenario.rate",
)
def select_recurring(candidates: Candidates, *, first_share: Fraction = 0.5, rate: Fraction = 0.2) -> np.ndarray:
    """A new class brings `first_share` of its images. In each later task, each unused image appears with `rate`."""
    labels = candidates.labels
    is_selected = (candidates.use_counts == 0) & (candidates.rng.random(len(labels)) < rate)
    for class_index in candidates.task.new:
        rows = candidates.rng.permutation(np.flatnonzero(labels == class_index))
        is_selected[rows] = np.arange(len(rows)) < first_share * len(rows)
    return is_selected
