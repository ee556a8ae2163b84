"""Sample size estimation for the paired t-test."""

from collections.abc import Callable

import numpy as np
from scipy.special import nctdtr

from cilcore.stats.observations import Floats, Ints

TARGET_POWER = 0.8
MAX_UNITS = 1000
_SUBSAMPLE_STEP = 16


def compute_required_sample_size(effect_size: Floats, critical_t: Callable[[Ints], Floats]) -> Floats:
    """Find, by bisection, the smallest sample size that detects each effect in its direction with `TARGET_POWER`.

    Args:
        effect_size: Mean differences in standard deviations (Cohen's d_z).
        critical_t: Returns the critical |t| for each sample size.

    Returns:
        The number of units for each effect, or NaN if it exceeds `MAX_UNITS`.
    """
    effects, indices = np.unique(np.abs(effect_size), return_inverse=True)
    sizes = _bisect_sample_sizes(effects, critical_t)[indices]
    return np.where(sizes > MAX_UNITS, np.nan, sizes)


def _bisect_sample_sizes(effects: Floats, critical_t: Callable[[Ints], Floats]) -> Ints:
    """`effects` ascend, so the sizes of a subsample bound all others. Most then need no call of the slow `nctdtr`."""
    lower = np.full(len(effects), 1)
    upper = np.full(len(effects), MAX_UNITS + 1)
    if len(effects) > _SUBSAMPLE_STEP:
        bounds = _bisect_sample_sizes(effects[::_SUBSAMPLE_STEP], critical_t).repeat(_SUBSAMPLE_STEP)
        upper = bounds[: len(effects)].copy()
        lower[: len(bounds) - _SUBSAMPLE_STEP] = bounds[_SUBSAMPLE_STEP:] - 1
    while (unresolved := np.flatnonzero(upper - lower > 1)).size:
        n = (lower[unresolved] + upper[unresolved]) // 2
        critical = critical_t(n)
        type_ii_error = nctdtr(n - 1, effects[unresolved] * np.sqrt(n), critical)
        # SciPy returns NaN if the type II error rate underflows, and that compares as false.
        is_underpowered = np.isinf(critical) | (type_ii_error > 1 - TARGET_POWER)
        lower[unresolved[is_underpowered]] = n[is_underpowered]
        upper[unresolved[~is_underpowered]] = n[~is_underpowered]
    return upper
