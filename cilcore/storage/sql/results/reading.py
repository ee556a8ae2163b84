"""Read results: runs with their tasks, and whole studies as columns for the statistics."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import orjson
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Integer,
    Row,
    Select,
    Text,
    bindparam,
    cast,
    func,
    literal,
    select,
    union,
)

from cilcore.errors import NotFound
from cilcore.jsontypes import Json
from cilcore.results.metrics import METRICS, list_unrequested_metrics, omit_metrics
from cilcore.results.records import (
    COSTS,
    Run,
    RunStatus,
    ScoreDetails,
    StageVersions,
    TaskDetails,
    TaskRecord,
    extract_scalars,
    format_class_order,
    merge_task_and_score,
    report_status,
)
from cilcore.spec.dataset_info import Label
from cilcore.stats.arms import build_arm_identities, get_added_metrics
from cilcore.stats.observations import find_label_index
from cilcore.stats.queries import StatisticsQuery, find_arms_by_name
from cilcore.stats.results_reader import RUN_KEYS, ResultsReader
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.results.recording import CURVE_POINT
from cilcore.storage.sql.tables import (
    IS_TRIAL,
    REPORTED_STATUS,
    get_score_column,
    parents,
    runs,
    scores,
    stage_versions,
    stages,
    task_records,
    task_scores,
)

runs_with_scores = runs.outerjoin(scores, scores.c.key == runs.c.score_key)
BATCH_SIZE = 1000
BATCH_SIZE_WITH_TASKS = 90
_RUN_COLUMNS = (
    *runs.c["experiment_id", "number", "arm", "class_order", "seed", "status", "error", "stage_key", "score_key"],
    func.length(scores.c.curve, type_=Integer) // CURVE_POINT.size,
    *scores.c[("added_metrics", *COSTS, *METRICS)],
)


def _select_task_json(key: Column[str]) -> Select[str, str]:
    """The database joins the tasks of each key, which is several times faster than fetching a row for each."""
    members = func.aggregate_strings('"' + cast(key.table.c.task, Text) + '":' + cast(key.table.c.facts, Text), ",")
    return select(key, "{" + members + "}").where(key.in_(bindparam("keys", expanding=True))).group_by(key)


_SUMMARY_QUERY = _select_task_json(task_records.c.stage_key)
_SCORE_QUERY = _select_task_json(task_scores.c.score_key)


class _AddedMetrics(msgspec.Struct):
    added_metrics: dict[str, float] = {}


_ADDED_METRICS_DECODER = msgspec.json.Decoder(dict[int, _AddedMetrics])


class TaskInDetail(ScoreDetails, TaskDetails):
    task: int


class RunInDetail(Run):
    experiment_id: str
    details: list[TaskInDetail]
    """One entry for each of `tasks`."""
    base: TaskRecord | None
    """The base stage's record of task 0, whether or not that task is scored."""
    stages: dict[str, str]
    """Keys of the run's base and trajectory stages."""
    reused: list[str]
    """Those of `stages` that were trained before the experiment was submitted."""
    shared_with: list[str]
    """The experiment's other arms that share the trajectory."""


def list_runs(
    connection: Connection,
    experiment: str,
    limit: int,
    offset: int,
    *,
    arm: str | None = None,
    scope: StatisticsQuery | None = None,
    class_order: str | None = None,
    seed: int | None = None,
    status: RunStatus | None = None,
    tasks: bool = True,
    scalars: bool = False,
) -> tuple[list[Json], int]:
    """Return one page of the matching runs, as JSON in the shape of `Run`, and the total count of matches."""
    spec = lifecycle.get_experiment(connection, experiment).spec
    column_values: Json = {"experiment_id": experiment, "seed": seed}
    if class_order is not None:
        column_values["class_order"] = find_label_index("class_order", class_order, _list_order_labels(spec))
    arm_identities = build_arm_identities(spec)
    arms = set((scope or StatisticsQuery()).select_arms(arm_identities, spec["arms"]))
    filters = [runs.c[column] == value for column, value in column_values.items() if value is not None]
    filters += [] if status is None else [REPORTED_STATUS.in_([status])]
    filters += _build_arm_filters(spec, arms if arm is None else arms & find_arms_by_name("arm", [arm], arm_identities))
    numbers = select(runs.c.number).where(*filters).order_by(runs.c.number).limit(limit).offset(offset)
    rows = _fetch_run_rows(
        connection, runs.c.experiment_id == experiment, runs.c.number.in_(list(connection.scalars(numbers)))
    )
    total = connection.scalar(select(func.count()).select_from(runs).where(*filters))
    return _describe_page(connection, spec, rows, tasks, scalars), total or 0


