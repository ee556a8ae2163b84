"""Select the next ready stage: users are ordered by device time, and each user's stages by priority, lowest first."""

from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import Connection, Row, Select, exists, or_, select, update

from cilcore.scheduling.jobs import Job
from cilcore.scheduling.readiness import filter_statuses, is_stage_ready
from cilcore.storage.sql import json_blobs
from cilcore.storage.sql.database import CurrentTime
from cilcore.storage.sql.queue import fairness, reconciliation
from cilcore.storage.sql.queue.reconciliation import related_stages
from cilcore.storage.sql.tables import ACTIVE_RUN_STATUSES, experiment_stages, experiments, parents, runs, stages

_BLOCKING_STATUSES = filter_statuses(lambda parent_status: not is_stage_ready([parent_status]))


def select_ready_stages(met_requirements: list[str], excluded_dataset_hashes: Collection[str]) -> Select[Any]:
    blocked = exists().where(
        parents.c.stage_key == stages.c.key,
        related_stages.c.key == parents.c.parent_key,
        related_stages.c.status.in_(_BLOCKING_STATUSES),
    )
    ready = select(stages).where(
        stages.c.status == "pending",
        stages.c.not_before <= CurrentTime(),
        stages.c.requires.in_(met_requirements),
        ~blocked,
        or_(stages.c.kind != "trajectory", reconciliation.has_active_run(runs.c.requires.in_(met_requirements))),
    )
    if excluded_dataset_hashes:
        ready = ready.where(stages.c.setup.not_in(json_blobs.select_config_ids(excluded_dataset_hashes)))
    return ready.order_by(stages.c.priority)


def count_claimable_stages(connection: Connection, capabilities: Iterable[str], limit: int) -> int:
    """Return how many ready stages a worker with `capabilities` can claim, up to `limit`."""
    ready = select_ready_stages(json_blobs.list_met_requirements(connection, capabilities), ())
    return len(connection.execute(ready.limit(limit)).all())


def find_next_stage(connection: Connection, ready: Select[Any]) -> tuple[fairness.UserShare, Row[Any]] | None:
    """Return the user with the least device time who has a stage in `ready`, and their first such stage."""
    if (first := connection.execute(ready.limit(1)).first()) is None:
        return None
    shares = fairness.list_user_shares(connection, first.device)
    for share in shares:
        if row := first if len(shares) == 1 else connection.execute(ready.where(share.stage_filter).limit(1)).first():
            return share, row
    return None


def advance_virtual_time(connection: Connection, job: Job, gigaflops: float) -> None:
    """Add the `gigaflops` that the job has just trained to its stage's priority, which moves it back in the queue."""
    statement = update(stages).where(stages.c.key == job.stage.key)
    connection.execute(statement.values(priority=stages.c.priority + gigaflops))


def should_preempt(connection: Connection, job: Job, capabilities: Iterable[str]) -> bool:
    """Return whether another experiment has a ready stage that would be claimed before the job's."""
    other_experiments = select(experiments.c.id).where(fairness.is_active, experiments.c.id.not_in(job.experiments))
    if not connection.scalar(other_experiments.limit(1)):
        return False
    job_filter = experiment_stages.c.stage_key == stages.c.key, experiment_stages.c.experiment_id.in_(job.experiments)
    other_stages = select_ready_stages(json_blobs.list_met_requirements(connection, capabilities), ()).where(
        ~exists().where(*job_filter)
    )
    if (selection := find_next_stage(connection, other_stages)) is None:
        return False
    next_share, stage = selection
    if next_share.owner == job.owner:
        return stage.priority < connection.scalar(select(stages.c.priority).where(stages.c.key == job.stage.key))
    shares = fairness.list_user_shares(connection, stage.device)
    return any(share.owner == job.owner and share.seconds > next_share.seconds for share in shares)


def has_runs_requiring(connection: Connection, capabilities: Iterable[str], tags: Iterable[str]) -> bool:
    """Return whether a worker with `capabilities` can serve an active run that requires one of `tags`."""
    met_requirements = set(json_blobs.list_met_requirements(connection, capabilities))
    met_requirements -= set(json_blobs.list_met_requirements(connection, set(capabilities) - set(tags)))
    return bool(
        connection.scalar(
            select(exists().where(runs.c.status.in_(ACTIVE_RUN_STATUSES), runs.c.requires.in_(met_requirements)))
        )
    )
