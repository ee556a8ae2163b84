"""The sentences of the verdict. All interfaces display them unchanged."""

from collections.abc import Sequence

import numpy as np

from cilcore.stats.formatting import format_count, format_list, format_number, format_p_value, replace_underscores
from cilcore.stats.inference.pairs import get_pairs_by_other_arm, is_significantly_better
from cilcore.stats.inference.power import MAX_UNITS, TARGET_POWER
from cilcore.stats.observations import PENDING, Observations
from cilcore.stats.responses import (
    ConditionTest,
    ConditionVerdict,
    Finding,
    Friedman,
    MeanRank,
    Pair,
    PairedPair,
    Rank,
    Reversal,
)

_MAX_CONDITION_LINES = 8
_MAX_REVERSALS = 3
_BETTER = "is significantly better than"
_WORSE = "is significantly worse than"
_OPEN = "is not significantly different from"
_SAME = "gives the same results as"
_UNTESTED = "could not be tested against"
_RELATIONS = (_BETTER, _WORSE, _OPEN, _SAME, _UNTESTED)


def build_condition_verdict(
    observations: Observations,
    condition: str | None,
    n: int,
    ranking: Sequence[Rank],
    pairs: Sequence[PairedPair],
    reference: str | None,
    reason: str | None,
    min_units: int,
) -> ConditionVerdict:
    """Return the verdict of one condition.

    `reason` is set if no pair could be tested. A nonsignificant pair with fewer than `min_units` units is reported as
    insufficient data.
    """
    leader = ranking[0].name if ranking and ranking[0].n else None
    finding: Finding
    if leader is None or reason:
        finding, headline = _classify_untested(observations, pairs, n, min_units)
        detail = str(reason).removeprefix("too early: ")
        prefix = "Too early to tell" if observations.open_ended else "Too little data"
        text = f"{prefix}: {detail}." if finding == "too_early" else format_no_verdict(str(reason))
    else:
        finding, headline = _classify_tested(observations, leader, ranking, pairs, reference, min_units)
        arm = reference or leader
        subject = "It" if arm == leader else f"The reference, {arm},"
        sentences = [
            describe_leader(observations, leader, ranking[0].mean, ranking[0].n),
            *describe_relations(subject, arm, pairs, observations.lower_is_better),
            *_describe_required_units(observations, arm, pairs),
        ]
        text = " ".join(sentences)
    return ConditionVerdict(
        condition=condition, n=n, finding=finding, leader=leader, headline=headline, verdict=text, reason=reason
    )


def _classify_untested(
    observations: Observations, pairs: Sequence[PairedPair], n: int, min_units: int
) -> tuple[Finding, str]:
    if pairs and all(pair.outcome == "equal" for pair in pairs):
        return "equal", "The arms give the same results"
    may_grow = n > 0 or np.isin(observations.state, PENDING).any()
    if pairs and observations.open_ended and may_grow and max(pair.n for pair in pairs) < min_units:
        return "too_early", "Too early to tell"
    if pairs and n == 1:
        return "too_early", f"Too little data: 1 {replace_underscores(observations.unit)}"
    return "none", "No verdict"


