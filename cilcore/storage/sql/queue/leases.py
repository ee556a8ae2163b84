"""Stage leases: claim, renew, release and expire them."""

import secrets
from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import Connection, Row, case, func, select, update

from cilcore.scheduling.jobs import Job, JobStopped, ParentStage
from cilcore.spec.planning.stages import Stage
from cilcore.spec.recipe import Scoring
from cilcore.storage.sql import events, json_blobs
from cilcore.storage.sql.database import CurrentTime, iter_batches
from cilcore.storage.sql.queue import fairness, priority_queue, reconciliation
from cilcore.storage.sql.queue.reconciliation import NO_LEASE
from cilcore.storage.sql.tables import (
    ACTIVE_RUN_STATUSES,
    experiment_stages,
    experiments,
    parents,
    runs,
    stages,
    task_records,
    task_scores,
)
from cilcore.upgrades.scorings import upgrade_scoring

MAX_CONSECUTIVE_FAILURES = 5  # Any recorded task resets the count.
EXCLUSIVE_AFTER_FAILURES = 2  # A single expired lease is usually a preempted machine.


def claim_job(
    connection: Connection,
    worker: str,
    capabilities: Iterable[str],
    lease_seconds: float,
    excluded_dataset_hashes: Collection[str] = (),
) -> Job | None:
    """Lease the next ready stage to a worker.

    Args:
        connection: A write transaction.
        worker: The worker's id.
        capabilities: The worker's tags, which must cover the stage's requirements.
        lease_seconds: Time until the lease expires unless it is renewed.
        excluded_dataset_hashes: Hashes of the datasets whose stages must not be claimed.

    Returns:
        The job, or None if no stage is ready.
    """
    met_requirements = json_blobs.list_met_requirements(connection, capabilities)
    if (
        selection := priority_queue.find_next_stage(
            connection, priority_queue.select_ready_stages(met_requirements, excluded_dataset_hashes)
        )
    ) is None:
        return None
    share, row = selection
    fairness.advance_idle_users(connection, share, row.device)
    job = Job(
        _load_stage(connection, row),
        secrets.token_hex(8),
        run_exclusively=row.failures >= EXCLUSIVE_AFTER_FAILURES,
        owner=share.owner,
    )
    lease = {"attempt": job.attempt, "worker": worker, "lease_until": CurrentTime() + lease_seconds}
    connection.execute(update(stages).where(stages.c.key == row.key).values(status="running", **lease))
    run_filter = (
        runs.c.stage_key == row.key,
        runs.c.status.in_(ACTIVE_RUN_STATUSES),
        runs.c.requires.in_(met_requirements),
    )
    connection.execute(update(runs).where(*run_filter).values(status="running"))
    job.experiments = list(
        connection.scalars(select(experiment_stages.c.experiment_id).where(experiment_stages.c.stage_key == row.key))
    )
    unstarted_filter = experiments.c.id.in_(job.experiments), ~experiments.c.started
    connection.execute(update(experiments).where(*unstarted_filter).values(started=True))
    _load_job_state(connection, job, met_requirements)
    if row.kind == "base":
        job.shot_list_children = _load_shot_list_children(connection, row.key)
    events.log_event(connection, f"Worker {worker} started {job.stage}.", stage=row.key)
    return job


def has_remaining_training(connection: Connection, job: Job) -> bool:
    stage = require_lease(connection, job)
    if stage.kind == "generator":
        return job.images_done < stage.images
    return len(_get_checkpoints(connection, stage.key)) < stage.tasks


def _load_stage(connection: Connection, row: Row[Any]) -> Stage:
    bodies = json_blobs.load_blobs(connection, [row.setup, row.class_order])
    return Stage(key=row.key, setup=bodies[row.setup], order=bodies[row.class_order], seed=row.seed)


def _load_shot_list_children(connection: Connection, base: str) -> list[Stage]:
    child_keys = select(parents.c.stage_key).where(parents.c.parent_key == base)
    children = []
    for row in connection.execute(select(stages).where(stages.c.key.in_(child_keys))).all():
        if row.status == "pending":
            children.append(_load_stage(connection, row))
            if not children[-1].setup.recipe.scenario.shot_list:
                return []
    return children


def _get_checkpoints(connection: Connection, stage: str) -> dict[int, str]:
    checkpoint_filter = task_records.c.stage_key == stage, task_records.c.checkpoint.is_not(None)
    return {
        row[0]: row[1]
        for row in connection.execute(select(task_records.c.task, task_records.c.checkpoint).where(*checkpoint_filter))
    }


def _load_job_state(connection: Connection, job: Job, met_requirements: list[str]) -> None:
    job.checkpoints = _get_checkpoints(connection, job.stage.key)
    # The last checkpoint holds every corrector's predictor, so retraining it must rescore the succeeded runs too.
    has_last = connection.scalar(select(reconciliation.has_weights("final")).where(stages.c.key == job.stage.key))
    statuses = ACTIVE_RUN_STATUSES if has_last else (*ACTIVE_RUN_STATUSES, "succeeded")
    run_filter = runs.c.stage_key == job.stage.key, runs.c.status.in_(statuses), runs.c.requires.in_(met_requirements)
    scoring_ids = {
        row[0]: row[1] for row in connection.execute(select(runs.c.score_key, runs.c.corrector).where(*run_filter))
    }
    scorings = json_blobs.load_blobs(connection, scoring_ids.values())
    for key, body in ((key, scorings[blob_id]) for key, blob_id in sorted(scoring_ids.items())):
        job.scorings[key] = Scoring.model_validate(upgrade_scoring(body))
    last_tasks = select(task_scores.c.score_key, func.max(task_scores.c.task)).group_by(task_scores.c.score_key)
    job.last_scored_tasks = {
        row[0]: row[1] for row in connection.execute(last_tasks.where(task_scores.c.score_key.in_(scoring_ids)))
    }
    parent_filter = parents.c.stage_key == job.stage.key, stages.c.key == parents.c.parent_key
    for row in connection.execute(select(stages).where(*parent_filter)).all():
        grandparent_keys = connection.scalars(select(parents.c.parent_key).where(parents.c.stage_key == row.key)).all()
        job.parents.append(
            ParentStage.from_checkpoints(
                _load_stage(connection, row), _get_checkpoints(connection, row.key), grandparent_keys
            )
        )


