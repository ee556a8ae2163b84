from torch import Generator, Tensor

from cilcore.learn.parts import Augmented, Outputs, selector


@selector("distance", version=2)
def select_by_boundary_distance(
    images: Outputs, count: int, generator: Generator, *, augmented: Augmented = False
) -> Tensor:
    """The images nearest to their class's decision boundary: those with the smallest true-class logit."""
    return images.own_logits().argsort(stable=True)
