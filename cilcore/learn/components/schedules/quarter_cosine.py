import math

from cilcore.learn.parts import schedule


@schedule("quarter_cosine")
def compute_quarter_cosine_factor(losses: list[float], epochs: int) -> float:
    """A quarter cosine period from the initial learning rate towards 0. It stays high for longer than `cosine`."""
    return math.cos(math.pi / 2 * len(losses) / epochs)
