"""Matches the paths in a table to the files of a source."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

from cilcore.data.options import ReadOptions, split_words
from cilcore.data.readers.tree import normalize_path
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput

MASK_WORDS = {"mask", "masks", "seg", "segmentation", "depth", "label", "annotation", "annotations"}


def to_tree_name(raw_path: str) -> str:
    """Convert any local path to a valid relative name in a `FileTree`."""
    return re.sub(r"(?<![^/])\.|:", "_", normalize_path(raw_path).lstrip("/"))


class FileMatcher:
    """Matches paths that may lack a suffix or leading directories, or have another machine's prefix."""

    def __init__(self, files: Collection[str], images: Collection[str]) -> None:
        self._files = files
        self._images = images

    def find_files(self, table: str, raw_path: str, prefix_depth: int = 0) -> list[str]:
        """Return the files that match `raw_path` without its first `prefix_depth` directories."""
        parts = normalize_path(raw_path).lstrip("/").split("/")[prefix_depth:]
        name = "/".join(parts)
        for exact in (posixpath.normpath(posixpath.join(posixpath.dirname(table), name)), to_tree_name(name)):
            if exact in self._files and (prefix_depth == 0 or len(parts) > 1) and ("/" in exact or "/" not in table):
                return [exact]
        candidates = self._files_by_tail.get("/".join(parts[-2:]).lower(), [])
        end = f"/{name.lower()}"
        return [file for file in candidates if any(f"/{name}".endswith(end) for name in _list_name_variants(file))]

    def count_matches(self, table: str, raw_paths: list[str]) -> tuple[int, int]:
        """Return the match count and the smallest prefix depth that gives at least half of the maximum count."""
        depths = range(min(20, 1 + max((normalize_path(name).count("/") for name in raw_paths), default=0)))
        counts = [sum(bool(name and self.find_files(table, name, depth)) for name in raw_paths) for depth in depths]
        # A few missing files must not favor a greater depth, which matches less strictly.
        return next((count, prefix_depth) for prefix_depth, count in enumerate(counts) if 2 * count >= max(counts))

    @cached_property
    def _files_by_tail(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in sorted(self._images):
            for variant in _list_name_variants(file):
                for tail in {variant.rpartition("/")[2], "/".join(variant.split("/")[-2:])}:
                    index[tail].append(file)
        return index


def _list_name_variants(file: str) -> tuple[str, str]:
    return file.lower(), file.lower().rpartition(".")[0]


def select_file(table: str, matches: list[str], row: Any, options: ReadOptions) -> str:
    """Select one of the `matches` of a row: exclude masks, then prefer the table's directory, its split and label."""
    for predicate in (
        lambda file: MASK_WORDS.isdisjoint(split_words(posixpath.dirname(file))),
        lambda file: file.startswith(posixpath.dirname(table) + "/"),
        lambda file: (row.split or "train") in map(options.infer_split, file.split("/")[:-1]),
        lambda file: row.label in file.split("/")[:-1],
        lambda file: "images" in file.split("/")[:-1],
    ):
        if len(matches) == 1 or len(matches := list(filter(predicate, matches)) or matches) == 1:
            return matches[0]
    message = f"{row.image} can be any of {format_truncated_list(matches, 3)}; exclude the others with --skip"
    raise InvalidInput(row.location, message)
