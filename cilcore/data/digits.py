"""The built-in dataset that needs no download: scikit-learn's 1,797 digits of 8 x 8 pixels."""

from pathlib import Path

import numpy as np

from cilcore.data.readers.arrays import ArraySplit, build_array_samples
from cilcore.data.writing.writer import write_dataset, write_info
from cilcore.spec.dataset_info import DatasetInfo

_MAX_PIXEL_VALUE = 16


def write_digits(target: Path) -> DatasetInfo:
    from sklearn.datasets import load_digits  # A top-level import would take a quarter of a worker's startup.

    digits = load_digits()
    images = np.rint(digits.images * 255 / _MAX_PIXEL_VALUE).astype(np.uint8)
    info = write_dataset(build_array_samples([ArraySplit.from_arrays("train", images, digits.target)]), target)
    return write_info(info.model_copy(update={"notes": []}), target)
