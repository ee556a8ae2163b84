"""The anytime-valid ("safe") one-sample t-test, which is valid under optional stopping and continuation.

Its e-value is the likelihood ratio of the t statistic under a normal prior on the effect size. Under the null
hypothesis, the probability that it ever reaches 1 / alpha is at most alpha. For several tests, divide alpha by their
number.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cilcore.stats.inference.units import Moments, compute_ratio
from cilcore.stats.observations import Floats

PRIOR_VARIANCE = 4.0


def compute_confidence_sequence(differences: ArrayLike, alpha: float) -> tuple[Floats, Floats]:
    """Compute the anytime-valid confidence interval: the means whose e-value is below 1 / `alpha`.

    Args:
        differences: Samples along the last axis. NaN is a missing unit.
        alpha: Significance level.

    Returns:
        The lower and upper bounds. They are infinite for fewer than `compute_min_units(alpha)` units, and NaN for
        fewer than 2 units or zero variance.
    """
    moments = Moments.from_rows(differences)
    margin = compute_critical_t(moments.n, alpha) * moments.standard_error
    return moments.mean - margin, moments.mean + margin


def compute_log_e_value(n: Any, t: Floats) -> Floats:
    """Return the log e-value of the t statistic of `n` units. The inverse e-value is an anytime-valid p-value."""
    variance_ratio = 1 + n * PRIOR_VARIANCE
    scaled = compute_ratio(t**2, n - 1)
    return np.asarray(n / 2 * (np.log1p(scaled) - np.log1p(scaled / variance_ratio)) - np.log(variance_ratio) / 2)


def compute_critical_t(n: Any, alpha: float) -> Floats:
    """Return the |t| at which the e-value of `n` units reaches 1 / `alpha`, or infinity if it cannot."""
    variance_ratio = 1 + n * PRIOR_VARIANCE
    root = (alpha**2 / variance_ratio) ** compute_ratio(1, n)
    return np.nan_to_num(np.sqrt(compute_ratio((n - 1) * (1 - root), root - 1 / variance_ratio)), nan=np.inf)


def compute_min_units(alpha: float) -> int:
    """Return the smallest sample size at which the confidence interval is finite."""
    n = np.arange(2, 100)
    return int(n[np.isfinite(compute_critical_t(n, alpha))][0])
