from torch import Generator, Tensor

from cilcore.learn.parts import MASKED, Outputs, selector


def _compute_log_odds(images: Outputs) -> Tensor:
    """Return the true class's log odds. They rank as its softmax score does, but do not round to 1."""
    return images.own_logits() - images.logits.scatter(1, images.labels[:, None], MASKED).logsumexp(1)


@selector("softmax_top")
def select_softmax_top(images: Outputs, count: int, generator: Generator) -> Tensor:
    """ESGR's top K: the images with the highest softmax score for the true class."""
    return _compute_log_odds(images).argsort(descending=True, stable=True)


@selector("softmax_bottom")
def select_softmax_bottom(images: Outputs, count: int, generator: Generator) -> Tensor:
    """ESGR's bottom K: the images with the lowest softmax score for the true class."""
    return _compute_log_odds(images).argsort(stable=True)
