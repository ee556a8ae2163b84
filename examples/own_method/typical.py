"""An example selector plug-in. Run `cil up --plugin typical.py`, then set `selector: typical` in a spec."""

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Generator, Tensor

from cilcore.learn.parts import Outputs, selector


@selector("typical")
def select_typical(images: Outputs, count: int, generator: Generator, *, neighbours: PositiveInt = 10) -> Tensor:
    """Selects the images with the highest mean cosine similarity to their nearest neighbours in the class."""
    features = F.normalize(images.features)
    nearest = (features @ features.T).topk(min(neighbours, len(features))).values
    return nearest.mean(1).argsort(descending=True, stable=True)
