"""Convert the API's responses to pandas frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from cilcore.errors import InvalidInput
from cilcore.export.csv_tables import (
    RUN_COLUMNS,
    RUN_FIELDS,
    SCALAR_FIELDS,
    TASK_FIELDS,
    ArmColumns,
    iter_scalar_series,
)
from cilcore.garbage_collection import disable_garbage_collection
from cilcore.jsontypes import Json
from cilcore.results.metrics import METRICS
from cilcore.results.records import COSTS, format_class_order
from cilcore.stats.responses import Effect, Estimate, Pair
from cilcore.stats.tables.cells import restore_formula

_ESTIMATE_COLUMNS = tuple(Estimate.model_fields)
_FLOAT_COLUMNS = {*METRICS, "mean", "sd", "lower", "upper", "meandiff", "p_adj", "effect_size", "shapiro_p", "accuracy"}
_FLOAT_COLUMNS |= {"top5_accuracy", "train_seconds", "rank", "mean_rank", "f", "epsilon", "p", "partial_eta_squared"}
_INTEGER_COLUMNS = {"more_needed", *COSTS} - _FLOAT_COLUMNS
_DTYPES = (
    dict.fromkeys(_FLOAT_COLUMNS, "float64") | dict.fromkeys(_INTEGER_COLUMNS, "Int64") | {"among_best": "boolean"}
)
_ARM_COLUMNS = "arm", "condition"
_PAIR_COLUMNS = tuple(dict.fromkeys(["group1", "group2", *Pair.model_fields]))
_BATCH_ROW_COUNT = 50_000
_CSV_BLOCK_BYTES = 2**22  # A row must fit in a block.
_LIST_COLUMNS = "classes", "accuracy_per_task"
_CELL_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(_ARM_COLUMNS, restore_formula),
    "class_order": lambda cell: format_class_order(orjson.loads(cell)),
}


def build_frame(rows: Iterable[Json], columns: Sequence[str]) -> pd.DataFrame:
    """Build a frame whose columns and dtypes do not depend on the row count or on null values."""
    with disable_garbage_collection():
        return _apply_dtypes(pd.concat(_iter_batches(iter(rows), list(columns)), ignore_index=True))


def _apply_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype({column: _DTYPES[column] for column in frame.columns if column in _DTYPES})


def _iter_batches(rows: Iterator[Json], columns: list[str]) -> Iterator[pd.DataFrame]:
    """Convert `rows` in batches, since dicts use many times the memory of a frame."""
    yield pd.DataFrame(list(islice(rows, _BATCH_ROW_COUNT)), columns=columns)
    while batch := list(islice(rows, _BATCH_ROW_COUNT)):
        yield pd.DataFrame(batch, columns=columns)


def _get_run_fields(run: Json) -> dict[str, Any]:
    return {field: run[field] for field in RUN_FIELDS} | {"class_order": format_class_order(run["class_order"])}


def build_runs_frame(items: Iterable[Json], spec: Json) -> pd.DataFrame:
    arms = ArmColumns(spec)
    return build_frame((arms.build_row(run) | _get_run_fields(run) for run in items), (*RUN_COLUMNS, *arms.names))


def read_tasks_frame(file: IO[bytes]) -> pd.DataFrame:
    """Read a `tasks-csv` export, which is several times smaller and faster than the same tasks as JSON."""
    columns = [*RUN_FIELDS, *TASK_FIELDS]
    types = dict.fromkeys(columns, pa.int64()) | {
        column: pa.float64() for column in columns if column in _FLOAT_COLUMNS
    }
    types |= dict.fromkeys(
        ("id", "arm", "condition", "class_order", "status", "domain", *_LIST_COLUMNS), pa.large_string()
    )
    conversion = pyarrow.csv.ConvertOptions(
        column_types=types, include_columns=columns, null_values=[""], strings_can_be_null=True
    )
    table = pyarrow.csv.read_csv(
        file,
        pyarrow.csv.ReadOptions(block_size=_CSV_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        conversion,
    )
    frame = table.drop_columns(list(_LIST_COLUMNS)).to_pandas()
    for column, parse_cell in _CELL_PARSERS.items():
        codes, cells = pd.factorize(frame[column], use_na_sentinel=False)
        frame[column] = pd.Series([None if pd.isna(cell) else parse_cell(cell) for cell in cells]).take(codes).array
    with disable_garbage_collection():
        for column in _LIST_COLUMNS:
            chunks = (orjson.loads(f"[{','.join(chunk.to_pylist())}]") for chunk in table[column].chunks)
            frame[column] = np.fromiter(chain.from_iterable(chunks), object, len(table))
    return _apply_dtypes(frame[columns])


def build_scalars_frame(items: Iterable[Json]) -> pd.DataFrame:
    """Build a row for each series, and repeat it for each of the series' values."""
    rows = []
    lengths = []
    epochs: list[int | None] = []
    values = []
    for run in items:
        run_fields = _get_run_fields(run)
        for series in iter_scalar_series(run):
            rows.append(run_fields | {"task": series.task, "name": series.name})
            lengths.append(len(series.values))
            epochs += series.epochs
            values += series.values
    frame = build_frame(rows, (*RUN_FIELDS, *SCALAR_FIELDS))
    frame = frame.take(frame.index.repeat(lengths)).reset_index(drop=True)
    frame = frame.assign(epoch=np.array(epochs, np.float64), value=np.array(values, np.float64))
    return frame.astype({"task": "int64", "epoch": "Int64"})