def find_run(connection: Connection, run_id: str) -> Row[Any]:
    experiment_id, _, number = run_id.rpartition("-")
    rows = (
        number.isdecimal()
        and len(number) < 9
        and _fetch_run_rows(connection, runs.c.experiment_id == experiment_id, runs.c.number == int(number))
    )
    if not rows:
        raise NotFound(f"there is no run {run_id!r}")
    return rows[0]


def get_run_details(connection: Connection, run_id: str) -> RunInDetail:
    row = find_run(connection, run_id)
    experiment_id = row.experiment_id
    experiment = lifecycle.get_experiment(connection, row.experiment_id)
    base = connection.scalar(
        select(parents.c.parent_key).where(parents.c.stage_key == row.stage_key, parents.c.kind == "base")
    )
    keys = {"base": str(base), "trajectory": row.stage_key}
    reused_stages = select(stages.c.kind).where(
        stages.c.key.in_(keys.values()), stages.c.trained_at < experiment.created_at
    )
    same_task = (task_records.c.stage_key == row.stage_key) & (task_records.c.task == task_scores.c.task)
    details = select(task_scores.c.task, task_records.c.details, task_scores.c.details).join(task_records, same_task)
    details = details.where(task_scores.c.score_key == row.score_key).order_by(task_scores.c.task)
    siblings = select(runs.c.arm).where(runs.c.stage_key == row.stage_key, runs.c.experiment_id == experiment_id)
    base_record = select(task_records.c.facts, task_records.c.details).where(task_records.c.stage_key == base)
    arms = experiment.spec["arms"]
    other_arms = sorted(set(connection.scalars(siblings.where(~IS_TRIAL))) - {row.arm})
    base_row = connection.execute(base_record).mappings().first()
    return RunInDetail(
        **_describe_runs_with_tasks(connection, experiment.spec, [row])[0],
        experiment_id=experiment_id,
        details=[TaskInDetail(task=task, **trained, **scored) for task, trained, scored in connection.execute(details)],
        base=TaskRecord(**base_row) if base_row else None,
        stages=keys,
        reused=sorted(connection.scalars(reused_stages)),
        shared_with=[_format_arm_label(arms[arm_index], arms[row.arm]) for arm_index in other_arms],
    )


def _format_arm_label(arm: Json, reference_arm: Json) -> str:
    return (
        str(arm["name"]) if arm["condition"] == reference_arm["condition"] else f"{arm['name']} in {arm['condition']}"
    )


def list_generator_records(connection: Connection, run_id: str, classes: Sequence[Label]) -> list[TaskRecord]:
    """Return the last record, which has the samples, of each completed generator of a run for one of `classes`."""
    generator_filter = parents.c.stage_key == find_run(connection, run_id).stage_key, parents.c.kind == "generator"
    summaries = select(task_records.c.stage_key, task_records.c.facts).where(
        task_records.c.stage_key == parents.c.parent_key, *generator_filter
    )
    keys = {key for key, facts in connection.execute(summaries) if not set(classes).isdisjoint(facts["classes"])}
    query = select(task_records.c.facts, task_records.c.details).where(task_records.c.stage_key.in_(keys))
    return [TaskRecord(**row) for row in connection.execute(query).mappings() if row["details"].get("samples")]


def _fetch_run_rows(connection: Connection, *filters: ColumnElement[bool]) -> Sequence[Row[Any]]:
    query = select(*_RUN_COLUMNS).select_from(runs_with_scores).where(*filters)
    return connection.execute(query.order_by(runs.c.number)).all()


def _describe_page(
    connection: Connection, spec: Json, rows: Sequence[Row[Any]], include_tasks: bool, include_scalars: bool
) -> list[Json]:
    described = _describe_runs_with_tasks(connection, spec, rows) if include_tasks else _describe_runs(spec, rows)
    if not include_scalars:
        return described
    query = select(task_scores.c.score_key, task_records.c.task, task_records.c.details).where(
        task_scores.c.score_key.in_({row.score_key for row in rows}),
        scores.c.key == task_scores.c.score_key,
        task_records.c.stage_key == scores.c.stage_key,
        task_records.c.task == task_scores.c.task,
        cast(task_records.c.details, Text).contains('_scalars"'),  # Most records have none, and parsing is slow.
    )
    details_by_score: dict[str, list[tuple[int, Json]]] = {}
    for score_key, task, details in connection.execute(query.order_by(task_records.c.task)):
        details_by_score.setdefault(score_key, []).append((task, details))
    for run, row in zip(described, rows, strict=True):
        if run_scalars := extract_scalars(details_by_score.get(row.score_key, ())):
            run["scalars"] = run_scalars
    return described


