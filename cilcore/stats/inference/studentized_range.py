"""Vectorized survival function and quantiles of the studentized range distribution.

SciPy integrates each value adaptively, which takes seconds for a large table, and computes the tail as 1 - cdf, which
loses precision for small p-values. This module integrates the tail directly, on fixed Gauss-Legendre nodes:

    P(Q > q) = E[P(range of k normals > q S)],  where S^2 is chi-squared divided by its degrees of freedom.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, stdtrit

from cilcore.stats.observations import Floats

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_ASYMPTOTIC_WIDTH = 20  # From this width on, the union bound over pairs is exact in float64.
_MAX_WIDTH = 60  # The tail probability at this width underflows float64.


def compute_survival(q: ArrayLike, group_count: int, df: float) -> Floats:
    """Return P(Q > `q`) for `group_count` groups and `df` degrees of freedom, to about nine significant digits."""
    column = np.asarray(q, dtype=np.float64)[..., None]
    offsets, weights = _build_log_s_nodes(df)
    # For large q the integrand peaks at small S, so shift the nodes to the peak.
    log_s = offsets - np.log(np.hypot(1, column / np.sqrt(2 * df)))
    log_tail = _build_log_tail_spline(group_count)(np.minimum(column * np.exp(log_s), _MAX_WIDTH))
    total = (np.exp(_compute_log_density(log_s, df) + log_tail) * weights).sum(axis=-1)
    return np.minimum(total / (np.exp(_compute_log_density(offsets, df)) * weights).sum(), 1.0)


def compute_critical_value(alpha: float, group_count: int, df: float) -> float:
    """Return the q for which P(Q > q) = `alpha`."""
    bonferroni = -np.sqrt(2) * stdtrit(df, alpha / (group_count * (group_count - 1)))
    return float(
        brentq(lambda q: np.log(compute_survival(q, group_count, df) / alpha), 0, 1.01 * bonferroni, xtol=1e-13)
    )


def _compute_log_density(log_s: Floats, df: float) -> Floats:
    """Return the log density of log S, up to an additive constant."""
    return df * (log_s - np.expm1(2 * log_s) / 2)


def _build_log_s_nodes(df: float) -> tuple[Floats, Floats]:
    """Return nodes and weights on panels about one SD wide, and wider on the left to cover the tail of a small `df`."""
    below = np.arange(9, 0, -1) / np.sqrt(2 * df)
    above = np.arange(13) / np.sqrt(2 * df)
    return _build_quadrature(np.concatenate([-below - below**2, np.log1p(above)]))


def _build_quadrature(edges: Floats) -> tuple[Floats, Floats]:
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + _NODES)).ravel(), (half * _WEIGHTS).ravel()


@lru_cache(maxsize=64)
def _build_log_tail_spline(group_count: int) -> CubicSpline:
    """Return a spline of log P(range of `group_count` standard normals > w) as a function of w."""
    near = np.concatenate([np.arange(0, 7, 0.01), np.arange(7, _ASYMPTOTIC_WIDTH, 0.05)])
    far = np.arange(_ASYMPTOTIC_WIDTH, _MAX_WIDTH + 0.1, 0.2)
    log_far = np.log(group_count * (group_count - 1)) + log_ndtr(-far / np.sqrt(2))
    return CubicSpline(
        np.concatenate([near, far]), np.concatenate([np.log(_compute_range_tail(near, group_count)), log_far])
    )


def _compute_range_tail(width: Floats, group_count: int) -> Floats:
    """Integrate, over the sample maximum, the probability that another value is more than `width` below it."""
    maximum, weights = _build_quadrature(np.array([-8.0, -5, -3, -1, 0, 1, 2, 3, 4, 6, 8, 10, 13, 16]))
    maximum_cdf = ndtr(maximum)
    density = group_count * np.exp(-(maximum**2) / 2) / np.sqrt(2 * np.pi) * maximum_cdf ** (group_count - 1)
    with np.errstate(divide="ignore"):
        exceedance = -np.expm1(
            (group_count - 1) * np.log1p(-np.minimum(ndtr(maximum - width[:, None]) / maximum_cdf, 1))
        )
    return np.asarray((exceedance * (density * weights)).sum(axis=1))
