"""Lays out the results table in LaTeX, for the packages booktabs and graphicx.

Long names wrap, excess conditions continue below, and excess rows continue in another float. The widths are estimates,
so LaTeX also scales a table down if it exceeds the line.
"""

import math
from collections.abc import Sequence
from itertools import batched, groupby, zip_longest

from cilcore.export.formats import Columns
from cilcore.export.paper.table import NOT_RUN, Cell, ColumnGroup, PaperTable, TableColumn
from cilcore.export.paper.typesetting import (
    PROVIDE_CITEP,
    escape_latex,
    format_citation,
    measure_text,
    pack_bins,
    wrap_text,
)

# Lengths are in points. The line widths are those of `article`, which is as narrow as any conference template.
_TEXT_WIDTHS = {1: 345, 2: 469}
_COLUMN_WIDTH = 229
_MIN_SCALE = 0.9  # Reduces \footnotesize to about 7 pt.
_GAP = 6
_MAX_GAP = 20
_MAX_LABEL_WIDTH = 125
_HEADING_WIDTH = 48
_CITATION_WIDTH = 16
_MAX_GROUPS_PER_BLOCK = 8
_LINES_PER_FLOAT = 42

type Block = Sequence[ColumnGroup]
"""The groups of columns that share one header."""


def format_latex_table(table: PaperTable, label: str, columns: Columns) -> str:
    """Return the floats of `table`. With two `columns`, a table that exceeds one column spans both."""
    labels = {row: wrap_text(name.text, _MAX_LABEL_WIDTH) for row, name in table.rows.items()}
    label_width = max(
        max(map(measure_text, lines)) + _CITATION_WIDTH * len(table.rows[row].citation_keys)
        for row, lines in labels.items()
    )
    blocks = _partition_groups(table.groups, _TEXT_WIDTHS[columns] / _MIN_SCALE - label_width)
    width = label_width + _measure_blocks(blocks)
    is_in_column = columns == 2 and width <= _COLUMN_WIDTH / _MIN_SCALE
    environment = "table*" if columns == 2 and not is_in_column else "table"
    column_count = max(sum(len(group.columns) for group in block) for block in blocks)
    unused_width = max(0, (_COLUMN_WIDTH if is_in_column else _TEXT_WIDTHS[columns]) - width)
    gap = min(_GAP + unused_width / (column_count + 1), _MAX_GAP)
    sections = []
    for block in blocks:
        header_height = 3 + max(len(_wrap_group_heading(group)) for group in block)
        for rows in pack_bins(((row, len(lines)) for row, lines in labels.items()), _LINES_PER_FLOAT - header_height):
            lines = _format_section(table, block, {row: labels[row] for row in rows})
            sections.append((lines, header_height + sum(len(labels[row]) for row in rows)))
    floats = []
    for index, float_sections in enumerate(pack_bins(sections, _LINES_PER_FLOAT)):
        caption = rf"Continuation of Table~\ref{{{label}}}." if index else escape_latex(table.caption)
        floats += [
            rf"\begin{{{environment}}}[tp]",
            r"\centering\frenchspacing" + PROVIDE_CITEP,
            rf"\caption{{{caption}}}",
            rf"\label{{{label}{f'-part{index + 1}' if index else ''}}}",
            rf"\medskip\footnotesize\renewcommand{{\arraystretch}}{{1.1}}\setlength{{\tabcolsep}}{{{gap / 2:.1f}pt}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{@{{}}l*{{{column_count}}}{{r@{{}}l}}}}",
            r"\toprule",
            "\n\\midrule[\\heavyrulewidth]\n".join(map("\n".join, float_sections)),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{environment}}}",
        ]
    return "\n".join([r"% Requires \usepackage{booktabs,graphicx} and the study's BibTeX file.", *floats, ""])


