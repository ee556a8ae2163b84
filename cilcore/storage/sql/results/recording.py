"""Store the results of jobs. Stored results are immutable, and writes are idempotent."""

import struct
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, exists, func, select, update

from cilcore.jsontypes import Json
from cilcore.results.fast_records import encode_record
from cilcore.results.metrics import METRICS
from cilcore.results.records import (
    ScoreSummary,
    StageVersions,
    TaskRecord,
    TaskScore,
    TaskSummary,
    compute_metrics,
    compute_run_costs,
    compute_trajectory_costs,
)
from cilcore.scheduling.jobs import Job, TaskResult
from cilcore.storage.sql import events
from cilcore.storage.sql.database import CurrentTime, JsonText, insert_missing
from cilcore.storage.sql.experiments import retention
from cilcore.storage.sql.queue import leases, reconciliation
from cilcore.storage.sql.tables import (
    ACTIVE_RUN_STATUSES,
    parents,
    runs,
    scores,
    stage_versions,
    stages,
    task_records,
    task_scores,
)

CURVE_POINT = struct.Struct("<d")


def build_record_row(stage: str, record: TaskRecord) -> dict[str, Any]:
    keys = {"stage_key": stage, "task": record.facts.task}
    return keys | {"checkpoint_bytes": 0, "images": record.facts.train_images, **_to_json_columns(record)}


def build_version_rows(stage: str, kind: str, records: Sequence[TaskRecord]) -> list[dict[str, Any]]:
    distinct = {StageVersions.from_record(kind, record) for record in records}
    return [{"stage_key": stage, "torch": versions.torch, "timm": versions.timm} for versions in distinct]


def build_score_row(key: str, task: int, score: TaskScore) -> dict[str, Any]:
    return {"score_key": key, "task": task, **_to_json_columns(score)}


def _to_json_columns(result: TaskRecord | TaskScore) -> dict[str, JsonText]:
    return {
        "facts": JsonText(encode_record(result.facts), "utf-8"),
        "details": JsonText(encode_record(result.details), "utf-8"),
    }


def encode_curve(facts: Sequence[ScoreSummary]) -> bytes:
    return b"".join(CURVE_POINT.pack(task.accuracy) for task in facts)


def compute_totals(facts: Sequence[ScoreSummary], trajectory_costs: Json) -> Json:
    """Return the columns of a finished row of `scores`."""
    costs = compute_run_costs(trajectory_costs, facts[-1])
    added_metrics = compute_metrics(facts)
    metrics: dict[str, float | None] = {name: added_metrics.pop(name) for name in METRICS}
    return {"finished": True, "curve": encode_curve(facts), **costs, **metrics, "added_metrics": added_metrics}


def record_task(connection: Connection, job: Job, result: TaskResult) -> None:
    stage = leases.require_lease(connection, job)
    task = result.record.facts.task
    insert_missing(connection, task_records, [build_record_row(stage.key, result.record)])
    # A task that is trained again keeps its first record, but adds its versions.
    insert_missing(connection, stage_versions, build_version_rows(stage.key, stage.kind, [result.record]))
    progress: dict[str, Any] = {"failures": 0}
    if result.checkpoint:
        file = {"checkpoint": job.get_checkpoint_path(task), "checkpoint_bytes": len(result.checkpoint)}
        this_task = task_records.c.stage_key == stage.key, task_records.c.task == task
        connection.execute(update(task_records).where(*this_task).values(file))
    if result.checkpoint and stage.kind == "generator":
        earlier_tasks = task_records.c.stage_key == stage.key, task_records.c.task != task
        connection.execute(update(task_records).where(*earlier_tasks).values(checkpoint=None, checkpoint_bytes=0))
    if result.trained:
        progress["trained_at"] = CurrentTime()
    connection.execute(update(stages).where(stages.c.key == stage.key).values(progress))
    _record_scores(connection, stage.key, task, result.scores)
    for key, message in result.errors.items():
        run_filter = runs.c.stage_key == stage.key, runs.c.score_key == key, runs.c.status.in_(ACTIVE_RUN_STATUSES)
        for experiment in connection.scalars(select(runs.c.experiment_id).where(*run_filter).distinct()).all():
            events.log_event(connection, f"In {job.stage}, {message}", "error", experiment, stage.key)
        connection.execute(
            update(runs).where(*run_filter).values(status="failed", error=events.sanitize_message(message))
        )
    events.log_event(connection, result.format_log_message(job), stage=stage.key)


def _record_scores(connection: Connection, stage: str, task: int, results: dict[str, TaskScore]) -> None:
    recorded = select(task_scores.c.score_key).where(task_scores.c.score_key.in_(results), task_scores.c.task == task)
    new = results.keys() - set(connection.scalars(recorded))
    insert_missing(connection, scores, ({"key": k, "stage_key": stage, "finished": False, "curve": b""} for k in new))
    insert_missing(connection, task_scores, (build_score_row(key, task, results[key]) for key in new))
    for key, curve in connection.execute(select(scores.c.key, scores.c.curve).where(scores.c.key.in_(new))).all():
        connection.execute(
            update(scores).where(scores.c.key == key).values(curve=curve + encode_curve([results[key].facts]))
        )


def complete_job(connection: Connection, job: Job) -> list[str]:
    """Complete the job's stage and its fully scored runs. Return the expired checkpoint files."""
    stage = leases.require_lease(connection, job)
    fully_scored = (
        scores.c.stage_key == stage.key,
        ~scores.c.finished,
        func.length(scores.c.curve) == CURVE_POINT.size * stage.tasks,
    )
    trained = select(task_records.c.facts).where(task_records.c.stage_key == stage.key).order_by(task_records.c.task)
    costs = compute_trajectory_costs([TaskSummary.model_validate(row) for row in connection.scalars(trained)])
    for key in connection.scalars(select(scores.c.key).where(*fully_scored)).all():
        rows = select(task_scores.c.facts).where(task_scores.c.score_key == key).order_by(task_scores.c.task)
        facts = [ScoreSummary.model_validate(row) for row in connection.scalars(rows)]
        connection.execute(update(scores).where(scores.c.key == key).values(compute_totals(facts, costs)))
    has_results = exists().where(scores.c.key == runs.c.score_key, scores.c.finished)
    complete = update(runs).where(runs.c.stage_key == stage.key, runs.c.status.in_(ACTIVE_RUN_STATUSES), has_results)
    connection.execute(complete.values(status="succeeded"))

    if connection.scalar(select(reconciliation.has_active_run()).where(stages.c.key == stage.key)):
        leases.release_stage(connection, stage.key, images_done=0)  # A run was added while the job ran.
        return []
    done = {"status": "done", "images_done": stage.images, "failures": 0, **reconciliation.NO_LEASE}
    connection.execute(update(stages).where(stages.c.key == stage.key).values(done))
    events.log_event(connection, f"Finished {job.stage}.", stage=stage.key)
    stage_keys = [stage.key, *connection.scalars(select(parents.c.parent_key).where(parents.c.stage_key == stage.key))]
    return retention.expire_checkpoints(connection, stage_keys)
