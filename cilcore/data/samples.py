"""The interface between readers and the writer: randomly accessible images with labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import BaseModel

from cilcore.data.options import SplitName
from cilcore.spec.dataset_info import Label

Shape = tuple[int, int, int]
ProgressCallback = Callable[[int, int], None]
"""Receives the decoded and the total image count. While a large source is listed, receives 0 and the files so far."""
LISTING_REPORT_INTERVAL = 50_000


class ImageReader(Protocol):
    bits: int | None
    """Bit depth of the values in 16-bit images, or None if there are none. Valid after `count_shapes`."""

    def count_shapes(self, progress: ProgressCallback | None = None) -> Mapping[Shape, int]:
        """Return the image count for each (height, width, channels), where channels is 1 or 3."""

    def read(self, index: int, shape: Shape, margin: int = 0) -> bytes:
        """Return image `index` as `pixels.fit_image` converts it. Must be thread-safe."""
        return self.get_read_task(index, shape, margin)()

    def get_read_task(self, index: int, shape: Shape, margin: int) -> Callable[[], bytes]:
        """Return a picklable function that computes `read(index, shape, margin)`."""


@dataclass
class Samples:
    images: ImageReader
    labels: Sequence[Label]
    is_test: Sequence[bool]
    """All false if the source has no test split."""
    class_names: Mapping[Label, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    labels_from: str = ""
    split_from: str = ""
    domains: Sequence[str] | None = None
    """The domain of each image, or None if the source has no domains."""
    names: Sequence[str] | None = None
    """The path of each image. None for arrays, whose training images precede their test images."""


class Preview(BaseModel):
    """The shape, classes and splits that decoding a source would produce."""

    shape: Shape
    margin: int = 0
    labels: list[Label]
    class_names: list[str] | None
    train_counts: list[int]
    test_counts: list[int]
    domains: list[str] | None = None
    train_domain_counts: list[list[int]] | None = None
    test_domain_counts: list[list[int]] | None = None
    labels_from: str
    split_from: str
    notes: list[str]


def report_progress(update: Callable[[str, int, int], None], label: str, done: int, total: int) -> None:
    """Pass the arguments of a `ProgressCallback` to the progress bar `update`. A listing shows its file count."""
    update(f"Listed {total:,} files" if not done and total >= LISTING_REPORT_INTERVAL else label, done, total)


def select_test_split(splits: Sequence[SplitName]) -> tuple[SplitName | None, list[str]]:
    """Return the split to test on (None if there is only one split), and notes on excluded images."""
    counts = Counter(splits)
    if {"val", "test"} <= counts.keys():
        return "test", [f"Validation images left out, as there is a test split: {counts['val']:,}."]
    return (None if len(counts) < 2 else "test" if "test" in counts else "val"), []


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items on one line, followed by the count of the omitted items."""
    texts = [" ".join(str(item).splitlines()) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix
