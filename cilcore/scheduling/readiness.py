"""When a stage may be claimed, and when a parent stage must be trained for it."""

from collections.abc import Callable, Iterable
from typing import Literal, get_args

StageStatus = Literal["idle", "pending", "running", "done", "failed"]
"""An idle stage is incomplete, and no active run requires it."""
ACTIVE_STAGE_STATUSES: tuple[StageStatus, ...] = ("pending", "running")


def is_stage_ready(parent_statuses: Iterable[StageStatus]) -> bool:
    """Return whether a pending stage may be claimed."""
    return all(status == "done" for status in parent_statuses)


def needs_training(status: StageStatus, has_checkpoint: bool) -> bool:
    """Return whether the parent of a pending stage must be trained, for the first time or again."""
    return status != "done" or not has_checkpoint


def filter_statuses(predicate: Callable[[StageStatus], bool]) -> list[StageStatus]:
    """Return the statuses that satisfy `predicate`, so that a database can evaluate a policy as `status IN (...)`."""
    return [status for status in get_args(StageStatus) if predicate(status)]
