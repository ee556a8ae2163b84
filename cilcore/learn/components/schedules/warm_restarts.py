import math
from typing import Annotated

from pydantic import Field

from cilcore.learn.parts import schedule

WARM_UP_FACTOR = 0.1


@schedule("warm_restarts")
def compute_warm_restart_factor(
    losses: list[float], epochs: int, *, floor: Annotated[float, Field(ge=0, le=1)] = 0.01
) -> float:
    """GDumb's schedule: one warm-up epoch, then cosine cycles of 1, 2, 4, ... epochs that anneal towards `floor`."""
    if not (epoch := len(losses)):
        return WARM_UP_FACTOR
    # The last cycle is extended to the final epoch, so that training never ends just after a restart.
    last_start = 1 << max(0, epochs.bit_length() - 2)
    start = min(1 << (epoch.bit_length() - 1), last_start)
    length = epochs - start if start == last_start else start
    return floor + (1 - floor) * (1 + math.cos(math.pi * (epoch - start) / length)) / 2
