"""Output helpers for all commands. User-provided text is never interpreted as markup or as an escape sequence."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from cilcore.client.terminal import print_message, to_literal_text

COLUMN_GAP = 2
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def print_output(result: Any, as_json: bool, print_text: Callable[[Console, Any], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_text(Console(), result)


def print_table(
    console: Console, text_columns: Sequence[str], numeric_columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Print `text_columns`, which wrap between words, followed by `numeric_columns`, which are right-aligned.

    Columns that do not fit the console continue in another table, which repeats the first column.
    """
    body = [[cell if isinstance(cell, Text) else to_literal_text(console, cell) for cell in row] for row in rows]
    titles = [to_literal_text(console, title) for title in text_columns] + [Text(title) for title in numeric_columns]
    columns = list(zip(titles, *body, strict=True))
    widths = [max(cell_len(line) for cell in column for line in cell.plain.split("\n")) for column in columns]
    min_widths = [
        max((cell_len(word) for cell in column for word in cell.plain.split()), default=0)
        for column in columns[: len(text_columns)]
    ] + widths[len(text_columns) :]

    def get_spare_width(indices: Sequence[int]) -> int:
        return console.width - sum(min_widths[index] + COLUMN_GAP for index in indices)

    groups = [[0]]
    for index in range(1, len(columns)):
        if len(groups[-1]) > 1 and get_spare_width([*groups[-1], index]) < 0:
            groups.append([0])
        groups[-1].append(index)
    for indices in groups:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        spare_width = max(get_spare_width(indices), 0)
        for index in indices:
            added_width = min(widths[index] - min_widths[index], spare_width)
            spare_width -= added_width
            justify: JustifyMethod = "left" if index < len(text_columns) else "right"
            table.add_column(titles[index], justify=justify, width=min_widths[index] + added_width)
        for row in body:
            table.add_row(*(row[index] for index in indices))
        options = console.options.update(width=console.width - min(get_spare_width(indices), 0))
        console.print(Segments(console.render(table, options)), crop=False)


def print_heading(console: Console, text: str) -> None:
    print_message(console, text, "bold")
