"""Parameters of a statistics request, and the selection of the arms that they refer to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.results.metrics import DEFAULT_METRIC
from cilcore.spec.dataset_info import Label
from cilcore.spec.limits import MAX_ALPHA, MIN_ALPHA
from cilcore.stats.arms import find_arms_by_levels, get_arm_levels
from cilcore.stats.formatting import format_list
from cilcore.stats.inference.units import DEFAULT_ALPHA, validate_alpha
from cilcore.stats.observations import find_label_index
from cilcore.stats.responses import ArmIdentity, QueryChoices

ALL_PAIRS = "*"


@dataclass(frozen=True)
class StatisticsQuery:
    """Parameters common to all statistics and exports, so that equal queries select the same arms in each.

    Attributes:
        metric: Name of the metric that tests compare.
        alpha: Family-wise significance level. Confidence intervals have level 1 - `alpha`.
        arms: Arm or row names to include. Empty selects all.
        level: AXIS=VALUE filters, all of which an arm must match.
        condition: Condition names to include. Empty selects all.
        reference: Name of the control arm. It is added to the selection, and paired tests compare only against it.
            `ALL_PAIRS` tests every pair even if the stopping rule has a reference.
        class_order: If set, Tukey's HSD uses the seeds of this class order instead of the mean of each order.
        hide: Row names that figures omit. Tests and tables still include them.
        explicit_fields: Names of the fields that the caller set, even if to their default values.

    Raises:
        InvalidInput: `alpha` is out of range.
    """

    metric: str = DEFAULT_METRIC
    alpha: float = DEFAULT_ALPHA
    arms: Sequence[str] = ()
    level: Sequence[str] = ()
    condition: Sequence[str] = ()
    reference: str | None = None
    class_order: Label | None = None
    hide: Sequence[str] = ()
    explicit_fields: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        validate_alpha(self.alpha)
        if self.reference == ALL_PAIRS:
            object.__setattr__(self, "reference", None)
            object.__setattr__(self, "explicit_fields", self.explicit_fields | {"reference"})

    def with_fields(self, **fields: Any) -> StatisticsQuery:
        """Return a copy with `fields` set and marked as explicit. None values are ignored."""
        provided = {field: value for field, value in fields.items() if value is not None}
        return replace(self, **provided, explicit_fields=self.explicit_fields | provided.keys())

    def with_stopping_defaults(self, rule: Json | None) -> StatisticsQuery:
        """Return a copy in which an unset `metric`, `alpha` or `reference` takes its value from the stopping `rule`."""
        if not rule:
            return self
        rule = rule | {"alpha": min(max(rule["alpha"], MIN_ALPHA), MAX_ALPHA)}  # Release 0.3.0 stored any in (0, 1).
        defaults = StatisticsQuery()
        fields = [
            field
            for field in ("metric", "alpha", "reference")
            if field not in self.explicit_fields and getattr(self, field) == getattr(defaults, field)
        ]
        return replace(self, **{field: rule[field] for field in fields})

    def select_arms(self, identities: Sequence[ArmIdentity], arms: Sequence[Json] = ()) -> list[int]:
        """Apply the `arms`, `level`, `condition` and `reference` parameters.

        Args:
            identities: Identities of all arms of the study.
            arms: The resolved arms, in the same order. Required only if `level` is set.

        Returns:
            Ascending indices into `identities`, including those of the reference.

        Raises:
            InvalidInput: A name or level is unknown, no arm matches all filters, or the reference is a bound or runs in
                none of the selected conditions.
        """
        selected = set(find_arms_by_levels(arms, self.level) if self.level else range(len(identities)))
        if self.arms and not (selected := selected & find_arms_by_name("arms", self.arms, identities)):
            raise InvalidInput("level", f"none of the selected arms matches {format_list(self.level)}")
        if self.condition and not (selected := selected & self._find_arms_in_conditions(identities)):
            raise InvalidInput("condition", f"none of the selected arms runs in {format_list(self.condition)}")
        if self.reference is not None:
            selected |= _find_reference_arms(self.reference, identities, [identities[index] for index in selected])
        return sorted(selected)

    def _find_arms_in_conditions(self, identities: Sequence[ArmIdentity]) -> set[int]:
        if not (condition_names := list_condition_names(identities)):
            raise InvalidInput("condition", "the study has only one condition, which has no name; omit this parameter")
        requested = {condition_names[find_label_index("condition", name, condition_names)] for name in self.condition}
        # Include None: an experiment without named conditions can be compared with any condition of another.
        return {index for index, arm in enumerate(identities) if arm.condition in {*requested, None}}


def build_choices(
    identities: Sequence[ArmIdentity],
    arms: Sequence[Json],
    class_orders: Sequence[Label],
    references: Sequence[ArmIdentity] | None = None,
) -> QueryChoices:
    """Return the valid values of each query parameter. `references` defaults to all arms. Bounds are excluded."""
    levels: dict[str, dict[str, None]] = {}
    for arm in arms:
        for axis, level in get_arm_levels(arm).items():
            levels.setdefault(axis, {})[level] = None
    return QueryChoices(
        condition=list_condition_names(identities),
        arms=list(dict.fromkeys(arm.row for arm in identities)),
        reference=list(dict.fromkeys(arm.row for arm in references or identities if not arm.bound)),
        level=[f"{axis}={level}" for axis, axis_levels in levels.items() for level in axis_levels],
        class_order=list(class_orders),
    )


def list_condition_names(identities: Sequence[ArmIdentity]) -> list[str]:
    return list(dict.fromkeys(arm.condition for arm in identities if arm.condition is not None))


def find_arms_by_name(field: str, names: Sequence[str], identities: Sequence[ArmIdentity]) -> set[int]:
    """Return the indices of the arms whose `name` or `row` is in `names`. An unknown name is an error for `field`."""
    valid_names = dict.fromkeys([*(arm.row for arm in identities), *(arm.name for arm in identities)])
    for name in names:
        if name not in valid_names:
            find_label_index(field, name, list(valid_names))
    requested = set(names)
    return {index for index, arm in enumerate(identities) if arm.name in requested or arm.row in requested}


def _find_reference_arms(name: str, identities: Sequence[ArmIdentity], selected: Sequence[ArmIdentity]) -> set[int]:
    """Return the index of the reference arm in each selected condition.

    If `selected` has a single row, `name` may instead identify that row in another condition.
    """
    rows = {arm.row for arm in selected if not arm.bound}
    conditions = {arm.condition for arm in selected}
    row_indices = {
        index for index, arm in enumerate(identities) if {arm.row} == rows and name in (arm.name, arm.condition)
    }
    if row_indices and name not in rows:
        return row_indices
    reference = identities[min(find_arms_by_name("reference", [name], identities))]
    if reference.bound:
        raise InvalidInput("reference", f"{name!r} is a bound, which is excluded from tests")
    indices = {
        index for index, arm in enumerate(identities) if arm.row == reference.row and arm.condition in conditions
    }
    if not indices:
        raise InvalidInput("reference", f"{name!r} runs in none of the selected conditions")
    return indices