def _classify_tested(
    observations: Observations,
    leader: str,
    ranking: Sequence[Rank],
    pairs: Sequence[PairedPair],
    reference: str | None,
    min_units: int,
) -> tuple[Finding, str]:
    """Return the finding and headline. `leader` wins only if it beats every arm that has results or pending runs."""
    pairs_by_arm = get_pairs_by_other_arm(pairs, leader)
    lower_is_better = observations.lower_is_better
    pending_arms = {observations.arms[arm] for arm in np.unique(observations.arm[np.isin(observations.state, PENDING)])}
    other_arms = [arm.name for arm in ranking[1:] if arm.n or arm.name in pending_arms]
    unbeaten = {
        name: pairs_by_arm[name]
        for name in other_arms
        if name in pairs_by_arm and not is_significantly_better(leader, pairs_by_arm[name], lower_is_better)
    }
    if not unbeaten:
        if reference in (None, leader) or len(other_arms) == 1:
            return "winner", f"{leader} wins"
        return "open", f"{leader} leads, and is significantly better than the reference {reference}"
    if all(pair.outcome == "equal" for pair in unbeaten.values()):
        margin = max(pair.within or 0 for pair in unbeaten.values())
        return (
            "equal",
            f"{format_list([leader, *unbeaten], 3)} are equal{f' within {margin:g}' if margin else ''}, and lead",
        )
    if open_arms := [name for name, pair in unbeaten.items() if pair.outcome == "open"]:
        if (n := max(unbeaten[name].n for name in open_arms)) < min_units:
            unit_text = format_count(n, observations.unit)
            return (
                "too_early",
                f"Too little data: {unit_text} cannot distinguish {leader} from {format_list(open_arms, 2)}",
            )
        return "open", f"{leader} leads, but not significantly over {format_list(open_arms, 2)}"
    untested = [name for name, pair in unbeaten.items() if pair.outcome != "equal"]
    return "open", f"{leader} leads, but could not be tested against {format_list(untested, 2)}"


def format_no_verdict(reason: str) -> str:
    return f"No verdict: {reason}."


def get_common_reason(conditions: Sequence[ConditionTest]) -> str | None:
    """Return the first condition's `reason` if no condition could be tested, or None."""
    return conditions[0].reason if all(condition.reason for condition in conditions) else None


def describe_leader(observations: Observations, best: str, mean: float | None, n: int) -> str:
    subject = best if observations.across is None else f"For {observations.across}, {best}"
    units = format_count(n, observations.unit)
    return f"{subject} ranks first{describe_metric(observations)}, with a mean of {format_number(mean)} over {units}."


def describe_metric(observations: Observations) -> str:
    """Return the phrase that names the metric, its direction and the split. It is empty or starts with a space."""
    metric = "" if observations.metric == "value" else f" on {replace_underscores(observations.metric)}"
    direction = " (lower is better)" if observations.lower_is_better else ""
    return metric + direction + _describe_split(observations)


def _describe_split(observations: Observations) -> str:
    return " on validation images" if observations.evaluate_on == "validation" else ""


def describe_relations(subject: str, arm: str, pairs: Sequence[Pair], lower_is_better: bool) -> list[str]:
    """Return sentences on the test outcomes between `arm` and each other arm. The first starts with `subject`."""
    arms_by_relation: dict[str, list[str]] = {}
    for other_arm, pair in get_pairs_by_other_arm(pairs, arm).items():
        arms_by_relation.setdefault(_describe_relation(arm, pair, lower_is_better), []).append(other_arm)
    return [
        f"{subject if index == 0 else 'It'} {relation} {format_list(arms_by_relation[relation])}."
        for index, relation in enumerate(
            relation for relation in dict.fromkeys([*_RELATIONS, *arms_by_relation]) if relation in arms_by_relation
        )
    ]


def _describe_relation(arm: str, pair: Pair, lower_is_better: bool) -> str:
    if pair.outcome == "differs":
        return _BETTER if is_significantly_better(arm, pair, lower_is_better) else _WORSE
    if isinstance(pair, PairedPair) and pair.within:
        return f"is equal within {pair.within:g} to"
    return {"open": _OPEN, "equal": _SAME, "untested": _UNTESTED}[pair.outcome]


def _describe_required_units(observations: Observations, arm: str, pairs: Sequence[PairedPair]) -> list[str]:
    """Return a sentence on the fewest additional units that would decide one of the nonsignificant pairs of `arm`."""
    open_pairs = {name: pair for name, pair in get_pairs_by_other_arm(pairs, arm).items() if pair.outcome == "open"}
    if not open_pairs:
        return []
    required_count, other_arm = min((pair.more_needed or MAX_UNITS, name) for name, pair in open_pairs.items())
    unit, limit = observations.unit, observations.max_domain_orders
    units = (
        f"about {format_count(required_count, 'more ' + unit)}"
        if open_pairs[other_arm].more_needed
        else f"over {format_count(MAX_UNITS, unit)}"
    )
    if limit and unit != "seed" and open_pairs[other_arm].n + required_count > limit:
        units += f", but the domains have only {limit:,} orders in all; more seeds reduce the variation of each"
    return [f"Detecting the observed difference from {other_arm} with {TARGET_POWER:.0%} power would take {units}."]


