"""Paired t-tests by class order with Bonferroni correction, within each condition. The verdict is based on these."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from scipy.special import stdtr

from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import Label
from cilcore.stats import verdict
from cilcore.stats.caveats import build_response_fields
from cilcore.stats.formatting import format_count, replace_underscores
from cilcore.stats.inference import anytime, ranking
from cilcore.stats.inference.cells import SharedCells
from cilcore.stats.inference.pairs import TOO_FEW_ARMS_REASON, build_pair_fields, build_pair_indices
from cilcore.stats.inference.power import compute_required_sample_size
from cilcore.stats.inference.units import (
    DEFAULT_ALPHA,
    Moments,
    Units,
    compute_ratio,
    compute_t_quantile,
    to_optional_float,
    validate_alpha,
)
from cilcore.stats.observations import PENDING, Floats, Ints, Mask, Observations, find_label_index
from cilcore.stats.responses import ConditionVerdict, Note, Paired, PairedPair, Rank, Unit

MAX_DIFFERENCES = 20_000_000  # More than the largest valid experiment has.
MAX_LISTED_DIFFERENCES = 1_000_000
_MIN_COST_PER_PAIR = 50  # The fixed cost of a pair, expressed as a number of differences.
_ANYTIME_VALID_NOTE = Note(
    kind="anytime_valid",
    text="The p-values and intervals of paired differences remain valid under repeated looks and optional stopping. "
    "The t intervals of single means do not.",
)
_UNBALANCED_NOTE = Note(
    kind="unbalanced",
    text="The arms have results on different runs. The ranking adjusts for this, so it may differ from the order of "
    "the means.",
)


def run_paired_t_tests(
    observations: Observations,
    alpha: float = DEFAULT_ALPHA,
    reference: str | None = None,
    max_differences: int = MAX_DIFFERENCES,
) -> Paired:
    """Run two-sided paired t-tests between the arms of each condition, and rank the arms.

    Runs are paired by class order and seed, and their differences are averaged within each independent unit. If
    `observations.open_ended` is true, the tests and confidence intervals are anytime-valid.

    Args:
        observations: The runs. Bounds are summarized but not tested.
        alpha: Family-wise significance level. The Bonferroni family is the tested pairs of one condition.
        reference: Row name of the control arm. If set, only its pairs are tested, and it is `group1` of each.
        max_differences: Limit on the number of paired differences to compute.

    Returns:
        The mean difference, adjusted p-value, simultaneous confidence interval and effect size of each pair, with the
        ranking and the verdict. An untestable pair has a null p-value and a `reason`.

    Raises:
        InvalidInput: `alpha` is out of range, `reference` is unknown, or the number of arms, conditions or differences
            exceeds its limit.
    """
    validate_alpha(alpha)
    if reference is not None:
        find_label_index(
            "reference", reference, list(dict.fromkeys(a.row for a in observations.identities if not a.bound))
        )
    members = observations.group_by_condition()
    families = [_TestFamily(name, observations.select_arms(arms), alpha, reference) for name, arms in members.items()]
    units = np.unique(np.concatenate([family.cells.units for family in families]))
    pair_count = sum(len(family.first) for family in families)
    if (
        sum(len(family.first) * max(family.cells.table.shape[1], _MIN_COST_PER_PAIR) for family in families)
        > max_differences
    ):
        units_text = format_count(len(units), observations.unit)
        raise InvalidInput("arms", f"{pair_count:,} pairs over {units_text} are too many; choose arms or a reference")
    is_listed = pair_count * len(units) <= MAX_LISTED_DIFFERENCES
    conditions = []
    rankings = {}
    pairs = []
    used = observations.usable.copy()
    for family, arms in zip(families, members.values(), strict=True):
        family_pairs = family.compute_pairs(units if is_listed else None)
        rankings[family.condition] = family.rank_arms(family_pairs)
        conditions.append(family.build_verdict(rankings[family.condition], family_pairs))
        pairs += family_pairs
        if family_pairs:
            used[np.isin(observations.arm, arms)] = family.cells.used
    is_unbalanced = any(
        family.cells.has_gaps or len({arm.runs for arm in rankings[family.condition] if arm.runs}) > 1
        for family in families
    )
    notes = [_ANYTIME_VALID_NOTE] * observations.open_ended + [_UNBALANCED_NOTE] * is_unbalanced
    ranked = [arm for condition_ranking in rankings.values() for arm in condition_ranking]
    reversals = ranking.find_reversals(ranked, pairs, observations.lower_is_better)
    mean_ranks, friedman = ranking.compute_mean_ranks(observations, rankings) if len(families) > 1 else ([], None)
    lines = verdict.build_verdict_lines(observations, conditions, reversals, mean_ranks, friedman)
    return Paired(
        metric=observations.metric,
        lower_is_better=observations.lower_is_better,
        test_name=f"{'Anytime-valid paired' if observations.open_ended else 'Paired'} t-tests, Bonferroni-corrected",
        anytime_valid=observations.open_ended,
        across=observations.across,
        reference=reference,
        n=len(units),
        labels=[observations.units.labels[code] for code in units.tolist()],
        conditions=conditions,
        ranking=ranked,
        bounds=_summarize_bounds(observations, alpha),
        pairs=pairs,
        reversals=reversals,
        mean_ranks=mean_ranks,
        friedman=friedman,
        headline=verdict.build_headline(observations, conditions, ranked, reference),
        lines=lines,
        verdict=" ".join(lines),
        reason=verdict.get_common_reason(conditions),
        **build_response_fields(observations, alpha, observations.usable, used, notes, is_anytime_valid=True),
    )


class _TestFamily:
    """The pairs of one condition, which form one family for the Bonferroni correction."""

    def __init__(self, condition: str | None, observations: Observations, alpha: float, reference: str | None) -> None:
        self.condition = condition
        self._observations = observations
        self._alpha = alpha
        rows = [identity.row for identity in observations.identities]
        self._reference = rows.index(reference) if reference in rows else None
        self._lacks_reference = reference is not None and self._reference is None
        self._units = Units(observations)
        self.cells = SharedCells.from_observations(observations, self._reference)
        self.first, self.second = build_pair_indices(0 if self._lacks_reference else len(rows), self._reference)
        testable = _mark_testable_arms(observations)
        self._test_count = max(int(np.count_nonzero(testable[self.first] & testable[self.second])), 1)
        self._equivalence_margin = 0.0
        self._settled_orders: Mapping[tuple[str | None, ...], Sequence[Label]] = {}
        if (state := observations.stopping_state) and state.config.metric == observations.metric:
            self._equivalence_margin = state.config.margin
            if rule_count := 0 if observations.across else state.pair_counts.get(condition):
                self._test_count = rule_count if reference == state.config.reference else self._test_count
                # The rule's decisions hold at any larger alpha per pair. A smaller one uses all class orders.
                if alpha / self._test_count >= state.config.alpha / rule_count:
                    self._settled_orders = state.settled_orders

    def _compute_differences(self) -> Floats:
        """Return the paired differences. A settled pair uses only the class orders on which the rule decided it."""
        differences = self.cells.compute_differences(self.first, self.second)
        observations = self._observations
        labels = [observations.units.labels[code] for code in self.cells.units.tolist()]
        for row, arms in enumerate(zip(self.first, self.second, strict=True) if self._settled_orders else ()):
            if used := self._settled_orders.get((self.condition, *sorted(observations.arms[arm] for arm in arms))):
                differences[row, [label not in used for label in labels]] = np.nan
        return differences

    def compute_pairs(self, listed_units: Ints | None) -> list[PairedPair]:
        """Test each pair. Its `differences` are aligned with `listed_units`, or omitted if that is None."""
        observations = self._observations
        alpha = self._alpha / self._test_count
        differences = self._compute_differences()
        moments = Moments.from_rows(differences, np.abs(observations.value[observations.usable]).max(initial=0))
        critical_t = partial(
            anytime.compute_critical_t if observations.open_ended else _compute_fixed_critical_t, alpha=alpha
        )
        critical = critical_t(moments.n)
        margin = np.where(np.isfinite(critical), critical, np.nan) * moments.standard_error
        p = np.where(
            np.isnan(margin),
            np.nan,
            np.minimum(self._test_count * _compute_p_values(moments, observations.open_ended), 1),
        )
        effect = compute_ratio(moments.mean, moments.sd)
        is_open = np.abs(moments.mean) <= margin
        additional_units = np.full(len(margin), np.nan)
        additional_units[is_open] = np.maximum(
            compute_required_sample_size(effect[is_open], critical_t) - moments.n[is_open], 1
        )
        min_units = anytime.compute_min_units(alpha) if observations.open_ended else 2
        is_identical = ((moments.mean == 0) & (moments.sd == 0) & (moments.n >= min_units)).tolist()
        is_equivalent = (is_open & (np.abs(moments.mean) + margin <= self._equivalence_margin)).tolist()
        listed = self._list_differences(differences, listed_units)
        fields = build_pair_fields(observations.arms, self.first, self.second, moments.mean, margin, p, effect)
        return [
            PairedPair(
                **(pair | {"outcome": "equal"} if is_identical[index] or is_equivalent[index] else pair),
                within=self._equivalence_margin if is_equivalent[index] else None,
                condition=self.condition,
                n=n,
                more_needed=None
                if np.isnan(additional_units[index]) or is_equivalent[index]
                else int(additional_units[index]),
                differences=listed[index],
                reason=_get_pair_untestable_reason(n, moments.sd[index], min_units, observations.unit),
            )
            for index, (pair, n) in enumerate(zip(fields, moments.n.tolist(), strict=True))
        ]

    def rank_arms(self, pairs: Sequence[PairedPair]) -> list[Rank]:
        observations = self._observations
        units = self._units
        arm, means, _ = units.compute_means(observations.value)
        ranks = ranking.compute_ranks(units.compute_moments(arm, means), self.cells.table, observations.lower_is_better)
        order = np.argsort(ranks, kind="stable").tolist()
        among_best = (
            ranking.mark_among_best(observations.arms[order[0]], pairs, observations.lower_is_better) if pairs else {}
        )
        fields = observations.build_arm_fields()
        estimates = units.compute_estimates(observations.value, self._alpha)
        return [
            Rank(
                **fields[arm],
                **estimates[arm],
                rank=to_optional_float(ranks[arm]),
                among_best=among_best.get(fields[arm]["name"]),
            )
            for arm in order
        ]

    def build_verdict(self, ranked: Sequence[Rank], pairs: Sequence[PairedPair]) -> ConditionVerdict:
        observations = self._observations
        reference = None if self._reference is None else observations.arms[self._reference]
        min_units = anytime.compute_min_units(self._alpha / self._test_count)
        reason = self._get_untestable_reason(ranked, pairs)
        n = len(self.cells.units)
        return verdict.build_condition_verdict(
            observations, self.condition, n, ranked, pairs, reference, reason, min_units
        )

    def _get_untestable_reason(self, ranked: Sequence[Rank], pairs: Sequence[PairedPair]) -> str | None:
        if self._lacks_reference:
            return "the reference does not run in this condition"
        arm_count = sum(arm.n > 0 for arm in ranked)
        if arm_count < 2:
            return TOO_FEW_ARMS_REASON if arm_count or not ranked else ranked[0].reason
        return max(pairs, key=lambda pair: (pair.reason is None, pair.n)).reason

    def _list_differences(self, differences: Floats, units: Ints | None) -> list[list[float | None] | None]:
        if units is None:
            return [None] * len(differences)
        listed = np.full((len(differences), len(units)), None, dtype=object)
        listed[:, np.searchsorted(units, self.cells.units)] = np.where(np.isnan(differences), None, differences)  # type: ignore[call-overload]
        return list(listed.tolist())


def _mark_testable_arms(observations: Observations) -> Mask:
    """Return a mask of the arms with at least 2 finished or pending units. Other arms do not enlarge the family."""
    possible = ~np.isnan(observations.value) | np.isin(observations.state, PENDING)
    size = len(observations.units.labels)
    units = np.unique((observations.arm * size + observations.units.codes)[possible])
    return np.bincount(units // size, minlength=len(observations.arms)) > 1


def _compute_fixed_critical_t(n: Ints, alpha: float) -> Floats:
    return compute_t_quantile(n - 1, alpha / 2)


def _compute_p_values(moments: Moments, is_open_ended: bool) -> Floats:
    if is_open_ended:
        return np.exp(-anytime.compute_log_e_value(moments.n, moments.t))
    return np.asarray(2 * stdtr(moments.n - 1, -np.abs(moments.t)))


def _get_pair_untestable_reason(n: int, sd: float, min_units: int, unit: Unit) -> str | None:
    if n < min_units and min_units > 2:
        return f"too early: {format_count(n, unit)} in common, and an anytime-valid test needs {min_units}"
    if n == 0:
        return "the arms have no paired runs"
    if n == 1:
        return f"only 1 {replace_underscores(unit)} in common; a test needs 2"
    return f"no variance: the difference is the same on every {replace_underscores(unit)}" if sd == 0 else None


def _summarize_bounds(observations: Observations, alpha: float) -> list[Rank]:
    if not (arms := [code for code, identity in enumerate(observations.identities) if identity.bound]):
        return []
    bounds = observations.select_arms(arms)
    summaries = zip(bounds.build_arm_fields(), Units(bounds).compute_estimates(bounds.value, alpha), strict=True)
    return [Rank(**fields, **estimate, rank=None, among_best=None) for fields, estimate in summaries]
