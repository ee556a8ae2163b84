"""Main effects and interactions of a full factorial grid: repeated-measures ANOVA over class orders, per dataset.

Each effect is tested on its own orthonormal contrasts. Arms that share stages are strongly correlated, which violates
sphericity, so the F tests use the Greenhouse-Geisser correction, computed from the same contrasts.

The F test requires a fixed sample size. In an open-ended study, an effect's p-value is the inverse of the mean e-value
of its deviations under the anytime-valid t-test. A mean of e-values is an e-value under any dependence.
"""

import math
from collections.abc import Mapping, Sequence, Set
from itertools import combinations

import numpy as np
from scipy.linalg import helmert
from scipy.special import fdtrc, logsumexp

from cilcore.stats import verdict
from cilcore.stats.caveats import build_response_fields
from cilcore.stats.formatting import format_count, format_list, replace_underscores
from cilcore.stats.inference import anytime
from cilcore.stats.inference.units import RELATIVE_TOLERANCE, Moments, validate_alpha
from cilcore.stats.observations import FAILED, PENDING, SUCCEEDED, Floats, Mask, Observations
from cilcore.stats.responses import Effect, Effects, LevelMean, Note

_FIXED_TEST_NAME = "Repeated-measures ANOVA, Greenhouse-Geisser- and Bonferroni-corrected"
_ANYTIME_TEST_NAME = "Anytime-valid tests of each effect, Bonferroni-corrected"

Grid = Mapping[int, Mapping[str, str]]
"""Level of each arm on each axis, by arm index in the observations."""


class _UntestableError(Exception):
    pass


def run_factorial_anova(observations: Observations, grids: Mapping[str | None, Grid], alpha: float) -> Effects:
    """Test every main effect and interaction, with Bonferroni correction over the effects of each dataset.

    Args:
        observations: The runs. Only the cells in which every arm of a grid has a result are used. A level whose
            runs all failed is excluded.
        grids: The grid of each dataset, by dataset name. The key is None if there is only one dataset.
        alpha: Family-wise significance level.

    Returns:
        The F statistic, p-value and partial eta squared of each effect, and the marginal means. A grid that is
        incomplete or has fewer than 2 units has no effects, and the verdict states why.

    Raises:
        InvalidInput: `alpha` is out of range.
    """
    validate_alpha(alpha)
    effects: list[Effect] = []
    means: list[LevelMean] = []
    sentences = []
    reasons = []
    used = np.zeros(len(observations.arm), bool)
    viable_arms = observations.arm[np.isin(observations.state, (SUCCEEDED, *PENDING))]
    failed_arms = set(np.setdiff1d(observations.arm[observations.state == FAILED], viable_arms).tolist())
    for dataset, full_grid in grids.items():
        failed_levels = _find_levels_within(full_grid, failed_arms)
        grid = {arm: point for arm, point in full_grid.items() if point.items().isdisjoint(failed_levels)}
        try:
            axes = _get_varying_axes(grid)
            table, grid_runs = _build_unit_table(observations, grid, axes)
        except _UntestableError as error:
            reasons.append(str(error))
            text = verdict.format_no_verdict(str(error))
        else:
            dataset_effects = _compute_effects(dataset, table, list(axes), alpha, observations.open_ended)
            text = _describe_effects(observations, dataset_effects)
            min_units = anytime.compute_min_units(alpha / len(dataset_effects))
            if observations.open_ended and len(table) < min_units:
                detail = _describe_sample(observations, grid, len(table))
                detail += f", and an anytime-valid test needs {min_units}"
                reasons.append(f"too early: {detail}")
                untested = {"p": None, "p_adj": None, "reject": False, "reason": reasons[-1]}
                dataset_effects = [effect.model_copy(update=untested) for effect in dataset_effects]
                text = f"Too early to tell: {detail}."
            effects += dataset_effects
            means += _compute_level_means(dataset, table, axes)
            used |= grid_runs
        if failed_levels:
            text = f"Excluded {format_list(list(map('='.join, failed_levels)))}, whose runs all failed. {text}"
        sentences.append(text if dataset is None else f"On {dataset}: {text}")
    in_grid = {arm for grid in grids.values() for arm in grid}
    used |= ~np.isin(observations.arm, list(in_grid)) | (not effects)
    excluded_rows = [
        identity.row
        for arm, identity in enumerate(observations.identities)
        if arm not in in_grid and not identity.bound
    ]
    text = f"Excluded the arms outside the grid: {format_list(list(dict.fromkeys(excluded_rows)))}."
    notes = [Note(kind="excluded", text=text)] if excluded_rows and effects else []
    return Effects(
        metric=observations.metric,
        lower_is_better=observations.lower_is_better,
        test_name=_ANYTIME_TEST_NAME if observations.open_ended else _FIXED_TEST_NAME,
        anytime_valid=observations.open_ended,
        verdict=" ".join(sentences),
        reason=reasons[0] if len(reasons) == len(grids) else None,
        effects=effects,
        means=means,
        **build_response_fields(observations, alpha, observations.usable, used, notes, is_anytime_valid=True),
    )


