"""The manifest that every converter returns, and its validation."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from cilcore.data.options import SplitName, match_patterns
from cilcore.data.readers.directory_labels import DirectoryLayout, get_parent_directory
from cilcore.data.readers.encoded_images import EncodedImage, EncodedImageReader
from cilcore.data.readers.source import TABLE_SELECTION_HINT, Source
from cilcore.data.samples import Samples, format_truncated_list, select_test_split
from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import Label

# "007" is a name, not a number. pandas writes 7 as "7.0" in a column with missing values, and NumPy as "7.00e+00".
_INTEGER_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0)?|-?[0-9](\.[0-9]+)?[eE]\+[01][0-9]")


class Row(NamedTuple):
    """`image` names a file of the source. `split` may be a word such as `dev`. Errors start with `location`."""

    image: str
    label: Label | None
    split: str | None = None
    domain: str | None = None
    location: str = ""


@dataclass
class Manifest:
    """A row without a label is excluded. `metadata_files` are the files that the converter understood."""

    rows: list[Row]
    metadata_files: Collection[str] = ()
    class_names: Mapping[Any, str] = field(default_factory=dict)
    labels_from: str = ""
    split_from: str = ""
    parsed_files: Collection[str] = ()
    """Files that were understood, but contribute no rows."""


Converter = Callable[[Source], Manifest | None]
"""Returns None unless the source has the signature of its format."""


def build_samples(manifest: Manifest, source: Source) -> Samples:
    """Validate `manifest`, and select its training and test images."""
    options = source.options
    rows = [row for row in manifest.rows if row.label is not None and not match_patterns(row.image, options.skip)]
    if missing := [row for row in rows if row.image not in source.tree.files]:
        message = f"not found among the dataset's files: {format_truncated_list(row.image for row in missing)}"
        raise InvalidInput(missing[0].location, message)
    notes = []
    if options.drop_multi_label:
        last_labels = {row.image: row.label for row in rows}
        dropped_images = {row.image for row in rows if row.label != last_labels[row.image]}
        rows = [row for row in rows if row.image not in dropped_images]
        notes.append(f"Images left out, as they have several labels: {len(dropped_images):,}.")
    labels = {image: str(label) for image, label in _merge_values(rows, "label").items()}
    split_words = _merge_values(rows, "split")
    splits_by_word = {row.split: row for row in rows if row.split}
    known_splits = {word: options.require_split(word, row.location) for word, row in splits_by_word.items()}
    splits: list[SplitName] = [known_splits.get(split_words.get(image, ""), "train") for image in labels]
    test_split, split_notes = select_test_split(splits)
    unused_files = sorted(source.tree.files.keys() - labels.keys() - set(manifest.metadata_files))
    if test_split is None:
        source.reject_unread_split(name for name in unused_files if name not in manifest.parsed_files)
    if unused_files:
        examples = format_truncated_list(unused_files, 3)
        split_notes.append(f"Files left out, as they are not labelled images: {len(unused_files):,} ({examples}).")
    images = {
        image: split for image, split in zip(labels, splits, strict=True) if (split, test_split) != ("val", "test")
    }
    parsed_labels = {text: parse_label(text) for text in set(labels.values())}
    if any(isinstance(label, str) for label in parsed_labels.values()):  # Labels are all integers or all text.
        parsed_labels = {text: text for text in parsed_labels}
    names = {parsed_labels[str(key)]: name for key, name in manifest.class_names.items() if str(key) in parsed_labels}
    metadata_files = format_truncated_list(manifest.metadata_files, 3)
    return Samples(
        EncodedImageReader([EncodedImage(image, partial(source.tree.read, image)) for image in images], options.bits),
        [parsed_labels[labels[image]] for image in images],
        [split == test_split for split in images.values()],
        names,
        notes + split_notes,
        labels_from=manifest.labels_from or metadata_files or "the converter",
        split_from=manifest.split_from or metadata_files or "the converter",
        domains=_list_domains(rows, images, source),
        names=list(images),
    )


def _list_domains(rows: list[Row], images: Collection[str], source: Source) -> list[str] | None:
    """Return the domain of each of `images`, from its directory with `domain_level` and otherwise from its row."""
    options = source.options
    if options.domain_level:
        layout = DirectoryLayout(set(map(get_parent_directory, (*source.images, *images))), options)
        domains = {image: layout.domains.get(get_parent_directory(image)) for image in images}
    elif not (domains := _merge_values(rows, "domain")) and not options.domain_column:
        return None
    if missing := format_truncated_list((image for image in images if domains.get(image) in (None, "")), 3):
        option = "domain_level" if options.domain_level else "domain_column" if options.domain_column else "dataset"
        raise InvalidInput(option, f"every image requires a domain, but there is none for {missing}")
    return [str(domains[image]) for image in images]


def _merge_values(rows: Iterable[Row], attribute: str) -> dict[str, Any]:
    """Return `attribute` by image. Raise if two rows of one image conflict."""
    first_rows: dict[str, Row] = {}
    for row in (row for row in rows if getattr(row, attribute) is not None):
        earlier = first_rows.setdefault(row.image, row)
        if (earlier_value := getattr(earlier, attribute)) != (value := getattr(row, attribute)):
            message = f"{row.image} has two {attribute}s, {earlier_value} ({earlier.location}) and {value}"
            if row.location.rpartition(",")[0] != earlier.location.rpartition(",")[0]:
                message += f"; {TABLE_SELECTION_HINT}"
            elif attribute == "label":
                message += "; exclude such images with --drop-multi-label"
            raise InvalidInput(row.location, message)
    return {image: getattr(row, attribute) for image, row in first_rows.items()}


def parse_label(text: str) -> Label:
    return int(number) if _INTEGER_PATTERN.fullmatch(text) and (number := Decimal(text)) == int(number) else text
