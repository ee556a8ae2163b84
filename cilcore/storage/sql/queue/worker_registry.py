"""The worker registry: each worker's liveness and capabilities, and the measured throughput."""

import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, delete, exists, insert, or_, select, update

from cilcore.scheduling.jobs import Job
from cilcore.spec.catalog import Catalog, CatalogEntry
from cilcore.storage.sql.database import CurrentTime, insert_missing
from cilcore.storage.sql.tables import stages, throughput, workers

THROUGHPUT_EMA_WEIGHT = 0.2
RELOAD_SECONDS = 120
UNRESPONSIVE_SECONDS = 3
is_alive = (workers.c.alive_until > CurrentTime()).label("alive")


class Worker(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    host: str
    pid: int
    device: str
    device_name: str
    lanes: int
    cores: int
    has_bf16: bool
    started_at: datetime
    alive_until: datetime
    alive: bool
    capabilities: list[str]
    stages: list[str]
    """Keys of the stages that the worker is running."""
    plugin_error: str | None
    """The error, if the worker's plug-ins were edited and no longer load."""


def register_worker(connection: Connection, lease_seconds: float, **worker: Any) -> None:
    """Insert `worker`, replacing stopped workers on its host and device, and its own row from before a reload."""
    machine_filter = workers.c.host == worker["host"], workers.c.device == worker["device"]
    connection.execute(delete(workers).where(*machine_filter, or_(~is_alive, workers.c.pid == worker["pid"])))
    connection.execute(
        insert(workers).values(started_at=CurrentTime(), alive_until=CurrentTime() + lease_seconds, **worker)
    )


def delete_reloading_workers(connection: Connection, host: str, except_pids: Iterable[int]) -> None:
    """Delete the workers on `host` that exited while reloading, so that submissions do not wait for them."""
    connection.execute(
        delete(workers).where(workers.c.host == host, workers.c.reloading, workers.c.pid.not_in(except_pids))
    )


def record_heartbeat(connection: Connection, worker: str, seconds: float, **changes: Any) -> bool:
    """Mark `worker` as alive for `seconds`. Return False if its row has been deleted, and it must register again."""
    statement = update(workers).where(workers.c.id == worker)
    return connection.execute(statement.values(alive_until=CurrentTime() + seconds, **changes)).rowcount == 1


def list_workers(connection: Connection, only_alive: bool = False) -> list[Worker]:
    """Return the workers, live ones first and then newest first."""
    query = select(workers, is_alive).order_by(is_alive.desc(), workers.c.started_at.desc())
    rows = connection.execute(query.where(is_alive) if only_alive else query).mappings().all()
    running = connection.execute(select(stages.c.worker, stages.c.key).where(stages.c.status == "running")).all()
    return [Worker(**row, stages=[key for worker, key in running if worker == row["id"]]) for row in rows]


def build_catalog(connection: Connection) -> Catalog:
    """Merge the built-in components and the workers' plug-ins. If versions differ, the newest live worker's is used."""
    published = connection.scalars(select(workers.c.plugins).order_by(is_alive, workers.c.started_at))
    return Catalog.with_plugins(CatalogEntry.model_validate(entry) for entries in published for entry in entries)


def has_checked_plugins(connection: Connection, since: float) -> bool:
    """Return whether every responsive worker with plug-ins has verified after `since` that their code is current."""
    is_due = workers.c.checked_at.between(CurrentTime() - UNRESPONSIVE_SECONDS, since)
    return not connection.scalar(select(exists().where(is_alive, or_(workers.c.reloading, is_due))))


def record_throughput(connection: Connection, job: Job) -> None:
    """Update the exponential moving averages of the job's throughput in training and in computing frozen features."""
    config = job.stage.setup
    if job.feature_images:  # One job computes them on the whole device.
        _blend_throughput(connection, config.feature_workload, job.feature_images / job.feature_seconds, 1)
    if job.images_trained and job.device_share:
        seconds = time.monotonic() - job.started_at - job.feature_seconds
        _blend_throughput(connection, config.workload, job.images_trained / seconds, job.device_share)


def _blend_throughput(connection: Connection, workload: str, per_stage: float, device_share: float) -> None:
    measured = {"per_stage": per_stage, "per_device": per_stage / device_share}
    insert_missing(connection, throughput, [{"workload": workload, **measured}])
    blended = {
        name: throughput.c[name] + THROUGHPUT_EMA_WEIGHT * (value - throughput.c[name])
        for name, value in measured.items()
    }
    connection.execute(update(throughput).where(throughput.c.workload == workload).values(blended))
