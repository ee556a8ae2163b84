"""Tukey's HSD test (Tukey-Kramer for unequal group sizes), one-way ANOVA and Shapiro-Wilk, within each condition."""

from dataclasses import replace

import numpy as np
from scipy.special import fdtrc
from scipy.stats import shapiro

from cilcore.spec.dataset_info import Label
from cilcore.stats import verdict
from cilcore.stats.caveats import build_response_fields, describe_fixed_size_requirement
from cilcore.stats.formatting import replace_underscores
from cilcore.stats.inference import studentized_range
from cilcore.stats.inference.cells import SharedCells
from cilcore.stats.inference.pairs import TOO_FEW_ARMS_REASON, build_pair_fields, build_pair_indices
from cilcore.stats.inference.ranking import compute_ranks
from cilcore.stats.inference.units import (
    DEFAULT_ALPHA,
    Moments,
    Units,
    compute_ratio,
    to_optional_float,
    validate_alpha,
)
from cilcore.stats.observations import Floats, Observations
from cilcore.stats.responses import Anova, ArmIdentity, ConditionTukey, Group, Note, Pair, Tukey

_SHAPIRO_SIZES = range(3, 5001)
_UNBALANCED_NOTE = Note(
    kind="unbalanced", text="The arms have results on different runs. Tukey's test does not adjust for this."
)


def run_tukey_hsd(observations: Observations, alpha: float = DEFAULT_ALPHA, class_order: Label | None = None) -> Tukey:
    """Run Tukey's HSD test between the arms of each condition, treating them as independent groups.

    The test requires a fixed sample size, so it reports no p-values if `observations.open_ended` is true.

    Args:
        observations: The runs. Bounds are excluded.
        alpha: Family-wise significance level within each condition.
        class_order: If set, the units are the seeds of this class order instead of the mean of each order.

    Returns:
        The mean difference, adjusted p-value and simultaneous confidence interval of each pair, the one-way ANOVA of
        each condition, and the Shapiro-Wilk p-value of each arm. Undefined values are null and have a `reason`.

    Raises:
        InvalidInput: `alpha` is out of range, `class_order` is unknown, or there are too many arms or conditions.
    """
    validate_alpha(alpha)
    if class_order is not None:
        observations = observations.select_class_order(class_order)
    conditions = []
    groups = []
    pairs = []
    has_gaps = False
    for condition, arms in observations.group_by_condition().items():
        cells = SharedCells.from_observations(subset := observations.select_arms(arms))
        test, condition_groups, condition_pairs = _run_condition_test(condition, subset, cells, alpha)
        conditions.append(test)
        groups += condition_groups
        pairs += condition_pairs
        has_gaps |= cells.has_gaps or len({group.n for group in condition_groups if group.n > 1}) > 1
    notes = [_UNBALANCED_NOTE] * (has_gaps and observations.unit != "seed" and not observations.open_ended)
    return Tukey(
        metric=observations.metric,
        lower_is_better=observations.lower_is_better,
        test_name="Tukey HSD",
        across=observations.across,
        class_order=None if class_order is None else observations.class_order.labels[0],
        n=_count_units(observations),
        conditions=conditions,
        groups=groups,
        anova=conditions[0].anova if len(conditions) == 1 else _build_undefined_anova("each condition has its own"),
        pairs=pairs,
        verdict=" ".join(verdict.group_by_condition([(test, test.verdict) for test in conditions])),
        reason=verdict.get_common_reason(conditions),
        **build_response_fields(observations, alpha, observations.usable, test_notes=notes),
    )


def _run_condition_test(
    condition: str | None, observations: Observations, cells: SharedCells, alpha: float
) -> tuple[ConditionTukey, list[Group], list[Pair]]:
    units = Units(observations)
    arm, means, _ = units.compute_means(observations.value)
    moments = units.compute_moments(arm, means)
    # Exclude arms with a single unit, whose mean is dominated by the class order effect.
    tested = replace(moments, n=np.where(moments.n > 1, moments.n, 0))
    reason = _get_untestable_reason(moments, tested, units)
    if reason is None and observations.open_ended_cause:
        reason = describe_fixed_size_requirement("Tukey's test", observations.open_ended_cause)
    groups = [
        _summarize_group(identity, means[arm == code], moments, code, units)
        for code, identity in enumerate(observations.identities)
    ]
    pairs = _compute_pairs(condition, observations, tested, alpha, reason)
    if reason:
        text = verdict.format_no_verdict(reason)
    else:
        best = groups[np.nanargmin(compute_ranks(moments, cells.table, observations.lower_is_better))]
        relations = verdict.describe_relations("It", best.name, pairs, observations.lower_is_better)
        text = " ".join([verdict.describe_leader(observations, best.name, best.mean, best.n), *relations])
    anova = _build_undefined_anova(reason) if reason else _run_one_way_anova(tested)
    test = ConditionTukey(condition=condition, n=_count_units(observations), verdict=text, reason=reason, anova=anova)
    return test, groups, pairs


