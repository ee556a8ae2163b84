"""Metadata of the built-in datasets, which suffices to plan a study before any download."""

import hashlib
from functools import cache
from importlib.resources import files

from ruamel.yaml import YAML

from cilcore.spec.dataset_info import DatasetInfo

TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"

# Increment this when the same archive decodes to different arrays, so that no cached stage is reused.
_DECODING_VERSION = 1


def _build_dataset_info(
    md5: str, shape: tuple[int, int, int], train_counts: list[int], test_counts: list[int]
) -> DatasetInfo:
    """Describe a downloadable dataset. `md5` is of the archive or, if there are several, of the training images."""
    return DatasetInfo(
        hash=hashlib.sha256(f"{md5} {_DECODING_VERSION}".encode()).hexdigest()[:32],
        shape=shape,
        labels=list(range(len(train_counts))),
        train_counts=train_counts,
        test_counts=test_counts,
    )


BUILTIN_DATASETS: dict[str, DatasetInfo] = {
    "digits": DatasetInfo(
        hash="3c69cebe89621ffdfa2a469ea33b24d8",
        shape=(8, 8, 1),
        labels=list(range(10)),
        train_counts=[142, 146, 142, 146, 145, 146, 145, 143, 139, 144],
        test_counts=[36, 36, 35, 37, 36, 36, 36, 36, 35, 36],
    ),
    "cifar10": _build_dataset_info("c58f30108f718f92721af3b95e74349a", (32, 32, 3), [5000] * 10, [1000] * 10),
    "cifar100": _build_dataset_info("eb9058c3a382ffc7106e4002c42a8d85", (32, 32, 3), [500] * 100, [100] * 100),
    "tinyimagenet": _build_dataset_info(TINY_IMAGENET_MD5, (64, 64, 3), [500] * 200, [50] * 200),
    "mnist": _build_dataset_info(
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        (28, 28, 1),
        [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949],
        [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009],
    ),
    "fashion_mnist": _build_dataset_info("8d4fb7e6c68d591d4c3dfef9ec88bf0d", (28, 28, 1), [6000] * 10, [1000] * 10),
    "svhn": _build_dataset_info(
        "e26dedcc434d2e4c54c9b2d4a06d8373",
        (32, 32, 3),
        [4948, 13861, 10585, 8497, 7458, 6882, 5727, 5595, 5045, 4659],
        [1744, 5099, 4149, 2882, 2523, 2384, 1977, 2019, 1660, 1595],
    ),
}


@cache
def load_builtin_class_names() -> dict[str, list[str]]:
    """Return the class names that methods receive, by dataset hash. They do not depend on a download."""
    text = files("cilcore.spec").joinpath("builtin_class_names.yaml").read_text(encoding="utf-8")
    names = YAML(typ="safe", pure=True).load(text)
    return {info.hash: names[name] for name, info in BUILTIN_DATASETS.items()}
