"""Routes that download tables, figures, bundles and logs."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Annotated, cast

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from cilcore.export import files
from cilcore.export.formats import FILE_TYPES, Columns, Figure, Format, build_file_name
from cilcore.garbage_collection import disable_garbage_collection
from cilcore.storage.sql import events
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.results import bundles
from cilcore.storage.sql.results.reading import SqlResultsReader
from cilcore_api.requests import Offset
from cilcore_api.routes.logs import LogLevel
from cilcore_api.routes.statistics import MultiMetricQueryDep
from cilcore_api.service import Service, ServiceDep

router = APIRouter(tags=["exports"])
CHUNK_BYTES = 2**20
JSON_LINES = "application/jsonl"


@router.get(
    "/experiments/{experiment_id}/export",
    name="export",
    response_class=StreamingResponse,
    responses={200: {"content": {file_type.media_type: {} for file_type in FILE_TYPES.values()}}},
)
def export_experiment(
    service: ServiceDep,
    experiment_id: str,
    query: MultiMetricQueryDep,
    file_format: Annotated[Format, Query(alias="format")] = "csv",
    metric: Annotated[list[str] | None, Query(description="Metric of a table column. May be repeated.")] = None,
    figure: Annotated[Figure, Query(description="For `svg` and `pdf`. `intervals` plots the paired tests.")] = "curves",
    columns: Annotated[int, Query(ge=1, le=2, description="The number of text columns of the paper.")] = 1,
) -> StreamingResponse:
    """Download the results in the given `format`. A bundle always contains all arms."""
    with service.database.read() as connection:
        experiment = lifecycle.get_experiment(connection, experiment_id)
        chunks = (
            bundles.export_bundle(connection, experiment)
            if file_format == "bundle"
            else files.export_results(
                SqlResultsReader(connection, experiment_id),
                file_format,
                query,
                metric or (),
                figure,
                cast(Columns, columns),
            )
        )
        name = build_file_name(f"{experiment.spec['name'][:60]} {experiment.id}", file_format, figure)
        return _build_attachment(service, chunks, name, FILE_TYPES[file_format].media_type)


@router.get(
    "/experiments/{experiment_id}/logs.jsonl",
    response_class=StreamingResponse,
    responses={200: {"content": {JSON_LINES: {}}}},
)
def export_logs(
    service: ServiceDep, experiment_id: str, offset: Offset = 0, level: LogLevel = "info"
) -> StreamingResponse:
    """Download the log from `offset` to the end as JSON Lines, one event per line."""
    with service.database.read() as connection:
        log_events = events.read_events(
            connection,
            lifecycle.get_experiment(connection, experiment_id).id,
            None,
            offset,
            level,
            service.find_dataset_info,
        )
        lines = (f"{event.model_dump_json()}\n".encode() for event in log_events)
        return _build_attachment(service, lines, f"{experiment_id}.jsonl", JSON_LINES)


def _build_attachment(service: Service, chunks: Iterable[bytes], name: str, media_type: str) -> StreamingResponse:
    """Spool `chunks` to a file and stream it, so that errors precede the response and no client holds a transaction."""
    temporary_directory = str(service.settings.make_home())
    with ExitStack() as cleanup_stack, disable_garbage_collection():
        file = cleanup_stack.enter_context(tempfile.SpooledTemporaryFile(CHUNK_BYTES, dir=temporary_directory))
        for chunk in chunks:
            file.write(chunk)
        cleanup_stack.pop_all()
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        "Content-Length": str(file.tell()),
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(_iter_file_chunks(file), media_type=media_type, headers=headers)


def _iter_file_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
