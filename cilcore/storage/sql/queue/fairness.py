"""Fair sharing of each kind of device between users, by the device time charged to them."""

import time
from collections import defaultdict
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, func, select, true, update

from cilcore.scheduling.jobs import Job
from cilcore.storage.sql.database import insert_missing
from cilcore.storage.sql.tables import ACTIVE_RUN_STATUSES, device_time, experiment_stages, experiments, runs, stages

owner_name = func.coalesce(experiments.c.owner, "")
is_active = exists().where(runs.c.experiment_id == experiments.c.id, runs.c.status.in_(ACTIVE_RUN_STATUSES))


class UserShare(NamedTuple):
    """A user with active experiments, and the device time charged to them."""

    owner: str
    seconds: float
    stage_filter: ColumnElement[bool]
    """SQL condition that selects the stages of those experiments."""


def list_user_shares(connection: Connection, device: str) -> list[UserShare]:
    """Return the users with active experiments, least device time first. A new user starts at the minimum."""
    active = defaultdict(list)
    for experiment, owner in connection.execute(select(experiments.c.id, owner_name).where(is_active)):
        active[owner].append(experiment)
    times = select(device_time.c.owner, device_time.c.seconds).where(device_time.c.device == device)
    seconds_by_owner = {row.owner: row.seconds for row in connection.execute(times)}
    min_seconds = min(seconds_by_owner.values(), default=0.0)
    shares = [
        UserShare(owner, seconds_by_owner.get(owner, min_seconds), _is_required_by(ids) if len(active) > 1 else true())
        for owner, ids in active.items()
    ]
    return sorted(shares, key=lambda share: (share.seconds, share.owner in seconds_by_owner, share.owner))


def _is_required_by(ids: list[str]) -> ColumnElement[bool]:
    return exists().where(experiment_stages.c.stage_key == stages.c.key, experiment_stages.c.experiment_id.in_(ids))


def advance_idle_users(connection: Connection, share: UserShare, device: str) -> None:
    """Raise every user's device time to at least `share.seconds`, so that idle users gain no priority."""
    insert_missing(connection, device_time, [{"owner": share.owner, "device": device, "seconds": share.seconds}])
    statement = update(device_time).where(device_time.c.device == device, device_time.c.seconds < share.seconds)
    connection.execute(statement.values(seconds=share.seconds))


def charge_device_time(connection: Connection, job: Job) -> None:
    """Charge the job's owner for the time since the last charge, weighted by `job.device_share`."""
    since = job.charged_until
    job.charged_until = time.monotonic()
    account_filter = device_time.c.owner == job.owner, device_time.c.device == job.stage.setup.compute.device
    seconds = device_time.c.seconds + (job.charged_until - since) * job.device_share
    connection.execute(update(device_time).where(*account_filter).values(seconds=seconds))
