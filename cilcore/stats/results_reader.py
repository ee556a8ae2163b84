"""The storage-independent interface to a study's results, which computes every statistics response."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from cilcore.jsontypes import Json
from cilcore.results.metrics import AVERAGE_NAMES, LOWER_IS_BETTER, METRICS
from cilcore.results.records import COSTS, StageVersions, format_class_order
from cilcore.results.spooled_mapping import SpooledMapping
from cilcore.spec.recipe import Replay
from cilcore.spec.resolution.searches import find_grid_tuning_warning
from cilcore.stats import tuning_reports
from cilcore.stats.arms import (
    build_arm_identities,
    build_grid_levels,
    count_scored_classes,
    find_differing_fields,
    get_added_metrics,
    get_order_unit,
    get_scoring_fields,
    list_metrics,
)
from cilcore.stats.formatting import format_list
from cilcore.stats.inference.effects import run_factorial_anova
from cilcore.stats.inference.paired import run_paired_t_tests
from cilcore.stats.inference.tukey import run_tukey_hsd
from cilcore.stats.observations import Observations, OpenEndedCause, find_label_index
from cilcore.stats.queries import StatisticsQuery, build_choices, list_condition_names
from cilcore.stats.responses import ACCURACY_CURVE, ArmIdentity, Curves, Effects, Note, Paired, Report, Summary, Tukey
from cilcore.stats.summary import compute_curves, compute_summary
from cilcore.stats.versions import RETRAIN_IN_SERVICE, RETRAIN_LOCALLY, describe_mixed_versions

RUN_KEYS = ("arm", "class_order", "seed", "status")


class ResultsReader(ABC):
    """Read-only snapshot of a study's results. Subclasses read the runs, and this class computes the statistics.

    Arms are identified by their index in `spec["arms"]`. Methods block while they read and compute, and an instance is
    not thread-safe. Insufficient data is not an error: the affected numbers are null and have a `reason`. If the study
    has a stopping rule, it supplies the defaults of a query's `metric`, `alpha` and `reference`.

    Args:
        spec: The resolved study, as JSON.
        provenance: Its datasets, component versions and tuning state, as JSON.
        extended: Whether the study was extended after it had results.
    """

    retrain_hint = RETRAIN_IN_SERVICE

    def __init__(self, spec: Json, provenance: Json, extended: bool = False) -> None:
        self.spec = spec
        self.provenance = provenance
        self.extended = extended

    @abstractmethod
    def read_runs(
        self, arm_indices: Sequence[int], include_tasks: bool = True, include_scalars: bool = False
    ) -> Iterable[Json]:
        """Read the runs of the given arms.

        Args:
            arm_indices: Ascending indices into `spec["arms"]`.
            include_tasks: If false, the `tasks` of each run may be omitted.
            include_scalars: If false, the `scalars` of each run may be omitted.

        Returns:
            The runs in planned order, in the JSON format of the API.
        """

    def read_task_json(self, arm_indices: Sequence[int]) -> Iterator[tuple[Json, str, str]]:
        """Yield each run, with its `TaskSummary` and its `ScoreSummary` objects as JSON text, by task index."""
        for run in self.read_runs(arm_indices):
            tasks = {str(task["task"]): task | {"corrector_bytes": 0} for task in run["tasks"]}  # It is already added.
            yield run, (tasks_json := orjson.dumps(tasks).decode()), tasks_json

    def read_added_metrics(self, arm_indices: Sequence[int]) -> Iterator[list[dict[str, float]]]:
        """Yield for each run the `added_metrics` of each of its scored tasks."""
        for run in self.read_runs(arm_indices):
            yield [task.get("added_metrics", {}) for task in run["tasks"]]

    @abstractmethod
    def read_columns(self, arm_indices: Sequence[int], fields: Sequence[str]) -> dict[str, Sequence[Any]]:
        """Read the runs of the given arms, in any status, as columns.

        Args:
            arm_indices: Ascending indices into `spec["arms"]`.
            fields: Metric names, cost names, or `curve` for the accuracy after each task that has been scored.

        Returns:
            One column for each of `RUN_KEYS` and `fields`, with one element per run in planned order. `arm` holds
            indices, and `class_order` holds labels.
        """

    @abstractmethod
    def read_versions(self, arm_indices: Sequence[int]) -> set[tuple[int, StageVersions]]:
        """Return (arm index, library versions) for every stage of the arms' succeeded runs, including parent stages."""

    @abstractmethod
    def is_finished(self) -> bool:
        """Return whether every run of the study, of any arm, has succeeded, failed or been skipped."""

    def get_open_ended_cause(self) -> OpenEndedCause | None:
        """Return why the sample size may depend on the results. A permanent cause takes precedence."""
        if self.spec.get("stopping"):
            return "stopping_rule"
        if self.provenance.get("repeats_added"):
            return "extended"
        return None if self.is_finished() else "unfinished"

    @cached_property
    def identities(self) -> list[ArmIdentity]:
        return build_arm_identities(self.spec)

    def _apply_stopping_defaults(self, query: StatisticsQuery) -> StatisticsQuery:
        return query.with_stopping_defaults(self.spec.get("stopping"))

    def get_trials(self, query: StatisticsQuery) -> tuning_reports.SearchReport:
        """Return the hyperparameter searches of the selected arms. Raises as `select_arms` does."""
        return tuning_reports.build_search_report(self.spec, self.provenance, self.identities, self.select_arms(query))

    def select_arms(self, query: StatisticsQuery) -> list[int]:
        """Return the ascending indices of the arms that `query` selects.

        Raises:
            InvalidInput: See `StatisticsQuery.select_arms`.
        """
        return query.select_arms(self.identities, self.spec["arms"])

    def get_report(self, query: StatisticsQuery) -> Report:
        """Compute the summary, the paired t-tests and Tukey's HSD from one read of the runs.

        Returns:
            The three responses, and the valid values of each query parameter.

        Raises:
            InvalidInput: As for `get_paired` and `get_tukey`.
        """
        query = self._apply_stopping_defaults(query)
        observations = self.read_observations(query)
        tested, reference = self._prepare_comparison(observations.with_metric(query.metric), query)
        across = tested.identities if tested.across else None
        return Report(
            summary=compute_summary(observations, query.alpha),
            paired=run_paired_t_tests(tested, query.alpha, reference),
            tukey=run_tukey_hsd(tested, query.alpha, query.class_order),
            choices=build_choices(self.identities, self.spec["arms"], tested.class_order.labels, across),
        )

    def get_summary(self, query: StatisticsQuery) -> Summary:
        """Return the mean, SD and confidence interval of every metric for each selected arm.

        Raises:
            InvalidInput: As for `read_observations`.
        """
        query = self._apply_stopping_defaults(query)
        return compute_summary(self.read_observations(query), query.alpha)

    def get_curves(self, query: StatisticsQuery) -> Curves:
        """Return the mean, SD and confidence interval of the accuracy after each task for each selected arm.

        If `query.metric` is one of the spec's `metrics`, the curves are of that metric. The standard metrics summarize
        a whole run, so they select the accuracy.

        Raises:
            InvalidInput: `query.metric` is unknown, or as for `select_arms`.
        """
        find_label_index("metric", query.metric, (ACCURACY_CURVE, *list_metrics(self.spec)))
        averaged_metrics = {average: name for name, average in AVERAGE_NAMES.items()}
        metric = ACCURACY_CURVE if query.metric in METRICS else averaged_metrics.get(query.metric, query.metric)
        query = self._apply_stopping_defaults(query)
        arm_indices = self.select_arms(query)
        columns = self.read_columns(arm_indices, [METRICS[0], "curve"])
        if metric != ACCURACY_CURVE:
            columns["curve"] = [
                [values.get(metric, np.nan) for values in tasks] for tasks in self.read_added_metrics(arm_indices)
            ]
        classes = [
            count_scored_classes(arm, self.spec["class_orders"], self.provenance["datasets"][arm["dataset_hash"]])
            for arm in (self.spec["arms"][index] for index in arm_indices)
        ]
        return compute_curves(
            self._build_observations(query, columns, METRICS[:1]), columns["curve"], classes, query.alpha
        ).model_copy(update={"metric": metric})

    def get_paired(self, query: StatisticsQuery) -> Paired:
        """Return Bonferroni-corrected paired t-tests of `query.metric`, with the ranking and the verdict.

        Raises:
            InvalidInput: As for `read_observations` and `run_paired_t_tests`.
        """
        query = self._apply_stopping_defaults(query)
        return self.get_paired_for_metrics(query, [query.metric])[0]

    def get_paired_for_metrics(self, query: StatisticsQuery, metrics: Sequence[str]) -> list[Paired]:
        """Return the result of `get_paired` for each of `metrics`, from one read of the runs."""
        query = self._apply_stopping_defaults(query)
        tested, reference = self._prepare_comparison(self.read_observations(query, metrics), query)
        return [run_paired_t_tests(tested.with_metric(metric), query.alpha, reference) for metric in metrics]

    def get_tukey(self, query: StatisticsQuery) -> Tukey:
        """Return Tukey's HSD of `query.metric`, with one-way ANOVA and Shapiro-Wilk tests.

        Raises:
            InvalidInput: As for `read_observations` and `run_tukey_hsd`.
        """
        query = self._apply_stopping_defaults(query)
        observations = self.read_observations(query, [query.metric]).with_metric(query.metric)
        tested, _ = self._prepare_comparison(observations, query)
        return run_tukey_hsd(tested, query.alpha, query.class_order)

    def get_effects(self, query: StatisticsQuery) -> Effects:
        """Return the main effects and interactions of the grid axes on `query.metric`, for each dataset.

        Raises:
            InvalidInput: As for `read_observations`.
        """
        query = self._apply_stopping_defaults(query)
        by_dataset: dict[str, dict[int, tuple[Json, ArmIdentity]]] = {}
        for code, index in enumerate(self.select_arms(query)):
            arm = self.spec["arms"][index]
            identity = self.identities[index]
            if not identity.bound:
                by_dataset.setdefault(arm["dataset"], {})[code] = arm, identity
        grids = {name if len(by_dataset) > 1 else None: build_grid_levels(arms) for name, arms in by_dataset.items()}
        return run_factorial_anova(
            self.read_observations(query, [query.metric]).with_metric(query.metric), grids or {None: {}}, query.alpha
        )

    def read_observations(self, query: StatisticsQuery, metrics: Sequence[str] = ()) -> Observations:
        """Read the runs of the selected arms as the input table of the tests.

        Args:
            query: Selects the arms.
            metrics: Metrics to read. Defaults to all metrics of the study.

        Returns:
            One row per planned run. Its `metric` is the first of `metrics`.

        Raises:
            InvalidInput: A metric is unknown, or `query` selects no valid set of arms.
        """
        arm_indices = self.select_arms(query)
        valid_metrics = list_metrics(self.spec)
        for metric in (query.metric, *(metrics := metrics or valid_metrics)):
            find_label_index("metric", metric, valid_metrics)
        return self._build_observations(query, self.read_columns(arm_indices, [*metrics, *COSTS]), metrics)

    def build_notes(self, arm_indices: Sequence[int], reference: str | None) -> Iterator[Note]:
        """Yield the notes that follow from the spec, the tuning state and the library versions of the arms."""
        selected = [(self.spec["arms"][index], self.identities[index]) for index in arm_indices]
        by_condition: dict[str | None, list[Json]] = {}
        for arm, identity in selected:
            by_condition.setdefault(identity.condition, []).extend([] if identity.bound else [get_scoring_fields(arm)])
        if fields := dict.fromkeys(field for rows in by_condition.values() for field in find_differing_fields(rows)):
            text = f"The arms differ in {format_list(list(fields))}, so they are not scored on the same images."
            yield Note(kind="scoring", text=text)
        added_metrics = [get_added_metrics(arm) for arm, _ in selected]
        for kind in dict.fromkeys(kind for arm_metrics in added_metrics for kind in arm_metrics):
            if find_differing_fields([{kind: metrics[kind]} for metrics in added_metrics if kind in metrics]):
                text = f"The arms compute {kind} with different options, which may confound the comparison."
                yield Note(kind="metric_options", text=text)
        if rows := dict.fromkeys(identity.row for arm, identity in selected if Replay(**arm["replay"]).uses_generators):
            yield Note(
                kind="generators",
                text=f"The generators of {format_list(list(rows))} are trained once and shared by all repeats, "
                "so the intervals exclude the variance between generators.",
            )
        versions = self.read_versions(arm_indices)
        for text in describe_mixed_versions(self.spec["arms"], self.identities, versions, self.retrain_hint):
            yield Note(kind="versions", text=text)
        study = self.spec, self.provenance, self.identities
        yield from tuning_reports.build_search_notes(tuning_reports.build_search_report(*study, arm_indices))
        if warning := find_grid_tuning_warning([arm for arm, _ in selected], self.spec["evaluate_on"]):
            yield Note(kind="tuning_warning", text=warning)
        if self.spec.get("stopping"):
            yield from tuning_reports.build_stopping_notes(*study, arm_indices, reference)

    def _build_observations(self, query: StatisticsQuery, columns: Json, metrics: Sequence[str]) -> Observations:
        arm_indices = self.select_arms(query)
        observations = Observations.from_identities(
            [self.identities[index] for index in arm_indices],
            np.searchsorted(arm_indices, np.array(columns["arm"], np.intp)),
            columns["class_order"],
            columns["seed"],
            columns["status"],
            {metric: columns[metric] for metric in metrics},
            columns,
        )
        components = self.provenance.get("components", ())
        minimized_metrics = {component["kind"] for component in components if component.get("lower_is_better")}
        domain_counts = (
            len(self.provenance["datasets"][arm["dataset_hash"]]["domains"])
            for arm in self.spec["arms"]
            if arm["scenario"].get("kind") == "domain"
        )
        return replace(
            observations,
            is_one_order=len(self.spec["class_orders"]) < 2,
            order_unit=get_order_unit(self.spec),
            max_domain_orders=min(map(math.factorial, domain_counts), default=None),
            open_ended_cause=self.get_open_ended_cause(),
            extended=self.extended,
            evaluate_on=self.spec["evaluate_on"],
            datasets={
                self.identities[index].condition: self.spec["arms"][index]["dataset_hash"] for index in arm_indices
            },
            notes=tuple(self.build_notes(arm_indices, query.reference)),
            lower_is_better_metrics=LOWER_IS_BETTER | minimized_metrics,
            stopping_state=tuning_reports.get_stopping_state(self.spec, self.provenance),
        )

    def _prepare_comparison(
        self, observations: Observations, query: StatisticsQuery
    ) -> tuple[Observations, str | None]:
        """Return the observations to test and the row name of the reference in them.

        If `query` selects one row in several conditions with equal evaluation data, the conditions become the arms.
        """
        selected = [index for index in self.select_arms(query) if not self.identities[index].bound]
        arms = [self.identities[index] for index in selected]
        requested = query.reference
        is_one_row = len(arms) > 1 and len({arm.row for arm in arms}) == 1
        scorings = (get_scoring_fields(self.spec["arms"][index]) for index in selected)
        if not is_one_row or find_differing_fields(list(scorings)):
            return observations, next((arm.row for arm in self.identities if requested == arm.name), requested)
        conditions = list_condition_names(self.identities)

        def convert_to_arm(arm: ArmIdentity) -> ArmIdentity:
            name = str(arm.condition) if arm.name == arm.row else arm.name
            name = f"{arm.row} in {arm.condition}" if arm.bound else name
            color_index = conditions.index(str(arm.condition))
            return arm.model_copy(update={"name": name, "row": name, "colour": color_index, "levels": {}})

        matches = (arm for arm in arms if requested != arm.row and requested in (arm.name, arm.condition))
        reference = next((convert_to_arm(arm).row for arm in matches), None)
        renamed = tuple(map(convert_to_arm, observations.identities))
        return replace(observations, identities=renamed, across=arms[0].row), reference


