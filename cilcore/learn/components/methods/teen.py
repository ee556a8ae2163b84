"""TEEN (Wang et al., 2023): its head and its corrector, which `method: teen` combines.

The calibration is a corrector, so arms that differ only in its options share one training.
"""

from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field

from cilcore.learn.parts import Augmented, CosineHead, Predictor, Review, corrector, head, linear, widened

Scale = Annotated[float, Field(gt=0, le=1e3)]


@head("fixed_cosine", normalizes_rows=True)
def build_fixed_cosine_head(feature_count: int, class_count: int, *, scale: Scale = 16.0) -> CosineHead:
    """A cosine classifier whose scale is not trained."""
    module = CosineHead(feature_count, class_count)
    module.scale.requires_grad_(False).fill_(scale)
    return module


@corrector(
    "teen",
    kept_values=[["classes", "features"], [], []],  # The means, and one 64-bit count.
    requires={"scenario.adds_classes": "it calibrates the prototypes of new classes"},
)
def fit_teen(
    review: Review,
    *,
    shift_weight: Annotated[float, Field(ge=0, le=1)] = 0.1,
    similarity_scale: Scale = 16.0,
    augmented: Augmented = False,
) -> Predictor:
    """TEEN's classifier: class prototypes, with each later one shifted towards the similar ones of the first task."""
    images = review.new_images()
    task_means = images.class_means(images.features)
    means = review.note("means", torch.zeros_like(task_means)).lerp_(task_means, review.shares(images.labels))
    base_count = int(review.note("base_count", images.labels.new_tensor(len(review.new))))
    prototypes = F.normalize(means[review.old.start : review.new.stop])
    base, novel = prototypes[:base_count], prototypes[base_count:]
    shifts = F.normalize((similarity_scale * novel @ base.T).softmax(1) @ base)
    weight = torch.cat([base, F.normalize(novel.lerp(shifts, shift_weight))])
    return partial(linear, **widened(weight, weight.new_zeros(len(weight)), review.old.start, len(means)))
