"""Detects the image, label and split columns of a table."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cilcore.data.options import ReadOptions, SplitName, split_words
from cilcore.data.readers.encoded_images import is_image
from cilcore.data.readers.manifest import Row
from cilcore.data.readers.source import get_stem, has_split_keyword, is_class_list
from cilcore.data.readers.tables.file_matching import MASK_WORDS, FileMatcher, select_file
from cilcore.data.readers.tables.formats import Grid, normalize_text
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput

_LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "category", "target", "classid", "y", "finelabel", "imageclasslabels"),
    *("labelid", "labelname", "categoryid", "classes", "classindex", "classidx"),
)
_SPLIT_HEADERS = ("split", "splits", "set", "subset", "partition")
_NAME_WORDS = {"id", "image", "img", "file", "filename", "name", "path"}
_NO_LABEL_WORDS = {
    *("text", "caption", "captions", "prompt", "description", "sentence", "url", "license", "hash"),
    *("bbox", "box", "roi", "width", "height"),
}
_FLAGS = {"1": True, "true": True, "yes": True, "1.0": True, "0": False, "false": False, "no": False, "0.0": False}
_UNLABELED = {"", "-1"}
_SAMPLE_ROW_COUNT = 20
LABEL_SEPARATOR = "\x1f"


@dataclass
class ImageTable:
    name: str
    grid: Grid
    header: list[str]
    """Column names. An unnamed column has an empty string."""
    image_column: int
    prefix_depth: int
    """Number of leading directories to strip from each path, which are specific to the machine that wrote it."""
    has_external_images: bool
    """Whether the images are outside the table's directory."""
    options: ReadOptions

    def get_cells(self, column: int) -> list[str]:
        return [_get_cell(cells, column) for _, cells in self.grid.rows]

    def iter_matching_files(self, matcher: FileMatcher) -> Iterator[list[str]]:
        """Yield the files that match each row."""
        return (matcher.find_files(self.name, cell, self.prefix_depth) for cell in self.get_cells(self.image_column))

    def has_ids(self) -> bool:
        return self.image_column > 0 and len(set(self.get_cells(0))) == len(self.grid.rows)

    def join_column(self, name: str, grid: Grid) -> bool:
        """Join the two-column `grid` on the ids in the first column, as in CUB. Return whether all ids matched."""
        values = {cells[0]: cells[1] for _, cells in grid.rows if len(cells) == 2}
        if not all(cells[0] in values and len(cells) == len(self.header) for _, cells in self.grid.rows):
            return False
        self.grid.rows = [(line, [*cells, values[cells[0]]]) for line, cells in self.grid.rows]
        self.header = [*self.header, get_stem(name)]
        return True

    @cached_property
    def split_column(self) -> int | None:
        for column in self._list_non_image_columns():
            if self._infer_flag_split(column) or _normalize_header(self.header[column]) in _SPLIT_HEADERS:
                return column
        if not any(self.header) and len(self.header) == 2 and has_split_keyword(self.name):
            is_single_split_list = self._infer_table_split() and "partition" not in self.name  # as train_split.txt is
            return None if is_single_split_list else self._list_non_image_columns()[0]
        # Fall back to a column that contains only split names, and more than one.
        for column in self._list_non_image_columns():
            values = set(self.get_cells(column))
            if 1 < len(values) < 9 and all(self.options.infer_split(v) and len(split_words(v)) < 3 for v in values):
                return column
        return None

    def _find_column(self, name_or_number: str) -> int | None:
        key = _normalize_header(name_or_number)
        matches = (c for c, name in enumerate(self.header) if key in (_normalize_header(name), str(c + 1)))
        return next((c for c in matches if c != self.image_column and self._has_labels(c)), None)

    @cached_property
    def domain_column(self) -> int | None:
        return self._find_column(self.options.domain_column) if self.options.domain_column else None

    @cached_property
    def label_column(self) -> int | None:
        if self.options.label_column:
            return self._find_column(self.options.label_column)
        by_header = {_normalize_header(self.header[column]): column for column in reversed(self._label_candidates)}
        recognized_columns = [by_header[key] for key in _LABEL_HEADERS if key in by_header]
        candidates = list(filter(self._is_class_label, self._label_candidates)) or self._label_candidates
        if len(candidates) > 1 and all(re.fullmatch(r"\d?|key \d", self.header[column]) for column in candidates):
            candidates = [column for column in candidates if len(set(self.get_cells(column))) > 1]
            candidates = [c for c in candidates if not all(map(_is_number, self.get_cells(c)))] or candidates
        return recognized_columns[0] if recognized_columns else candidates[0] if len(candidates) == 1 else None

    def find_ambiguous_columns(self) -> list[int]:
        """Return the possible label columns, unless a header, the file name or an option determines the column."""
        if self.options.label_column or self.get_class_names():
            return []
        if (column := self.label_column) is None:
            if not any(self.header) and not self.has_split():  # A column of 0 and 1 may be the split.
                return [column for column in self._label_candidates if set(self.get_cells(column)) == {"0", "1"}]
            repeated = (c for c in self._label_candidates if 1 < len(set(self.get_cells(c))) <= len(self.grid.rows) / 2)
            return [column for column in repeated if not any(map(_is_number, self.get_cells(column)))]
        is_label_file = bool({"label", "labels"} & set(split_words(get_stem(self.name))))
        is_list = not any(self.header) and (self._infer_table_split() or is_label_file)
        is_determined = is_list or self.options.table or _normalize_header(self.header[column]) in _LABEL_HEADERS
        return [] if is_determined else [column]

    def get_class_names(self) -> dict[str, str]:
        return self._get_value_names(self.label_column)

    def _get_value_names(self, column: int | None) -> dict[str, str]:
        names = [] if column is None else self.grid.class_names.get(self.header[column], [])
        return {str(number): str(name) for number, name in enumerate(names)}

    @cached_property
    def _label_candidates(self) -> list[int]:
        """The columns that are not splits, ids, captions or measurements."""
        is_id = self.has_ids() and not self._infer_table_split()
        columns = self._list_non_image_columns()[is_id and _normalize_header(self.header[0]) not in _LABEL_HEADERS :]
        columns = [c for c in columns if c not in (self.split_column, self.domain_column) and self._has_labels(c)]
        columns = [c for c in columns if _NO_LABEL_WORDS.isdisjoint(split_words(self.header[c]))]
        return [c for c in columns if self._infer_table_split() or not _is_caption_column(self.get_cells(c))]

    def has_split(self) -> bool:
        return self.split_column is not None or self._infer_table_split() is not None

    def iter_rows(self, matcher: FileMatcher, default_split: SplitName | None = None) -> Iterator[Row]:
        label_column = self.label_column
        split_column = self.split_column
        domain_names = self._get_value_names(self.domain_column)
        table_split = default_split or self._infer_table_split()
        splits = {} if split_column is None else self._map_split_values(split_column)
        is_class_label = label_column is not None and self._is_class_label(label_column)
        missing = []
        for line, cells in self.grid.rows:
            location = f"{self.name}, {'row' if self.grid.header else 'line'} {line}"
            if len(cells) > len(self.header):
                raise InvalidInput(location, "has more cells than the first row")
            if is_class_label and _get_cell(cells, label_column or 0) in _UNLABELED:
                continue
            raw_path = self._require_cell(location, cells, self.image_column)
            label_cell = None if label_column is None else self._require_cell(location, cells, label_column)
            split = table_split
            if split_column is not None:
                cell = self._require_cell(location, cells, split_column)
                split = splits.get(cell) or self.options.require_split(cell, location)
            if not (matches := matcher.find_files(self.name, raw_path, self.prefix_depth)):
                missing.append(f"{raw_path} (line {line})")
                continue
            domain = "" if self.domain_column is None else _get_cell(cells, self.domain_column)
            domain = domain_names.get(domain) or normalize_text(domain, location)
            for label in label_cell.split(LABEL_SEPARATOR) if label_cell else [None]:
                row = Row(raw_path, label, split, domain or None, location)
                yield row._replace(image=select_file(self.name, matches, row, self.options))
        if missing:
            message = f"not found among the dataset's files: {format_truncated_list(missing)}"
            raise InvalidInput(self.name, f"{message}; add them, or exclude the table with --skip")

    def build_no_labels_error(self) -> InvalidInput:
        columns = format_truncated_list((name or number for number, name in enumerate(self.header, 1)), 12)
        return InvalidInput(self.name, f"no column of labels among {columns}; name one with --label-column")

    def _infer_table_split(self) -> SplitName | None:
        """Return the split in the table's file name or, if `has_external_images`, in its directory name."""
        directory = posixpath.basename(posixpath.dirname(self.name)) if self.has_external_images else ""
        return self.options.infer_split(get_stem(self.name)) or self.options.infer_split(directory)

    def _map_split_values(self, column: int) -> dict[str, SplitName | None]:
        if flag_split := self._infer_flag_split(column):
            other_split: SplitName = "test" if flag_split == "train" else "train"
            splits_by_flag: dict[bool | None, SplitName] = {True: flag_split, False: other_split}
            return {cell: splits_by_flag.get(_FLAGS.get(cell.lower())) for cell in set(self.get_cells(column))}
        return {cell: self.options.infer_split(cell) for cell in set(self.get_cells(column))}

    def _infer_flag_split(self, column: int) -> SplitName | None:
        """Return the split that a true value denotes, in a boolean column such as `is_train` or `train_test_split`."""
        header = self.header[column] or ("train_test" in get_stem(self.name)) * "train"
        split = next(filter(None, map(self.options.infer_split, split_words(header))), None)
        flags = sum(cell.lower() in _FLAGS for cell in self.get_cells(column)) if split else 0
        return split if 2 * flags > len(self.grid.rows) or split_words(header)[:1] == ["is"] else None

    def _has_labels(self, column: int) -> bool:
        """Return whether `column` has labels. Hugging Face fills the labels of an unlabeled test split with -1."""
        return self._is_class_label(column) or not set(self.get_cells(column)) <= _UNLABELED

    def _is_class_label(self, column: int) -> bool:
        """Return whether `column` is a Hugging Face ClassLabel, where -1 and null mean unlabeled and not a class."""
        return self.header[column] in self.grid.class_names

    def _list_non_image_columns(self) -> list[int]:
        return [column for column in range(len(self.header)) if column != self.image_column]

    def _require_cell(self, location: str, cells: list[str], column: int) -> str:
        if not (cell := _get_cell(cells, column)):
            raise InvalidInput(location, f"column {self.header[column] or column + 1} is empty")
        return normalize_text(cell, location)


