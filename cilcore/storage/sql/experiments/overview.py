"""The state of experiments as the API reports it: status, progress and remaining time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, Row, case, func, select

from cilcore.results.records import Status
from cilcore.results.tuning_state import TuningState
from cilcore.scheduling.readiness import ACTIVE_STAGE_STATUSES
from cilcore.scheduling.search import FINALIST_COUNT
from cilcore.spec.study import ResolvedTuning
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.queue.timing import DurationEstimator, RemainingWork
from cilcore.storage.sql.queue.worker_registry import Worker
from cilcore.storage.sql.tables import (
    IS_TRIAL,
    REPORTED_STATUS,
    UNSCHEDULED,
    experiment_stages,
    experiments,
    runs,
    stages,
)


class RunCounts(BaseModel):
    total: int
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    skipped: int = 0


class ExperimentState(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    name: str
    owner: str | None
    """The user who submitted it. Null for the service token."""
    created_at: datetime
    status: Status
    progress: float
    """Fraction of the images trained, from 0 to 1."""
    eta_seconds: float | None
    """Estimated remaining time. Null until a worker has measured this kind of training, and when no work remains."""
    eta_is_upper_bound: bool
    """True during tuning or sequential stopping: the estimate includes every trial and class order that may run."""
    runs: RunCounts
    waiting_for: str | None
    """Why no worker can run the experiment, or null if one can."""
    extended: bool
    """Whether class orders or seeds were added after it had results."""
    imported: bool
    notes: list[str]
    spec: dict[str, Any]
    """The resolved spec, with every default filled in."""


def get_experiment_state(connection: Connection, experiment: str) -> ExperimentState:
    return _describe_experiments(connection, [lifecycle.get_experiment(connection, experiment)])[0]


def list_experiment_states(connection: Connection, limit: int, offset: int) -> tuple[list[ExperimentState], int]:
    """Return one page of experiments, newest first, and the total count."""
    newest = select(*(column for column in experiments.c if column.name != "provenance")).order_by(
        experiments.c.created_at.desc(), experiments.c.id
    )
    rows = connection.execute(newest.limit(limit).offset(offset)).all()
    return _describe_experiments(connection, rows), connection.scalar(
        select(func.count()).select_from(experiments)
    ) or 0


def count_by_status(connection: Connection) -> dict[str, dict[str, int]]:
    statuses = {"runs": REPORTED_STATUS.label("reported_status"), "stages": stages.c.status.label("reported_status")}
    return {
        name: {row[0]: row[1] for row in connection.execute(select(status, func.count()).group_by("reported_status"))}
        for name, status in statuses.items()
    }


def _describe_experiments(connection: Connection, rows: Sequence[Row[Any]]) -> list[ExperimentState]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    by_status = select(runs.c.experiment_id, runs.c.status, func.count()).group_by(runs.c.experiment_id, runs.c.status)
    for experiment, status, count in connection.execute(
        by_status.where(runs.c.experiment_id.in_([r.id for r in rows]), ~IS_TRIAL)
    ):
        counts[experiment][status] = count
    for row in rows:
        if row.spec.get("stopping") and counts[row.id]["failed"]:
            is_skipped = runs.c.experiment_id == row.id, runs.c.status == "failed", REPORTED_STATUS == "skipped"
            counts[row.id]["skipped"] = connection.scalar(select(func.count()).where(*is_skipped)) or 0
            counts[row.id]["failed"] -= counts[row.id]["skipped"]
    unfinished = [row.id for row in rows if set(counts[row.id]) != {"succeeded"} or row.turn is not None]
    stage_groups = _summarize_stages(connection, unfinished) if unfinished else {}
    estimator = DurationEstimator(connection) if unfinished else None
    return [
        _build_experiment_state(connection, row, counts[row.id], stage_groups.get(row.id, []), estimator)
        for row in rows
    ]


def _summarize_stages(connection: Connection, ids: list[str]) -> dict[str, list[Any]]:
    active = stages.c.status.in_(ACTIVE_STAGE_STATUSES)
    remaining_images = case((active, stages.c.images - stages.c.images_done), else_=0)
    groups = experiment_stages.c.experiment_id, stages.c.kind, stages.c.workload
    query = select(
        *groups,
        func.count().label("stages"),
        func.sum(stages.c.images).label("images"),
        func.sum(stages.c.images_done).label("done"),
        func.sum(remaining_images).label("remaining_images"),
        func.max(remaining_images).label("max_stage_images"),
        func.max(case((active, stages.c.priority), else_=0)).label("max_priority"),
        func.count(stages.c.attempt).label("running"),
    )
    stage_groups = defaultdict(list)
    experiment_filter = experiment_stages.c.experiment_id.in_(ids), stages.c.key == experiment_stages.c.stage_key
    for row in connection.execute(query.where(*experiment_filter).group_by(*groups)):
        stage_groups[row.experiment_id].append(row)
    return stage_groups


def _estimate_unscheduled_loads(
    connection: Connection, row: Row[Any], stage_groups: list[Row[Any]]
) -> list[RemainingWork]:
    """Extrapolate from the scheduled trajectories to those that the controller may add, each with its own base."""
    experiment_filter = runs.c.experiment_id == row.id, ~IS_TRIAL
    is_unscheduled = runs.c.stage_key == UNSCHEDULED, runs.c.status == "queued"
    unscheduled_count = connection.scalar(select(func.count()).where(*experiment_filter, *is_unscheduled)) or 0
    counts = select(func.count(), func.count(runs.c.stage_key.distinct())).where(*experiment_filter)
    run_count, trajectory_count = connection.execute(counts.where(runs.c.stage_key != UNSCHEDULED)).one()
    trajectories_per_run = trajectory_count / run_count if run_count else 1
    future_trajectories = unscheduled_count * trajectories_per_run + _count_future_trial_runs(connection, row)
    stage_counts = Counter[str]()
    for group in stage_groups:
        stage_counts[group.kind] += group.stages
    mean_images = (
        int(group.images) / stage_counts["base" if group.kind == "base" else "trajectory"] for group in stage_groups
    )
    return [
        RemainingWork(group.kind, group.workload, round(future_trajectories * images), 0)
        for group, images in zip(stage_groups, mean_images, strict=True)
    ]


def _count_future_trial_runs(connection: Connection, row: Row[Any]) -> int:
    if not row.spec["tuning"]:
        return 0
    tuning = ResolvedTuning.model_validate(row.spec["tuning"])
    tuning_state = connection.scalar(select(experiments.c.provenance["steering"]).where(experiments.c.id == row.id))
    searches = [search for search in TuningState.model_validate(tuning_state).searches if search]
    search_count = sum(bool(arm["search"]) for arm in row.spec["arms"])
    trial_count = tuning.trials * search_count - sum(len(search.trials) for search in searches)
    open_count = search_count - sum(bool(search.finalists) or search.winner is not None for search in searches)
    finalist_count = min(tuning.trials, FINALIST_COUNT) * open_count
    return trial_count * tuning.class_orders + finalist_count * tuning.finalist_class_orders


def _build_experiment_state(
    connection: Connection,
    row: Row[Any],
    counts: Counter[str],
    stage_groups: list[Row[Any]],
    estimator: DurationEstimator | None,
) -> ExperimentState:
    status: Status = "cancelled" if counts["cancelled"] else "failed" if counts["failed"] else "succeeded"
    eta = None
    waiting_for = None
    if estimator and (counts["queued"] or counts["running"] or row.turn is not None):
        status = "running" if row.started or any(group.running for group in stage_groups) else "queued"
        waiting_for = _describe_missing_workers(row.requires, estimator.workers)
        loads = [
            RemainingWork(group.kind, group.workload, int(group.remaining_images), group.max_stage_images)
            for group in stage_groups
        ]
        if waiting_for is None and stage_groups:
            device = row.spec["compute"]["device"]
            eta = estimator.estimate_seconds(
                device, loads, max(group.max_priority for group in stage_groups), row.owner
            )
            if eta is not None and row.turn is not None:
                unscheduled_seconds = estimator.estimate_seconds(
                    device, _estimate_unscheduled_loads(connection, row, stage_groups)
                )
                eta = None if unscheduled_seconds is None else eta + unscheduled_seconds
    trained = sum(int(group.done) for group in stage_groups) / max(1, sum(int(group.images) for group in stage_groups))
    if row.turn is not None:
        trained *= max(counts["succeeded"], 1) / counts.total()
    return ExperimentState(
        id=row.id,
        name=row.spec["name"],
        owner=row.owner,
        created_at=row.created_at,
        status=status,
        progress=1.0 if status == "succeeded" else min(trained, 0.99),
        eta_seconds=eta,
        eta_is_upper_bound=row.turn is not None,
        runs=RunCounts(total=counts.total(), **counts),
        waiting_for=waiting_for,
        extended=row.extended,
        imported=lifecycle.IMPORTED_NOTE in row.notes,
        notes=row.notes,
        spec=row.spec | {"keep": row.keep},
    )


def _describe_missing_workers(requires: list[list[str]], workers: list[Worker]) -> str | None:
    if not workers:
        return "No worker is running yet. `cil up` starts its own; otherwise run `cil worker`."
    for tags in requires:
        if missing := min((sorted(set(tags) - set(worker.capabilities)) for worker in workers), key=len):
            hint = " Start a worker on a GPU, or submit again for the CPU." if "device:cuda" in missing else ""
            return f"No running worker has {', '.join(missing)}.{hint}"
    return None
