"""Create, modify and delete experiments. Modifying functions run in the caller's write transaction."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, exists, func, insert, select, update

from cilcore.errors import Conflict, NotFound
from cilcore.jsontypes import Json
from cilcore.results.bundle import Provenance
from cilcore.results.tuning_state import TuningState
from cilcore.scheduling.cost_bounds import CostBounds
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.planner import Plan, PlannedRun, PlannedStage, make_plan
from cilcore.spec.resolution.overrides import OverriddenField
from cilcore.spec.study import ResolvedArm, Study
from cilcore.storage.sql import events
from cilcore.storage.sql.database import CurrentTime, insert_missing, iter_batches, update_planner_statistics
from cilcore.storage.sql.experiments import retention
from cilcore.storage.sql.json_blobs import BlobCollector
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.tables import (
    ACTIVE_RUN_STATUSES,
    IS_TRIAL,
    UNSCHEDULED,
    experiment_stages,
    experiments,
    parents,
    runs,
    stages,
)

IMPORTED_NOTE = "Imported, without weights."
"""The note that marks an experiment as imported from a bundle."""
RETRYABLE_STATUSES = ("failed", "cancelled")


class SubmitRequest(NamedTuple):
    """A request's owner, and the key and hash that identify a duplicate of it."""

    idempotency_key: str | None
    request_hash: str
    owner: str | None = None

    @classmethod
    def from_key(cls, key: str | None, request_hash: str, owner: str | None) -> SubmitRequest:
        """Scope `key` to `owner`, so that two users who choose the same key get separate experiments."""
        return cls(compute_digest(owner, key) if key and owner else key, request_hash, owner)


@dataclass(frozen=True)
class Submission:
    study: Study
    provenance: Provenance
    plan: Plan
    notes: list[str]
    salt: str
    cost_bounds: CostBounds | None = None
    overridden: Sequence[OverriddenField] = ()

    @classmethod
    def from_study(
        cls, study: Study, provenance: Provenance, notes: list[str], salt: str, limit_factor: float = 1
    ) -> Submission:
        plan = make_plan(study, provenance.datasets, provenance.build_catalog(), salt, limit_factor)
        return cls(study, provenance, plan, notes, salt)

    def to_columns(self) -> dict[str, Any]:
        spec = self.study.model_dump(mode="json")
        provenance = self.provenance.model_dump(mode="json")
        return {"spec": spec, "provenance": provenance, "requires": self.plan.requires, "notes": self.notes}


def get_experiment(connection: Connection, experiment: str) -> Row[Any]:
    """Return the experiment's row. Raise `NotFound` if it does not exist."""
    row = connection.execute(select(experiments).where(experiments.c.id == experiment)).first()
    if row is None:
        raise NotFound(f"there is no experiment {experiment!r}")
    return row


def find_idempotent_experiment(connection: Connection, request: SubmitRequest) -> str | None:
    """Return the id of the experiment created with the request's key, if any. Raise `Conflict` if the hash differs."""
    idempotency_key, request_hash, _ = request
    query = select(experiments.c.id, experiments.c.request_hash).where(experiments.c.idempotency_key == idempotency_key)
    row = connection.execute(query).first() if idempotency_key else None
    if row and row.request_hash != request_hash:
        raise Conflict(f"this Idempotency-Key was used for another request, which created experiment {row.id}")
    return row.id if row else None


def create_experiment(connection: Connection, experiment: str, submission: Submission, request: SubmitRequest) -> None:
    """Store an experiment with its runs queued. The caller must then call `enqueue_stages`.

    Args:
        connection: A write transaction.
        experiment: The new experiment's id.
        submission: The resolved study and its plan.
        request: The owner and idempotency key to store.
    """
    values = {"id": experiment, "salt": submission.salt, "keep": submission.study.keep, **submission.to_columns()}
    values |= request._asdict()
    connection.execute(insert(experiments).values(created_at=CurrentTime(), started=False, extended=False, **values))
    added = _add_runs(connection, experiment, submission)
    events.log_event(connection, f"Submitted {added:,} runs.", experiment=experiment)


