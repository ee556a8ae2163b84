"""Pair enumeration and result fields, common to the paired t-tests and Tukey's HSD."""

from collections.abc import Sequence

import numpy as np

from cilcore.errors import InvalidInput
from cilcore.jsontypes import Json
from cilcore.spec import limits
from cilcore.stats.inference.units import to_optional_float
from cilcore.stats.observations import Floats, Ints
from cilcore.stats.responses import Pair, PairOutcome

TOO_FEW_ARMS_REASON = "a comparison needs 2 arms with results"


def build_pair_indices(arm_count: int, reference: int | None = None) -> tuple[Ints, Ints]:
    """Return the indices of the first and second arm of each pair. `reference`, if set, is the first of every pair."""
    if arm_count > limits.MAX_ARMS_PER_CONDITION:
        raise InvalidInput(
            "arms",
            f"{arm_count:,} arms are too many to compare in pairs; choose at most {limits.MAX_ARMS_PER_CONDITION}",
        )
    if reference is None:
        first, second = np.triu_indices(arm_count, 1)
        return first, second
    return np.full(arm_count - 1, reference), np.delete(np.arange(arm_count), reference)


def build_pair_fields(
    arm_names: Sequence[str], first: Ints, second: Ints, meandiff: Floats, margin: Floats, p: Floats, effect: Floats
) -> list[Json]:
    """Return the fields of each `Pair`, except `condition` and `reason`. `margin` is the interval's half-width."""
    columns = (column.tolist() for column in (first, second, meandiff, margin, p, effect))
    return [
        {
            "group1": arm_names[first_index],
            "group2": arm_names[second_index],
            "meandiff": to_optional_float(difference),
            "p_adj": to_optional_float(p_adj),
            "lower": to_optional_float(difference - half_width),
            "upper": to_optional_float(difference + half_width),
            "reject": abs(difference) > half_width,
            "outcome": _classify_outcome(difference, half_width),
            "effect_size": to_optional_float(effect_size),
        }
        for first_index, second_index, difference, half_width, p_adj, effect_size in zip(*columns, strict=True)
    ]


def _classify_outcome(difference: float, half_width: float) -> PairOutcome:
    if to_optional_float(half_width) is None:
        return "untested"
    return "differs" if abs(difference) > half_width else "open"


def get_pairs_by_other_arm[AnyPair: Pair](pairs: Sequence[AnyPair], arm: str) -> dict[str, AnyPair]:
    """Return the pairs that include `arm`, by the other arm's name. All `pairs` must be from one condition."""
    return {p.group2 if p.group1 == arm else p.group1: p for p in pairs if arm in (p.group1, p.group2)}


def is_significantly_better(arm: str, pair: Pair, lower_is_better: bool) -> bool:
    """Return whether `arm` is significantly better than the other arm of `pair`."""
    if not pair.reject or pair.meandiff is None:
        return False
    is_higher = (pair.meandiff > 0) == (pair.group2 == arm)
    return is_higher != lower_is_better
