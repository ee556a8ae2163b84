"""Tolerant parsing of CSV and Markdown text into a header, rows, labels and numbers."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cilcore.delimited import Record, detect_delimiter, iter_records, read_leading_records
from cilcore.errors import InvalidInput

_DECORATION = re.compile(r"[-:]*|```\w*")  # Empty cells, Markdown rules and code fences.
_FORMULA = r"'*\s*[=+\-@\t\r]"
_INTEGER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0*)?")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[+-]?[0-9]{1,3})?(?: ?%)?")
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_MEAN_WITH_SPREAD = re.compile(r".*[0-9] ?%? ?(?:±|\+/?-|\\pm|\$\\pm\$|_?\{?\\pm|\() ?[0-9.].*")
_MISSING_VALUES = {"", "-", "n/a", "na", "null", "none"}


@dataclass(frozen=True)
class TableRow:
    line: int
    cells: list[str]


@dataclass(frozen=True)
class ResultTable:
    header: list[str]
    rows: list[TableRow]
    delimiter: str


def read_cells(text: str, is_column_name: Callable[[str], bool]) -> ResultTable | None:
    """Parse `text`, or return None if it has no header.

    The header and delimiter are the leading row and delimiter for which most cells satisfy `is_column_name`.
    """

    def score_header(cells: list[str]) -> tuple[int, int]:
        return sum(map(is_column_name, cells)) * (len(cells) > 1), len(cells)

    def select_header(early: list[Record]) -> Record:
        return max(early, key=lambda record: score_header(record[1]), default=(0, []))

    delimiter = detect_delimiter(text, lambda leading_records: score_header(select_header(leading_records)[1]))
    line, cells = select_header(read_leading_records(text, delimiter))
    if not score_header(cells)[0]:
        return None
    header, *body = (row for row in _iter_rows(text, delimiter) if row.line >= line)
    rows = [_pad_row(row, len(header.cells)) for row in body if row.cells != header.cells]
    return ResultTable(header.cells, rows, delimiter)


def sanitize_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula. `restore_formula` removes it."""
    return "'" + text if re.match(_FORMULA, text) else text


def restore_formula(text: str) -> str:
    return re.sub(f"^'(?={_FORMULA})", "", text)


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def normalize_column_name(name: str) -> str:
    """Convert `name` to snake case: `Class Order` becomes `class_order`, and `Accuracy (%)` becomes `accuracy`."""
    return re.sub(r"[\W_]+", "_", normalize_text(name)).strip("_")


def parse_label(cell: str) -> int | str:
    match = _INTEGER.fullmatch(normalize_text(cell))
    return int(match[1]) if match else cell


def is_text(cell: str) -> bool:
    return normalize_text(cell) not in _MISSING_VALUES and not any(character.isdigit() for character in cell[:3])


def parse_numbers(cells: Sequence[tuple[int, str]], delimiter: str) -> list[float | None]:
    """Parse (line number, cell) pairs. All cells must use the same decimal mark, and all or none a percent sign."""
    texts = [(line, normalize_text(cell).replace("\N{MINUS SIGN}", "-")) for line, cell in cells]
    present_cells = [(line, text) for line, text in texts if text not in _MISSING_VALUES]
    for (line, text), (_, cell) in zip(texts, cells, strict=True):
        if _MEAN_WITH_SPREAD.fullmatch(text):
            message = "is a mean with its spread, but the tests need each run's value; give a row for each run"
            raise InvalidInput(f"line {line}", f"{cell!r} {message}")
        if text not in _MISSING_VALUES and not _NUMBER.fullmatch(text):
            raise InvalidInput(f"line {line}", f"{cell!r} is not a finite number; leave it empty for a missing run")
    _validate_number_format(present_cells, delimiter)
    return [None if text in _MISSING_VALUES else _parse_number(text) for _, text in texts]


def _parse_number(text: str) -> float:
    return float(text.rstrip(" %").replace(",", ".")) / (100 if text.endswith("%") else 1)


def _validate_number_format(present_cells: Sequence[tuple[int, str]], delimiter: str) -> None:
    commas = [cell for cell in present_cells if "," in cell[1]]
    _validate_single_style(
        commas, [cell for cell in present_cells if "." in cell[1]], "use one decimal mark throughout"
    )
    percents = [cell for cell in present_cells if "%" in cell[1]]
    _validate_single_style(
        percents, [cell for cell in present_cells if "%" not in cell[1]], "give every value a percent sign, or none"
    )
    if commas and delimiter != ";" and all(_AMBIGUOUS_THOUSANDS.fullmatch(text) for _, text in commas):
        line, text = commas[0]
        raise InvalidInput(f"line {line}", f"the comma in {text!r} may mark decimals or thousands; use a decimal point")


def _validate_single_style(
    first_style: Sequence[tuple[int, str]], second_style: Sequence[tuple[int, str]], hint: str
) -> None:
    if first_style and second_style:
        (line, text), (other_line, other_text) = (cells[0] for cells in sorted([first_style, second_style], key=len))
        raise InvalidInput(
            f"line {line}", f"{text!r} differs in format from {other_text!r} on line {other_line}; {hint}"
        )


def _iter_rows(text: str, delimiter: str) -> Iterator[TableRow]:
    for line, raw in iter_records(text, delimiter):
        cells = [restore_formula(unicodedata.normalize("NFC", cell)) for cell in raw]
        if delimiter == "|":
            cells = [re.sub(r"^(\*{1,2}|__|`)([^`]+?)\1$", r"\2", cell) for cell in cells]  # Strip Markdown emphasis.
        if not all(_DECORATION.fullmatch(cell) for cell in cells):
            yield TableRow(line, cells)


def _pad_row(row: TableRow, width: int) -> TableRow:
    if len(row.cells) > width:
        message = f"has {len(row.cells)} cells but the header has {width}; put quotes around a cell with a comma in it"
        raise InvalidInput(f"line {row.line}", message)
    return TableRow(row.line, row.cells + [""] * (width - len(row.cells)))