def extend_experiment(connection: Connection, previous: Row[Any], submission: Submission) -> None:
    """Add and queue the runs of `submission` that the experiment lacks.

    Args:
        connection: A write transaction.
        previous: The experiment's row when `submission` was prepared.
        submission: The extended study and its plan.

    Raises:
        Conflict: The experiment has changed since `previous` was read.
    """
    _check_unchanged(connection, previous)
    had_results = connection.scalar(
        select(exists().where(runs.c.experiment_id == previous.id, ~IS_TRIAL, runs.c.status == "succeeded"))
    )
    _restart_if_ended(connection, previous.id)
    if added := _add_runs(connection, previous.id, submission):
        values = submission.to_columns()
        is_longer = any(values["spec"][repeats] != previous.spec[repeats] for repeats in ("class_orders", "seeds"))
        if had_results and is_longer:
            values["extended"] = True
            values["provenance"]["repeats_added"] = True
        connection.execute(update(experiments).where(experiments.c.id == previous.id).values(values))
        events.log_event(connection, f"Extended by {added:,} runs.", experiment=previous.id)
        reconciliation.enqueue_stages(connection, previous.id)


def _check_unchanged(connection: Connection, previous: Row[Any]) -> None:
    if (
        stored := get_experiment(connection, previous.id)
    ).spec != previous.spec or stored.provenance != previous.provenance:
        raise Conflict(f"experiment {previous.id} was modified concurrently; try again")


def remove_arms(connection: Connection, previous: Row[Any], submission: Submission, arm_indices: list[int]) -> None:
    """Delete arms with their runs. Stages that only they required become orphaned.

    Args:
        connection: A write transaction.
        previous: The experiment's row when `submission` was prepared.
        submission: The study without those arms.
        arm_indices: Indices into the arms of `previous`.

    Raises:
        Conflict: The experiment has changed since `previous` was read.
    """
    _check_unchanged(connection, previous)
    experiment_filter = runs.c.experiment_id == previous.id
    connection.execute(delete(runs).where(experiment_filter, runs.c.arm.in_(arm_indices)))
    for arm_index in sorted(arm_indices, reverse=True):
        connection.execute(update(runs).where(experiment_filter, runs.c.arm > arm_index).values(arm=runs.c.arm - 1))
    reconciliation.cancel_unneeded_stages(connection, reconciliation.select_stage_keys(previous.id))
    trajectories = select(runs.c.stage_key).where(experiment_filter)
    parent_keys = select(parents.c.parent_key).where(parents.c.stage_key.in_(trajectories))
    unused = experiment_stages.c.stage_key.not_in(trajectories), experiment_stages.c.stage_key.not_in(parent_keys)
    connection.execute(delete(experiment_stages).where(experiment_stages.c.experiment_id == previous.id, *unused))
    connection.execute(update(experiments).where(experiments.c.id == previous.id).values(submission.to_columns()))
    _increment_version(connection, previous.id, previous.turn is not None)
    names = sorted({previous.spec["arms"][arm_index]["name"] for arm_index in arm_indices})
    events.log_event(connection, f"Removed {', '.join(names)}.", experiment=previous.id)


