"""Options for reading a dataset source, shared by the API, the client and the CLI."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from cilcore.data.limits import SIZES
from cilcore.errors import InvalidInput

SplitName = Literal["train", "val", "test"]
Text = Annotated[str, Field(min_length=1, max_length=1000)]

_SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval", "holdout"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}


class ReadOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int | None = Field(None, description="Resize images to this many pixels a side.")
    table: list[Text] = Field([], max_length=100, description="Use only the tables and lists that match this pattern.")
    skip: list[Text] = Field(
        [], max_length=100, description="Exclude the files and directories that match this pattern."
    )
    label_column: Text | None = Field(None, description="The column or array of labels, by name or counting from 1.")
    image_column: Text | None = Field(None, description="The column or WebDataset field of images.")
    drop_multi_label: bool = Field(False, description="Exclude the images that have several labels.")
    class_level: int | None = Field(None, ge=1, le=9, description="The directory level that names the classes.")
    domain_level: int | None = Field(None, ge=1, le=9, description="The directory level that names the domains.")
    domain_column: Text | None = Field(None, description="The column, field or array of domains.")
    split: list[Text] = Field([], max_length=100, description="WORD=train, val or test, for a cell, file or directory.")
    bits: int | None = Field(None, ge=8, le=16, description="Bit depth of the values in 16-bit images.")

    @field_validator("table", "skip", "split", "label_column", "domain_column", mode="before")
    @classmethod
    def _coerce_value(cls, value: object, field: ValidationInfo) -> object:
        """Wrap a single pattern in a list, and convert a column number to a string."""
        if field.field_name in ("label_column", "domain_column"):
            return str(value) if isinstance(value, int) else value
        return [value] if isinstance(value, str) else value or []

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: int | None) -> int | None:
        if size is not None and size not in SIZES:
            raise ValueError(f"must be from {SIZES[0]} to {SIZES[-1]} pixels, not {size}")
        return size

    @field_validator("domain_level", "domain_column")
    @classmethod
    def _check_domain_option(cls, value: int | str | None, field: ValidationInfo) -> int | str | None:
        if value is not None and field.data.get("domain_level"):
            raise ValueError("cannot be combined with domain_level")
        if value is not None and value == field.data.get("class_level"):
            raise ValueError(f"must differ from class_level, which is {value}")
        return value

    @field_validator("split")
    @classmethod
    def _check_split(cls, pairs: list[str]) -> list[str]:
        if invalid_pairs := [pair for pair in pairs if not re.fullmatch(".+=(train|val|test)", pair)]:
            raise ValueError(f"must be WORD=train, WORD=val or WORD=test, not {invalid_pairs[0]!r}")
        return pairs

    def filter_skipped(self, names: Iterable[str]) -> list[str]:
        """Return the `names` that match no pattern in `skip`."""
        return [name for name in names if not match_patterns(name, self.skip)]

    def infer_split(self, name: str) -> SplitName | None:
        """Return the split that a name such as `Train`, `seg_test` or `val2017` denotes, or None."""
        explicit_splits = {word.lower(): split for word, _, split in (pair.rpartition("=") for pair in self.split)}
        inferred_splits = {_SPLIT_WORDS[word] for word in split_words(name) if word in _SPLIT_WORDS}
        return cast(SplitName | None, explicit_splits.get(name.lower())) or (
            inferred_splits.pop() if len(inferred_splits) == 1 else None
        )

    def require_split(self, name: str, location: str) -> SplitName:
        """Return the split that `name` denotes. `train`, `val` and `test` are final, and are not mapped again."""
        if (split := _SPLIT_WORDS[name] if name in ("train", "val", "test") else self.infer_split(name)) is None:
            raise InvalidInput(location, f"the split is {name!r}; map it, as in --split '{name}=test'")
        return split


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words at punctuation, digits and camel-case boundaries."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def match_patterns(name: str, patterns: list[str]) -> bool:
    """Return whether a glob pattern matches `name` or one of its parent directories, at any depth."""
    return any(fnmatchcase(f"/{name}/", f"*/{pattern.removeprefix('./').strip('/')}/*") for pattern in patterns)


def find_unmatched_pattern(patterns: list[str], names: Collection[str]) -> str | None:
    return next((pattern for pattern in patterns if not any(match_patterns(name, [pattern]) for name in names)), None)
