"""Aggregation of runs into independent units, and means, SDs and confidence intervals over those units."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from cilcore.errors import InvalidInput
from cilcore.spec.limits import MAX_ALPHA, MIN_ALPHA
from cilcore.stats.formatting import format_count, replace_underscores
from cilcore.stats.observations import SUCCEEDED, Floats, Ints, Mask, Observations

DEFAULT_ALPHA = 0.05
NO_RESULTS_REASON = "no run has a value"
RELATIVE_TOLERANCE = 1e-12  # A relative spread below this is floating-point error, not variance.


def validate_alpha(alpha: float) -> None:
    if not (isinstance(alpha, Real) and MIN_ALPHA <= alpha <= MAX_ALPHA):
        message = f"must be from {MIN_ALPHA:g} to {MAX_ALPHA:g}, such as 0.05; got {alpha!r:.40}"
        raise InvalidInput("alpha", message)


def compute_ratio(numerator: Any, denominator: Any) -> Floats:
    """Divide elementwise. The result is NaN, without a warning, where `denominator` is not positive."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def to_optional_float(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN."""
    return None if value != value else float(value)


def compute_t_quantile(df: Any, tail: float) -> Floats:
    """Return the quantile of Student's t with upper tail probability `tail`, or NaN where `df` is below 1."""
    distinct, inverse = np.unique(df, return_inverse=True)
    return np.asarray(-stdtrit(np.where(distinct > 0, distinct, np.nan), tail)[inverse])


@dataclass(frozen=True)
class Moments:
    """Size, mean and SD of each of several samples. Undefined values are NaN."""

    n: Ints
    mean: Floats
    sd: Floats

    @classmethod
    def from_groups(cls, group: Ints, values: Floats, group_count: int, magnitude: float) -> Self:
        """Compute the moments of each group, where `values[i]` belongs to `group[i]`.

        Means and SDs up to `RELATIVE_TOLERANCE * magnitude` are rounding error and are set to zero.
        """
        n = np.bincount(group, minlength=group_count)
        mean = compute_ratio(np.bincount(group, values, group_count), n)
        sd = np.sqrt(compute_ratio(np.bincount(group, (values - mean[group]) ** 2, group_count), n - 1))
        tolerance = RELATIVE_TOLERANCE * magnitude
        return cls(n, np.where(np.abs(mean) <= tolerance, 0.0, mean), np.where(sd <= tolerance, 0.0, sd))

    @classmethod
    def from_rows(cls, table: ArrayLike, magnitude: float = 1.0) -> Self:
        """Compute the moments along the last axis of `table`, ignoring NaN."""
        values = np.asarray(table, dtype=np.float64)
        shape = values.shape[:-1]
        group_count = math.prod(values.shape[:-1])
        present = ~np.isnan(values)
        group = np.repeat(np.arange(group_count), present.sum(axis=-1).ravel())
        flat = cls.from_groups(group, values[present], group_count, magnitude)
        return cls(flat.n.reshape(shape), flat.mean.reshape(shape), flat.sd.reshape(shape))

    @property
    def standard_error(self) -> Floats:
        """Standard error of the mean. NaN for zero variance, so that no test is computed from it."""
        return np.where(self.sd > 0, compute_ratio(self.sd, np.sqrt(self.n)), np.nan)

    @property
    def t(self) -> Floats:
        return self.mean / self.standard_error

    def compute_margin(self, alpha: float) -> Floats:
        return compute_t_quantile(self.n - 1, alpha / 2) * self.standard_error


class Units:
    """Grouping of each arm's runs into independent units: class orders, or seeds if there is one class order."""

    def __init__(self, observations: Observations, included_runs: Mask | None = None) -> None:
        """`included_runs` is a mask that defaults to the runs of complete class orders."""
        self.name = observations.unit
        self.factor = observations.units
        self._included = observations.complete if included_runs is None else included_runs
        size = max(len(self.factor.labels), 1)
        groups, self._group = np.unique(observations.arm * size + self.factor.codes, return_inverse=True)
        self._group_arm = groups // size
        self._arm_count = len(observations.arms)
        is_complete = self._included[observations.state == SUCCEEDED].all()
        self._empty_reason = NO_RESULTS_REASON if is_complete else f"no {replace_underscores(self.name)} is complete"

    def compute_means(self, values: Floats) -> tuple[Ints, Floats, Ints]:
        """Return the arm index, mean and run count of every unit that has a value."""
        present = ~np.isnan(values) & self._included
        group = self._group[present]
        runs = np.bincount(group, minlength=len(self._group_arm))
        totals = np.bincount(group, values[present], len(runs))
        has_runs = runs > 0
        return self._group_arm[has_runs], totals[has_runs] / runs[has_runs], runs[has_runs]

    def compute_moments(self, arm: Ints, means: Floats) -> Moments:
        return Moments.from_groups(arm, means, self._arm_count, np.abs(means).max(initial=0))

    def compute_estimates(self, values: Floats, alpha: float) -> list[dict[str, Any]]:
        """Return the fields of an `Estimate` for each arm."""
        arm, means, runs = self.compute_means(values)
        moments = self.compute_moments(arm, means)
        columns = (
            moments.n,
            np.bincount(arm, runs, self._arm_count),
            moments.mean,
            moments.sd,
            moments.compute_margin(alpha),
        )
        return [
            {
                "n": n,
                "runs": int(arm_runs),
                "mean": to_optional_float(mean),
                "sd": to_optional_float(sd),
                "lower": to_optional_float(mean - margin),
                "upper": to_optional_float(mean + margin),
                "reason": self.get_no_variance_reason(n, sd),
            }
            for n, arm_runs, mean, sd, margin in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def get_no_variance_reason(self, n: int, sd: float) -> str | None:
        if n == 0:
            return self._empty_reason
        if n == 1:
            return f"only {format_count(n, self.name)}; a standard deviation needs 2"
        return "no variance: every value is the same" if sd == 0 else None