class LocalResultsReader(ResultsReader):
    """A snapshot of runs. The columns of the statistics are in memory, and the whole runs are in a temporary file.

    Args:
        runs: Pairs of an index in the planned order and a run in the JSON format of the API, in any order.
    """

    retrain_hint = RETRAIN_LOCALLY

    def __init__(self, spec: Json, runs: Iterable[tuple[int, Json]], provenance: Json) -> None:
        super().__init__(spec, provenance, provenance.get("repeats_added", False))
        arm_indices = {(arm.condition, arm.name): index for index, arm in enumerate(self.identities)}
        self._columns: dict[str, list[Any]] = {
            field: [] for field in ("number", *RUN_KEYS, *list_metrics(spec), *COSTS, "curve")
        }
        self._runs = SpooledMapping[int, Json]()
        self._versions: set[tuple[int, StageVersions]] = set()
        for number, run in runs:
            self._runs[number] = run
            arm = arm_indices[run["condition"], run["arm"]]
            row = run | run["metrics"] | {"number": number, "arm": arm}
            label = format_class_order(run["class_order"])
            row["class_order"] = sys.intern(label) if isinstance(label, str) else label  # It may list every class.
            row["curve"] = np.array([task["accuracy"] for task in run["tasks"]])
            for field, column in self._columns.items():
                column.append(row.get(field))
            if run["status"] == "succeeded":
                self._versions.update((arm, StageVersions(*stage)) for stage in run.get("versions", ()))

    def read_runs(
        self, arm_indices: Sequence[int], include_tasks: bool = True, include_scalars: bool = False
    ) -> Iterator[Json]:
        for number in self.read_columns(arm_indices, ["number"])["number"]:
            yield self._runs[number] | ({} if include_tasks else {"tasks": []})

    def read_columns(self, arm_indices: Sequence[int], fields: Sequence[str]) -> dict[str, Sequence[Any]]:
        order = np.argsort(self._columns["number"])
        rows = order[np.isin(self._columns["arm"], arm_indices)[order]].tolist()
        columns = {field: self._columns.get(field) for field in (*RUN_KEYS, *fields)}
        return {field: [column[row] if column else None for row in rows] for field, column in columns.items()}

    def read_versions(self, arm_indices: Sequence[int]) -> set[tuple[int, StageVersions]]:
        return {(arm, stage) for arm, stage in self._versions if arm in arm_indices}

    def is_finished(self) -> bool:
        return set(self._columns["status"]) <= {"succeeded", "failed", "skipped"}
