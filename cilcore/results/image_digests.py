"""Hash images, so that a model can recognize its training images without storing them."""

import hashlib
from collections.abc import Iterable

import numpy as np

TRAIN_DIGESTS = "train_digests"
"""Name of the array in a model file that has one digest per training image."""


def compute_image_digests(images: Iterable[np.ndarray]) -> np.ndarray:
    """Return the first 64 bits of each image's SHA-256, as int64."""
    content = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
    return np.frombuffer(content, "<i8").copy()
