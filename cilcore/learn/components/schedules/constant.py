from cilcore.learn.parts import schedule


@schedule("constant")
def compute_constant_factor(losses: list[float], epochs: int) -> float:
    """A constant learning rate."""
    return 1.0