def _build_statistics_frame(
    response: Json, rows: Iterable[Json], columns: Sequence[str], *excluded_fields: str
) -> pd.DataFrame:
    """Add the `unit` and `provisional` columns, and put `response` without `excluded_fields` in `attrs`."""
    frame = build_frame(rows, columns).assign(unit=response["unit"], provisional=response["provisional"])
    frame.attrs = {field: value for field, value in response.items() if field not in excluded_fields}
    return frame


def build_summary_frame(response: Json) -> pd.DataFrame:
    rows = (
        {**arm, "arm": arm["name"], "metric": metric, **estimate}
        for arm in response["arms"]
        for metric, estimate in arm["metrics"].items()
    )
    return _build_statistics_frame(
        response, rows, (*_ARM_COLUMNS, "metric", *_ESTIMATE_COLUMNS, *COSTS, "bound"), "arms"
    )


def build_curves_frame(response: Json) -> pd.DataFrame:
    rows = ({**arm, "arm": arm["name"], **point} for arm in response["arms"] for point in arm["tasks"])
    return _build_statistics_frame(response, rows, (*_ARM_COLUMNS, "task", "classes", *_ESTIMATE_COLUMNS), "arms")


def build_ranking_frame(response: Json) -> pd.DataFrame:
    rows = ({"arm": arm["name"], **arm} for arm in response["ranking"])
    return _build_statistics_frame(
        response, rows, (*_ARM_COLUMNS, *_ESTIMATE_COLUMNS, "rank", "among_best", *COSTS), "ranking", "pairs"
    )


def build_mean_ranks_frame(response: Json) -> pd.DataFrame:
    rows = ({"arm": entry["row"], **entry} for entry in response["mean_ranks"])
    return _build_statistics_frame(response, rows, ("arm", "mean_rank"), "ranking", "pairs")


def build_paired_frame(response: Json) -> pd.DataFrame:
    return _build_statistics_frame(
        response, response["pairs"], (*_PAIR_COLUMNS, "n", "more_needed"), "ranking", "pairs"
    )


def build_differences_frame(response: Json) -> pd.DataFrame:
    if any(pair["differences"] is None for pair in response["pairs"]):
        raise InvalidInput("arms", "there are too many differences to list; pass `arms` or `reference`")
    rows = (
        pair | {response["unit"]: label, "meandiff": difference}
        for pair in response["pairs"]
        for label, difference in zip(response["labels"], pair["differences"], strict=True)
    )
    return _build_statistics_frame(
        response, rows, ("group1", "group2", "condition", response["unit"], "meandiff"), "ranking", "pairs"
    )


def build_tukey_frame(response: Json) -> pd.DataFrame:
    return _build_statistics_frame(response, response["pairs"], _PAIR_COLUMNS, "groups", "pairs")


def build_groups_frame(response: Json) -> pd.DataFrame:
    rows = ({"arm": group["name"], **group} for group in response["groups"])
    return _build_statistics_frame(
        response, rows, (*_ARM_COLUMNS, "n", "mean", "sd", "shapiro_p", "reason"), "groups", "pairs"
    )


def build_effects_frame(response: Json) -> pd.DataFrame:
    return _build_statistics_frame(response, response["effects"], tuple(Effect.model_fields), "effects")
