"""Columnar representation of a study's runs, which is the input of every statistic."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.results.metrics import LOWER_IS_BETTER
from cilcore.results.records import COSTS
from cilcore.spec import limits
from cilcore.spec.dataset_info import Label
from cilcore.spec.study import StoppingRule
from cilcore.stats.formatting import format_list
from cilcore.stats.responses import ArmIdentity, Note, OrderUnit, Unit

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]
Column = Sequence[float | None] | Floats
OpenEndedCause = Literal["stopping_rule", "extended", "unfinished"]

# Run states. UNSHARED: another experiment in the comparison lacks the run's class order or seed.
SUCCEEDED, FAILED, CANCELLED, UNFINISHED, UNSHARED, SKIPPED = range(6)
PENDING = CANCELLED, UNFINISHED
_STATES = {"succeeded": SUCCEEDED, "failed": FAILED, "cancelled": CANCELLED, "skipped": SKIPPED}
_MAX_MAGNITUDE = 1e100  # Sums of squares must not overflow.


@dataclass(frozen=True)
class Factor:
    """A categorical column. `codes` holds each row's index into the distinct `labels`."""

    labels: tuple[Label, ...]
    codes: Ints

    @classmethod
    def from_labels(cls, column: Sequence[Label]) -> Self:
        """Encode `column`. Numbers sort first, strings keep their order, and 1 and "1" are the same label."""
        distinct = sorted(dict.fromkeys(column), key=lambda label: (1, 0) if isinstance(label, str) else (0, label))
        by_text: dict[str, Label] = {}
        for label in distinct:
            by_text.setdefault(str(label), label)
        code_by_text = {text: code for code, text in enumerate(by_text)}
        return cls(
            tuple(by_text.values()), _encode_labels(column, {label: code_by_text[str(label)] for label in distinct})
        )

    def select_rows(self, rows: Ints) -> Self:
        return replace(self, codes=self.codes[rows])

    def to_labels(self) -> list[Label]:
        return [self.labels[code] for code in self.codes.tolist()]

    def get_label(self, row: int) -> Label:
        return self.labels[int(self.codes[row])]


@dataclass(frozen=True)
class StoppingState:
    """A sequential stopping rule and its decisions. A test at the same or a larger alpha must reproduce them."""

    config: StoppingRule
    pair_counts: Mapping[str | None, int]  # Bonferroni family size, by condition.
    settled_orders: Mapping[tuple[str | None, ...], Sequence[Label]]
    """Class orders on which each settled pair was decided, by (condition, *sorted arm names)."""


