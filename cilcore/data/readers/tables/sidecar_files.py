"""Finds the metadata files of a source, and reads their labels, splits and class names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations, filterfalse

from cilcore.data.options import find_unmatched_pattern, split_words
from cilcore.data.readers.directory_labels import get_parent_directory, match_labels_to_directories
from cilcore.data.readers.huggingface import read_arrow_grid
from cilcore.data.readers.manifest import Row
from cilcore.data.readers.source import DOCUMENTATION_PATTERN, TABLE_SELECTION_HINT, Source, get_stem, is_class_list
from cilcore.data.readers.tables import formats
from cilcore.data.readers.tables.columns import ImageTable, find_table
from cilcore.data.readers.tables.formats import Grid, iter_matlab_grids
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput

_PER_IMAGE_FILES_THRESHOLD = 100
_LABEL_FILE_WORDS = {"label", "labels", "annotation", "annotations", "targets", "groundtruth", "truth"}


class SidecarFiles:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._options = source.options
        names = self._list_tables()
        matlab_files = [name for name in names if name.lower().endswith(".mat")]
        self._grids = dict(iter_matlab_grids(source.tree, matlab_files, source.temporary_directory))
        self._grids |= {n: [read_arrow_grid(source, n)] for n in names if n.lower().endswith(formats.ARROW_SUFFIXES)}
        self._names = list(dict.fromkeys([*self._grids, *names]))
        selected_names = filter(source.is_selected, self._names)
        tables = [find_table(name, self._read_grids(name), source.matcher, source.options) for name in selected_names]
        self.joined_files = {name for table in tables if table for name in self._join_columns(table)}
        """Files that were joined to a table on its id column."""
        self.tables = [table for table in tables if table and table.name not in self.joined_files]
        self.used_files = self.joined_files | {table.name for table in self.tables}
        self.other_files = [name for name in self._names if name not in self.used_files]
        """Files that reference no images, but may list classes."""

    def _list_tables(self) -> list[str]:
        source = self._source
        names = [name for name in source.list_files(*formats.TABLE_SUFFIXES) if not DOCUMENTATION_PATTERN.search(name)]
        if unmatched_pattern := find_unmatched_pattern(self._options.table, names):
            tables = format_truncated_list(names) or "there are none"
            raise InvalidInput("table", f"{unmatched_pattern} matches none of the tables: {tables}")
        names = [name for name in names if source.is_selected(name) or is_class_list(name)]
        # In a long list, most files are per-image boxes or captions.
        return list(filterfalse(source.is_per_image_file, names)) if len(names) > _PER_IMAGE_FILES_THRESHOLD else names

    def _read_grids(self, name: str) -> Iterable[Grid]:
        return self._grids[name] if name in self._grids else formats.iter_text_grids(self._source.tree, name)

    def _join_columns(self, table: ImageTable) -> Iterator[str]:
        for name in self._names if table.has_ids() else ():
            is_sibling = name != table.name and get_parent_directory(name) == get_parent_directory(table.name)
            grids = self._read_grids(name) if is_sibling and not is_class_list(name) else ()
            if any(table.join_column(name, grid) for grid in grids):
                yield name

    def read_rows(self, images: Collection[str]) -> dict[str, list[Row]]:
        """Return the rows of each table that has labels or a split, or that the `table` option selects."""
        rows_by_table = {}
        directories = {directory.rpartition("/")[2] for directory in map(get_parent_directory, images)}
        has_classes = sum(bool(name) and not self._options.infer_split(name) for name in directories) > 1
        for table in self.tables:
            if has_classes:
                self._reject_conflicting_labels(table)
            has_columns = table.label_column is not None or table.domain_column is not None
            if has_columns or table.has_split() or self._options.table:
                rows_by_table[table.name] = list(table.iter_rows(self._source.matcher))
        if not self._options.table and self._is_redundant_with_directories(rows_by_table, images):
            return {}
        for table in self.tables if not rows_by_table else ():
            if len(table.header) == 1 and len(table.grid.rows) < len(images):
                raise _build_subset_error(table.name, "images")
        if (column := self._options.label_column) and all(table.label_column is None for table in self.tables):
            raise InvalidInput("label_column", f"no table of images has a column {column}")
        _reject_overlapping_lists(rows_by_table)
        return rows_by_table

    def _is_redundant_with_directories(self, rows_by_table: dict[str, list[Row]], images: Collection[str]) -> bool:
        """Return whether YAML tables only repeat the directory layout. The hash then uses the directory names."""
        if not rows_by_table or not all(name.lower().endswith(formats.YAML_SUFFIXES) for name in rows_by_table):
            return False
        rows = [row for rows in rows_by_table.values() for row in rows]
        labels = {row.image: str(row.label) for row in rows if row.label is not None}
        has_same_splits = all(
            row.split in (None, *map(self._options.infer_split, row.image.split("/")[:-1])) for row in rows
        )
        return has_same_splits and labels.keys() == set(images) and bool(match_labels_to_directories(labels))

    def _reject_conflicting_labels(self, table: ImageTable) -> None:
        """Raise if `table` has ambiguous label columns and none matches the directories, which may only be shards."""
        if columns := table.find_ambiguous_columns():
            files = [m[0] if len(m) == 1 else None for m in table.iter_matching_files(self._source.matcher)]
            by_file = [{f: cell for f, cell in zip(files, table.get_cells(c), strict=True) if f} for c in columns]
            if not any(map(match_labels_to_directories, by_file)):
                names = format_truncated_list(table.header[c] or c + 1 for c in columns)
                hint = f"select a column with --label-column, or use directories with --skip '{table.name}'"
                raise InvalidInput(table.name, f"column {names} conflicts with the directories; {hint}")

    def select_classes(self, classes: set[str]) -> set[str]:
        """Restrict `classes` to the class lists that the `table` option selects, such as that of ImageNet-100."""
        selected_classes: set[str] = set()
        for name in filter(self._source.is_selected, self.other_files):
            columns = [grid for grid in self._read_grids(name) if all(len(cells) == 1 for _, cells in grid.rows)]
            lines = {cells[0] for grid in columns[-1:] for _, cells in grid.rows}
            if self._options.table and lines <= classes:
                selected_classes |= lines
            elif len(lines) > 1 and lines < classes:
                raise _build_subset_error(name, "classes")
        if self._options.table and not (selected_classes or self.tables):
            patterns = format_truncated_list(self._options.table)
            raise InvalidInput("table", f"{patterns} has no image paths or classes of this source")
        return selected_classes or classes

    def reject_unread_labels(self, class_count: int, image_count: int) -> None:
        """Raise if an unparsed file appears to contain per-image labels. Call before using directory labels."""
        names = self._source.filter_data_files(sorted(self._source.tree.files.keys() - self.used_files))
        names = [name for name in names if not _LABEL_FILE_WORDS.isdisjoint(split_words(get_stem(name)))]
        if len(names) > image_count / 2:  # Each file then annotates one image, as in Caltech 101.
            return
        for name in filterfalse(is_class_list, names):
            row_counts = [len(grid.rows) for grid in self._read_grids(name)] if name in self._names else [image_count]
            row_count = max(row_counts, default=0)
            # A shorter table lists the classes. One row can be its header.
            if row_count > max(class_count + 1, image_count / 2) or self._source.contains_image_names(name):
                message = "appears to contain labels, but no image's name could be read from it"
                raise InvalidInput(name, f"{message}; save it as a CSV of path and label, or exclude it with --skip")


def _build_subset_error(name: str, item_kind: str) -> InvalidInput:
    return InvalidInput(name, f"lists some of the {item_kind}; use only those with --table, or exclude it with --skip")


def _reject_overlapping_lists(rows_by_table: dict[str, list[Row]]) -> None:
    """Raise unless the lists of each split are equal or disjoint. Overlapping lists are alternative subsets."""
    by_split: dict[str | None, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, rows in rows_by_table.items():
        for row in rows:
            by_split[row.split][name].add(row.image)
    for lists in by_split.values():
        for (first_name, first_files), (second_name, second_files) in combinations(lists.items(), 2):
            if first_files != second_files and not first_files.isdisjoint(second_files):
                message = f"{first_name} and {second_name} list different sets of the same images"
                raise InvalidInput("dataset", f"{message}; {TABLE_SELECTION_HINT}")
