"""Fields common to all statistics responses: the excluded runs and the caveats."""

from collections.abc import Sequence

import numpy as np

from cilcore.jsontypes import Json
from cilcore.stats.formatting import format_count, format_list
from cilcore.stats.observations import (
    CANCELLED,
    FAILED,
    PENDING,
    SKIPPED,
    SUCCEEDED,
    UNFINISHED,
    UNSHARED,
    Ints,
    Mask,
    Observations,
    OpenEndedCause,
)
from cilcore.stats.responses import ExcludedRun, ExcludedRuns, ExclusionReason, Note

_MAX_LISTED_RUNS = 20
_EXCLUSION_DESCRIPTIONS: dict[ExclusionReason, str] = {
    "failed": "failed",
    "cancelled": "cancelled",
    "skipped": "skipped by the stopping rule because a compared arm has no result",
    "undefined": "without a value",
    "unpaired": "without a paired run of another arm",
    "incomplete": "awaiting other seeds",
    "unfinished": "unfinished",
}
_OPEN_ENDED_DESCRIPTIONS: dict[OpenEndedCause, str] = {
    "stopping_rule": "The sample size depends on a stopping rule",
    "extended": "The study was extended after results existed",
    "unfinished": "The study is unfinished",
}


def describe_fixed_size_requirement(test_name: str, cause: OpenEndedCause) -> str:
    return f"{test_name} requires a fixed sample size, but {_OPEN_ENDED_DESCRIPTIONS[cause].lower()}"


def build_response_fields(
    observations: Observations,
    alpha: float,
    usable: Mask,
    used: Mask | None = None,
    test_notes: Sequence[Note] = (),
    is_anytime_valid: bool = False,
) -> Json:
    """Return the fields of a `StatisticsResponse`.

    Args:
        observations: The runs that the response describes.
        alpha: Significance level.
        usable: Mask of the runs that have a result.
        used: Mask of the usable runs that were paired with another arm's. Defaults to `usable`.
        test_notes: Notes that are specific to the test.
        is_anytime_valid: Whether the test is anytime-valid if the sample size is not fixed.
    """
    excluded = _summarize_excluded_runs(observations, usable, usable if used is None else used)
    is_provisional = bool(np.isin(observations.state, PENDING).any())
    notes = []
    if is_provisional:
        notes.append(Note(kind="provisional", text="The results are provisional, because some runs have not finished."))
    if (cause := observations.open_ended_cause) and is_anytime_valid:
        text = f"{_OPEN_ENDED_DESCRIPTIONS[cause]}, so the tests are anytime-valid."
        notes.append(Note(kind="sample_size", text=text))
    elif observations.extended and not cause:
        text = f"{_OPEN_ENDED_DESCRIPTIONS['extended']}, so the false positive rate may exceed alpha."
        notes.append(Note(kind="sample_size", text=text))
    if observations.evaluate_on == "validation":
        notes.append(Note(kind="validation", text="Scored on validation images, not on the test images."))
    notes += observations.notes
    if excluded.total:
        counts = [
            f"{getattr(excluded, reason):,} {description}"
            for reason, description in _EXCLUSION_DESCRIPTIONS.items()
            if getattr(excluded, reason)
        ]
        text = f"Excluded {excluded.total:,} of {format_count(len(usable), 'run')}: {format_list(counts)}."
        notes.append(Note(kind="excluded", text=text))
    if observations.unit == "seed" and usable.any():
        text = f"The results are from {format_count(1, observations.order_unit)}, and may not generalize to others."
        notes.append(Note(kind="one_order", text=text))
    return {
        "unit": observations.unit,
        "alpha": alpha,
        "provisional": is_provisional,
        "extended": observations.extended,
        "evaluate_on": observations.evaluate_on,
        "left_out": excluded,
        "notes": [*notes, *test_notes],
    }


def _summarize_excluded_runs(observations: Observations, usable: Mask, used: Mask) -> ExcludedRuns:
    state = observations.state
    has_value = ~np.isnan(observations.value)
    rows: dict[ExclusionReason, Ints] = {
        "failed": np.flatnonzero(state == FAILED),
        "cancelled": np.flatnonzero(state == CANCELLED),
        "skipped": np.flatnonzero(state == SKIPPED),
        "undefined": np.flatnonzero((state == SUCCEEDED) & ~has_value & ~usable),
        "unpaired": np.flatnonzero((usable & ~used) | (state == UNSHARED)),
        "incomplete": np.flatnonzero(has_value & ~usable),
        "unfinished": np.flatnonzero((state == UNFINISHED) & ~usable),
    }
    listed_rows = [(reason, row) for reason, reason_rows in rows.items() for row in reason_rows[:_MAX_LISTED_RUNS]][
        :_MAX_LISTED_RUNS
    ]
    counts: dict[str, int] = {reason: len(reason_rows) for reason, reason_rows in rows.items()}
    runs = [
        ExcludedRun(
            arm=observations.arms[observations.arm[row]],
            condition=observations.identities[observations.arm[row]].condition,
            class_order=observations.class_order.get_label(row),
            seed=observations.seed.get_label(row),
            why=reason,
        )
        for reason, row in listed_rows
    ]
    return ExcludedRuns(total=sum(counts.values()), runs=runs, **counts)