def _add_runs(connection: Connection, experiment: str, submission: Submission) -> int:
    """Insert the plan's missing runs, and return their count. Runs that await the controller get no stage yet."""
    study = submission.study
    tuning_state = submission.provenance.steering
    experiment_filter = runs.c.experiment_id == experiment
    existing_runs = set(
        map(tuple, connection.execute(select(runs.c.arm, runs.c.class_order, runs.c.seed).where(experiment_filter)))
    )
    first_number = connection.scalar(select(func.max(runs.c.number) + 1).where(experiment_filter, ~IS_TRIAL)) or 0
    new_runs = [
        run
        for run in submission.plan.runs
        if run[:3] not in existing_runs and tuning_state.has_run(run.arm, run.class_order)
    ]
    is_import = not existing_runs and IMPORTED_NOTE in submission.notes
    if not is_import:
        new_runs = reconciliation.replace_outdated_score_keys(connection, study.arms, new_runs)
    # Imported runs already have results, so they need their stage keys immediately.
    is_sequential = study.stopping is not None and not is_import
    is_unscheduled = [
        is_sequential or (arm.search and not tuning_state.has_winner(arm_index))
        for arm_index, arm in enumerate(study.arms)
    ]
    scheduled_rows = prepare_run_rows(
        connection, experiment, submission.plan, study.arms, [run for run in new_runs if not is_unscheduled[run.arm]]
    )
    rows = (
        _build_run_row(experiment, run._replace(stage=UNSCHEDULED, score=UNSCHEDULED), UNSCHEDULED, UNSCHEDULED)
        if is_unscheduled[run.arm]
        else next(scheduled_rows)
        for run in new_runs
    )
    insert_missing(connection, runs, (row | {"number": number} for number, row in enumerate(rows, start=first_number)))
    update_planner_statistics(connection, len(new_runs))
    _increment_version(connection, experiment, study.is_adaptive)
    return len(new_runs)


def prepare_run_rows(
    connection: Connection, experiment: str, plan: Plan, arms: Sequence[ResolvedArm], new_runs: list[PlannedRun]
) -> Iterator[Json]:
    """Store the stages of `new_runs` and link them to the experiment. Return the runs' rows, without `number`."""
    collector = BlobCollector()
    new_stages = plan.get_required_stages(new_runs)
    add_stages(connection, plan, new_stages)
    start = (
        connection.scalar(
            select(func.max(experiment_stages.c.position) + 1).where(experiment_stages.c.experiment_id == experiment)
        )
        or 0
    )
    positions = itertools.accumulate((stage.gigaflops + 1 for stage in new_stages), initial=start)
    association_rows = (
        {"experiment_id": experiment, "stage_key": stage.key, "position": float(position)}
        for stage, position in zip(new_stages, positions, strict=False)
    )
    by_arm = [
        (
            collector.add_blob("corrector", arm.scoring),
            collector.add_blob("requires", requires),
        )
        for arm, requires in zip(arms, plan.requires, strict=True)
    ]
    collector.store_blobs(connection)
    insert_missing(connection, experiment_stages, association_rows)
    return (_build_run_row(experiment, run, *by_arm[run.arm]) for run in new_runs)


def _build_run_row(experiment: str, run: PlannedRun, corrector: str, requires: str) -> Json:
    return {
        "experiment_id": experiment,
        "arm": run.arm,
        "class_order": run.class_order,
        "seed": run.seed,
        "stage_key": run.stage,
        "score_key": run.score,
        "corrector": corrector,
        "requires": requires,
        "status": "queued",
    }


def _increment_version(connection: Connection, experiment: str, is_tuned: bool) -> None:
    """Invalidate controller decisions in progress. The first version is random, so that none is used twice."""
    if is_tuned:
        version = func.coalesce(experiments.c.turn + 1, secrets.randbelow(2**30))
        connection.execute(update(experiments).where(experiments.c.id == experiment).values(turn=version))


def add_stages(connection: Connection, plan: Plan, planned_stages: Iterable[PlannedStage]) -> None:
    """Insert those of `planned_stages` that are not stored yet, as idle."""
    collector = BlobCollector()
    for batch in iter_batches(planned_stages):
        stored = set(connection.scalars(select(stages.c.key).where(stages.c.key.in_([stage.key for stage in batch]))))
        new_stages = [stage for stage in batch if stage.key not in stored]
        parent_rows = (
            {"stage_key": stage.key, "parent_key": parent, "kind": plan.stages[parent].setup.kind}
            for stage in new_stages
            for parent in stage.parents
        )
        insert_missing(connection, stages, (_build_stage_row(stage, collector) for stage in new_stages))
        insert_missing(connection, parents, parent_rows)
    collector.store_blobs(connection)


def _build_stage_row(stage: PlannedStage, collector: BlobCollector) -> dict[str, Any]:
    return {
        "key": stage.key,
        "kind": stage.setup.kind,
        "device": stage.setup.compute.device,
        "setup": collector.add_blob("setup", stage.setup),
        "class_order": collector.add_blob("order", stage.order),
        "seed": stage.seed,
        "requires": collector.add_blob("requires", stage.setup.requires),
        "workload": stage.setup.workload,
        "tasks": stage.checkpoints,
        "images": stage.images,
    }


