from torch import Generator, Tensor

from cilcore.learn.parts import Outputs, selector


@selector("core_high")
def select_core_high(images: Outputs, count: int, generator: Generator) -> Tensor:
    """CORE-high: the images with the largest margin between the true class's logit and the highest other logit."""
    return images.margins().argsort(descending=True, stable=True)


@selector("core_low")
def select_core_low(images: Outputs, count: int, generator: Generator) -> Tensor:
    """CORE-low: the images with the smallest margin between the true class's logit and the highest other logit."""
    return images.margins().argsort(stable=True)
