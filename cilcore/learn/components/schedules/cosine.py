import math

from cilcore.learn.parts import schedule


@schedule("cosine")
def compute_cosine_factor(losses: list[float], epochs: int) -> float:
    """Cosine annealing from the initial learning rate towards 0, stepped once per epoch."""
    return (1 + math.cos(math.pi * len(losses) / epochs)) / 2