def require_lease(connection: Connection, job: Job) -> Row[Any]:
    """Return the row of the job's stage, or raise `JobStopped` if the lease is lost. Every write starts with it."""
    row = connection.execute(
        select(stages).where(stages.c.key == job.stage.key, stages.c.attempt == job.attempt)
    ).first()
    if row is None:
        raise JobStopped
    return row


def renew_lease(connection: Connection, job: Job, lease_seconds: float) -> bool:
    """Extend the job's lease and record its progress. Return False if the job has lost the lease."""
    fairness.charge_device_time(connection, job)
    images_done = case(
        (stages.c.images < job.images_done, stages.c.images),  # A method's extra phases exceed the planned count.
        (stages.c.images_done > job.images_done, stages.c.images_done),
        else_=job.images_done,
    )
    statement = update(stages).where(stages.c.key == job.stage.key, stages.c.attempt == job.attempt)
    return (
        connection.execute(
            statement.values(lease_until=CurrentTime() + lease_seconds, images_done=images_done)
        ).rowcount
        == 1
    )


def release_stage(connection: Connection, stage: str, **values: Any) -> None:
    connection.execute(update(stages).where(stages.c.key == stage).values(status="pending", **NO_LEASE, **values))
    connection.execute(
        update(runs).where(runs.c.stage_key == stage, runs.c.status == "running").values(status="queued")
    )
    reconciliation.cancel_unneeded_stages(connection, [stage])


def release_job(connection: Connection, job: Job) -> None:
    release_stage(connection, require_lease(connection, job).key)
    events.log_event(connection, f"Released {job.stage}.", stage=job.stage.key)


def release_worker_stages(connection: Connection, worker: str) -> None:
    for stage in connection.execute(
        select(stages).where(stages.c.status == "running", stages.c.worker == worker)
    ).all():
        release_stage(connection, stage.key)
        events.log_event(
            connection, f"Worker {worker} stopped and released {_load_stage(connection, stage)}.", stage=stage.key
        )


def fail_stage(connection: Connection, stage: Row[Any], message: str, retry: bool) -> None:
    """Requeue `stage` with a delay if `retry` is true and attempts remain. Otherwise fail it and its dependent runs."""
    failures = stage.failures + 1
    loaded_stage = _load_stage(connection, stage)
    if retry and failures < MAX_CONSECUTIVE_FAILURES:
        # Move a repeatedly failing stage behind its experiments' other stages. A stage that crashes its process then
        # interrupts none of them, and a burst of preemptions cannot exhaust the attempts of the first stage.
        priority = (
            _get_max_experiment_priority(connection, stage) + 1
            if failures >= EXCLUSIVE_AFTER_FAILURES
            else stage.priority
        )
        release_stage(
            connection, stage.key, failures=failures, priority=priority, not_before=CurrentTime() + (failures - 1)
        )
        events.log_event(connection, f"Will retry {loaded_stage}: {message}", "warning", stage=stage.key)
        return
    message = f"after {failures} attempts: {message}" if retry else message
    children = select(parents.c.stage_key).where(parents.c.parent_key == stage.key)
    waiting = select(stages.c.key).where(stages.c.key.in_(children), stages.c.status == "pending")
    failed_keys = [stage.key, *connection.scalars(waiting)]
    for keys in iter_batches(failed_keys):
        connection.execute(update(stages).where(stages.c.key.in_(keys)).values(status="failed", **NO_LEASE))
        dependent = update(runs).where(runs.c.stage_key.in_(keys), runs.c.status.in_(ACTIVE_RUN_STATUSES))
        connection.execute(dependent.values(status="failed", error=events.sanitize_message(message)))
        parent_keys = select(parents.c.parent_key).where(parents.c.stage_key.in_(keys))
        reconciliation.cancel_unneeded_stages(connection, parent_keys)
    events.log_event(connection, f"Failed {loaded_stage}: {message}", "error", stage=stage.key)


def _get_max_experiment_priority(connection: Connection, stage: Row[Any]) -> float:
    experiment_ids = select(experiment_stages.c.experiment_id).where(experiment_stages.c.stage_key == stage.key)
    experiment_stage_keys = select(experiment_stages.c.stage_key).where(
        experiment_stages.c.experiment_id.in_(experiment_ids)
    )
    waiting = stages.c.key.in_(experiment_stage_keys), stages.c.status == "pending"
    return max(stage.priority, connection.scalar(select(func.max(stages.c.priority)).where(*waiting)) or 0)


def requeue_expired_leases(connection: Connection) -> None:
    expired = select(stages).where(stages.c.status == "running", stages.c.lease_until < CurrentTime())
    for stage in connection.execute(expired).all():
        message = f"worker {stage.worker} did not renew its lease: its process crashed, was killed or ran out of memory"
        fail_stage(connection, stage, message, retry=True)
