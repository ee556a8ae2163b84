"""The results table, with a row for each method and a group of columns for each condition, and its Markdown format."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cilcore.export.paper.names import Name, PaperNames
from cilcore.stats.formatting import (
    COST_COLUMNS,
    MISSING,
    describe_mean_and_sd,
    escape_unprintable,
    get_metric_heading,
)
from cilcore.stats.inference.pairs import get_pairs_by_other_arm
from cilcore.stats.responses import Paired, Rank

DEFAULT_METRICS = ("average_incremental_accuracy", "final_accuracy")
NOT_RUN = "\N{EN DASH}"
_HEADINGS = dict(zip(DEFAULT_METRICS, ("Avg.", "Last"), strict=True))
_CAPTION_SUBJECTS: dict[tuple[str, ...], str] = {
    DEFAULT_METRICS: "average incremental (Avg.) and last accuracy",
    DEFAULT_METRICS[:1]: "average incremental accuracy",
    DEFAULT_METRICS[1:]: "last accuracy",
    (*DEFAULT_METRICS, "forgetting"): "average incremental (Avg.) and last accuracy, and forgetting",
}
_COMPARABLE_COSTS = ("trainable_parameters", "total_bytes", "inference_flops")


@dataclass(frozen=True)
class Cell:
    text: str
    sd: str = ""
    n: int | None = None  # Set only if it differs from the caption's.
    rank: int | None = None  # 1 for the best printed mean of the column, and 2 for the second best.
    is_significant: bool = False


@dataclass(frozen=True)
class TableColumn:
    heading: str
    cells: dict[str, Cell]  # By row. A condition may lack a row.


@dataclass(frozen=True)
class ColumnGroup:
    heading: str
    columns: list[TableColumn]


@dataclass(frozen=True)
class PaperTable:
    row_heading: str
    rows: dict[str, Name]
    bounds: list[str]  # The last items of `rows`.
    groups: list[ColumnGroup]
    caption: str


def get_row_name(names: PaperNames, row: str, condition: str | None, across: str | None) -> Name:
    """Return the name of a row of a test. If `across` is set, the rows are that method's conditions."""
    if across is None:
        return names.rows[row]
    is_bound = row.endswith(suffix := f" in {condition}") and row.removesuffix(suffix) in names.rows
    prefix = f"{names.rows[row.removesuffix(suffix)].text}, " if is_bound else ""
    return Name(prefix + names.conditions[condition].text)


def build_paper_table(tests: Sequence[Paired], names: PaperNames) -> PaperTable:
    """Build the table from `tests`, which has one paired test for each metric, all over the same arms."""
    first = tests[0]
    arms = sorted([*first.ranking, *first.bounds], key=lambda arm: (arm.bound, arm.colour))
    rows = {arm.row: get_row_name(names, arm.row, arm.condition, first.across) for arm in arms}
    counts = Counter(arm.n for test in tests for arm in (*test.ranking, *test.bounds) if arm.n)
    modal_n = max(counts, key=lambda n: (counts[n], n), default=0)
    groups = [
        ColumnGroup(
            (names.rows[first.across] if first.across else names.conditions[verdict.condition]).text,
            [_build_column(test, verdict.condition, modal_n) for test in tests],
        )
        for verdict in first.conditions
    ]
    if len(groups) == 1 and (cost_columns := _build_cost_columns(arms)):
        groups.append(ColumnGroup("Cost", cost_columns))
    bounds = list(dict.fromkeys(arm.row for arm in arms if arm.bound))
    caption = _build_caption(tests, rows, groups, modal_n)
    return PaperTable("Setting" if first.across else "Method", rows, bounds, groups, caption)


def _build_column(test: Paired, condition: str | None, modal_n: int) -> TableColumn:
    arms = [arm for arm in (*test.ranking, *test.bounds) if test.across or arm.condition == condition]
    sign = 1 if test.lower_is_better else -1
    scores = {arm.name: sign * arm.mean for arm in arms if arm.mean is not None and not arm.bound}
    printed = {name: float(_format_percentage(score)) for name, score in scores.items()}
    ranks = dict(zip(sorted(set(printed.values())), (1, 2), strict=False)) if len(scores) > 1 else {}
    if test.reference is None:
        control = min(scores, key=scores.__getitem__, default="")
    else:
        control = next((arm.name for arm in arms if arm.row == test.reference), "")
    pairs = get_pairs_by_other_arm([pair for pair in test.pairs if pair.condition == condition], control)
    cells = {
        arm.row: Cell(MISSING)
        if arm.mean is None
        else Cell(
            _format_percentage(arm.mean),
            sd="" if arm.sd is None else _format_percentage(arm.sd),
            n=None if arm.n == modal_n else arm.n,
            rank=None if arm.bound else ranks.get(printed[arm.name]),
            is_significant=arm.name in pairs and pairs[arm.name].reject,
        )
        for arm in arms
    }
    heading = _HEADINGS.get(test.metric) or get_metric_heading(test.metric).capitalize()
    return TableColumn(heading + " ↓" * test.lower_is_better, cells)


