"""Apply the controller's decisions to the database.

A tuned experiment has a row for every run that it may need. A run is `UNSCHEDULED`, with no stage, until the controller
schedules it, and is deleted if its arm stops first. Trial runs have negative numbers, and are deleted once scored.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, bindparam, delete, func, select, update

from cilcore.results.bundle import Provenance
from cilcore.results.tuning_state import TuningState
from cilcore.scheduling.controller import Controller, ControllerDecision
from cilcore.scheduling.run_changes import RunChanges, RunIndex, RunState, diff_decisions
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.study import Study
from cilcore.storage.sql import events
from cilcore.storage.sql.database import (
    UNAVAILABLE_ERRORS,
    Database,
    insert_missing,
    iter_batches,
    update_planner_statistics,
)
from cilcore.storage.sql.experiments import lifecycle, retention
from cilcore.storage.sql.queue import reconciliation, worker_registry
from cilcore.storage.sql.tables import (
    ACTIVE_RUN_STATUSES,
    IS_TRIAL,
    UNSCHEDULED,
    experiments,
    get_score_column,
    runs,
    scores,
    stages,
)


class _StoredResults:
    def __init__(self, connection: Connection, experiment: str) -> None:
        self._connection = connection
        self._experiment_filter = runs.c.experiment_id == experiment

    def get_curve(self, score: str) -> Sequence[float]:
        """Omit the last task until its stage is complete, so that no trial is cancelled just before it completes."""
        query = select(scores.c.curve, scores.c.finished, stages.c.tasks).join(stages).where(scores.c.key == score)
        row = self._connection.execute(query).first()
        return np.frombuffer(row.curve, "<f8")[: row.tasks - (not row.finished)].tolist() if row else []

    def get_error(self, score: str) -> str | None:
        return self._errors.get(score)

    @cached_property
    def _errors(self) -> dict[str, str]:
        failed = select(runs.c.score_key, runs.c.error).where(
            self._experiment_filter, IS_TRIAL, runs.c.status == "failed"
        )
        return {score: error.partition("\n")[0] for score, error in self._connection.execute(failed)}

    def get_ended_runs(self, metric: str) -> Mapping[RunIndex, float | None]:
        """Include cancelled runs, so that the runs which an extension adds do not wait for them indefinitely."""
        query = select(*runs.c["arm", "class_order", "seed", "status"], get_score_column(metric))
        query = query.outerjoin(scores, scores.c.key == runs.c.score_key)
        has_run = runs.c.status.in_(("succeeded", "failed")) & (runs.c.stage_key != UNSCHEDULED)
        rows = self._connection.execute(
            query.where(self._experiment_filter, ~IS_TRIAL, has_run | (runs.c.status == "cancelled"))
        )
        return {(row[0], row[1], row[2]): row[-1] if row.status == "succeeded" else None for row in rows}


class TuningCoordinator:
    """Safe to run concurrently: it decides outside the write lock, and starts again if the experiment has changed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._controllers: dict[str, tuple[str, Controller]] = {}

    def apply_decisions(self) -> list[str]:
        """Advance every experiment that has decisions left to make. Return the expired checkpoint files."""
        with self._database.read() as connection:
            experiment_ids = list(connection.scalars(select(experiments.c.id).where(experiments.c.turn.is_not(None))))
        self._controllers = {key: cached for key, cached in self._controllers.items() if key in experiment_ids}
        files = []
        for experiment in experiment_ids:
            try:
                files += self._apply_experiment_decisions(experiment)
            except UNAVAILABLE_ERRORS:
                raise
            except Exception as error:  # It would recur on every call, and block the other experiments.
                with self._database.write() as connection:
                    _fail_unscheduled_runs(
                        connection, experiment, f"the tuning controller failed: {type(error).__name__}: {error}"
                    )
        return files

    def _apply_experiment_decisions(self, experiment: str) -> list[str]:
        files: list[str] = []
        experiment_filter = experiments.c.id == experiment, experiments.c.turn.is_not(None)
        while True:
            with self._database.read() as connection:
                if (row := connection.execute(select(experiments).where(*experiment_filter)).first()) is None:
                    return files
                workers = worker_registry.list_workers(connection, only_alive=True)
                slot_count = sum(worker.lanes for worker in workers if worker.device == row.spec["compute"]["device"])
                previous_state = TuningState.model_validate(row.provenance["steering"])
                results = _StoredResults(connection, experiment)
                decision = self._get_controller(row).make_decision(previous_state, results, max(1, slot_count))
                change = _PendingUpdate(connection, row, previous_state, decision)
            if not change.is_needed:
                return files
            with self._database.write() as connection:
                unchanged = update(experiments).where(*experiment_filter, experiments.c.turn == row.turn)
                if connection.execute(unchanged.values(turn=row.turn + 1)).rowcount:
                    files += change.apply_changes(connection)

    def _get_controller(self, row: Row[Any]) -> Controller:
        origin_hash = compute_digest(row.provenance["origin"])  # Every extension or removal changes it.
        if (cached := self._controllers.get(row.id)) is None or cached[0] != origin_hash:
            controller = Controller(Study.model_validate(row.spec), Provenance.model_validate(row.provenance), row.salt)
            cached = self._controllers[row.id] = origin_hash, controller
        return cached[1]