def _restart_if_ended(connection: Connection, experiment: str) -> None:
    active = exists().where(runs.c.experiment_id == experiment, runs.c.status.in_(ACTIVE_RUN_STATUSES))
    connection.execute(update(experiments).where(experiments.c.id == experiment, ~active).values(started=False))


def _update_run_statuses(connection: Connection, experiment: str, sources: tuple[str, ...], target: str) -> int:
    move = update(runs).where(runs.c.experiment_id == experiment, runs.c.status.in_(sources))
    return connection.execute(move.values(status=target, error=None)).rowcount


def cancel_experiment(connection: Connection, experiment: str) -> None:
    """Cancel the active runs, and the stages that no other run requires. Raise `NotFound` for an unknown id."""
    experiment_filter = experiments.c.id == get_experiment(connection, experiment).id
    # The trials' scores remain stored, and the controller requests the trials again after a retry.
    connection.execute(delete(runs).where(runs.c.experiment_id == experiment, IS_TRIAL))
    if count := _update_run_statuses(connection, experiment, ACTIVE_RUN_STATUSES, "cancelled"):
        connection.execute(update(experiments).where(experiment_filter).values(turn=None))
        events.log_event(connection, f"Cancelled {count:,} runs.", experiment=experiment)
        reconciliation.cancel_unneeded_stages(connection, reconciliation.select_stage_keys(experiment))


def list_retryable_arms(connection: Connection, experiment: str) -> list[int]:
    """Return the indices of the arms that have a run which `retry_experiment` would requeue."""
    is_retryable = runs.c.experiment_id == experiment, runs.c.status.in_(RETRYABLE_STATUSES)
    return list(connection.scalars(select(runs.c.arm).where(*is_retryable).distinct()))


def retry_experiment(connection: Connection, experiment: str) -> None:
    """Requeue the failed and cancelled runs. Raise `NotFound` for an unknown id."""
    row = get_experiment(connection, experiment)
    _restart_if_ended(connection, experiment)
    if count := _update_run_statuses(connection, experiment, RETRYABLE_STATUSES, "queued"):
        if Study.model_validate(row.spec).is_adaptive:
            tuning_state = (
                TuningState.model_validate(row.provenance["steering"]).reset_failed_searches().model_dump(mode="json")
            )
            statement = update(experiments).where(experiments.c.id == experiment)
            connection.execute(statement.values(provenance=row.provenance | {"steering": tuning_state}))
            _increment_version(connection, experiment, True)
        events.log_event(connection, f"Retrying {count:,} runs.", experiment=experiment)
        reconciliation.enqueue_stages(connection, experiment)


def _is_shared(experiment: str) -> ColumnElement[bool]:
    others = experiment_stages.alias("others")
    return exists().where(others.c.stage_key == experiment_stages.c.stage_key, others.c.experiment_id != experiment)


def list_exclusive_stages(connection: Connection, experiment: str, limit: int) -> list[str]:
    """Return the keys of up to `limit` stages that no other experiment requires."""
    return list(
        connection.scalars(reconciliation.select_stage_keys(experiment).where(~_is_shared(experiment)).limit(limit))
    )


def delete_experiment(connection: Connection, experiment: str) -> list[str]:
    """Delete the experiment and orphan its exclusive stages. Return the files to delete after the commit."""
    experiment_filter = experiments.c.id == get_experiment(connection, experiment).id
    stage_keys = reconciliation.select_stage_keys(experiment)
    connection.execute(delete(runs).where(runs.c.experiment_id == experiment))
    reconciliation.cancel_unneeded_stages(connection, stage_keys)
    connection.execute(update(experiments).where(experiment_filter).values(keep="none"))
    files = retention.expire_checkpoints(connection, stage_keys.where(_is_shared(experiment)), include_unfinished=True)
    connection.execute(delete(experiments).where(experiment_filter))
    return files
