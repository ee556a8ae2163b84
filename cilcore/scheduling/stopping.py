"""The stopping rule: add class orders until every pair of arms differs or is equal within a margin."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cilcore.results.tuning_state import SettledPair
from cilcore.spec.study import StoppingRule
from cilcore.stats.inference import anytime


def list_pairs(names: Sequence[str], arms: Sequence[int], reference: str | None) -> list[tuple[int, int]]:
    """Return the pairs of `arms` (indices into `names`) to test: all, or those that include `reference`."""
    return [pair for pair in itertools.combinations(arms, 2) if reference in (None, *(names[arm] for arm in pair))]


def decide_pair(
    pair: tuple[int, int], first: Sequence[float], second: Sequence[float], rule: StoppingRule, pair_count: int
) -> SettledPair | None:
    """Test `pair` after each class order that both arms have. Return the first conclusive outcome, if there is one."""
    count = min(len(first), len(second))
    alpha = rule.alpha / pair_count
    if count < (min_count := anytime.compute_min_units(alpha)):
        return None
    differences = np.subtract(second[:count], first[:count])
    lower, upper = _compute_intervals(np.where(np.tri(count, dtype=bool), differences, np.nan)[min_count - 1 :], alpha)
    differs = (lower > 0) | (upper < 0)
    equal = (-rule.margin <= lower) & (upper <= rule.margin)
    if not (differs | equal).any():
        return None
    interim_index = int((differs | equal).argmax())
    outcome = "differs" if differs[interim_index] else "equal"
    return SettledPair(first=pair[0], second=pair[1], class_orders=min_count + interim_index, outcome=outcome)


def _compute_intervals(
    interim_differences: NDArray[np.float64], alpha: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each row's confidence interval. Exact ties, for which the test is undefined, get [0, 0]."""
    ties = np.nanmax(np.abs(interim_differences), axis=1) == 0
    lower, upper = anytime.compute_confidence_sequence(interim_differences, alpha)
    return np.where(ties, 0, lower), np.where(ties, 0, upper)
