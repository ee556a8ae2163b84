"""Apply the retention policy to the database. Callers delete the returned files once the transaction has committed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

from sqlalchemy import ColumnElement, Connection, Select, and_, exists, func, or_, select, update

from cilcore.scheduling.readiness import ACTIVE_STAGE_STATUSES
from cilcore.scheduling.retention import StageUsage, decide_retention, select_expired_checkpoints
from cilcore.spec.planning.retention import RETENTION_RULES
from cilcore.spec.planning.stages import StageConfig
from cilcore.spec.study import Keep
from cilcore.storage.sql import json_blobs
from cilcore.storage.sql.database import iter_batches
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.tables import experiment_stages, experiments, runs, stages, task_records

KEEP_LEVELS: tuple[Keep, ...] = get_args(Keep)


def expire_checkpoints(
    connection: Connection, stage_keys: Select[Any] | list[str], include_unfinished: bool = False
) -> list[str]:
    """Clear the checkpoints of `stage_keys` that `decide_retention` does not retain, and return their files."""
    files: list[str] = []
    for usages in iter_batches(_iter_usages(connection, stage_keys)):
        rules = {key: rule for key, usage in usages if (rule := decide_retention(usage, include_unfinished)) != "every"}
        if not rules:
            continue
        checkpoints: dict[str, dict[int, str | None]] = defaultdict(dict)
        stage_filter = task_records.c.stage_key.in_(rules)
        for key, task, path in connection.execute(
            select(*task_records.c["stage_key", "task", "checkpoint"]).where(stage_filter)
        ):
            checkpoints[key][task] = path
        keys_by_task = defaultdict(list)
        for key, rule in rules.items():
            for task, path in select_expired_checkpoints(checkpoints[key], rule).items():
                keys_by_task[task].append(key)
                files.append(path)
        for task, keys in keys_by_task.items():
            statement = update(task_records).where(task_records.c.stage_key.in_(keys), task_records.c.task == task)
            connection.execute(statement.values(checkpoint=None, checkpoint_bytes=0))
    return files


def _iter_usages(connection: Connection, stage_keys: Select[Any] | list[str]) -> Iterator[tuple[str, StageUsage]]:
    """Yield the key and usage of each of `stage_keys` that has a checkpoint."""
    child_status = reconciliation.related_stages.c.status
    has_run = exists().where(runs.c.stage_key == stages.c.key)
    child_has_run = reconciliation.has_child(runs.c.stage_key == reconciliation.related_stages.c.key)
    query = select(
        stages.c.key,
        stages.c.kind,
        stages.c.status,
        reconciliation.has_child(child_status.in_(ACTIVE_STAGE_STATUSES)),
        reconciliation.has_child(child_status != "done"),
        or_(has_run, child_has_run),
    ).where(stages.c.key.in_(stage_keys), reconciliation.has_checkpoint())
    owners = select(experiment_stages.c.stage_key, experiments.c.keep, experiments.c.turn.is_not(None)).join(
        experiments
    )
    for rows in iter_batches(connection.execute(query).all()):
        keep_levels = defaultdict(set)
        tuning_keys = set()
        batch_filter = experiment_stages.c.stage_key.in_([row.key for row in rows])
        for key, keep, is_tuning in connection.execute(owners.where(batch_filter)):
            keep_levels[key].add(keep)
            if is_tuning:
                tuning_keys.add(key)
        for key, kind, status, has_active_child, has_unfinished_child, is_used_by_run in rows:
            if not is_used_by_run and key not in tuning_keys:  # No model is exported from a trial or a dropped run.
                keep_levels[key] &= {"all"}
            yield (
                key,
                StageUsage(kind, status, keep_levels[key], has_active_child, has_unfinished_child, key in tuning_keys),
            )


def _is_retained() -> ColumnElement[bool]:
    """Return the SQL condition that an experiment's `keep` retains a checkpoint of the stage."""
    conditions = (
        and_(experiments.c.keep == keep, stages.c.kind == kind)
        for keep, rules in RETENTION_RULES.items()
        for kind, rule in rules.items()
        if rule != "none"
    )
    return exists().where(
        experiment_stages.c.stage_key == stages.c.key,
        experiments.c.id == experiment_stages.c.experiment_id,
        or_(*conditions),
    )


def reduce_retention(connection: Connection, experiment: str, keep: Keep) -> list[str]:
    """Lower the experiment's `keep`, if it is higher, and return the files that expire."""
    higher = experiments.c.id == experiment, experiments.c.keep.in_(KEEP_LEVELS[KEEP_LEVELS.index(keep) + 1 :])
    connection.execute(update(experiments).where(*higher).values(keep=keep))
    return expire_checkpoints(connection, reconciliation.select_stage_keys(experiment), include_unfinished=True)


def list_checkpoint_files(connection: Connection, stage: str | None = None) -> set[str]:
    query = select(task_records.c.checkpoint).where(task_records.c.checkpoint.is_not(None))
    return set(connection.scalars(query if stage is None else query.where(task_records.c.stage_key == stage)))


def get_last_checkpoint(connection: Connection, stage: str) -> str | None:
    latest = select(task_records.c.checkpoint).where(task_records.c.stage_key == stage)
    return connection.scalar(latest.order_by(task_records.c.task.desc()).limit(1))


def list_running_attempts(connection: Connection) -> set[str]:
    return set(connection.scalars(select(stages.c.attempt).where(stages.c.status == "running")))


def list_configs_in_use(connection: Connection) -> list[StageConfig]:
    """Return the configurations of the stages that are active, or whose checkpoints an experiment retains."""
    used = select(stages.c.setup).where(or_(stages.c.status.in_(ACTIVE_STAGE_STATUSES), _is_retained())).distinct()
    return [
        StageConfig.model_validate(body)
        for body in json_blobs.load_blobs(connection, connection.scalars(used)).values()
    ]


def sum_bytes_by_experiment(connection: Connection) -> list[dict[str, Any]]:
    """Return each experiment's checkpoint size, largest first. A shared checkpoint counts for every experiment."""
    total_bytes = func.sum(task_records.c.checkpoint_bytes).label("checkpoint_bytes")
    usage = select(experiment_stages.c.experiment_id, total_bytes).join(
        task_records, task_records.c.stage_key == experiment_stages.c.stage_key
    )
    totals = usage.where(task_records.c.checkpoint.is_not(None)).group_by(experiment_stages.c.experiment_id).subquery()
    name = experiments.c.spec["name"].as_string().label("name")
    query = select(experiments.c.id, name, experiments.c.keep, totals.c.checkpoint_bytes)
    query = query.join(totals, totals.c.experiment_id == experiments.c.id).where(totals.c.checkpoint_bytes > 0)
    return [dict(row) for row in connection.execute(query.order_by(totals.c.checkpoint_bytes.desc())).mappings()]
