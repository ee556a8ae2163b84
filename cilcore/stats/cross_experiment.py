"""Comparison of arms from several experiments that have the same evaluation data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.results.records import StageVersions, format_class_order
from cilcore.spec.dataset_info import DatasetInfo, Label
from cilcore.spec.recipe import Scenario
from cilcore.spec.scenario import expand_order, list_unshuffled_order, resolve_order
from cilcore.stats.arms import find_differing_fields, format_level, get_scoring_fields
from cilcore.stats.formatting import format_count, format_list
from cilcore.stats.observations import UNSHARED, Observations, OpenEndedCause
from cilcore.stats.queries import StatisticsQuery, build_choices
from cilcore.stats.responses import ArmIdentity, Note, Report
from cilcore.stats.results_reader import RUN_KEYS, ResultsReader
from cilcore.stats.tuning_reports import build_search_notes, build_search_report

_SETTING_FIELDS = ("network", "training", "noise", "label_noise", "memory")


@dataclass(frozen=True)
class _ExperimentArm:
    """An arm of one experiment. `identity` holds its name in the joint comparison."""

    experiment: str
    index: int
    arm: Json
    identity: ArmIdentity


def compare_experiments(readers: Mapping[str, ResultsReader], query: StatisticsQuery) -> Report:
    """Compare arms across experiments, on the class orders and seeds that all of them have.

    Args:
        readers: Results reader of each experiment, by experiment id.
        query: In its arm names, NAME selects that arm in every experiment and NAME@ID in one.

    Returns:
        The joint report. An arm name that occurs in several experiments is qualified as NAME@ID.

    Raises:
        InvalidInput: There are fewer than 2 experiments, `query` is invalid or selects no arm of an experiment, or the
            experiments differ in their evaluation data or share no condition, class order or seed. `field` names the
            spec field or query parameter.
    """
    if len(readers) < 2:
        raise InvalidInput("experiments", f"requires at least 2 distinct experiment ids; got {len(readers)}")
    members = _collect_arms(readers)
    query = _expand_arm_names(query, readers, members)
    identities = [member.identity for member in members]
    arms = [member.arm for member in members]
    selected = [members[index] for index in query.select_arms(identities, arms)]
    used_ids = {member.experiment for member in selected}
    if unused_ids := [experiment_id for experiment_id in readers if experiment_id not in used_ids]:
        raise InvalidInput("arms", f"none of the selected arms is in experiment {unused_ids[0]}")
    _validate_equal_fields(
        [(experiment_id, {"evaluate_on": reader.spec["evaluate_on"]}) for experiment_id, reader in readers.items()],
        "experiment",
    )
    joined_reader = _JoinedResultsReader(readers, _match_conditions(selected))
    report = joined_reader.get_report(replace(query, arms=(), level=(), condition=()))
    report.choices = build_choices(identities, arms, report.choices.class_order)
    return report


def _collect_arms(readers: Mapping[str, ResultsReader]) -> list[_ExperimentArm]:
    row_counts = Counter(row for reader in readers.values() for row in {arm.row for arm in reader.identities})
    members: list[_ExperimentArm] = []
    color_indices: dict[str, int] = {}
    for experiment_id, reader in readers.items():
        for index, (arm, original) in enumerate(zip(reader.spec["arms"], reader.identities, strict=True)):
            is_unambiguous = row_counts[original.row] == 1 and original.row.rpartition("@")[2] not in readers
            suffix = "" if is_unambiguous else f"@{experiment_id}"
            color_index = color_indices.setdefault(original.row + suffix, len(color_indices))
            identity = original.model_copy(
                update={"name": original.name + suffix, "row": original.row + suffix, "colour": color_index}
            )
            members.append(_ExperimentArm(experiment_id, index, arm, identity))
    return members


def _expand_arm_names(
    query: StatisticsQuery, readers: Mapping[str, ResultsReader], members: Sequence[_ExperimentArm]
) -> StatisticsQuery:
    """Expand the names in `query`: NAME selects that arm in every experiment, and NAME@ID in one."""
    qualified_names: dict[str, dict[str, None]] = {}
    for member in members:
        original = readers[member.experiment].identities[member.index]
        for plain_name, qualified_name in (original.name, member.identity.name), (original.row, member.identity.row):
            for requested_name in plain_name, f"{plain_name}@{member.experiment}":
                qualified_names.setdefault(requested_name, {})[qualified_name] = None
    references = [] if query.reference is None else list(qualified_names.get(query.reference, [query.reference]))
    if len(references) > 1:
        raise InvalidInput(
            "reference", f"{query.reference!r} is in several experiments; choose from {format_list(references)}"
        )
    arms = [name for requested_name in query.arms for name in qualified_names.get(requested_name, [requested_name])]
    return replace(query, arms=arms, reference=references[0] if references else None)


def _match_conditions(members: Sequence[_ExperimentArm]) -> list[_ExperimentArm]:
    """Match conditions by name. If each experiment contributes exactly one, treat them as the same condition."""
    conditions: dict[str, set[str | None]] = {}
    for member in members:
        conditions.setdefault(member.experiment, set()).add(member.identity.condition)
    if all(len(names) == 1 for names in conditions.values()):
        members = [
            replace(member, identity=member.identity.model_copy(update={"condition": None})) for member in members
        ]
    elif not set.intersection(*conditions.values()):
        _validate_same_scoring(members)
        raise InvalidInput("condition", "the experiments share no condition name; select one condition of each")
    names = list(dict.fromkeys(member.identity.condition for member in members))
    for name in names:
        _validate_same_scoring([member for member in members if member.identity.condition == name])
    return sorted(members, key=lambda member: names.index(member.identity.condition))


def _validate_same_scoring(members: Sequence[_ExperimentArm]) -> None:
    scorings = [
        (member.identity.name, get_scoring_fields(member.arm)) for member in members if not member.identity.bound
    ]
    _validate_equal_fields(scorings, "arm", "; choose arms, a level or a condition that agree")


def _validate_equal_fields(rows: Sequence[tuple[str, Json]], entity: str, hint: str = "") -> None:
    if not (fields := find_differing_fields([row for _, row in rows])):
        return
    # Report `increment` before `base_classes`, whose default is derived from it.
    field = next((field for field in ("dataset_hash", "scenario.increment") if field in fields), fields[0])
    (first_name, first_value), *other_values = ((name, row[field]) for name, row in rows)
    second_name, second_value = next((name, value) for name, value in other_values if value != first_value)
    first = f"{entity} {first_name} has {format_level(first_value)}"
    second = f"{entity} {second_name} has {format_level(second_value)}"
    raise InvalidInput(field, f"{first} and {second}, so they cannot be compared{hint}")


class _JoinedResultsReader(ResultsReader):
    """Reader over several experiments.

    It uses only the class orders and seeds common to all, so that easier class orders cannot bias an arm's mean.
    """

    def __init__(self, readers: Mapping[str, ResultsReader], members: Sequence[_ExperimentArm]) -> None:
        self._readers = readers
        self._members = members
        self._order_labels = _normalize_class_order_labels(readers, members)
        self._shared_orders = _find_common_labels(
            "class_orders", [list(names.values()) for names in self._order_labels.values()]
        )
        self._shared_seeds = _find_common_labels("seeds", [reader.spec["seeds"] for reader in readers.values()])
        # Stopping rules and searches are specific to one experiment, so the joint spec omits them.
        arms = [member.arm | {"search": None} for member in members]
        spec = readers[members[0].experiment].spec | {"class_orders": list(self._shared_orders), "stopping": None}
        components = [entry for reader in readers.values() for entry in reader.provenance["components"]]
        extended = any(reader.extended for reader in readers.values())
        super().__init__(spec | {"arms": arms}, {"components": components}, extended)
        self.identities = [member.identity for member in members]

    def read_runs(
        self, arm_indices: Sequence[int], include_tasks: bool = True, include_scalars: bool = False
    ) -> Iterator[Json]:
        for experiment_id, indices in self._group_by_experiment(arm_indices).items():
            yield from self._readers[experiment_id].read_runs(sorted(indices), include_tasks, include_scalars)

    def read_columns(self, arm_indices: Sequence[int], fields: Sequence[str]) -> dict[str, Sequence[Any]]:
        joined: dict[str, list[Any]] = {field: [] for field in (*RUN_KEYS, *fields)}
        for experiment_id, indices in self._group_by_experiment(arm_indices).items():
            experiment_columns = self._readers[experiment_id].read_columns(sorted(indices), fields)
            experiment_columns["arm"] = [indices[index] for index in experiment_columns["arm"]]
            experiment_columns["class_order"] = [
                self._order_labels[experiment_id][label] for label in experiment_columns["class_order"]
            ]
            for field, column in joined.items():
                column += experiment_columns[field]
        return dict(joined)

    def read_versions(self, arm_indices: Sequence[int]) -> set[tuple[int, StageVersions]]:
        return {
            (indices[arm], stage)
            for experiment_id, indices in self._group_by_experiment(arm_indices).items()
            for arm, stage in self._readers[experiment_id].read_versions(sorted(indices))
        }

    def is_finished(self) -> bool:
        return all(reader.is_finished() for reader in self._readers.values())

    def get_open_ended_cause(self) -> OpenEndedCause | None:
        causes = {reader.get_open_ended_cause() for reader in self._readers.values()}
        return next((cause for cause in get_args(OpenEndedCause) if cause in causes), None)

    def read_observations(self, query: StatisticsQuery, metrics: Sequence[str] = ()) -> Observations:
        observations = super().read_observations(query, metrics)
        keys = zip(observations.class_order.to_labels(), observations.seed.to_labels(), strict=True)
        is_shared = np.array([order in self._shared_orders and seed in self._shared_seeds for order, seed in keys])
        if is_shared.all():
            return observations
        orders_text = format_count(len(self._shared_orders), observations.order_unit)
        counts = f"{orders_text} and {format_count(len(self._shared_seeds), 'seed')}"
        note = Note(kind="experiments", text=f"Uses only the {counts} that all the experiments have.")
        return replace(
            observations,
            state=np.where(is_shared, observations.state, UNSHARED),
            values={name: np.where(is_shared, column, np.nan) for name, column in observations.values.items()},
            costs={name: np.where(is_shared, column, np.nan) for name, column in observations.costs.items()},
            notes=(*observations.notes, note),
        )

    def build_notes(self, arm_indices: Sequence[int], reference: str | None) -> Iterator[Note]:
        yield from super().build_notes(arm_indices, reference)
        for experiment_id, indices in self._group_by_experiment(arm_indices).items():
            reader = self._readers[experiment_id]
            report = build_search_report(reader.spec, reader.provenance, reader.identities, sorted(indices))
            for note in build_search_notes(report):
                yield Note(kind=note.kind, text=f"In experiment {experiment_id}: {note.text}")
        if fields := find_differing_fields([self._get_settings(experiment_id) for experiment_id in self._readers]):
            text = f"The experiments also differ in {format_list(fields)}, which may confound the comparison."
            yield Note(kind="experiments", text=text)

    def _group_by_experiment(self, arm_indices: Sequence[int]) -> dict[str, dict[int, int]]:
        """For each experiment id, map the arm indices in that experiment to the indices in the joint spec."""
        indices_by_experiment: dict[str, dict[int, int]] = {}
        for index in arm_indices:
            indices_by_experiment.setdefault(self._members[index].experiment, {})[self._members[index].index] = index
        return indices_by_experiment

    def _get_settings(self, experiment_id: str) -> Json:
        spec = self._readers[experiment_id].spec
        provenance = self._readers[experiment_id].provenance
        arms = [
            member.arm for member in self._members if member.experiment == experiment_id and not member.identity.bound
        ]
        by_arm = {field: {format_level(arm[field]) for arm in arms} for field in _SETTING_FIELDS}
        by_arm["memory"].discard(format_level(None))  # Ignore arms that have no exemplar budget.
        return (
            {field: values for field, values in by_arm.items() if values}
            | {f"compute.{field}": spec["compute"][field] for field in ("device", "precision")}
            | {"the engine's version": provenance["engine"]}
            | {f"the version of {item['role']} {item['kind']}": item["version"] for item in provenance["components"]}
        )


def _find_common_labels(field: str, columns: Sequence[Sequence[Label]]) -> set[Label]:
    if not (shared := set(columns[0]).intersection(*columns[1:])):
        raise InvalidInput(field, f"the experiments share no {field}; add common values with `cil extend`")
    return shared


def _normalize_class_order_labels(
    readers: Mapping[str, ResultsReader], members: Sequence[_ExperimentArm]
) -> dict[str, dict[Label, Label]]:
    """For each experiment id, map its class order labels to labels common to all experiments.

    An explicit list of classes gets the number of an equal numbered class order.
    """
    by_experiment = {experiment_id: reader.spec["class_orders"] for experiment_id, reader in readers.items()}
    scorings = [get_scoring_fields(member.arm) for member in members]
    if {"dataset_hash", "scenario.kind", "scenario.label_order"}.intersection(find_differing_fields(scorings)):
        return {
            experiment_id: {format_class_order(order): format_class_order(order) for order in experiment_orders}
            for experiment_id, experiment_orders in by_experiment.items()
        }
    dataset = DatasetInfo.model_validate(
        readers[members[0].experiment].provenance["datasets"][scorings[0]["dataset_hash"]]
    )

    scenario = Scenario(**members[0].arm["scenario"])
    names = list_unshuffled_order(dataset, scenario) if scenario.kind == "domain" else dataset.labels

    def format_order(order: Any) -> Label:
        indices = expand_order(resolve_order(order, dataset, scenario), len(names))
        return format_class_order([names[index] for index in indices])

    order_numbers = {
        format_order(order): order for orders in by_experiment.values() for order in orders if isinstance(order, int)
    }

    def get_shared_label(order: Any, experiment_orders: list[Any]) -> Label:
        if isinstance(order, int):
            return order
        number = order_numbers.get(classes := format_order(order))
        return classes if number is None or number in experiment_orders else number

    return {
        experiment_id: {
            format_class_order(order): get_shared_label(order, experiment_orders) for order in experiment_orders
        }
        for experiment_id, experiment_orders in by_experiment.items()
    }