def _partition_groups(groups: Sequence[ColumnGroup], max_width: float) -> list[Block]:
    """Return the fewest blocks of equal size that fit `max_width`. A group that does not fit alone is split."""
    pieces = [
        ColumnGroup(group.heading, columns)
        for group in groups
        for columns in pack_bins(((column, _measure_column(column)) for column in group.columns), max_width)
    ]
    for size in range(min(len(pieces), _MAX_GROUPS_PER_BLOCK), 0, -1):
        balanced_size = math.ceil(len(pieces) / math.ceil(len(pieces) / size))
        blocks: list[Block] = list(batched(pieces, balanced_size, strict=False))
        if _measure_blocks(blocks) <= max_width:
            break
    return blocks


def _measure_blocks(blocks: Sequence[Block]) -> float:
    """Return the width of `blocks` in one tabular, where each column is as wide as in the block that needs most."""
    widths = ([_measure_column(column) for group in block for column in group.columns] for block in blocks)
    return sum(map(max, zip_longest(*widths, fillvalue=0.0)))


def _measure_column(column: TableColumn) -> float:
    cell_widths = (
        measure_text(cell.text) * (1.13 if cell.rank == 1 else 1)
        + (0.9 * measure_text(f"±{cell.sd}†") if cell.sd else 0)
        + (measure_text(f"({cell.n})") if cell.n else 0)
        for cell in column.cells.values()
    )
    return _GAP + max([*cell_widths, *map(measure_text, wrap_text(column.heading, _HEADING_WIDTH))])


def _wrap_group_heading(group: ColumnGroup) -> list[str]:
    return wrap_text(group.heading, sum(map(_measure_column, group.columns)) - _GAP)


def _format_section(table: PaperTable, block: Block, labels: dict[str, list[str]]) -> list[str]:
    """Return the lines of the header of `block` and of the rows in `labels`."""
    columns = [column for group in block for column in group.columns]
    group_cells = [""]
    rules = []
    stop = 1
    for group in block:
        heading = _stack_lines(_wrap_group_heading(group), "c")
        group_cells.append(rf"\multicolumn{{{2 * len(group.columns)}}}{{c}}{{{heading}}}")
        rules.append(rf"\cmidrule(lr){{{stop + 1}-{(stop := stop + 2 * len(group.columns))}}}")
    lines = [
        _join_cells(group_cells),
        " ".join(rules),
        _join_cells([table.row_heading, *map(_format_heading, columns)]),
    ]
    for is_bound, rows in groupby(labels, table.bounds.__contains__):
        lines.append(r"\midrule")
        for row in rows:
            name = _stack_lines(labels[row], "l", format_citation(table.rows[row].citation_keys))
            cells = [_format_cell(column.cells.get(row, Cell(NOT_RUN))) for column in columns]
            lines.append(_join_cells([rf"\textit{{{name}}}" if is_bound else name, *cells]))
    return lines


def _format_heading(column: TableColumn) -> str:
    heading = _stack_lines(wrap_text(column.heading, _HEADING_WIDTH), "c")
    return rf"\multicolumn{{2}}{{c}}{{{heading}}}" if any(cell.sd for cell in column.cells.values()) else f"{heading} &"


def _format_cell(cell: Cell) -> str:
    """Return two cells of the tabular: the mean, which is aligned right, and the rest, which is aligned left."""
    mean = escape_latex(cell.text).replace("-", "$-$")
    mean = {1: rf"\textbf{{{mean}}}", 2: rf"\underline{{{mean}}}"}.get(cell.rank or 0, mean)
    suffix = (rf"$\pm${cell.sd}" if cell.sd else "") + escape_latex("†" * cell.is_significant)
    suffix += rf"\,({cell.n})" if cell.n else ""
    return f"{mean} & " + (rf"{{\scriptsize{suffix}}}" if suffix else "")


def _stack_lines(lines: Sequence[str], alignment: str, suffix: str = "") -> str:
    text = r"\\".join(map(escape_latex, lines)) + suffix
    return text if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _join_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
