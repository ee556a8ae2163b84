"""Export an experiment's results as a bundle."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Table, Text, cast, select

from cilcore.results import bundle_file
from cilcore.results.bundle import BundledStudy, SucceededRun
from cilcore.storage.sql.database import iter_batches
from cilcore.storage.sql.tables import IS_TRIAL, parents, runs, task_records, task_scores

BATCH_SIZE = 50


def export_bundle(connection: Connection, experiment: Row[Any]) -> Iterator[bytes]:
    identity = runs.c.arm, runs.c.class_order, runs.c.seed
    experiment_runs = select(*identity).where(runs.c.experiment_id == experiment.id, ~IS_TRIAL).order_by(runs.c.number)
    keys = parents.c.parent_key.label("base"), runs.c.stage_key.label("trajectory"), runs.c.score_key
    query = experiment_runs.add_columns(*keys).join(parents, parents.c.stage_key == runs.c.stage_key)
    succeeded = connection.execute(query.where(runs.c.status == "succeeded", parents.c.kind == "base")).all()
    failed = (
        connection.execute(experiment_runs.add_columns(runs.c.error).where(runs.c.status == "failed")).mappings().all()
    )
    stage_keys = list(dict.fromkeys(key for run in succeeded for key in (run.base, run.trajectory)))
    records = _iter_task_json(connection, task_records, "stage_key", stage_keys)
    scored = _iter_task_json(connection, task_scores, "score_key", [run.score_key for run in succeeded])
    return bundle_file.stream_zip(
        BundledStudy(
            spec=experiment.spec, provenance=experiment.provenance, extended=experiment.extended, failed=failed
        ),
        (SucceededRun(**run._asdict()) for run in succeeded),
        (b'{"key":"%b","tasks":%b}' % (key.encode(), tasks) for key, tasks in zip(stage_keys, records, strict=True)),
        (b'{"tasks":%b}' % tasks for tasks in scored),
    )


def _iter_task_json(connection: Connection, table: Table, column: str, keys: Sequence[str]) -> Iterator[bytes]:
    """Yield for each of `keys` a JSON array of its tasks. The JSON is not parsed, which would dominate the cost."""
    query = select(table.c[column], cast(table.c.facts, Text), cast(table.c.details, Text))
    query = query.order_by(table.c[column], table.c.task)
    for batch in iter_batches(keys, BATCH_SIZE):
        tasks_by_key = defaultdict(list)
        for key, facts, details in connection.execute(query.where(table.c[column].in_(batch))):
            tasks_by_key[key].append(f'{{"facts":{facts},"details":{details}}}')
        yield from (f"[{','.join(tasks_by_key[key])}]".encode() for key in batch)
