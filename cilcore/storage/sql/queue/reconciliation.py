"""Reconcile the status of stages with the active runs that require them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Text, case, cast, exists, func, or_, select, true, update

from cilcore.results.metrics import TASK_AWARE_ACCURACY, TASK_METRICS
from cilcore.scheduling.readiness import ACTIVE_STAGE_STATUSES, filter_statuses, needs_training
from cilcore.spec.planning.planner import PlannedRun
from cilcore.spec.planning.retention import RETENTION_RULES
from cilcore.spec.study import Keep, ResolvedArm
from cilcore.storage.sql.database import iter_batches
from cilcore.storage.sql.queue.fairness import owner_name
from cilcore.storage.sql.tables import (
    ACTIVE_RUN_STATUSES,
    experiment_stages,
    experiments,
    parents,
    runs,
    scores,
    stages,
    task_records,
    task_scores,
)

NO_LEASE: dict[str, Any] = {"attempt": None, "worker": None, "lease_until": None}
related_stages = stages.alias("relatives")


def select_stage_keys(experiment: str) -> Select[Any]:
    return select(experiment_stages.c.stage_key).where(experiment_stages.c.experiment_id == experiment)


def has_active_run(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(runs.c.stage_key == stages.c.key, runs.c.status.in_(ACTIVE_RUN_STATUSES), *conditions)


def has_child(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(
        parents.c.parent_key == stages.c.key, related_stages.c.key == parents.c.stage_key, *conditions
    )


def has_checkpoint() -> ColumnElement[bool]:
    return exists().where(task_records.c.stage_key == stages.c.key, task_records.c.checkpoint.is_not(None))


def has_weights(keep: Keep) -> ColumnElement[bool]:
    """Return the SQL form of `has_required_checkpoints`, for set-based queries on completed trajectories."""
    checkpoint_filter = task_records.c.stage_key == stages.c.key, task_records.c.checkpoint.is_not(None)
    count = select(func.count()).where(*checkpoint_filter).correlate(stages).scalar_subquery()
    later = task_records.alias("later")
    is_last = ~exists().where(later.c.stage_key == task_records.c.stage_key, later.c.task > task_records.c.task)
    has_last = exists().where(*checkpoint_filter, is_last).correlate(stages)
    return {"every": count >= stages.c.tasks, "last": has_last, "none": true()}[RETENTION_RULES[keep]["trajectory"]]


def replace_outdated_score_keys(
    connection: Connection, arms: Sequence[ResolvedArm], planned_runs: list[PlannedRun]
) -> list[PlannedRun]:
    """Give a run another score key if it requests one of `TASK_METRICS`, and its key's stored scores lack them."""
    requesting_arms = {index for index, arm in enumerate(arms) if any(m.kind in TASK_METRICS for m in arm.metrics)}
    outdated = select(task_scores.c.score_key).where(~cast(task_scores.c.facts, Text).contains(TASK_AWARE_ACCURACY))
    outdated_keys = set[str]()
    for keys in iter_batches({run.score for run in planned_runs if run.arm in requesting_arms}):
        outdated_keys.update(connection.scalars(outdated.where(task_scores.c.score_key.in_(keys))))
    return [
        run._replace(score=f"{run.score}-metrics") if run.arm in requesting_arms and run.score in outdated_keys else run
        for run in planned_runs
    ]


def complete_cached_runs(connection: Connection, experiment: str, keep: Keep = "none") -> None:
    """Mark as succeeded the queued runs that already have their scores and the checkpoints that `keep` retains."""
    finished = exists().where(scores.c.key == runs.c.score_key, scores.c.finished)
    queued = runs.c.experiment_id == experiment, runs.c.status == "queued"
    has_checkpoints = exists().where(stages.c.key == runs.c.stage_key, has_weights(keep))
    connection.execute(update(runs).where(*queued, finished, has_checkpoints).values(status="succeeded"))


def enqueue_stages(connection: Connection, experiment: str) -> None:
    """Complete the experiment's queued runs that are cached, and queue the stages that the others require."""
    keep, owner = connection.execute(select(experiments.c.keep, owner_name).where(experiments.c.id == experiment)).one()
    complete_cached_runs(connection, experiment, keep)
    experiment_filter = stages.c.key.in_(select_stage_keys(experiment))
    requeue = update(stages).values(status="pending", failures=0, not_before=0, images_done=0, priority=float("inf"))
    is_inactive = stages.c.status.not_in(ACTIVE_STAGE_STATUSES)
    connection.execute(requeue.where(experiment_filter, is_inactive, has_active_run()))
    has_pending_child = has_child(related_stages.c.status == "pending")
    is_untrained = or_(
        stages.c.status.in_(filter_statuses(lambda status: needs_training(status, has_checkpoint=True))),
        stages.c.status.in_(filter_statuses(lambda status: needs_training(status, has_checkpoint=False)))
        & ~has_checkpoint(),
    )
    connection.execute(requeue.where(experiment_filter, is_inactive, has_pending_child, is_untrained))
    _assign_priorities(connection, experiment, owner)


def _assign_priorities(connection: Connection, experiment: str, owner: str) -> None:
    """Set each pending stage's priority to the owner's virtual time plus the experiment's work before the stage."""
    owner_filter = (
        experiment_stages.c.stage_key == stages.c.key,
        experiments.c.id == experiment_stages.c.experiment_id,
        owner_name == owner,
    )
    belongs_to_owner = exists().where(*owner_filter)
    virtual_time = connection.scalar(
        select(func.max(stages.c.priority)).where(stages.c.status == "running", belongs_to_owner)
    )
    if virtual_time is None:
        waiting = stages.c.status == "pending", stages.c.priority < float("inf"), belongs_to_owner
        virtual_time = (
            connection.scalar(select(stages.c.priority).where(*waiting).order_by(stages.c.priority).limit(1)) or 0.0
        )
    experiment_filter = (
        experiment_stages.c.experiment_id == experiment,
        experiment_stages.c.stage_key == stages.c.key,
        stages.c.status == "pending",
    )
    first_offset = connection.scalar(select(func.min(experiment_stages.c.position)).where(*experiment_filter)) or 0.0
    priority = experiment_stages.c.position + (virtual_time - first_offset)
    min_priority = case((priority < stages.c.priority, priority), else_=stages.c.priority)
    connection.execute(update(stages).where(*experiment_filter).values(priority=min_priority))


def cancel_unneeded_stages(connection: Connection, stage_keys: Select[Any] | list[str]) -> None:
    """Mark as idle those of `stage_keys` that no active run requires. Their jobs stop at the next heartbeat."""
    statement = update(stages).where(stages.c.key.in_(stage_keys), stages.c.status.in_(ACTIVE_STAGE_STATUSES))
    statement = statement.values(status="idle", **NO_LEASE)
    connection.execute(statement.where(stages.c.kind == "trajectory", ~has_active_run()))
    # A trajectory lists all its generators as parents, so only trajectories count as dependents.
    is_required = has_child(related_stages.c.kind == "trajectory", related_stages.c.status.in_(ACTIVE_STAGE_STATUSES))
    connection.execute(statement.where(stages.c.kind != "trajectory", ~is_required))