@dataclass(frozen=True)
class Observations:
    """A table with one row per planned run. Every array has one element per row."""

    identities: tuple[ArmIdentity, ...]
    arm: Ints  # Index into `identities`.
    class_order: Factor
    seed: Factor
    state: Ints
    values: Mapping[str, Floats]  # By metric. NaN if the run has not succeeded or the metric is undefined.
    costs: Mapping[str, Floats]  # By cost field. NaN if the run has not succeeded or the cost is unknown.
    metric: str  # The key of `values` that tests compare.
    lower_is_better: bool
    is_one_order: bool
    open_ended_cause: OpenEndedCause | None  # None if the sample size was fixed in advance.
    order_unit: OrderUnit = "class_order"
    max_domain_orders: int | None = None  # The number of distinct orders in a domain study, if known.
    extended: bool = False
    evaluate_on: Literal["test", "validation"] | None = None
    across: str | None = None  # Row name of the arm whose conditions are compared as arms.
    datasets: Mapping[str | None, str] = field(default_factory=dict)  # Dataset hash by condition, if known.
    notes: tuple[Note, ...] = ()  # Added to every response.
    stopping_state: StoppingState | None = None
    lower_is_better_metrics: frozenset[str] = LOWER_IS_BETTER

    @classmethod
    def from_identities(
        cls,
        identities: Sequence[ArmIdentity],
        arm: Ints,
        class_order: Sequence[Label],
        seed: Sequence[Label],
        status: Sequence[str] | None,
        values: Mapping[str, Column],
        costs: Mapping[str, Column],
    ) -> Self:
        """Build the table from arm indices. `values` has one column per metric, and the first becomes `metric`."""
        state = _encode_states(status) if status is not None else np.full(len(arm), SUCCEEDED)
        metric = next(iter(values))
        orders = Factor.from_labels(class_order)
        return cls(
            identities=tuple(identities),
            arm=arm,
            class_order=orders,
            seed=Factor.from_labels(seed),
            state=state,
            values={name: _build_value_column(name, column, state) for name, column in values.items()},
            costs={name: _build_value_column(name, costs.get(name, np.nan), state) for name in COSTS},
            metric=metric,
            lower_is_better=metric in LOWER_IS_BETTER,
            is_one_order=len(orders.labels) < 2,
            open_ended_cause="unfinished" if np.isin(state, PENDING).any() else None,
        )

    @classmethod
    def from_columns(
        cls,
        *,
        arm: Sequence[str],
        class_order: Sequence[Label],
        seed: Sequence[Label],
        values: Mapping[str, Column],
        condition: Sequence[str | None] | None = None,
        status: Sequence[str] | None = None,
        bounds: Collection[str] = (),
    ) -> Self:
        """Build the table from external results. Conditions and arms are ordered by first occurrence.

        Raises:
            InvalidInput: Only some rows have a condition, there are too many arms, a run is duplicated, or the
                magnitude of a value exceeds 1e100.
        """
        keys = list(zip([None] * len(arm) if condition is None else condition, arm, strict=True))
        conditions = {name: index for index, name in enumerate(dict.fromkeys(name for name, _ in keys))}
        if None in conditions and len(conditions) > 1:
            raise InvalidInput("condition", "is null in only some observations; set it in all or in none")
        distinct = sorted(dict.fromkeys(keys), key=lambda key: conditions[key[0]])
        if len(distinct) > limits.MAX_TOTAL_ARMS:
            raise InvalidInput(
                "arms", f"{len(distinct):,} arms over all conditions are more than {limits.MAX_TOTAL_ARMS:,}"
            )
        color_indices = {name: index for index, name in enumerate(dict.fromkeys(arm))}
        identities = [
            ArmIdentity(condition=arm_condition, name=name, row=name, bound=name in bounds, colour=color_indices[name])
            for arm_condition, name in distinct
        ]
        codes = _encode_labels(keys, {key: code for code, key in enumerate(distinct)})
        observations = cls.from_identities(identities, codes, class_order, seed, status, values, {})
        observations._validate_unique_runs()
        return observations

    @cached_property
    def arms(self) -> tuple[str, ...]:
        """Arm names, which are unique only within a condition."""
        return tuple(identity.name for identity in self.identities)

    @cached_property
    def complete(self) -> Mask:
        """Mask of the runs whose arm has no pending seed on the same class order."""
        pending = np.isin(self.state, PENDING)
        if self.unit == "seed" or not pending.any():
            return ~pending
        group = self.arm * len(self.class_order.labels) + self.class_order.codes
        return ~np.isin(group, group[pending])

    @property
    def unit(self) -> Unit:
        """The independent unit. Seeds of one order are correlated, so they are units only if there is one order."""
        return "seed" if self.is_one_order else self.order_unit

    @property
    def open_ended(self) -> bool:
        return self.open_ended_cause is not None

    @property
    def value(self) -> Floats:
        return self.values[self.metric]

    @cached_property
    def usable(self) -> Mask:
        """Mask of the runs that have a value and are on a complete class order."""
        return ~np.isnan(self.value) & self.complete

    @property
    def units(self) -> Factor:
        return self.seed if self.unit == "seed" else self.class_order

    @property
    def cell(self) -> Ints:
        """Code of each run's (class order, seed) combination. Codes sort by class order first."""
        return self.class_order.codes * len(self.seed.labels) + self.seed.codes

    def build_arm_fields(self) -> list[Json]:
        """Return the `ArmIdentity` and `Costs` fields of each arm. Costs are means, since they vary by class order."""
        fields = [dict(identity) for identity in self.identities]
        for name, column in self.costs.items():
            has_value = ~np.isnan(column)
            run_counts = np.bincount(self.arm[has_value], minlength=len(fields)).tolist()
            totals = np.bincount(self.arm[has_value], column[has_value], len(fields)).tolist()
            for arm, total, count in zip(fields, totals, run_counts, strict=True):
                arm[name] = round(total / count, 3 if name == "train_seconds" else None) if count else None
        return fields

    def with_metric(self, metric: str, lower_is_better: bool | None = None) -> Self:
        """Return a copy whose tests compare `metric`. `lower_is_better` defaults to the metric's known direction."""
        find_label_index("metric", metric, list(self.values))
        lower = metric in self.lower_is_better_metrics if lower_is_better is None else lower_is_better
        return replace(self, metric=metric, lower_is_better=lower)

    def group_by_condition(self) -> dict[str | None, list[int]]:
        """Map each condition to the indices of the arms that are tested in it, which excludes bounds."""
        members: dict[str | None, list[int]] = {}
        for code, identity in enumerate(self.identities):
            members.setdefault(None if self.across else identity.condition, []).extend([] if identity.bound else [code])
        if len(members) > limits.MAX_STORED_CONDITIONS:
            raise InvalidInput(
                "condition", f"{len(members):,} conditions are too many; the limit is {limits.MAX_STORED_CONDITIONS}"
            )
        return members

    def select_arms(self, arm_indices: Sequence[int]) -> Self:
        """Return the rows of `arm_indices`, which are indices into `identities` in ascending order."""
        if len(arm_indices) == len(self.identities):
            return self
        subset = self._select_rows(np.isin(self.arm, arm_indices))
        identities = tuple(self.identities[code] for code in arm_indices)
        return replace(subset, identities=identities, arm=np.searchsorted(arm_indices, subset.arm))

    def select_class_order(self, label: Label) -> Self:
        code = find_label_index("class_order", label, self.class_order.labels)
        subset = self._select_rows(self.class_order.codes == code)
        factor = Factor((self.class_order.labels[code],), np.zeros_like(subset.arm))
        return replace(subset, class_order=factor, is_one_order=True)

    def _select_rows(self, mask: Mask) -> Self:
        rows = np.flatnonzero(mask)
        return replace(
            self,
            arm=self.arm[rows],
            class_order=self.class_order.select_rows(rows),
            seed=self.seed.select_rows(rows),
            state=self.state[rows],
            costs={name: column[rows] for name, column in self.costs.items()},
            values={name: column[rows] for name, column in self.values.items()},
        )

    def _validate_unique_runs(self) -> None:
        keys = self.cell * len(self.arms) + self.arm
        ordered = np.sort(keys)
        repeated = ordered[1:][np.diff(ordered) == 0]
        if len(repeated):
            row = int(np.argmax(keys == repeated[0]))
            raise InvalidInput(
                "observations",
                f"arm {self.arms[self.arm[row]]!r} has more than one value for class order "
                f"{self.class_order.get_label(row)} and seed {self.seed.get_label(row)}; give each repeat its own seed",
            )


