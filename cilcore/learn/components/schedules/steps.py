from typing import Annotated

from pydantic import Field

from cilcore.learn.parts import schedule


@schedule("steps")
def compute_step_factor(
    losses: list[float],
    epochs: int,
    *,
    milestones: tuple[Annotated[float, Field(gt=0)], ...] = (0.5, 0.75),
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1,
) -> float:
    """Multiplies the learning rate by `factor` at each milestone: an epoch count or, below 1, a fraction of epochs."""
    return factor ** sum(
        len(losses) >= (max(1, round(milestone * epochs)) if milestone < 1 else milestone) for milestone in milestones
    )
