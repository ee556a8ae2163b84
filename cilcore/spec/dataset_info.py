"""Dataset metadata, which the planner reads without opening any image."""

import math
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cilcore.spec import limits

Label = int | str
_Positive = Annotated[int, Field(ge=1, le=limits.MAX_INTEGER)]
_Count = Annotated[int, Field(ge=0, le=limits.MAX_INTEGER)]

# A decoded dataset is a directory with INFO_FILE and, for "train" and "test", `<split>_images.npy`
# (uint8, N x height x width x channels) and `<split>_classes.npy` (int64 indices into `labels`).
INFO_FILE = "info.json"
MARGINS_FILE = "train_margins.npy"  # Present if `margin` is positive. `cilcore.data.margins` describes its rows.
MARGIN_HEADER_BYTES = 12


def count_margin_bytes(shape: tuple[int, int, int], margin: int) -> int:
    return margin and MARGIN_HEADER_BYTES + shape[0] * 2 * margin * shape[2]


def _is_none(value: object) -> bool:
    return value is None


class DatasetInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    hash: str = Field(pattern="^[0-9a-f]{32}$")
    """Hexadecimal hash of the content."""
    shape: tuple[_Positive, _Positive, int]
    """Height, width and channel count of an image."""
    margin: int = Field(0, ge=0, le=1024, exclude_if=lambda margin: not margin)
    """If positive, an image is the centre square of a photo, and this many columns store each of its two margins."""
    labels: list[Label] = Field(min_length=2)
    """The source's labels, sorted."""
    class_names: list[str] | None = None
    train_counts: list[_Positive]
    test_counts: list[_Positive]
    domains: list[str] | None = Field(None, min_length=1, exclude_if=_is_none)
    """The names of the domains, sorted. Images are stored in order of class, and then of domain."""
    train_domain_counts: list[list[_Count]] | None = Field(None, exclude_if=_is_none)
    """The number of training images, indexed by domain and then by class."""
    test_domain_counts: list[list[_Count]] | None = Field(None, exclude_if=_is_none)
    bits: int | None = Field(None, ge=8, le=16, exclude_if=_is_none)
    """Bit depth from which the source's 16-bit images were scaled."""
    notes: list[str] = []
    """Messages for the user about how the source was read."""

    @property
    def image_bytes(self) -> int:
        """The stored size of one training image, with its margins."""
        return math.prod(self.shape) + count_margin_bytes(self.shape, self.margin)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.shape[2] not in (1, 3):
            raise ValueError(f"an image has 1 or 3 channels, not {self.shape[2]}")
        if len(set(self.labels)) < len(self.labels) or len(set(map(type, self.labels))) > 1:
            raise ValueError("the labels should be distinct, and all numbers or all text")
        for name in ("class_names", "train_counts", "test_counts"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.labels):
                raise ValueError(f"{name} has {len(values):,} entries for {len(self.labels):,} labels")
        for split in ("train", "test"):
            rows = getattr(self, f"{split}_domain_counts") or []
            totals = [sum(column) for column in zip(*rows, strict=True)]
            if len(rows) != len(self.domains or []) or (rows and totals != getattr(self, f"{split}_counts")):
                raise ValueError(f"{split}_domain_counts must have a row for each domain, and sum to {split}_counts")
        return self