def find_label_index(field: str, label: Label, labels: Sequence[Label]) -> int:
    """Return the index of `label` in `labels`, comparing as text, since a query string cannot distinguish 1 from "1".

    Raises:
        InvalidInput: `label` is not in `labels`. The error names `field` and suggests alternatives.
    """
    texts = [str(candidate) for candidate in labels]
    if str(label) in texts:
        return texts.index(str(label))
    close_matches = get_close_matches(str(label), texts, n=1) if not str(label).isdigit() else []
    hint = (
        f"did you mean {close_matches[0]!r}?"
        if close_matches
        else f"choose from {format_list(texts, limit=10) or 'nothing'}"
    )
    raise InvalidInput(field, f"{label!r} is unknown; {hint}")


def _encode_labels(column: Sequence[Any], codes: Mapping[Any, int]) -> Ints:
    return np.fromiter(map(codes.__getitem__, column), np.intp, len(column))


def _encode_states(status: Sequence[str]) -> Ints:
    return _encode_labels(status, {name: _STATES.get(name, UNFINISHED) for name in set(status)})


def _build_value_column(metric: str, column: Column | float, state: Ints) -> Floats:
    values = np.where(state == SUCCEEDED, np.array(column, dtype=np.float64), np.nan)
    if (np.abs(values) > _MAX_MAGNITUDE).any():
        raise InvalidInput(metric, f"a value is infinite or beyond {_MAX_MAGNITUDE:g}")
    return values
