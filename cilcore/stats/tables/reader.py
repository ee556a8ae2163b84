"""Parsing of a result table in long format (one row per run) or wide format (one column per arm)."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cilcore.errors import InvalidInput
from cilcore.results.metrics import METRICS
from cilcore.spec.dataset_info import Label
from cilcore.stats.formatting import format_list, replace_underscores
from cilcore.stats.observations import Observations, find_label_index
from cilcore.stats.tables.cells import (
    ResultTable,
    TableRow,
    is_text,
    normalize_column_name,
    normalize_text,
    parse_label,
    parse_numbers,
    read_cells,
)
from cilcore.stats.tables.direction import is_lower_better
from cilcore.stats.tables.headers import find_ambiguous_headers

# Column names of each role, in tiers of descending priority. Two matches in the first matching tier are an error.
_COLUMN_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "arm": (("arm",), ("method", "approach", "algorithm", "model")),
    "class_order": (("class_order",), ("classorder", "order", "permutation")),
    "seed": (("seed",), ("run", "repeat", "repetition", "trial", "fold")),
    "value": (("value",), METRICS[:1], ("mean", "accuracy", "acc", "score", "result", *METRICS[1:])),
    "condition": (("condition",),),
    "status": (("status",), ("state",), ("run_status", "run_state", "outcome")),
    "bound": (("bound",),),
}
# Status values of this service, W&B, MLflow, Optuna, Ray and Slurm.
_STATUSES = {
    word: status
    for status, words in {
        "succeeded": "succeeded success successful finished completed complete done ok terminated",
        "failed": "failed fail failure crashed error errored diverged timeout timed_out out_of_memory oom node_fail",
        "cancelled": "cancelled canceled killed stopped aborted interrupted preempted pruned",
        "skipped": "skipped",
        "running": "running queued pending scheduled waiting started paused preempting unfinished",
    }.items()
    for word in words.split()
}
# Column name prefixes of MLflow's search_runs and W&B's API.
_PREFIX = re.compile(r"^(params?|metrics?|tags?|config|summary|attributes)_")
_SUMMARY_WORDS = {"total", "sum", "mean", "average", "avg", "median", "sd", "std", "stdev", "min", "max"}
_NOTES = re.compile("(note|comment|remark|description)s?")
_EXTRA_ROWS_HINT = "remove rows of totals, units or notes"
_LAYOUT_HINT = (
    "expected the columns arm, class_order, seed and value, or class_order or seed and one column for each arm"
)

Roles = Mapping[str, int | None]


@dataclass(frozen=True)
class _Run:
    row: TableRow
    arm: str
    class_order: Label
    seed: Label
    value: str
    status: str
    condition: str | None

    @property
    def key(self) -> tuple[str, Label, Label, str | None]:
        return self.arm, self.class_order, self.seed, self.condition


def read_table(
    path: Path,
    where: Sequence[str] = (),
    columns: Mapping[str, str | None] | None = None,
    lower_is_better: bool | None = None,
    has_named_arms: bool = False,
) -> Observations:
    """Read a result table from a UTF-8 file.

    Args:
        path: A CSV, TSV or Markdown file.
        where: COLUMN=VALUE row filters. Filters on one column are combined with OR, and on different columns with AND.
        columns: Column name by role, such as `arm` or `value`. Other roles are detected from the header.
        lower_is_better: Direction of the metric. By default it is inferred from the header of the value column.
        has_named_arms: Whether the caller selects arms by name. If true, ambiguous arm columns are accepted.

    Returns:
        One observation per run.

    Raises:
        InvalidInput: The file is unreadable, its layout is ambiguous, a cell is invalid or a run is duplicated.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(str(path), "is not UTF-8 text; save it as CSV UTF-8") from error
    except OSError as error:
        raise InvalidInput(str(path), error.strerror or str(error)) from error
    return parse_table(text, where, columns, lower_is_better, has_named_arms)


