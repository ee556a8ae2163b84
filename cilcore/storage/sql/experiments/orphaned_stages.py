"""Stages that no experiment references: those of a deleted experiment or of a failed import."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, delete, exists, or_, select, update

from cilcore.storage.sql.database import CurrentTime, iter_batches
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.tables import experiment_stages, stages, task_records

RESERVATION_SECONDS = 86_400
_IS_ORPHANED = (
    ~exists().where(experiment_stages.c.stage_key == stages.c.key),
    or_(stages.c.lease_until.is_(None), stages.c.lease_until < CurrentTime()),
)


def reserve_stages(connection: Connection, keys: Iterable[str]) -> None:
    """Protect an import's stages until its experiment exists. The reservation expires if the process dies."""
    _set_lease_expiry(connection, keys, CurrentTime() + RESERVATION_SECONDS)


def release_stages(connection: Connection, keys: Iterable[str]) -> None:
    _set_lease_expiry(connection, keys, None)


def _set_lease_expiry(connection: Connection, keys: Iterable[str], until: Any) -> None:
    for batch in iter_batches(keys):
        connection.execute(update(stages).where(stages.c.key.in_(batch)).values(lease_until=until))


def find_orphaned_stages(connection: Connection) -> list[str]:
    """Return the keys of the orphaned stages in deletion order: trajectories first."""
    return list(connection.scalars(select(stages.c.key).where(*_IS_ORPHANED).order_by(stages.c.kind != "trajectory")))


def delete_orphaned_stages(connection: Connection, keys: Sequence[str]) -> list[str]:
    """Delete those of `keys` that are still orphaned. Return their files, to delete after the commit."""
    files: list[str] = []
    # A new experiment may reuse an orphaned trajectory, so its parents must not be deleted before it.
    for kind_filter in (
        stages.c.kind == "trajectory",
        ~reconciliation.has_child(reconciliation.related_stages.c.kind == "trajectory"),
    ):
        orphaned_keys = list(
            connection.scalars(select(stages.c.key).where(stages.c.key.in_(keys), kind_filter, *_IS_ORPHANED))
        )
        checkpoint_filter = task_records.c.stage_key.in_(orphaned_keys), task_records.c.checkpoint.is_not(None)
        files += connection.scalars(select(task_records.c.checkpoint).where(*checkpoint_filter))
        connection.execute(delete(stages).where(stages.c.key.in_(orphaned_keys)))
    return files