def find_table(name: str, grids: Iterable[Grid], matcher: FileMatcher, options: ReadOptions) -> ImageTable | None:
    """Select the grid and the column that match the most images. Return None if no column references images."""
    best = None
    best_score = (0, 0, 0, 0)
    for grid in grids:
        sample = grid.rows[:: max(1, len(grid.rows) // _SAMPLE_ROW_COUNT)]
        for column in range(min(100, max((len(cells) for _, cells in sample), default=0))):
            raw_paths = [cell for _, cells in sample if (cell := _get_cell(cells, column))]
            if not _can_contain_numeric_names(name, grid, column, options):
                raw_paths = [cell for cell in raw_paths if not _is_number(cell)]
            count, prefix_depth = matcher.count_matches(name, raw_paths)
            suffix_count = sum(map(is_image, raw_paths))
            # A word may match a file's name by chance, as a class `cat` does `cat.jpg`.
            if not suffix_count and (2 * count < len(sample) or 2 * len(set(raw_paths)) <= len(raw_paths)):
                continue
            title = _get_cell(grid.header or grid.rows[0][1], column)
            if options.image_column not in (None, title, str(column + 1)):
                continue
            is_mask = not MASK_WORDS.isdisjoint(split_words(title))
            if (count or suffix_count) and (score := (count, -prefix_depth, suffix_count, not is_mask)) > best_score:
                best = (grid, column, prefix_depth)
                best_score = score
    return best and _build_image_table(name, *best, matcher, options)


def _build_image_table(
    name: str, grid: Grid, column: int, prefix_depth: int, names: FileMatcher, options: ReadOptions
) -> ImageTable:
    """Separate the header from the body. The header is the row above the first image, and may follow a title."""
    raw_paths = [_get_cell(cells, column) for _, cells in grid.rows]
    first = next(i for i, cell in enumerate(raw_paths) if is_image(cell) or names.find_files(name, cell, prefix_depth))
    first_files = names.find_files(name, raw_paths[first], prefix_depth)
    has_external_images = not any(file.startswith(posixpath.dirname(name)) for file in first_files)
    if header := grid.header:
        # A JSON file may also contain records that are not images.
        body = [row for row in grid.rows if row[1][column] or not name.endswith(".json")]
    else:
        width = len(grid.rows[first][1])
        while first and len(grid.rows[first - 1][1]) == width and re.search(r"/|[1-9]", raw_paths[first - 1]):
            first -= 1  # This row names a file that is missing.
        if first > 1 and not set(map(_normalize_header, grid.rows[first - 2][1][1:])).isdisjoint(_LABEL_HEADERS):
            first -= 1  # A row of units follows the header. It is later rejected as a missing file.
        previous_row = grid.rows[first - 1][1] if first else []
        header = previous_row if len(previous_row) > max(1, column) else [""] * width
        body = [row for row in grid.rows[first:] if row[1] != header]
    # Convert one-hot class columns to one label column.
    flags = [c for c, cell in enumerate(header) if cell and all(_get_cell(cells, c) in _FLAGS for _, cells in body)]
    active_classes = [[header[c] for c in flags if _FLAGS[cells[c]]] for _, cells in body]
    if len(flags) > 1 and flags == [*range(column + 1, len(header))] and all(len(n) == 1 for n in active_classes):
        body = [(line, [cells[column], *label]) for (line, cells), label in zip(body, active_classes, strict=True)]
        header = [header[column], "class"]
        column = 0
    return ImageTable(name, replace(grid, rows=body), header, column, prefix_depth, has_external_images, options)


def _can_contain_numeric_names(name: str, grid: Grid, column: int, options: ReadOptions) -> bool:
    """Return whether the header or file name marks `column` as image names. Any counter would match 1.png, 2.png."""
    first_cell = _get_cell(grid.header or grid.rows[0][1], column)
    if _is_number(first_cell):
        return column == 0 and bool(options.infer_split(get_stem(name)) or options.table)
    return bool(_NAME_WORDS & set(split_words(first_cell))) and not is_class_list(name)


def _is_caption_column(cells: list[str]) -> bool:
    return 10 < len(cells) == len({cell for cell in cells if " " in cell})


def _get_cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9.]+", cell))