def _describe_runs_with_tasks(connection: Connection, spec: Json, rows: Sequence[Row[Any]]) -> list[Json]:
    trained, scored = (
        {key: orjson.loads(tasks_json) for key, tasks_json in by_key.items()}
        for by_key in _load_task_json(connection, rows)
    )
    described = _describe_runs(spec, rows)
    unrequested = _list_unrequested_by_arm(spec, (row.arm for row in rows))
    for run, row in zip(described, rows, strict=True):
        facts = trained.get(row.stage_key, {})
        run_scores = scored.get(row.score_key, {})
        run["tasks"] = [merge_task_and_score(facts[task], run_scores[task]) for task in sorted(run_scores, key=int)]
        for task in run["tasks"]:
            if added_metrics := omit_metrics(task.pop("added_metrics", {}), unrequested[row.arm]):
                task["added_metrics"] = added_metrics
    return described


def _load_task_json(connection: Connection, rows: Sequence[Row[Any]]) -> Iterator[dict[str, str]]:
    """Yield the runs' task summaries by stage key, then their scores by score key, as JSON objects by task index."""
    yield dict(connection.execute(_SUMMARY_QUERY, {"keys": list({row.stage_key for row in rows})}).all())
    yield dict(connection.execute(_SCORE_QUERY, {"keys": list({row.score_key for row in rows})}).all())


def _describe_runs(spec: Json, rows: Sequence[Sequence[Any]]) -> list[Json]:
    names = _list_arm_names(spec)
    orders = spec["class_orders"]
    unrequested = _list_unrequested_by_arm(spec, (row[2] for row in rows))
    described = []
    for experiment, number, arm, order, seed, stored_status, message, _, _, tasks_scored, added, *totals in rows:
        status, error = report_status(stored_status, message)
        totals = totals if status == "succeeded" else [None] * len(totals)
        described.append(
            {
                "id": f"{experiment}-{number}",
                "arm": names[arm],
                "condition": spec["arms"][arm]["condition"],
                "class_order": orders[order],
                "seed": seed,
                "status": status,
                "error": error,
                "metrics": dict(zip(METRICS, totals[len(COSTS) :], strict=True))
                | omit_metrics((status == "succeeded" and added) or {}, unrequested[arm]),
                "tasks": [],
                **dict(zip(COSTS, totals, strict=False)),
                "tasks_scored": tasks_scored or 0,
            }
        )
    return described


def _list_unrequested_by_arm(spec: Json, arm_indices: Iterable[int]) -> dict[int, set[str]]:
    return {arm: list_unrequested_metrics(get_added_metrics(spec["arms"][arm])) for arm in set(arm_indices)}


def _list_arm_names(spec: Json) -> list[str]:
    return [arm["name"] for arm in spec["arms"]]


def _build_arm_filters(spec: Json, arms: Collection[int]) -> list[ColumnElement[bool]]:
    return [~IS_TRIAL] if len(arms) == len(spec["arms"]) else [runs.c.arm.in_(arms)]


def _list_order_labels(spec: Json) -> list[int | str]:
    return [format_class_order(order) for order in spec["class_orders"]]


