"""CSV parsing, shared by result tables and image tables."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice

from cilcore.errors import InvalidInput

Record = tuple[int, list[str]]
"""The line number and the cells of one row."""

_DELIMITERS = ",;\t|"
_LEADING_ROW_COUNT = 50


def detect_delimiter(text: str, score_records: Callable[[list[Record]], tuple[float, ...]], source: str = "") -> str:
    """Return the delimiter that maximizes `score_records` on the leading rows of `text`."""
    return max(_DELIMITERS, key=lambda delimiter: score_records(read_leading_records(text, delimiter, source)))


def read_leading_records(text: str, delimiter: str, source: str = "") -> list[Record]:
    """Return the leading rows, which are searched for a header."""
    return list(islice(iter_records(text, delimiter, source), _LEADING_ROW_COUNT))


def iter_records(text: str, delimiter: str, source: str = "") -> Iterator[Record]:
    """Yield the non-blank rows without their trailing empty cells. `source` names the file in errors."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        location = f"{source}, line {reader.line_num}".removeprefix(", ")
        raise InvalidInput(location, f"not readable as CSV: {error}") from None
