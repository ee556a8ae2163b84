from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor

from cilcore.learn.components.options import LearningRate
from cilcore.learn.parts import Predictor, Review, corrector, linear, stop_if_cancelled, store_as, uncorrected, widened


@corrector("bic_an", needs_exemplars=True)
def fit_bic_an(
    review: Review,
    *,
    hidden: Annotated[int, Field(ge=0, le=16_384)] = 0,
    epochs: Annotated[int, Field(ge=1, le=1_000)] = 5,
    batch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 8,
    lr: LearningRate = 0.1,
) -> Predictor:
    """BiC-AN: predicts with a new head, trained on the class-balanced exemplars of old and new classes."""
    if not review.old:
        return uncorrected
    exemplars = review.exemplars()
    generator = review.generator
    classes = range(review.old.start, review.new.stop)
    # Train on the CPU: for steps this small, GPU launch overhead exceeds the CPU's compute time.
    features = exemplars.features.cpu()
    labels = exemplars.labels.cpu() - classes.start
    width = features.shape[1]
    hidden_layer = (
        dict(zip(("first_weight", "first_bias"), _initialize_layer(width, hidden, generator), strict=True))
        if hidden
        else {}
    )
    weight, bias = _initialize_layer(hidden or width, len(classes), generator)
    predict = predict_two_layers if hidden else linear
    parameters = [*hidden_layer.values(), weight, bias]

    for _ in range(epochs):
        for batch in torch.randperm(len(labels), generator=generator, device=generator.device).cpu().split(batch_size):
            stop_if_cancelled()
            with torch.enable_grad():
                scores = predict(features[batch], exemplars.logits, **hidden_layer, weight=weight, bias=bias)
                gradients = torch.autograd.grad(F.cross_entropy(scores, labels[batch]), parameters)
            with torch.no_grad():
                torch._foreach_sub_(parameters, gradients, alpha=lr)
    fitted = hidden_layer | widened(weight, bias, classes.start, len(review.head_bias))
    return partial(predict, **{name: tensor.to(generator.device) for name, tensor in fitted.items()})


@store_as("two_layers")
def predict_two_layers(
    features: Tensor, logits: Tensor, *, first_weight: Tensor, first_bias: Tensor, **output_layer: Tensor
) -> Tensor:
    return linear(F.linear(features, first_weight, first_bias).relu(), logits, **output_layer)


def _initialize_layer(in_features: int, out_features: int, generator: Generator) -> list[Tensor]:
    """Return a weight and a bias on the CPU, initialized as in `nn.Linear`."""
    bound = in_features**-0.5
    tensors = (torch.empty(shape, device=generator.device) for shape in ((out_features, in_features), (out_features,)))
    return [tensor.uniform_(-bound, bound, generator=generator).cpu().requires_grad_() for tensor in tensors]