def _format_percentage(value: float) -> str:
    return f"{100 * value:z.2f}"


def _build_cost_columns(arms: Sequence[Rank]) -> list[TableColumn]:
    """Return the comparable costs or, for results of a release that lacked them, the other costs."""
    recorded = [cost for cost in COST_COLUMNS if any(getattr(arm, cost) is not None for arm in arms)]
    columns = []
    for cost in [cost for cost in recorded if cost in _COMPARABLE_COSTS] or recorded:
        heading, format_cost = COST_COLUMNS[cost]
        cells = {arm.row: Cell(format_cost(getattr(arm, cost))) for arm in arms}
        columns.append(TableColumn(heading[0].upper() + heading[1:], cells))
    return columns


def _build_caption(tests: Sequence[Paired], rows: dict[str, Name], groups: Sequence[ColumnGroup], n: int) -> str:
    """Return a caption that explains only the notation that occurs. With all of it, it has 50 words."""
    first = tests[0]
    cells = [column.cells.get(row) for group in groups for column in group.columns for row in rows]
    subject = "provisional " * first.provisional + _CAPTION_SUBJECTS.get(
        tuple(test.metric for test in tests), "results"
    )
    sample = describe_mean_and_sd(n, first.unit).replace("Mean", "mean").replace("Results over", "from")
    sentences = [
        f"{subject[0].upper()}{subject[1:]} (%){' on validation images' * (first.evaluate_on == 'validation')}"
        + (f", {sample}" if n else "")
        + (" (other counts in parentheses)." if any(cell and cell.n for cell in cells) else ".")
    ]
    if ranks := {cell.rank for cell in cells if cell and cell.rank}:
        sentences.append("Bold: best; underlined: second." if 2 in ranks else "Bold: best.")
    if any(pair.p_adj is not None for test in tests for pair in test.pairs):
        control = "the best" if first.reference is None else rows.get(first.reference, Name(first.reference)).text
        control = control if len(control.split()) <= 2 and len(control) <= 20 else "the reference"
        test_name = f"{'anytime-valid ' * first.anytime_valid}paired t-tests, Bonferroni-corrected"
        test_name += f", \N{GREEK SMALL LETTER ALPHA}={first.alpha:g}"
        has_mark = any(cell and cell.is_significant for cell in cells)
        sentences.append(f"{'†:' if has_mark else 'None is'} significantly different from {control} ({test_name}).")
    elif any(test.pairs for test in tests):
        sentences.append("Differences are not tested.")
    if first.bounds:
        sentences.append("Italics: unranked bounds.")
    if Cell(MISSING) in cells:
        sentences.append(f"{MISSING}: no result.")
    if None in cells:
        sentences.append("Dash: not run.")
    return " ".join(sentences)


def format_markdown_table(table: PaperTable, tests: Sequence[Paired]) -> str:
    """Return `table` and its caption, followed by the verdict of the first test and the caveats of all `tests`."""
    columns = [(group.heading, column) for group in table.groups for column in group.columns]
    if len(tests[0].conditions) == 1:
        header = [f"{table.row_heading} ({table.groups[0].heading})", *(column.heading for _, column in columns)]
    else:
        header = [table.row_heading, *(f"{group}: {column.heading}" for group, column in columns)]
    lines = [list(map(_escape_markdown, header)), [":--"] + ["--:"] * len(columns)]
    for row, name in table.rows.items():
        label = f"*{_escape_markdown(name.text)}*" if row in table.bounds else _escape_markdown(name.text)
        lines.append([label, *(_format_markdown_cell(column.cells.get(row)) for _, column in columns)])
    caveats = dict.fromkeys(caveat for test in tests for caveat in test.caveats)
    paragraphs = [table.caption, " ".join([f"{tests[0].headline}.", *tests[0].lines, *caveats])]
    rows = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([rows, *map(_escape_markdown, paragraphs)]) + "\n"


def _format_markdown_cell(cell: Cell | None) -> str:
    if cell is None:
        return NOT_RUN
    mean = {1: f"**{cell.text}**", 2: f"<ins>{cell.text}</ins>"}.get(cell.rank or 0, cell.text)
    return mean + (f" ± {cell.sd}" if cell.sd else "") + "†" * cell.is_significant + (f" ({cell.n})" if cell.n else "")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_unprintable(text))