def _find_levels_within(grid: Grid, arms: Set[int]) -> list[tuple[str, str]]:
    """Return each (axis, level) that only `arms` have. The result is empty if `arms` includes the whole grid."""
    other_levels = {level for arm, point in grid.items() if arm not in arms for level in point.items()}
    levels = dict.fromkeys(level for point in grid.values() for level in point.items())
    return [level for level in levels if other_levels and level not in other_levels]


def _describe_sample(observations: Observations, grid: Grid, unit_count: int) -> str:
    """State the number of complete units, and name the levels or arms that have failed runs."""
    text = f"the grid is complete on {format_count(unit_count, observations.unit)}"
    if not (failed_arms := grid.keys() & observations.arm[observations.state == FAILED].tolist()):
        return text
    levels = _find_levels_within(grid, failed_arms)
    other_arms = [observations.arms[arm] for arm in sorted(failed_arms) if grid[arm].items().isdisjoint(levels)]
    names = [*map("=".join, levels), *dict.fromkeys(other_arms)]
    return f"runs of {format_list(names)} failed, so {text}"


def _get_varying_axes(grid: Grid) -> dict[str, list[str]]:
    """Return the levels of each axis that has more than one. Raise `_UntestableError` unless the grid is complete."""
    points = list(grid.values())
    all_axes = {axis: list(dict.fromkeys(point[axis] for point in points)) for axis in (points[0] if points else ())}
    if not (axes := {axis: levels for axis, levels in all_axes.items() if len(levels) > 1}):
        raise _UntestableError("effects need a grid with an axis of 2 or more levels")
    combination_count = math.prod(map(len, axes.values()))
    distinct = {frozenset(point.items()) for point in points}
    if not combination_count == len(distinct) == len(points):
        raise _UntestableError(
            f"the grid has {len(grid):,} of the {combination_count:,} combinations of {format_list(list(axes))}; "
            "select arms or levels that form a full factorial grid"
        )
    return axes


def _build_unit_table(observations: Observations, grid: Grid, axes: Mapping[str, list[str]]) -> tuple[Floats, Mask]:
    """Return the unit means over the cells common to all arms, of shape (units, *levels), and a mask of their runs."""
    shape = [len(levels) for levels in axes.values()]
    point = np.full(len(observations.arms), -1)
    for arm, arm_levels in grid.items():
        point[arm] = np.ravel_multi_index([levels.index(arm_levels[axis]) for axis, levels in axes.items()], shape)
    present = observations.usable & (point[observations.arm] >= 0)
    _, cell = np.unique(observations.cell, return_inverse=True)
    used = present & (np.bincount(cell, present) == len(grid))[cell]
    units, unit = np.unique(observations.units.codes[used], return_inverse=True)
    if len(units) < 2:
        raise _UntestableError(f"{_describe_sample(observations, grid, len(units))}; a test needs 2")
    bin_index = unit * len(grid) + point[observations.arm[used]]
    return (np.bincount(bin_index, observations.value[used]) / np.bincount(bin_index)).reshape(len(units), *shape), used


