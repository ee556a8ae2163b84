"""Reports and caveats on a study's hyperparameter searches and sequential stopping rule."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from cilcore.jsontypes import Json
from cilcore.results.records import format_class_order
from cilcore.results.tuning_state import Search, TuningState
from cilcore.spec.resolution.layers import format_level_names
from cilcore.spec.study import ResolvedTuning, SearchRange, SearchSpace, StoppingRule, Tuning
from cilcore.stats.arms import get_order_unit
from cilcore.stats.formatting import format_count, format_list, replace_underscores
from cilcore.stats.observations import StoppingState
from cilcore.stats.responses import ArmIdentity, Note

BOUNDARY_FRACTION = 0.05
"""A selected value gets a warning if it is within this fraction of its search range from either bound."""


class ArmSearch(Search, ArmIdentity):
    space: SearchSpace
    warnings: list[str]


class SearchReport(BaseModel):
    tuning: Tuning | None
    searches: list[ArmSearch]
    lines: list[str]
    """Sentences that state the trial budget and the selected values."""


def build_search_report(
    spec: Json, provenance: Json, identities: Sequence[ArmIdentity], arm_indices: Sequence[int]
) -> SearchReport:
    stored_searches = dict(enumerate(_get_tuning_state(provenance).searches))
    arm_searches = []
    for index in (index for index in arm_indices if spec["arms"][index].get("search")):
        search = stored_searches.get(index) or Search(rungs=[])
        arm_search = ArmSearch(
            **dict(search), **dict(identities[index]), space=spec["arms"][index]["search"], warnings=[]
        )
        arm_searches.append(arm_search.model_copy(update={"warnings": _build_boundary_warnings(arm_search)}))
    tuning = ResolvedTuning.model_validate(spec["tuning"]) if arm_searches else None
    return SearchReport(
        tuning=tuning,
        searches=arm_searches,
        lines=_describe_searches(tuning, arm_searches, get_order_unit(spec)) if tuning else [],
    )


def _get_tuning_state(provenance: Json) -> TuningState:
    return TuningState.model_validate(provenance.get("steering", {}))


def _format_arm_label(arm: ArmIdentity) -> str:
    return arm.name if arm.condition is None else f"{arm.name} in {arm.condition}"


def _describe_searches(tuning: Tuning, searches: Sequence[ArmSearch], order_unit: str) -> list[str]:
    names = list(dict.fromkeys(search.name for search in searches))
    images = "validation images" + (f" of {tuning.dataset}" if tuning.dataset else "")
    best_values = [(search, search.trials[search.winner].values) for search in searches if search.winner is not None]
    is_exhausted = any(search.winner is not None and len(search.trials) < tuning.trials for search in searches)
    rescoring = f" Finalists are rescored on {format_count(tuning.finalist_class_orders, f'more {order_unit}')}."
    return [
        f"Tuned on {images}, with {'up to ' * is_exhausted}{tuning.trials} trials{' each' * (len(searches) > 1)}: "
        f"{format_list(names, len(names))}.{rescoring * bool(tuning.finalist_class_orders)}",
        *(
            f"Chosen for {_format_arm_label(search)}: {', '.join(format_level_names(values))}."
            for search, values in best_values
        ),
    ]


def _build_boundary_warnings(search: ArmSearch) -> list[str]:
    if search.winner is None:
        return []
    values = search.trials[search.winner].values
    fractions = {
        field: _compute_range_fraction(values[field], domain)
        for field, domain in search.space.items()
        if isinstance(domain, SearchRange)
    }
    return [
        f"The chosen {field} of {_format_arm_label(search)}, {values[field]:g}, is at the "
        f"{'low' if fraction < 0.5 else 'high'} end of its range; the optimum may lie outside it."
        for field, fraction in fractions.items()
        if not BOUNDARY_FRACTION < fraction < 1 - BOUNDARY_FRACTION
    ]


def _compute_range_fraction(value: float, search_range: SearchRange) -> float:
    low, scaled_value, high = (
        math.log(number) if search_range.log else number for number in (search_range.low, value, search_range.high)
    )
    return (scaled_value - low) / (high - low)


def get_stopping_state(spec: Json, provenance: Json) -> StoppingState | None:
    if not spec.get("stopping"):
        return None
    config = StoppingRule.model_validate(spec["stopping"])
    arms = spec["arms"]
    arm_counts = Counter(arm["condition"] for arm in arms if not arm["bound"])
    labels = [format_class_order(order) for order in spec["class_orders"]]
    return StoppingState(
        config=config,
        pair_counts={condition: n - 1 if config.reference else n * (n - 1) // 2 for condition, n in arm_counts.items()},
        settled_orders={
            (arms[pair.first]["condition"], *names): labels[: pair.class_orders]
            for pair in _get_tuning_state(provenance).settled
            for names in [sorted((arms[pair.first]["name"], arms[pair.second]["name"]))]
        },
    )


def build_search_notes(report: SearchReport) -> list[Note]:
    return [
        *(Note(kind="tuned_values" if index else "tuning", text=line) for index, line in enumerate(report.lines)),
        *(Note(kind="tuning_warning", text=warning) for search in report.searches for warning in search.warnings),
    ]


def build_stopping_notes(
    spec: Json,
    provenance: Json,
    identities: Sequence[ArmIdentity],
    arm_indices: Sequence[int],
    reference: str | None,
) -> list[Note]:
    """Describe the stopping rule for `arm_indices`. If `reference` is set, only the rule's pairs with it count."""
    rule = StoppingRule.model_validate(spec["stopping"])
    tuning_state = _get_tuning_state(provenance)
    order_count = len(spec["class_orders"])
    by_condition: dict[str | None, list[int]] = {}
    for index in arm_indices:
        by_condition.setdefault(identities[index].condition, []).extend([] if identities[index].bound else [index])
    references = {rule.reference, reference} - {None}
    pairs = [
        (first, second)
        for arms in by_condition.values()
        for first, second in itertools.combinations(arms, 2)
        if references <= {identities[first].name, identities[second].name}
    ]
    settled = {(pair.first, pair.second) for pair in tuning_state.settled}
    open_pairs = [
        f"{identities[first].name} vs {_format_arm_label(identities[second])}"
        for first, second in pairs
        if (first, second) not in settled
    ]
    text = (
        f"The stopping rule tests {f'each arm against {rule.reference}' if rule.reference else 'every pair'} on "
        f"{replace_underscores(rule.metric)}, at alpha {rule.alpha:g} with an equivalence margin of {rule.margin:g}, "
        f"for at most {format_count(order_count, get_order_unit(spec))}."
    )
    if pairs:
        text += f" It has settled {len(pairs) - len(open_pairs):,} of {format_count(len(pairs), 'pair')}."
    notes = [Note(kind="stopping", text=text)]
    if open_pairs:
        notes.append(Note(kind="open_pairs", text=f"Unsettled by the stopping rule: {format_list(open_pairs, 10)}."))
    planned_count = order_count * len(arm_indices) * len(spec["seeds"])
    used_orders = sum(tuning_state.class_orders.get(index, order_count) for index in arm_indices)
    # `runs_ahead` is a total over all arms, so it cannot be attributed to a subset.
    is_subset = len(arm_indices) < len(identities)
    speculative_count = tuning_state.runs_ahead
    if (saved_count := planned_count - used_orders * len(spec["seeds"]) - speculative_count * (not is_subset)) > 0:
        qualifier = "up to " if is_subset and speculative_count else ""
        text = f"Stopping early saved {qualifier}{saved_count:,} of {planned_count:,} runs."
        notes.append(Note(kind="saved_runs", text=text))
    return notes
