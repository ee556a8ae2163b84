"""Parses each supported table format into rows of strings."""

import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from cilcore.data import limits
from cilcore.data.parallel import open_worker
from cilcore.data.readers.encoded_images import is_image
from cilcore.data.readers.tables.matlab import convert_matlab_to_json
from cilcore.data.readers.tree import FileTree, reject_corruption
from cilcore.delimited import Record, detect_delimiter, iter_records
from cilcore.errors import InvalidInput

YAML_SUFFIXES = (".yaml", ".yml")
TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", *YAML_SUFFIXES)
ARROW_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".mat", *ARROW_SUFFIXES)
MIN_IMAGE_COUNT = 4  # Two classes with one image per split. Fewer images are assumed to be documentation.
_NOT_BLANK = re.compile(r"\S")


@dataclass
class Grid:
    """One candidate parse of a file. `header` is None unless the format defines one."""

    rows: list[Record]
    header: list[str] | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """Class names for the integer labels of a column, by column name."""
    image_column: int | None = None
    """Index of the column of embedded images."""


def iter_text_grids(tree: FileTree, name: str) -> Iterator[Grid]:
    """Yield the candidate parses. A space-delimited list has several, because its paths may contain spaces."""
    text = tree.read(name).decode("utf-8-sig", errors="replace")
    if name.lower().endswith((".json", ".jsonl")):
        yield from _iter_json_grids(name, text)
        return
    if name.lower().endswith(YAML_SUFFIXES):
        if has_image_names(text):  # Any other YAML file is configuration.
            yield from _iter_json_grids(name, _convert_yaml_to_json(name, text))
        return
    is_csv = name.lower().endswith("sv")
    if is_csv and "\0" in text:
        raise InvalidInput(name, "is not UTF-8; save the file as CSV UTF-8, or exclude it with --skip")
    try:
        rows = list(iter_records(text, detect_delimiter(text, _score_delimiter, name), name))
    except InvalidInput:
        if is_csv:
            raise
        rows = []
    if is_csv or _score_delimiter(rows)[0] > 0.5:
        yield Grid(rows)
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()[:1] not in "#"]
    if len({len(line.split()) for _, line in lines}) == 1:
        yield Grid([(number, line.split()) for number, line in lines])
    for split_line in (str.rsplit, str.split):
        yield Grid([(number, split_line(line, None, 1)) for number, line in lines])
    yield Grid([(number, [line]) for number, line in lines])


def normalize_text(text: str, location: str) -> str:
    """Return `text` in NFC. Raise if it was decoded from bytes that are not UTF-8."""
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise InvalidInput(location, "is not UTF-8; save the file as CSV UTF-8, or exclude it with --skip")
    return unicodedata.normalize("NFC", text)


def has_image_names(text: str) -> bool:
    return sum(map(is_image, re.findall(r"\.\w+", text))) >= MIN_IMAGE_COUNT


@lru_cache(maxsize=4)  # The parser is slow, and each table is read several times.
def _convert_yaml_to_json(name: str, text: str) -> str:
    hint = "save it as a CSV of path, label and split, or exclude it with --skip"
    if len(text) > limits.MAX_YAML_BYTES:
        raise InvalidInput(name, f"is over the limit of {limits.MAX_YAML_BYTES // limits.MIB} MiB for YAML; {hint}")
    output = io.StringIO()
    with reject_corruption(name, f"cannot be read as YAML ({{}}); {hint}", YAMLError, TypeError):
        documents = list(YAML(typ="safe", pure=True).load_all(text))
        for chunk in json.JSONEncoder(default=str).iterencode(documents[0] if len(documents) == 1 else documents):
            if output.write(chunk) + output.tell() > limits.MIB + 10 * len(text):  # Aliases can expand exponentially.
                raise ValueError("its aliases expand to more than 10 times its size")
        return output.getvalue()


def _score_delimiter(rows: list[Record]) -> tuple[float, int, int]:
    """Return the fraction of rows with several cells, the count of the most common width, and the maximum width."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return widths.total() / max(1, len(rows)), max(widths.values(), default=0), max(widths, default=0)


def _iter_json_grids(name: str, text: str) -> Iterator[Grid]:
    try:
        documents = list(_iter_json_documents(text))
        is_single = len(documents) == 1
        json_records = list(_iter_json_records(documents[0] if is_single else documents, {}, is_single))
    except (ValueError, RecursionError) as error:
        if sum(map(is_image, text.split('"'))) > 1:  # Ignoring it would silently use directory labels.
            raise InvalidInput(name, f"is not valid JSON ({error}); repair it, or exclude it with --skip") from None
        return
    header = list(dict.fromkeys(key for record in json_records for key in record))[:100]
    rows = [(row, [format_cell(record.get(key)) for key in header]) for row, record in enumerate(json_records, 1)]
    yield Grid(rows, header)


def _iter_json_documents(text: str) -> Iterator[Any]:
    """Yield concatenated JSON documents. Hugging Face and pandas also write JSON Lines to .json files."""
    decoder = json.JSONDecoder()
    end = 0
    while start := _NOT_BLANK.search(text, end):
        document, end = decoder.raw_decode(text, start.start())
        yield document


def _iter_json_records(value: Any, keys: dict[str, str], is_root: bool = False) -> Iterator[dict[str, Any]]:
    """Flatten `value` to records. Enclosing keys become cells, as in {"train": [...]} or {"heron": [...]}."""
    if isinstance(value, list) and value and not any(map(_is_container, value)):
        is_row = len({type(item) for item in value}) > 1
        yield from (keys | dict(zip("123456789", row, strict=False)) for row in ([value] if is_row else zip(value)))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_json_records(item, keys)
    elif not isinstance(value, dict):
        yield keys | {"value": value}
    elif is_root and any(map(_is_image_list, value.values())) and not all(map(_is_container, value.values())):
        # Scalars beside lists of images, such as a version, describe the whole file.
        yield from _iter_json_records({key: item for key, item in value.items() if _is_container(item)}, keys)
    elif _has_parallel_lists(value):
        yield from (keys | dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True))
    elif len(value) <= 100 and not all(map(_is_container, value.values())) and _is_record(value):
        yield keys | value
    else:
        for key, item in value.items():
            yield from _iter_json_records(item, keys | {f"key {len(keys) + 1}": key})


def _has_parallel_lists(value: dict[str, Any]) -> bool:
    """Return whether the values are the columns of a table, as in {"data": [paths], "targets": [labels]}."""
    columns = list(value.values())
    if len(columns) < 2 or not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return False
    return sum(map(_is_image_list, columns)) == 1


def _is_image_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(is_image(format_cell(cell)) for cell in value)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | dict)


def _is_record(value: dict[str, Any]) -> bool:
    """Return whether the keys of `value` are column names and not file names."""
    return not any(re.search(r"\.\w{3,4}$", key) for key in value) and "annotations" not in value


def format_cell(cell: Any) -> str:
    return "" if cell is None or isinstance(cell, bytes | list | dict) else str(cell)


def iter_matlab_grids(tree: FileTree, names: list[str], temporary_directory: Path) -> Iterator[tuple[str, list[Grid]]]:
    with open_worker() as run_task:
        for name in names:
            copy = tree.copy_file(name, temporary_directory / "table.mat")
            with reject_corruption(name, "is corrupt or a .mat file of version 7.3; exclude it with --skip", Exception):
                text = run_task(partial(convert_matlab_to_json, copy))
            yield name, list(_iter_json_grids(name, text))
