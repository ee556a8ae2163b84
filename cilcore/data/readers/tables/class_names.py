"""Reads class names from a file such as `classes.csv`."""

import re
from collections.abc import Collection

from cilcore.data.readers.manifest import parse_label
from cilcore.data.readers.source import Source, is_class_list
from cilcore.data.readers.tables.formats import TEXT_TABLE_SUFFIXES, YAML_SUFFIXES, iter_text_grids, normalize_text
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import Label

_LINE_SUFFIXES = (".txt", ".csv")
_HINT = "save it as a CSV of label and name, or exclude it with --skip"


def find_class_names(source: Source, labels: Collection[str], excluded_files: Collection[str] = ()) -> dict[str, str]:
    """Return the name of each of `labels`, or no names. Raise if class lists conflict, or if all are incomplete."""
    suffixes = set(TEXT_TABLE_SUFFIXES).difference(YAML_SUFFIXES)
    files = [name for name in source.list_files(*suffixes) if is_class_list(name) and name not in excluded_files]
    mappings = {name: names for name in files if (names := _read_class_list(source, name, labels)) is not None}
    mappings = mappings or {name: names for name in files if (names := _read_name_lines(source, name, labels))}
    complete = {name: names for name, names in mappings.items() if len(names) == len(labels)}
    if len({tuple(names.values()) for names in complete.values()}) > 1:
        raise InvalidInput(
            format_truncated_list(complete), "have different class names; exclude all but one with --skip"
        )
    for name in () if complete else mappings:
        missing_labels = format_truncated_list(sorted(set(labels) - mappings[name].keys()))
        raise InvalidInput(name, f"has no class name for label {missing_labels}; {_HINT}")
    return next(iter(complete.values()), {})


def _read_name_lines(source: Source, name: str, labels: Collection[str]) -> dict[str, str]:
    """Return the lines of a text file as the names of consecutive labels from 0 or 1, if it has one for each."""
    text = source.tree.read(name).decode("utf-8-sig", errors="replace") if name.lower().endswith(_LINE_SUFFIXES) else ""
    lines = [line.strip() for line in text.strip().splitlines()]
    numbers = [str(number) for number, _ in enumerate(lines, "0" not in labels)]
    if set(numbers) != set(labels) or not all(lines) or all(re.search(r"(^|\W)\d+$", line) for line in lines):
        return {}
    return {number: normalize_text(line, name) for number, line in zip(numbers, lines, strict=True)}


def _read_class_list(source: Source, name: str, labels: Collection[str]) -> dict[str, str] | None:
    """Return the names in the parse that has the most, or None if the file is not keyed by `labels`."""
    keys = {label: parse_label(label) for label in labels}
    key_set = set(keys.values())
    grids = [[(parse_label(row[0]), *row[1:]) for _, row in grid.rows] for grid in iter_text_grids(source.tree, name)]
    candidates = [[(r[0], str(r[1])) for r in rows if len(r) == 2 and r[0] in key_set and r[1]] for rows in grids]
    pairs = max(candidates, key=lambda rows: len(dict(rows)), default=[])
    names: dict[Label, str] = dict(pairs)
    if len(names) < len(key_set):
        lines = {row[0] for rows in grids[-1:] for row in rows if len(row) == 1}
        is_label_list = bool(lines) and (lines <= key_set or key_set <= lines)
        first_cells = {row[0] for rows in grids for row in rows}
        is_numeric = all(isinstance(key, int) for key in key_set)
        if is_label_list or not (names or (is_numeric and (first_cells & key_set or not first_cells))):
            return None
    # In JSON, a label may have a list such as [WordNet id, name], whose last item applies.
    for label, class_name in () if name.lower().endswith(".json") else pairs:
        if class_name != names[label]:
            raise InvalidInput(name, f"label {label} has two names, {class_name} and {names[label]}; {_HINT}")
    # WordNet lists synonyms after the name.
    names |= {key: names[key].partition(",")[0] for key in names if re.fullmatch(r"n\d+", str(key))}
    return {label: normalize_text(names[key], name) for label, key in keys.items() if key in names}