def parse_table(
    text: str,
    where: Sequence[str] = (),
    columns: Mapping[str, str | None] | None = None,
    lower_is_better: bool | None = None,
    has_named_arms: bool = False,
) -> Observations:
    """Parse `text` as a result table. See `read_table` for the other parameters and the exceptions."""
    requested_columns = {role: name for role, name in (columns or {}).items() if name}
    column_names = {name for tiers in _COLUMN_NAMES.values() for tier in tiers for name in tier}
    column_names |= {normalize_column_name(name) for name in requested_columns.values()}
    table = read_cells(
        text, lambda cell: not column_names.isdisjoint((normalize_column_name(cell), _get_unprefixed_key(cell)))
    )
    if table is None:
        raise InvalidInput("table", f"no header found; {_LAYOUT_HINT}" if text.strip() else "is empty")
    if not table.rows:
        raise InvalidInput("table", "has no rows below its header")
    roles = {role: _find_column(table, role, requested_columns.get(role)) for role in _COLUMN_NAMES}
    table, filtered = _filter_rows(table, where)
    if roles["arm"] is None and roles["value"] is None and not has_named_arms:
        _validate_arm_columns(table, roles, filtered)
    # Drop runs that crashed before logging their arm, class order or seed.
    cells = [
        (row, arm, value)
        for row, arm, value in _extract_value_cells(table, roles, filtered)
        if _has_run_key(row, roles)
    ]
    runs = _normalize_arm_names([_parse_run(row, roles, arm, value) for row, arm, value in cells])
    runs = _drop_superseded_attempts(runs)
    metric = _get_metric_name(table, roles)
    bound = roles["bound"]
    values = parse_numbers([(run.row.line, run.value) for run in runs], table.delimiter)
    _validate_no_total_rows(runs)
    _validate_unique_runs(runs, table, roles)
    observations = Observations.from_columns(
        arm=[run.arm for run in runs],
        class_order=[run.class_order for run in runs],
        seed=[run.seed for run in runs],
        status=[run.status for run in runs],
        condition=[run.condition for run in runs],
        bounds={
            run.arm
            for run in runs
            if bound is not None and normalize_text(run.row.cells[bound]) in ("true", "1", "yes")
        },
        values={metric: values},
    )
    header = "" if roles["value"] is None else table.header[roles["value"]]
    return observations.with_metric(metric, is_lower_better(header) if lower_is_better is None else lower_is_better)


def _get_metric_name(table: ResultTable, roles: Roles) -> str:
    name = "" if roles["value"] is None else normalize_column_name(table.header[roles["value"]])
    return name if name and name not in _SUMMARY_WORDS else "value"