def _compute_effects(
    dataset: str | None, table: Floats, axes: Sequence[str], alpha: float, is_open_ended: bool
) -> list[Effect]:
    terms = [term for size in range(1, len(axes) + 1) for term in combinations(range(len(axes)), size)]
    n = len(table)
    tolerance = RELATIVE_TOLERANCE * np.abs(table).max()
    effects = []
    for term in terms:
        contrasts = _compute_contrasts(table, term)
        df = contrasts.shape[1]
        mean = contrasts.mean(axis=0)
        variances = np.linalg.svd(contrasts - mean, compute_uv=False) ** 2
        effect_sum_of_squares = n * float(mean @ mean)
        error_sum_of_squares = float(variances.sum())
        f = None
        epsilon = None
        p = None
        p_adj = None
        partial_eta_squared = None
        if math.sqrt(error_sum_of_squares) > tolerance:
            f = effect_sum_of_squares / error_sum_of_squares * (n - 1)
            partial_eta_squared = effect_sum_of_squares / (effect_sum_of_squares + error_sum_of_squares)
            epsilon = error_sum_of_squares**2 / (df * float(variances @ variances))
            fixed_size_p = float(fdtrc(epsilon * df, epsilon * df * (n - 1), f))
            p = _compute_anytime_p(table, term) if is_open_ended else fixed_size_p
            p_adj = min(p * len(terms), 1.0)
        effects.append(
            Effect(
                dataset=dataset,
                name=" x ".join(axes[axis] for axis in term),
                axes=[axes[axis] for axis in term],
                n=n,
                df=df,
                df_error=df * (n - 1),
                f=f,
                epsilon=epsilon,
                p=p,
                p_adj=p_adj,
                reject=p_adj is not None and p_adj < alpha,
                partial_eta_squared=partial_eta_squared,
                reason="no variance: the effect is the same on every unit" if p is None else None,
            )
        )
    return effects


def _compute_anytime_p(table: Floats, term: Sequence[int]) -> float:
    """Return the p-value from `table` centered along the axes in `term` and averaged over the other axes."""
    deviations = table
    for axis in range(1, table.ndim):
        mean = deviations.mean(axis, keepdims=True)
        deviations = deviations - mean if axis - 1 in term else mean
    moments = Moments.from_rows(deviations.reshape(len(table), -1).T, np.abs(table).max())
    log_e_values = anytime.compute_log_e_value(moments.n, np.nan_to_num(moments.t))  # Zero variance counts as t = 0.
    return math.exp(-max(logsumexp(log_e_values, b=1 / len(log_e_values)), 0))


def _compute_contrasts(table: Floats, term: Sequence[int]) -> Floats:
    """Return the orthonormal contrasts of `term`, with shape (units, degrees of freedom)."""
    for axis, levels in enumerate(table.shape[1:]):
        basis = helmert(levels, full=True)
        table = np.tensordot(table, basis[1:] if axis in term else basis[:1], (1, 1))
    return table.reshape(len(table), -1)


def _compute_level_means(dataset: str | None, table: Floats, axes: Mapping[str, list[str]]) -> list[LevelMean]:
    return [
        LevelMean(dataset=dataset, axis=axis, level=level, mean=float(table.take(index, dimension).mean()))
        for dimension, (axis, levels) in enumerate(axes.items(), start=1)
        for index, level in enumerate(levels)
    ]


def _describe_effects(observations: Observations, effects: Sequence[Effect]) -> str:
    main_effects = [effect for effect in effects if len(effect.axes) == 1]
    significant = [effect.name for effect in main_effects if effect.reject]
    nonsignificant = [effect.name for effect in main_effects if not effect.reject and effect.reason is None]
    interactions = [effect.name for effect in effects if effect.reject and len(effect.axes) > 1]
    scope = f"Over {effects[0].n:,} {replace_underscores(observations.unit)}s{verdict.describe_metric(observations)}"
    subject = (
        f"{format_list(significant)} have" if len(significant) > 1 else f"{format_list(significant) or 'no axis'} has"
    )
    sentences = [f"{scope}, {subject} a significant effect."]
    if significant and nonsignificant:
        sentences.append(f"The effect of {format_list(nonsignificant)} is not significant.")
    if interactions:
        sentences.append(f"Significant interactions: {format_list(interactions)}. Compare within each level.")
    elif len(effects) > 1:
        sentences.append("No interaction is significant.")
    return " ".join(sentences)