def _count_units(observations: Observations) -> int:
    return len(np.unique(observations.units.codes[observations.usable]))


def _get_untestable_reason(moments: Moments, tested: Moments, units: Units) -> str | None:
    if np.count_nonzero(moments.n) < 2:
        return TOO_FEW_ARMS_REASON if moments.n.any() else units.get_no_variance_reason(0, np.nan)
    if np.count_nonzero(tested.n) < 2:
        subject = "all arms but one have" if tested.n.any() else "each arm has"
        return f"{subject} only 1 {replace_underscores(units.name)}; a test needs 2"
    return None if (moments.sd > 0).any() else "no variance: within each arm every value is the same"


def _compute_pooled_variance(moments: Moments) -> tuple[int, int, float]:
    """Return the number of nonempty groups, the error degrees of freedom and the pooled variance."""
    group_count = int(np.count_nonzero(moments.n))
    df = int(moments.n.sum()) - group_count
    return group_count, df, float(np.nansum((moments.n - 1) * moments.sd**2)) / df


def _run_one_way_anova(moments: Moments) -> Anova:
    group_count, df, variance = _compute_pooled_variance(moments)
    grand_mean = np.nansum(moments.n * moments.mean) / moments.n.sum()
    f = np.nansum(moments.n * (moments.mean - grand_mean) ** 2) / (group_count - 1) / variance
    return Anova(f=f, p=fdtrc(group_count - 1, df, f), reason=None)


def _build_undefined_anova(reason: str) -> Anova:
    return Anova(f=None, p=None, reason=reason)


def _compute_pairs(
    condition: str | None, observations: Observations, moments: Moments, alpha: float, reason: str | None
) -> list[Pair]:
    first, second = build_pair_indices(len(observations.arms))
    meandiff = moments.mean[second] - moments.mean[first]
    margin = np.full(len(first), np.nan)
    p = np.full(len(first), np.nan)
    effect = np.full(len(first), np.nan)
    if reason is None:
        group_count, df, variance = _compute_pooled_variance(moments)
        standard_error = np.sqrt(
            variance / 2 * (compute_ratio(1, moments.n[first]) + compute_ratio(1, moments.n[second]))
        )
        margin = studentized_range.compute_critical_value(alpha, group_count, df) * standard_error
        p = studentized_range.compute_survival(np.abs(meandiff) / standard_error, group_count, df)
        effect = np.where(np.isnan(standard_error), np.nan, meandiff / np.sqrt(variance))
    single_unit_reason = f"one of the arms has only 1 {replace_underscores(observations.unit)}; a test needs 2"
    return [
        Pair(
            **fields,
            condition=condition,
            reason="one of the arms has no result"
            if fields["meandiff"] is None
            else reason or (single_unit_reason if fields["p_adj"] is None else None),
        )
        for fields in build_pair_fields(observations.arms, first, second, meandiff, margin, p, effect)
    ]


def _summarize_group(identity: ArmIdentity, values: Floats, moments: Moments, arm_index: int, units: Units) -> Group:
    n = len(values)
    mean = moments.mean[arm_index]
    sd = moments.sd[arm_index]
    reason = units.get_no_variance_reason(n, sd)
    if reason is None and n not in _SHAPIRO_SIZES:
        reason = f"Shapiro-Wilk needs {_SHAPIRO_SIZES[0]} to {_SHAPIRO_SIZES[-1]:,} values"
    shapiro_p = None if reason else shapiro((values - mean) / sd).pvalue
    return Group(
        **dict(identity),
        n=n,
        mean=to_optional_float(mean),
        sd=to_optional_float(sd),
        shapiro_p=shapiro_p,
        reason=reason,
    )