def build_headline(
    observations: Observations, conditions: Sequence[ConditionVerdict], ranking: Sequence[Rank], reference: str | None
) -> str:
    suffix = " (on validation images)" if _describe_split(observations) else ""
    if len(conditions) == 1:
        return conditions[0].headline + suffix
    rows = {(arm.condition, arm.name): arm.row for arm in ranking}
    winners = [rows[verdict.condition, str(verdict.leader)] for verdict in conditions if verdict.finding == "winner"]
    findings = {verdict.finding for verdict in conditions}
    if len(set(winners)) > 1:
        return f"The winner depends on the condition{suffix}"
    if winners:
        scope = "every condition" if findings == {"winner"} else f"{len(winners)} of {len(conditions)} conditions"
        return f"{winners[0]} wins in {scope}{suffix}"
    if findings == {"none"}:
        return f"No verdict{suffix}"
    if findings <= {"too_early", "none"}:
        return ("Too early to tell" if observations.open_ended else "Too little data to name a winner") + suffix
    if reference is not None:  # The other arms were not compared with each other, so no winner is known.
        beaten_count = sum(arm.row == reference and arm.among_best is False for arm in ranking)
        if not beaten_count:
            return f"The leader is not significantly better than the reference {reference} in any condition{suffix}"
        scope = f"{beaten_count} of {len(conditions)} conditions"
        return f"The leader is significantly better than the reference {reference} in {scope}{suffix}"
    return f"No arm is significantly better than all others in any condition{suffix}"


def build_verdict_lines(
    observations: Observations,
    conditions: Sequence[ConditionVerdict],
    reversals: Sequence[Reversal],
    mean_ranks: Sequence[MeanRank],
    friedman: Friedman | None,
) -> list[str]:
    """Return the lines of the study's verdict. Their number is bounded for any number of conditions."""
    if len(conditions) == 1:
        condition = conditions[0]
        return [condition.verdict if condition.condition is None else f"In {condition.condition}: {condition.verdict}"]
    lines = [f"Arms are compared within each of {len(conditions):,} conditions{describe_metric(observations)}."]
    lines += group_by_condition([(item, item.verdict if item.reason else f"{item.headline}.") for item in conditions])
    lines += [
        f"Reversal: {item.first} is significantly better than {item.second} in {format_list(item.first_wins_in, 3)}, "
        f"and significantly worse in {format_list(item.second_wins_in, 3)}."
        for item in reversals[:_MAX_REVERSALS]
    ]
    if len(reversals) > _MAX_REVERSALS:
        lines.append(f"In all, {len(reversals):,} pairs reverse.")
    if mean_ranks and not any(item.reason for item in conditions):
        lines.append(f"Mean ranks: {format_list([f'{item.row} {item.mean_rank:.3g}' for item in mean_ranks], 3)}.")
    if friedman and friedman.p is not None:
        lines.append(
            f"Friedman's test of the ranks over {friedman.datasets} datasets gives p {format_p_value(friedman.p)}."
        )
    return lines


def group_by_condition(sentences: Sequence[tuple[ConditionTest, str]]) -> list[str]:
    """Return one line per distinct sentence, prefixed with the conditions that it applies to."""
    conditions_by_sentence: dict[str, list[str]] = {}
    for test, sentence in sentences:
        conditions_by_sentence.setdefault(sentence, []).extend([] if test.condition is None else [test.condition])
    lines = [
        f"In {format_list(names)}: {sentence}" if names else sentence
        for sentence, names in conditions_by_sentence.items()
    ]
    if omitted_count := sum(map(len, list(conditions_by_sentence.values())[_MAX_CONDITION_LINES:])):
        return [*lines[:_MAX_CONDITION_LINES], f"Choose a condition to see the other {omitted_count:,}."]
    return lines
