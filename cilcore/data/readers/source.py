"""The input of a converter, with the rules on file names that all converters share."""

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from cilcore.data.options import ReadOptions, SplitName, match_patterns, split_words
from cilcore.data.readers.encoded_images import is_image, list_images
from cilcore.data.readers.tables.file_matching import FileMatcher
from cilcore.data.readers.tables.formats import TABLE_SUFFIXES, has_image_names
from cilcore.data.readers.tree import FileTree, Spool
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput

TABLE_SELECTION_HINT = "choose with --table, or exclude one with --skip"
# These files mention images only as examples. A competition's sample submission has placeholder labels.
DOCUMENTATION_PATTERN = re.compile("(readme|licen[sc]e|submission)[^/]*$", re.IGNORECASE)
_CLASS_LIST_WORDS = {"classes", "words", "names", "synset", "categories", "signnames", "classnames", "wnids"}
_DATA_SUFFIXES = {
    *(*TABLE_SUFFIXES, "", ".xlsx", ".xls", ".ods", ".xml", ".toml", ".tab", ".dat", ".arff", ".ndjson"),
    *(".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth", ".h5", ".hdf5", ".feather", ".db", ".sqlite"),
}


@dataclass
class Source:
    """The files of a dataset. `tree.read(name)` returns the content of one."""

    tree: FileTree
    options: ReadOptions
    temporary_directory: Path
    spool: Spool
    archives: dict[str, str] = field(default_factory=dict)
    """For each member of a nested archive, the archive's path without its suffix."""

    @cached_property
    def images(self) -> list[str]:
        return list_images(self.tree, self.options.filter_skipped(self.tree.files))

    @cached_property
    def matcher(self) -> FileMatcher:
        return FileMatcher(self.tree.files, self.images)

    def add_image(self, name: str, content: bytes) -> str:
        """Store an encoded image that is embedded in another file, and return `name` for its row."""
        self.tree.files[name] = self.spool.append_file([content])
        return name

    def is_selected(self, name: str) -> bool:
        return not self.options.table or match_patterns(name, self.options.table)

    def list_files(self, *suffixes: str) -> list[str]:
        """Return the sorted files that have one of the lowercase `suffixes` and that `skip` does not match."""
        return sorted(self.options.filter_skipped(name for name in self.tree.files if name.lower().endswith(suffixes)))

    def infer_splits(self, names: Collection[str]) -> dict[str, SplitName | None]:
        """Return the split in each path. Raise unless the paths differ only in their splits and shard numbers."""
        infer_split = self.options.infer_split
        words = {name: split_words(re.sub(r"-\d+-of-.*", "", name)) for name in names}
        variants = {tuple(word for word in words[name] if not infer_split(word)): name for name in names}
        stems = {name: re.sub(r"-\d+-of-.*", "", get_stem(name)) for name in names}
        parts = {name: [stems[name], *name.split("/")[::-1], *words[name]] for name in names}
        splits = {name: next(filter(None, map(infer_split, parts[name])), None) for name in names}
        is_partial = {None, "train"} <= set(splits.values())
        if is_partial or (len(variants) > 1 and not (self.options.table or self.options.split)):
            paths = format_truncated_list(names if is_partial else variants.values())
            message = f"{paths} look like different datasets"
            raise InvalidInput("dataset", f"{message}; {TABLE_SELECTION_HINT}, or name their splits with --split")
        return splits

    def is_per_image_file(self, name: str) -> bool:
        return any(map(is_image, self.matcher.find_files(name, get_stem(name))))

    def filter_data_files(self, names: Iterable[str]) -> list[str]:
        """Return the `names` that could contain labels or a split, or none if the `table` option is set."""
        names = [] if self.options.table else self.options.filter_skipped(names)
        names = [name for name in names if not is_image(name) and PurePosixPath(name).suffix.lower() in _DATA_SUFFIXES]
        images = set(self.images if names else ())
        return [name for name in names if name not in images and not self.is_per_image_file(name)]

    def contains_image_names(self, name: str) -> bool:
        is_document = name.lower().endswith((".json", ".jsonl", ".yaml", ".yml")) and not DOCUMENTATION_PATTERN.search(
            name
        )
        return is_document and has_image_names(self.tree.read(name).decode(errors="replace"))

    def reject_unread_split(self, names: Iterable[str]) -> None:
        """Raise if one of the unparsed files `names` appears to define a split. Call before drawing a random split."""
        for name in self.filter_data_files(names):
            is_in_splits = PurePosixPath(name).parent.name.lower() == "splits" and not is_class_list(name)
            is_test_list = self.options.infer_split(get_stem(name)) in ("val", "test")
            if is_in_splits or is_test_list or has_split_keyword(name) or self.contains_image_names(name):
                message = "appears to define a split, but no image's name could be read from it"
                raise InvalidInput(name, f"{message}; save it as a CSV of path and split, or exclude it with --skip")


def has_split_keyword(name: str) -> bool:
    return bool({"split", "splits", "partition", "setid"} & set(split_words(get_stem(name))))


def is_class_list(name: str) -> bool:
    return bool(_CLASS_LIST_WORDS & set(split_words(get_stem(name))))


def get_stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]
