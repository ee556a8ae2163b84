"""Import a bundle: store its results in small transactions, and create the experiment last."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import zip_longest
from typing import Self

from sqlalchemy import Connection, Table, bindparam, select, update

from cilcore.errors import InvalidInput
from cilcore.garbage_collection import disable_garbage_collection
from cilcore.jsontypes import Json
from cilcore.results.bundle import BundledScores, BundledStage, RunCoordinates
from cilcore.results.bundle_file import BundleFile
from cilcore.results.fast_records import build_record_decoder
from cilcore.results.records import COSTS, TaskRecord, TaskScore, compute_trajectory_costs
from cilcore.spec import limits
from cilcore.spec.dataset_info import Label
from cilcore.spec.planning.planner import Plan, PlannedRun, PlannedStage
from cilcore.spec.scenario import ScenarioPlan
from cilcore.storage.sql import events
from cilcore.storage.sql.database import Database, insert_missing, iter_batches
from cilcore.storage.sql.experiments import lifecycle, orphaned_stages
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.results.recording import (
    build_record_row,
    build_score_row,
    build_version_rows,
    compute_totals,
)
from cilcore.storage.sql.tables import experiments as experiment_table
from cilcore.storage.sql.tables import runs, scores, stage_versions, stages, task_records, task_scores

MAX_BATCH_ROWS = 5_000
MAX_BATCH_BYTES = 2**25


class BundleImport:
    """Stores a bundle's results under the keys of `plan`. As a context manager, it reserves the plan's stages."""

    def __init__(self, database: Database, bundle: BundleFile, plan: Plan) -> None:
        self._database = database
        self._bundle = bundle
        self._plan = plan
        self._unmatched_runs = {run[:3]: run for run in plan.runs if bundle.study.provenance.steering.has_run(*run[:2])}
        self._is_complete = False
        self._runs: list[PlannedRun] = []
        self._costs: dict[str, Json] = {}
        """Costs of the stages read so far, by their key in `plan`."""
        self._task_labels: dict[tuple[int, int], list[set[Label]]] = {}
        self._rows: dict[Table, list[Json]] = defaultdict(list)
        self._added_bytes = 0
        self._written_bytes = 0
        self._commit_executor = ThreadPoolExecutor(1)
        self._commit: Future[None] | None = None

    def __enter__(self) -> Self:
        with self._database.write() as connection:
            lifecycle.add_stages(connection, self._plan, self._plan.stages.values())
            orphaned_stages.reserve_stages(connection, self._plan.stages)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Release the reservation of an incomplete import, which orphans its stages."""
        self._commit_executor.shutdown()
        if error_type or not self._is_complete:
            with self._database.write() as connection:
                orphaned_stages.release_stages(connection, self._plan.stages)

    @disable_garbage_collection()
    def store_results(self) -> None:
        """Validate and store the bundle's records and scores. Raise `InvalidInput` if they do not match the plan."""
        # Maps each bundled stage to its keys in the plan, each with the field that first references it.
        stage_targets: dict[str, dict[str, str]] = defaultdict(dict)
        for number, run in enumerate(self._bundle.iter_runs()):
            self._runs.append(planned_run := self._match_run(run, f"runs.{number}"))
            stage_targets[run.trajectory].setdefault(planned_run.stage, f"runs.{number}.trajectory")
            stage_targets[run.base].setdefault(self._plan.stages[planned_run.stage].parents[0], f"runs.{number}.base")
        for number, failed in enumerate(self._bundle.study.failed):
            self._match_run(failed, f"failed.{number}")
        for stage in self._bundle.iter_stages(build_record_decoder(BundledStage)):
            for key, field in stage_targets.pop(stage.key, {}).items():
                self._add_stage(self._plan.stages[key], stage.tasks, field)
        for fields in stage_targets.values():
            raise InvalidInput(next(iter(fields.values())), "is not among the stages")
        bundled_scores = self._bundle.iter_scores(build_record_decoder(BundledScores))
        for number, (planned, scored) in enumerate(zip_longest(self._runs, bundled_scores)):
            if planned is None or scored is None:
                raise InvalidInput("scores", f"should have a line for each of {len(self._runs):,} runs")
            self._add_scores(planned, scored.tasks, f"scores.{number}")
        self._flush_rows()
        self._wait_for_commit()

    def complete_import(self, connection: Connection, experiment: str) -> None:
        """Set the run statuses of the newly created `experiment`. Runs that the bundle lacks are cancelled."""
        for keys in iter_batches(self._costs):
            done = update(stages).where(stages.c.key.in_(keys))
            connection.execute(done.values(status="done", images_done=stages.c.images))
        reconciliation.complete_cached_runs(connection, experiment)
        self._store_failures(connection, experiment)
        statement = update(experiment_table).where(experiment_table.c.id == experiment)
        connection.execute(statement.values(extended=self._bundle.study.extended, turn=None))
        message = f"Imported {len(self._runs):,} runs; {len(self._unmatched_runs):,} were missing."
        events.log_event(connection, message, experiment=experiment)
        lifecycle.cancel_experiment(connection, experiment)
        orphaned_stages.release_stages(connection, self._plan.stages)
        self._is_complete = True

    def _flush_rows(self) -> None:
        """Insert the buffered rows, and commit in a thread, so that disk writes overlap with parsing the next rows."""
        self._wait_for_commit()
        with ExitStack() as transaction:
            connection = transaction.enter_context(self._database.write())
            for table in (task_records, stage_versions, scores, task_scores):
                insert_missing(connection, table, self._rows.pop(table, ()))
            self._commit = self._commit_executor.submit(transaction.pop_all().close)
        self._written_bytes = self._added_bytes

    def _wait_for_commit(self) -> None:
        if self._commit:
            self._commit.result()

    def _match_run(self, run: RunCoordinates, field: str) -> PlannedRun:
        if (planned_run := self._unmatched_runs.pop((run.arm, run.class_order, run.seed), None)) is None:
            raise InvalidInput(field, "is repeated, or is not a run of the spec")
        return planned_run

    def _add_stage(self, stage: PlannedStage, records: list[TaskRecord], field: str) -> None:
        _validate_records(records, stage, self._get_task_labels(stage), field)
        if stage.key not in self._costs:
            self._costs[stage.key] = compute_trajectory_costs([record.facts for record in records])
            self._add_rows(task_records, [build_record_row(stage.key, record) for record in records])
            self._add_rows(stage_versions, build_version_rows(stage.key, stage.setup.kind, records))

    def _get_task_labels(self, stage: PlannedStage) -> list[set[Label]]:
        """Return the new classes of each task. They are cached, since all seeds of a class order have the same."""
        if (key := (id(stage.setup), id(stage.order))) not in self._task_labels:
            dataset = self._bundle.study.provenance.datasets[stage.setup.dataset_hash]
            plan = ScenarioPlan(stage.setup.recipe.scenario, dataset, stage.order)
            self._task_labels[key] = [{dataset.labels[plan.classes[index]] for index in task} for task in plan.tasks]
        return self._task_labels[key]

    def _add_scores(self, run: PlannedRun, scored: list[TaskScore], field: str) -> None:
        tasks = _list_task_indices(self._plan.stages[run.stage])
        if [len(score.facts.accuracy_per_task) for score in scored] != list(range(1, len(tasks) + 1)):
            raise InvalidInput(field, f"should have a matrix row for each of {len(tasks)} tasks")
        totals = compute_totals([score.facts for score in scored], self._costs[run.stage])
        if not all(0 <= (totals[cost] or 0) <= limits.MAX_INTEGER**2 for cost in COSTS):
            raise InvalidInput(field, "has an impossible cost")
        self._add_rows(scores, [{"key": run.score, "stage_key": run.stage, **totals}])
        self._add_rows(task_scores, [build_score_row(run.score, *pair) for pair in zip(tasks, scored, strict=True)])

    def _add_rows(self, table: Table, rows: list[Json]) -> None:
        """Buffer `rows`. One bundled stage may be stored under many keys, so the bundle's size limit applies again."""
        self._rows[table] += rows
        self._added_bytes += sum(len(row["facts"]) + len(row["details"]) for row in rows if "facts" in row)
        self._bundle.check_expanded_size(self._added_bytes)
        if len(self._rows[table]) >= MAX_BATCH_ROWS or self._added_bytes - self._written_bytes >= MAX_BATCH_BYTES:
            self._flush_rows()

    def _store_failures(self, connection: Connection, experiment: str) -> None:
        errors = {
            (run.arm, run.class_order, run.seed): events.sanitize_message(run.error)
            for run in self._bundle.study.failed
        }
        experiment_filter = runs.c.experiment_id == experiment
        identity = (runs.c.arm, runs.c.class_order, runs.c.seed)
        queued = connection.execute(
            select(*identity, runs.c.number).where(experiment_filter, runs.c.status == "queued")
        )
        rows = [{"run_number": row.number, "message": errors[row[:3]]} for row in queued if row[:3] in errors]
        fail = update(runs).where(experiment_filter, runs.c.number == bindparam("run_number"))
        for batch in iter_batches(rows):
            connection.execute(fail.values(status="failed", error=bindparam("message")), batch)


def _list_task_indices(stage: PlannedStage) -> list[int]:
    first = stage.setup.recipe.scenario.first_scored_task
    return list(range(first, first + stage.checkpoints))


def _validate_records(
    records: list[TaskRecord], stage: PlannedStage, task_labels: list[set[Label]], field: str
) -> None:
    if [record.facts.task for record in records] != _list_task_indices(stage):
        raise InvalidInput(field, "is not among the stages with a record for each of its tasks")
    for facts in (record.facts for record in records):
        if set(facts.classes) != task_labels[facts.task]:
            raise InvalidInput(field, f"task {facts.task} has other classes than the spec's class order gives it")
        for count in ("train_images", "memory_bytes"):
            if not 0 <= getattr(facts, count) <= limits.MAX_INTEGER**2:
                raise InvalidInput(field, f"task {facts.task} has an impossible {count}")