def _format_option(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def _get_column_index(table: ResultTable, field: str, name: str) -> int:
    if name in table.header:
        return table.header.index(name)
    keys = [normalize_column_name(cell) for cell in table.header]
    plain = [_get_unprefixed_key(cell) for cell in table.header]
    is_plain = normalize_column_name(name) not in keys and plain.count(normalize_column_name(name)) == 1
    return find_label_index(field, normalize_column_name(name), plain if is_plain else keys)


def _get_unprefixed_key(header: str) -> str:
    return _PREFIX.sub("", normalize_column_name(header))


def _find_column(table: ResultTable, role: str, requested_name: str | None) -> int | None:
    if requested_name:
        return _get_column_index(table, _format_option(role), requested_name)
    for tier in _COLUMN_NAMES[role]:
        matches = [index for index, name in enumerate(table.header) if _get_unprefixed_key(name) in tier]
        if len(matches) > 1:
            names = format_list([repr(table.header[index]) for index in matches])
            raise InvalidInput(
                "table",
                f"{names} could each be the {replace_underscores(role)}; choose one with {_format_option(role)}",
            )
        if matches:
            return matches[0]
    return None


def _filter_rows(table: ResultTable, where: Sequence[str]) -> tuple[ResultTable, set[int]]:
    """Return the matching rows and the indices of the filtered columns. Filters on one column are combined with OR."""
    allowed_values: dict[int, set[str]] = defaultdict(set)
    for condition in where:
        name, equals, value = condition.partition("=")
        if not equals:
            raise InvalidInput("--where", f"{condition!r} is not COLUMN=VALUE")
        column = _get_column_index(table, "--where", name)
        present = list(dict.fromkeys(_normalize_filter_value(row.cells[column]) for row in table.rows))
        allowed_values[column].add(
            present[find_label_index(f"--where {name}", _normalize_filter_value(value), present)]
        )
    rows = [
        row
        for row in table.rows
        if all(_normalize_filter_value(row.cells[column]) in allowed_values[column] for column in allowed_values)
    ]
    if not rows:
        raise InvalidInput("--where", f"no row has {format_list(where)}")
    return replace(table, rows=rows), set(allowed_values)


def _normalize_filter_value(cell: str) -> str:
    return str(parse_label(normalize_text(cell))).replace(",", ".")


def _extract_value_cells(table: ResultTable, roles: Roles, filtered: set[int]) -> list[tuple[TableRow, str, str]]:
    """Return the row, arm name and value cell of each run."""
    arm = roles["arm"]
    value = roles["value"]
    if arm is not None and value is not None:
        return [(row, row.cells[arm], row.cells[value]) for row in table.rows]
    if arm is None and value is None and (arms := _find_arm_columns(table, roles, filtered)):
        return [(row, table.header[column], row.cells[column]) for row in table.rows for column in arms]
    missing = "arm" if arm is None else "value"
    names = format_list([repr(name) for name in table.header], limit=12)
    raise InvalidInput(
        "table", f"no {missing} column among {names}; name it with {_format_option(missing)} ({_LAYOUT_HINT})"
    )


def _find_arm_columns(table: ResultTable, roles: Roles, filtered: set[int]) -> list[int]:
    """Return the indices of the named columns that have no other role and contain neither notes nor totals."""
    return [
        column
        for column, name in enumerate(table.header)
        if name and column not in {*roles.values(), *filtered} and not _is_annotation_column(table, column)
    ]


def _validate_arm_columns(table: ResultTable, roles: Roles, filtered: set[int]) -> None:
    """Reject a wide table in which a numeric column may not be an arm, or an ignored text column may hold the arms."""
    arm_columns = _find_arm_columns(table, roles, filtered)
    if ambiguous := find_ambiguous_headers([table.header[column] for column in arm_columns]):
        message = (
            f"{format_list([repr(name) for name in ambiguous])} may be tasks, metrics, settings or datasets, not arms"
        )
        hint = f"give a column of arms and choose the value with {_format_option('value')}"
        raise InvalidInput("table", f"{message}; {hint}, or name each column that is an arm with --arm NAME")
    for column, name in enumerate(table.header):
        cells = {row.cells[column] for row in table.rows}
        is_unused = column not in {*roles.values(), *filtered} and not _NOTES.fullmatch(normalize_column_name(name))
        if arm_columns and is_unused and len(cells) > 1 and all(map(is_text, cells)):
            hint = f"name it with {_format_option('arm')} or {_format_option('condition')}"
            message = f"{name!r} may hold the arms or the conditions; {hint}"
            raise InvalidInput("table", f"{message}, or name each column that is an arm with --arm NAME")


def _is_annotation_column(table: ResultTable, column: int) -> bool:
    cells = [row.cells[column] for row in table.rows if row.cells[column]]
    return normalize_column_name(table.header[column]) in _SUMMARY_WORDS or (bool(cells) and all(map(is_text, cells)))


def _has_run_key(row: TableRow, roles: Roles) -> bool:
    settings = [row.cells[column] for role in ("arm", "class_order", "seed") if (column := roles[role]) is not None]
    return _parse_status(row, roles) == "succeeded" or all(cell not in ("", "-") for cell in settings)


def _parse_run(row: TableRow, roles: Roles, arm: str, value: str) -> _Run:
    class_order = _parse_label_cell(row, roles, "class_order", default=1)
    seed = _parse_label_cell(row, roles, "seed", default=0)
    if not arm:
        raise InvalidInput(f"line {row.line}", "the arm is empty")
    condition = None if roles["condition"] is None else row.cells[roles["condition"]] or None
    status = _parse_status(row, roles)
    return _Run(row, arm, class_order, seed, value if status == "succeeded" else "", status, condition)


def _parse_status(row: TableRow, roles: Roles) -> str:
    """Return the run's status. An unknown value is an error, since an unfinished run's accuracy is biased upward."""
    if roles["status"] is None:
        return "succeeded"
    word = row.cells[roles["status"]]
    if status := _STATUSES.get(normalize_column_name(word).removeprefix("trialstate_")):
        return status
    message = f"the status {word!r} is unknown; write finished, failed, cancelled or running, or pick rows with --where"
    raise InvalidInput(f"line {row.line}", message)


def _drop_superseded_attempts(runs: list[_Run]) -> list[_Run]:
    """Keep all succeeded runs, and the last attempt of each other run. Experiment trackers list every attempt."""
    finished = {run.key for run in runs if run.status == "succeeded"}
    last_attempts = {run.key: run for run in runs if run.key not in finished}
    return [run for run in runs if run.status == "succeeded" or last_attempts.get(run.key) is run]


def _parse_label_cell(row: TableRow, roles: Roles, role: str, default: int) -> Label:
    column = roles[role]
    if column is None:
        return default
    cell = row.cells[column]
    if not cell or normalize_column_name(cell) in _SUMMARY_WORDS:
        description = repr(cell) if cell else "empty"
        raise InvalidInput(f"line {row.line}", f"the {replace_underscores(role)} is {description}; {_EXTRA_ROWS_HINT}")
    return parse_label(normalize_text(cell))


def _normalize_arm_names(runs: list[_Run]) -> list[_Run]:
    """Merge names such as `Herding` and `herding`, unless both have a value for the same class order and seed."""
    variants: dict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        variants[normalize_text(run.arm).rstrip(".")].append(run)
    spelling: dict[str, str] = {}
    for group in variants.values():
        if len({run.key[1:] for run in group}) == len({run.key for run in group}):
            counts = Counter(run.arm for run in group)
            spelling |= dict.fromkeys(counts, counts.most_common(1)[0][0])
    return [replace(run, arm=spelling.get(run.arm, run.arm)) for run in runs]


def _validate_no_total_rows(runs: Sequence[_Run]) -> None:
    """Reject an arm with a name such as `average` if it has a single row and other arms have several."""
    counts = Counter(run.arm for run in runs)
    totals = {arm for arm, count in counts.items() if count == 1 and normalize_column_name(arm) in _SUMMARY_WORDS}
    if totals and len(counts) < len(runs):
        run = next(run for run in runs if run.arm in totals)
        raise InvalidInput(f"line {run.row.line}", f"the arm is {run.arm!r}; {_EXTRA_ROWS_HINT}")


def _validate_unique_runs(runs: Sequence[_Run], table: ResultTable, roles: Roles) -> None:
    runs_by_key: dict[object, _Run] = {}
    for run in runs:
        first = runs_by_key.setdefault(run.key, run)
        if first is run:
            continue
        if first.row is run.row:
            raise InvalidInput("table", f"two columns are named {run.arm!r}")
        hint = _build_duplicate_hint(first, run, runs, table, roles)
        message = f"both give {run.arm!r} on the same class order and seed; {hint}"
        raise InvalidInput(f"lines {first.row.line} and {run.row.line}", message)


def _build_duplicate_hint(first: _Run, second: _Run, runs: Sequence[_Run], table: ResultTable, roles: Roles) -> str:
    arms = {run.arm for run in runs}
    # Prefer columns with few distinct values: ids and timestamps differ in every row, but settings do not.
    by_cardinality = sorted(enumerate(table.header), key=lambda pair: len({row.cells[pair[0]] for row in table.rows}))
    for column, name in by_cardinality:
        if column not in roles.values() and name not in arms and first.row.cells[column] != second.row.cells[column]:
            choices = format_list(list(dict.fromkeys(row.cells[column] for row in table.rows)), limit=15)
            row_filter = f"{normalize_column_name(name)}={first.row.cells[column]}"
            return (
                f"they differ in {name!r} ({choices}). Pick one with --where {row_filter}, "
                f"compare within each with {_format_option('condition')}, or, if it numbers the repeats, "
                f"name it with {_format_option('class_order')} or {_format_option('seed')}"
            )
    return "remove one, give each repeat its own seed, or pick rows with --where"
