"""Streams a study's results in an export format, in chunks to limit memory use."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

import orjson

from cilcore.errors import InvalidInput
from cilcore.export import csv_tables
from cilcore.export.formats import Columns, Figure, Format
from cilcore.export.paper.document import Paper
from cilcore.export.streamed_json import StreamedObject, iter_json_chunks
from cilcore.export.task_csv import iter_task_chunks
from cilcore.stats.arms import list_metrics
from cilcore.stats.observations import find_label_index
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.responses import ACCURACY_CURVE
from cilcore.stats.results_reader import ResultsReader


def export_results(
    reader: ResultsReader,
    file_format: Format,
    query: StatisticsQuery,
    metrics: Sequence[str] = (),
    figure: Figure = "curves",
    columns: Columns = 1,
) -> Iterable[bytes]:
    """Return the content of an export file, in chunks.

    Args:
        reader: The study's results.
        file_format: Any format except "bundle".
        query: Selects the arms, conditions and test parameters.
        metrics: The columns of a table. Other formats use only the first.
        figure: The plot for the formats "svg" and "pdf".
        columns: The number of text columns of the paper.

    Raises:
        InvalidInput: An argument has an unknown value, or a figure has no data.
    """
    find_label_index("figure", figure, get_args(Figure))
    if columns not in get_args(Columns):
        raise InvalidInput("columns", f"should be 1 or 2, not {columns!r:.40}")
    for metric in metrics:
        find_label_index("metric", metric, list_metrics(reader.spec))
    query = query.with_fields(metric=metrics[0]) if metrics else query
    match file_format:
        case "csv":
            return map(
                str.encode,
                csv_tables.iter_run_lines(
                    reader.read_runs(reader.select_arms(query), include_tasks=False), reader.spec
                ),
            )
        case "tasks-csv":
            return iter_task_chunks(reader, reader.select_arms(query))
        case "scalars-csv":
            runs = reader.read_runs(reader.select_arms(query), include_tasks=False, include_scalars=True)
            return map(str.encode, csv_tables.iter_scalar_lines(runs))
        case "json":
            return _export_json(reader, query)
    paper = Paper(reader, query, metrics, columns)
    match file_format:
        case "markdown":
            return [paper.format_markdown_table().encode()]
        case "latex":
            return [paper.format_latex_table().encode()]
        case "methods":
            return [paper.format_methods_section().encode()]
        case "bibtex":
            return [paper.format_bibliography().encode()]
        case "svg" | "pdf":
            return [paper.render_figure(figure, file_format)[0]]
        case "paper":
            return [paper.build_archive()]
    raise InvalidInput("format", f"{file_format!r} is not supported for these results")


def _export_json(reader: ResultsReader, query: StatisticsQuery) -> Iterator[bytes]:
    fields = {
        "spec": reader.spec,
        "provenance": reader.provenance,
        **dict(reader.get_report(query)),
        "effects": reader.get_effects(query),
        "trials": reader.get_trials(query),
        "curves": reader.get_curves(replace(query, metric=ACCURACY_CURVE)),
        "runs": map(orjson.dumps, reader.read_runs(reader.select_arms(query), include_scalars=True)),
    }
    return iter_json_chunks(StreamedObject(fields.items()))
