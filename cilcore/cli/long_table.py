"""Tables that may have thousands of rows."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console

from cilcore.cli.output import print_table
from cilcore.stats.formatting import escape_unprintable

MAX_WRAPPED_ROWS = 200  # rich takes a millisecond to lay out each row.


def print_long_table(
    console: Console, text_columns: Sequence[str], numeric_columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Call `print_table`, or print one unwrapped line per row if there are more than `MAX_WRAPPED_ROWS`."""
    body = list(rows)
    if len(body) <= MAX_WRAPPED_ROWS:
        return print_table(console, text_columns, numeric_columns, body)
    columns = zip([*text_columns, *numeric_columns], *body, strict=True)
    padded = [_pad_column(column, console.encoding, index < len(text_columns)) for index, column in enumerate(columns)]
    console.file.writelines(f" {'  '.join(line)}\n" for line in zip(*padded, strict=True))
    return None


def _pad_column(column: Sequence[object], encoding: str, is_left_aligned: bool) -> list[str]:
    cells = list(map(str, column))
    texts = {
        cell: escape_unprintable(cell).encode(encoding, "backslashreplace").decode(encoding) for cell in set(cells)
    }
    width = max(map(cell_len, texts.values()))
    for cell, text in texts.items():
        space = " " * (width - cell_len(text))
        texts[cell] = text + space if is_left_aligned else space + text
    return [texts[cell] for cell in cells]
