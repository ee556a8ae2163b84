from torch import Generator, Tensor

from cilcore.learn.parts import Outputs, selector


@selector("none")
def select_none(images: Outputs, count: int, generator: Generator) -> Tensor:
    """Stores no exemplars."""
    return images.labels[:0]