def _fail_unscheduled_runs(connection: Connection, experiment: str, reason: str) -> None:
    waiting = update(runs).where(runs.c.experiment_id == experiment, runs.c.stage_key == UNSCHEDULED)
    connection.execute(waiting.values(status="failed", error=events.sanitize_message(reason)))
    connection.execute(update(experiments).where(experiments.c.id == experiment).values(turn=None))
    events.log_event(connection, f"Failed: {reason}", "error", experiment=experiment)


class _PendingUpdate:
    """The writes that apply one decision. Planning them in a read transaction keeps the write transaction short."""

    def __init__(
        self, connection: Connection, row: Row[Any], previous_state: TuningState, decision: ControllerDecision
    ) -> None:
        self._row = row
        self._previous_state = previous_state
        self._decision = decision
        self._experiment_filter = runs.c.experiment_id == row.id
        query = select(runs.c.score_key, runs.c.status).where(self._experiment_filter, IS_TRIAL)
        trial_statuses = {trial.score_key: trial.status for trial in connection.execute(query)}
        failed_trials = {score for score, status in trial_statuses.items() if status == "failed"}
        is_unscheduled = (runs.c.stage_key == UNSCHEDULED) & (runs.c.status == "queued")
        is_stopped = runs.c.arm.in_(decision.tuning_state.class_orders)
        columns = runs.c["arm", "class_order", "seed", "number", "stage_key", "status"]
        run_rows = connection.execute(
            select(*columns).where(self._experiment_filter, is_unscheduled | is_stopped)
        ).all()
        self._run_numbers: dict[RunIndex, int] = {run[:3]: run.number for run in run_rows}
        run_states = {run[:3]: _get_run_state(run) for run in run_rows}
        self._changes = diff_decisions(decision, run_states, trial_statuses, failed_trials)
        decision.tuning_state.runs_ahead += self._changes.runs_ahead
        active = select(runs.c.number).where(self._experiment_filter, runs.c.status.in_(ACTIVE_RUN_STATUSES)).limit(1)
        self._has_ended = connection.scalar(active) is None and not decision.trials
        self.is_needed = self._changes != RunChanges() or self._has_ended or decision.tuning_state != previous_state
        if order_indices := {order for _, order, _ in self._changes.scheduled_runs}:
            self._first_order = min(order_indices)
            orders = decision.study.class_orders[self._first_order : max(order_indices) + 1]
            provenance = Provenance.model_validate(row.provenance)
            study = decision.study.model_copy(update={"class_orders": orders})
            self._plan = make_plan(study, provenance.datasets, provenance.build_catalog(), row.salt, math.inf)

    def apply_changes(self, connection: Connection) -> list[str]:
        """Write the changes, and return the checkpoint files that expire if the experiment has ended."""
        experiment = self._row.id
        decision = self._decision
        for score_keys in iter_batches(self._changes.withdrawn_trials):
            connection.execute(delete(runs).where(self._experiment_filter, IS_TRIAL, runs.c.score_key.in_(score_keys)))
        self._add_trials(connection)
        self._schedule_runs(connection)
        for numbers in iter_batches(self._run_numbers[run] for run in self._changes.dropped_runs):
            connection.execute(delete(runs).where(self._experiment_filter, runs.c.number.in_(numbers)))
        self._fail_blocked_runs(connection)
        reconciliation.cancel_unneeded_stages(connection, reconciliation.select_stage_keys(experiment))
        reconciliation.enqueue_stages(connection, experiment)
        for message in decision.format_new_events(self._previous_state):
            events.log_event(connection, message, experiment=experiment)
        values = {
            "spec": self._row.spec | {"arms": [arm.model_dump(mode="json") for arm in decision.study.arms]},
            "provenance": self._row.provenance | {"steering": decision.tuning_state.model_dump(mode="json")},
        }
        ended = {"turn": None} if self._has_ended else {}
        connection.execute(update(experiments).where(experiments.c.id == experiment).values(values | ended))
        if not self._has_ended:
            return []
        connection.execute(delete(runs).where(self._experiment_filter, IS_TRIAL))
        return retention.expire_checkpoints(
            connection, reconciliation.select_stage_keys(experiment), include_unfinished=True
        )

    def _add_trials(self, connection: Connection) -> None:
        lowest = connection.scalar(select(func.min(runs.c.number)).where(self._experiment_filter, IS_TRIAL)) or 0
        for number, (trial, run, _) in enumerate(self._changes.added_trials, start=1):
            (row,) = lifecycle.prepare_run_rows(connection, self._row.id, trial.plan, [trial.arm], [run])
            insert_missing(connection, runs, [row | {"number": lowest - number, "arm": -1}])

    def _schedule_runs(self, connection: Connection) -> None:
        if not self._changes.scheduled_runs:
            return
        numbers = {
            run: self._run_numbers[index]
            for run in self._plan.runs
            if (index := (run.arm, run.class_order + self._first_order, run.seed)) in self._changes.scheduled_runs
        }
        arms = self._decision.study.arms
        new_runs = reconciliation.replace_outdated_score_keys(connection, arms, list(numbers))
        rows = lifecycle.prepare_run_rows(connection, self._row.id, self._plan, arms, new_runs)
        columns = ("stage_key", "score_key", "corrector", "requires")
        values = [
            {"run_number": number, **{column: row[column] for column in columns}}
            for number, row in zip(numbers.values(), rows, strict=True)
        ]
        connection.execute(
            update(runs).where(self._experiment_filter, runs.c.number == bindparam("run_number")), values
        )
        update_planner_statistics(connection, len(values))

    def _fail_blocked_runs(self, connection: Connection) -> None:
        numbers_by_reason = defaultdict(list)
        for run, reason in self._changes.blocked_runs.items():
            numbers_by_reason[reason].append(self._run_numbers[run])
        for reason, numbers in numbers_by_reason.items():
            statement = update(runs).values(status="failed", error=events.sanitize_message(reason))
            for batch in iter_batches(numbers):
                connection.execute(statement.where(self._experiment_filter, runs.c.number.in_(batch)))


def _get_run_state(run: Row[Any]) -> RunState:
    if run.stage_key == UNSCHEDULED:
        return "unscheduled" if run.status == "queued" else "not_started"
    return "not_started" if run.status == "queued" else "started"
