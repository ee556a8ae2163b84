"""Long-format CSV export of runs in the API's JSON format."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import orjson

from cilcore.jsontypes import Json
from cilcore.results.metrics import METRICS
from cilcore.results.records import COSTS
from cilcore.stats.arms import get_arm_levels, list_metrics
from cilcore.stats.tables.cells import sanitize_formula

RUN_FIELDS = ("id", "arm", "condition", "class_order", "seed", "status")
RUN_COLUMNS = (*RUN_FIELDS, *METRICS, "error", *COSTS)
TASK_FIELDS = (
    "task",
    "classes",
    "accuracy",
    "accuracy_per_task",
    "exemplars",
    "memory_bytes",
    "train_images",
    "train_seconds",
    "top5_accuracy",
    "parameters",
    "trainable_parameters",
    "total_bytes",
    "inference_flops",
    "domain",
)
SCALAR_FIELDS = ("task", "epoch", "name", "value")


class _EchoWriter:
    """A file-like object that makes `writerow` return the formatted line."""

    def write(self, line: str) -> str:
        return line


def format_line(cells: Iterable[object]) -> str:
    return csv.writer(_EchoWriter()).writerow(cells)


class ArmColumns:
    """Columns derived from the spec: `bound`, `evaluate_on`, the level of each axis, and additional metrics."""

    def __init__(self, spec: Json) -> None:
        axes = dict.fromkeys(axis for arm in spec["arms"] for axis in arm["levels"])
        if len({arm["dataset"] for arm in spec["arms"]}) > 1:
            axes = {"dataset": None} | axes
        self.names = (
            "bound",
            "evaluate_on",
            *(name for name in (*axes, *list_metrics(spec)) if name not in RUN_COLUMNS),
        )
        self._by_arm = {
            (arm["condition"], arm["name"]): {"dataset": arm["dataset"]}
            | get_arm_levels(arm)
            | {"bound": arm["bound"], "evaluate_on": spec["evaluate_on"]}
            for arm in spec["arms"]
        }

    def build_row(self, run: Json) -> Json:
        """Return `run` merged with its metrics and these columns."""
        return self._by_arm[run["condition"], run["arm"]] | run | (run["metrics"] or {})


def iter_run_lines(runs: Iterable[Json], spec: Json) -> Iterator[str]:
    """Yield a header and one line per run of any status, in the format that `cil compare` reads."""
    arms = ArmColumns(spec)
    columns = (*RUN_COLUMNS, *arms.names)
    yield format_line(map(sanitize_formula, columns))
    for run in runs:
        yield format_line(format_cells(arms.build_row(run), columns))


class ScalarSeries(NamedTuple):
    """The values of one name in one task. A value of the whole task has the epoch None."""

    task: int
    name: str
    epochs: Sequence[int | None]
    values: list[float | None]


def iter_scalar_series(run: Json) -> Iterator[ScalarSeries]:
    for task in run.get("scalars", ()):
        for name, means in task["epoch_scalars"].items():
            yield ScalarSeries(task["task"], name, range(1, len(means) + 1), means)
        for name, value in task["task_scalars"].items():
            yield ScalarSeries(task["task"], name, [None], [value])


def iter_scalar_lines(runs: Iterable[Json]) -> Iterator[str]:
    """Yield a header and one line per logged value. Only the epoch and the value are formatted for each line."""
    yield format_line((*RUN_FIELDS, *SCALAR_FIELDS))
    format_name = cache(lambda name: name and join_cells({"name": name}, ["name"]))
    for run in runs:
        run_cells = join_cells(run, RUN_FIELDS)
        for task, name, epochs, values in iter_scalar_series(run):
            prefix = f"{run_cells},{task},"
            name_cell = format_name(name)
            yield "".join(
                f"{prefix}{epoch or ''},{name_cell},{'' if value is None else value}\r\n"
                for epoch, value in zip(epochs, values, strict=True)
            )


def join_cells(row: Json, fields: Sequence[str]) -> str:
    """Return the CSV text of `fields`, without a line terminator."""
    return format_line(format_cells(row, fields)).removesuffix("\r\n")


def format_cells(row: Json, fields: Sequence[str]) -> list[object]:
    return [
        orjson.dumps(value).decode()
        if type(value) is list
        else sanitize_formula(value)
        if type(value) is str
        else value
        for value in map(row.get, fields)
    ]
