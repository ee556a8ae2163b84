"""The event log of an experiment and of its stages."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, Subquery, func, insert, select, union_all

from cilcore.spec.dataset_info import DatasetInfo
from cilcore.storage.sql import json_blobs
from cilcore.storage.sql.database import CurrentTime, iter_batches
from cilcore.storage.sql.tables import IS_TRIAL, events, experiment_stages, experiments, parents, runs, stages

Level = Literal["info", "warning", "error"]
LEVELS: tuple[Level, ...] = get_args(Level)
MAX_LISTED_NAMES = 4
FindDataset = Callable[[str], DatasetInfo | None]


class Event(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: int
    at: datetime
    level: Level
    stage: str | None
    arms: list[str]
    """Names of the experiment's arms that depend on the stage."""
    classes: list[str]
    """Classes that the stage generates, if it is a generator."""
    message: str


def sanitize_message(message: str) -> str:
    """Truncate `message`, and remove the NULs and lone surrogates that Postgres or UTF-8 cannot store."""
    return message.replace("\0", "").encode(errors="replace").decode()[:20_000]


def log_event(
    connection: Connection, message: str, level: Level = "info", experiment: str | None = None, stage: str | None = None
) -> None:
    values = {"experiment_id": experiment, "stage_key": stage, "level": level, "message": sanitize_message(message)}
    connection.execute(insert(events).values(at=CurrentTime(), **values))


def _select_event_ids(experiment: str, level: Level) -> Subquery:
    query = select(events.c.id)
    if level != LEVELS[0]:
        query = query.where(events.c.level.in_(LEVELS[LEVELS.index(level) :]))
    # A stage event with an `experiment_id` is visible only to that experiment.
    shared = query.join(experiment_stages, experiment_stages.c.stage_key == events.c.stage_key).where(
        events.c.experiment_id.concat("").is_(None)
    )
    return union_all(
        query.where(events.c.experiment_id == experiment), shared.where(experiment_stages.c.experiment_id == experiment)
    ).subquery()


def count_events(connection: Connection, experiment: str, level: Level = "info") -> int:
    return connection.scalar(select(func.count()).select_from(_select_event_ids(experiment, level))) or 0


def read_events(
    connection: Connection,
    experiment: str,
    limit: int | None,
    offset: int,
    level: Level = "info",
    find_dataset: FindDataset = lambda _: None,
) -> Iterator[Event]:
    """Yield the experiment's events at `level` or above, oldest first.

    Stored messages name a stage by its key, because experiments share stages. The key is replaced by this experiment's
    arm or class names.
    """
    ids = _select_event_ids(experiment, level)
    arm_names = [
        arm["name"]
        for arm in connection.scalar(select(experiments.c.spec["arms"]).where(experiments.c.id == experiment)) or []
    ]
    for batch in iter_batches(
        connection.scalars(select(ids.c.id).order_by(ids.c.id).limit(limit).offset(offset)).all()
    ):
        query = select(*events.c["id", "at", "level", "stage_key", "message"]).where(events.c.id.in_(batch))
        rows = connection.execute(query.order_by(events.c.id)).all()
        keys = {row.stage_key for row in rows} - {None}
        arms_by_stage = _get_arms_by_stage(connection, experiment, keys)
        classes_by_stage = _get_classes_by_stage(connection, keys, find_dataset)
        for event_id, timestamp, event_level, stage, message in rows:
            arms = [arm_names[arm] for arm in sorted(arms_by_stage[stage])]
            classes = classes_by_stage.get(stage, [])
            if classes or arms:
                subject = (
                    f"class{'es' * (len(classes) > 1)} {_format_names(classes)}" if classes else _format_names(arms)
                )
                message = message.replace(f" {stage[:8]}", f" of {subject}", 1)
            yield Event(
                id=event_id, at=timestamp, level=event_level, stage=stage, arms=arms, classes=classes, message=message
            )


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _get_arms_by_stage(connection: Connection, experiment: str, keys: Iterable[str]) -> dict[str, set[int]]:
    # Concatenating "" makes SQLite use the index on `stage_key` instead of scanning all the experiment's runs.
    experiment_filter = (runs.c.experiment_id.concat("") == experiment) & ~IS_TRIAL
    direct = select(runs.c.stage_key, runs.c.arm).where(experiment_filter, runs.c.stage_key.in_(keys))
    inherited = select(parents.c.parent_key, runs.c.arm).join(runs, runs.c.stage_key == parents.c.stage_key)
    arms_by_stage = defaultdict(set)
    for stage, arm in connection.execute(
        direct.union(inherited.where(experiment_filter, parents.c.parent_key.in_(keys)))
    ):
        arms_by_stage[stage].add(arm)
    return arms_by_stage


def _get_classes_by_stage(
    connection: Connection, keys: Iterable[str], find_dataset: FindDataset
) -> dict[str, list[str]]:
    query = select(*stages.c["key", "setup", "class_order"]).where(stages.c.key.in_(keys), stages.c.kind == "generator")
    rows = connection.execute(query).all()
    bodies = json_blobs.load_blobs(connection, {document for row in rows for document in row[1:]})
    datasets = {setup: find_dataset(bodies[setup]["dataset_hash"]) for setup in {row.setup for row in rows}}
    return {
        key: [str((info.class_names or info.labels)[class_index]) for class_index in bodies[order]]
        for key, setup, order in rows
        if (info := datasets[setup])
    }
