"""Deterministic per-image noise, computed with scikit-image."""

import numpy as np
from numpy.typing import NDArray

from cilcore.spec.recipe import Noise

Pixels = NDArray[np.uint8]
_STREAMS = {"train": 0, "test": 1, "affected": 2, "margins": 3}


def compute_noise_mask(noise: Noise, split: str, image_count: int) -> NDArray[np.bool_]:
    """Return the mask of the images in `split` that receive noise."""
    rank = np.random.default_rng([noise.seed, _STREAMS["affected"], _STREAMS[split]]).permutation(image_count)
    return rank < round(noise.share * image_count)


def add_noise(image: Pixels, noise: Noise, split: str, index: int) -> Pixels:
    """Return `image` with noise, clipped and floored. The seed depends on `noise.seed`, `split` and `index`."""
    from skimage import filters, util  # Slow to import, and unused by most studies.

    rng = np.random.default_rng([noise.seed, _STREAMS[split], index])
    match noise.kind:
        case "gaussian" | "speckle":
            noisy = util.random_noise(image, noise.kind, rng, var=noise.variance)
        case "salt_pepper":
            noisy = util.random_noise(image, "s&p", rng, amount=noise.amount)
        case "poisson":
            noisy = util.random_noise(image, "poisson", rng)
        case "blur":
            noisy = filters.gaussian(image, noise.sigma, channel_axis=-1)
    return (noisy * 255 + 1e-6).astype(np.uint8)  # The epsilon prevents an unchanged value from flooring down.