class SqlResultsReader(ResultsReader):
    """Reads an experiment's results while `connection` is open."""

    def __init__(self, connection: Connection, experiment_id: str) -> None:
        experiment = lifecycle.get_experiment(connection, experiment_id)
        super().__init__(experiment.spec, experiment.provenance, experiment.extended)
        self._connection = connection
        self._experiment_filter = runs.c.experiment_id == experiment.id
        self._id = experiment.id

    def read_runs(
        self, arm_indices: Sequence[int], include_tasks: bool = True, include_scalars: bool = False
    ) -> Iterator[Json]:
        limit = BATCH_SIZE_WITH_TASKS if include_tasks or include_scalars else BATCH_SIZE
        for rows in self._iter_pages(select(*_RUN_COLUMNS).select_from(runs_with_scores), arm_indices, limit):
            yield from _describe_page(self._connection, self.spec, rows, include_tasks, include_scalars)

    def read_task_json(self, arm_indices: Sequence[int]) -> Iterator[tuple[Json, str, str]]:
        query = select(*runs.c["number", "arm", "class_order", "seed", "stage_key", "score_key"], REPORTED_STATUS)
        arms = [{"arm": arm["name"], "condition": arm["condition"]} for arm in self.spec["arms"]]
        orders = self.spec["class_orders"]
        for rows in self._iter_pages(query, arm_indices, BATCH_SIZE_WITH_TASKS):
            trained, scored = _load_task_json(self._connection, rows)
            for number, arm, order, seed, stage_key, score_key, status in map(list[Any], rows):
                run = {"id": f"{self._id}-{number}", "class_order": orders[order], "seed": seed, "status": status}
                yield run | arms[arm], trained.get(stage_key, "{}"), scored.get(score_key, "{}")

    def read_added_metrics(self, arm_indices: Sequence[int]) -> Iterator[list[dict[str, float]]]:
        unrequested = _list_unrequested_by_arm(self.spec, arm_indices)
        for rows in self._iter_pages(select(*runs.c["number", "arm", "score_key"]), arm_indices, BATCH_SIZE_WITH_TASKS):
            scored = dict(self._connection.execute(_SCORE_QUERY, {"keys": [row.score_key for row in rows]}).all())
            for row in rows:
                tasks = _ADDED_METRICS_DECODER.decode(scored.get(row.score_key, "{}"))
                yield [omit_metrics(tasks[task].added_metrics, unrequested[row.arm]) for task in sorted(tasks)]

    def _iter_pages(
        self, query: Select[*tuple[Any, ...]], arm_indices: Sequence[int], limit: int
    ) -> Iterator[Sequence[Row[Any]]]:
        filters = self._experiment_filter, *_build_arm_filters(self.spec, arm_indices)
        query = query.where(*filters, runs.c.number > bindparam("last_number")).order_by(runs.c.number).limit(limit)
        last_number = -1
        while rows := self._connection.execute(query, {"last_number": last_number}).all():
            yield rows
            last_number = rows[-1].number

    def read_columns(self, arm_indices: Sequence[int], fields: Sequence[str]) -> dict[str, Sequence[Any]]:
        keys = (REPORTED_STATUS if key == "status" else runs.c[key] for key in RUN_KEYS)
        query = select(*keys, *map(get_score_column, fields)).select_from(runs_with_scores)
        rows = self._connection.execute(
            query.where(self._experiment_filter, *_build_arm_filters(self.spec, arm_indices)).order_by(runs.c.number)
        )
        columns: Json = dict(zip((*RUN_KEYS, *fields), zip(*rows.all(), strict=True), strict=True))
        unrequested = _list_unrequested_by_arm(self.spec, arm_indices)
        for field in set().union(*unrequested.values()).intersection(fields):
            pairs = zip(columns["arm"], columns[field], strict=True)
            columns[field] = [None if field in unrequested[arm] else value for arm, value in pairs]
        labels = _list_order_labels(self.spec)
        columns["class_order"] = [labels[order_index] for order_index in columns["class_order"]]
        if "curve" in columns:
            columns["curve"] = [np.frombuffer(curve or b"", "<f8") for curve in columns["curve"]]
        return columns

    def read_versions(self, arm_indices: Sequence[int]) -> set[tuple[int, StageVersions]]:
        versions = stage_versions.c["torch", "timm"]
        filters = self._experiment_filter, runs.c.status == "succeeded", *_build_arm_filters(self.spec, arm_indices)
        distinct = (
            select(*versions)
            .distinct()
            .where(stage_versions.c.stage_key.in_(reconciliation.select_stage_keys(self._id)))
        )
        distinct_versions = self._connection.execute(distinct).all()
        if len(distinct_versions) <= 1:  # The usual case needs no join for each run.
            succeeded = self._connection.scalars(select(runs.c.arm).distinct().where(*filters))
            return {(arm, StageVersions("trajectory", *row)) for arm in succeeded for row in distinct_versions}
        direct = select(runs.c.arm, literal("trajectory"), *versions).where(
            stage_versions.c.stage_key == runs.c.stage_key
        )
        inherited = select(runs.c.arm, parents.c.kind, *versions).where(
            parents.c.stage_key == runs.c.stage_key, stage_versions.c.stage_key == parents.c.parent_key
        )
        rows = self._connection.execute(union(direct.where(*filters), inherited.where(*filters)))
        return {(arm, StageVersions(*stage)) for arm, *stage in rows}

    def is_finished(self) -> bool:
        pending = select(runs.c.number).where(
            self._experiment_filter, runs.c.status.in_(("queued", "running", "cancelled"))
        )
        return self._connection.scalar(pending.limit(1)) is None
