"""Validates or draws the train and test splits."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cilcore.data import limits
from cilcore.data.samples import Samples, format_truncated_list
from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import Label

TEST_FRACTION = 0.2
HELD_OUT_NOTE = f"The source has no test split, so {TEST_FRACTION:.0%} of each class was held out by a fixed draw."


class SampleTable:
    """The class index and the domain index of each sample. Without domains, every domain index is 0."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._labels, self.classes = _index_values(samples.labels)
        self._domain_names, self.domains = _index_values(samples.domains or [""] * len(samples.labels))
        self._cells = self.domains * len(self._labels) + self.classes
        if samples.domains and len(np.unique(self._cells)) == len(self._labels) == len(self._domain_names):
            message = f"the domains {format_truncated_list(self._domain_names)} are the classes"
            raise InvalidInput("dataset", f"{message}; wrapper and split directories are not counted as levels")
        limits.check_domain_count(len(self._domain_names), len(self._labels))

    def select_test_samples(self, digests: NDArray[np.bytes_]) -> NDArray[np.bool_]:
        """Return the source's test mask, or else draw one from each class in each domain."""
        if any(self._samples.is_test):
            return np.array(self._samples.is_test, dtype=bool)
        # The images that are alone in their cell form one group for each class, so the class is in both splits.
        is_alone = np.bincount(self._cells)[self._cells] == 1
        groups = np.unique(np.where(is_alone, -1 - self.classes, self._cells), return_inverse=True)[1]
        return draw_test_split(groups, digests)

    def describe_contents(self, is_test: NDArray[np.bool_]) -> dict[str, Any]:
        """Return the classes, the domains and their counts, as fields of `DatasetInfo` and `Preview`."""
        names = self._samples.class_names
        class_names = [names.get(label, str(label)) for label in self._labels] if names else None
        fields: dict[str, Any] = {"labels": self._labels, "class_names": class_names}
        shape = len(self._domain_names), len(self._labels)
        for split, mask in (("train", ~is_test), ("test", is_test)):
            counts = np.bincount(self._cells[mask], minlength=shape[0] * shape[1]).reshape(shape)
            fields[f"{split}_counts"] = counts.sum(0).tolist()
            if self._samples.domains:
                fields |= {"domains": self._domain_names, f"{split}_domain_counts": counts.tolist()}
        return fields


def _index_values(values: Sequence[Label]) -> tuple[list[Label], NDArray[np.int64]]:
    """Return the sorted distinct values, and the index of each of `values` among them."""
    indices = {value: index for index, value in enumerate(sorted(set(values)))}
    return list(indices), np.array([indices[value] for value in values], dtype=np.int64)


def check_classes(samples: Samples) -> None:
    counts = Counter(samples.labels)
    if len(counts) < 2:
        raise InvalidInput(
            "dataset", f"at least two classes are needed; found {format_truncated_list(counts) or 'none'}"
        )
    if not any(samples.is_test):
        singleton_labels = {label for label, count in counts.items() if count == 1}
        _reject_classes(samples, singleton_labels, "only one image, too few to split into train and test,")
        return
    present = set(zip(samples.labels, samples.is_test, strict=True))
    _reject_classes(samples, {label for label in counts if (label, False) not in present}, "no training images")
    _reject_classes(samples, {label for label in counts if (label, True) not in present}, "no test images")


def _reject_classes(samples: Samples, labels: set[Label], problem: str) -> None:
    if labels:
        names = samples.class_names
        descriptions = (f"{label} ({names[label]})" if label in names else label for label in sorted(labels))
        raise InvalidInput("dataset", f"{problem} in class {format_truncated_list(descriptions)}")


def compute_test_count(count: int) -> int:
    return max(1, round(TEST_FRACTION * count))


def draw_test_split(classes: NDArray[np.int64], digests: NDArray[np.bytes_]) -> NDArray[np.bool_]:
    """Return the test mask. Ordering by digest is pseudorandom, ignores source order and keeps duplicates adjacent."""
    is_test = np.zeros(len(classes), dtype=bool)
    by_class = np.split(np.lexsort((digests, classes)), np.bincount(classes).cumsum()[:-1])
    for indices in by_class:
        is_test[indices[: compute_test_count(len(indices))]] = True
    return is_test


def describe_overlap(digests: NDArray[np.bytes_], is_test: NDArray[np.bool_]) -> Sequence[str]:
    duplicate_count = int(np.isin(digests[is_test], digests[~is_test]).sum())
    if not duplicate_count:
        return []
    return [
        f"Test images that are also in the training split, pixel for pixel: {duplicate_count:,} of {is_test.sum():,}."
    ]
