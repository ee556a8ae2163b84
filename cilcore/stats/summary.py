"""Descriptive statistics of each arm: mean, SD and confidence interval of each metric and of the accuracy curve."""

from collections.abc import Mapping, Sequence

import numpy as np

from cilcore.stats.caveats import build_response_fields
from cilcore.stats.inference.units import DEFAULT_ALPHA, Units, validate_alpha
from cilcore.stats.observations import CANCELLED, FAILED, Floats, Observations
from cilcore.stats.responses import ArmSummary, Curve, CurveAxis, CurvePoint, Curves, Estimate, Summary


def compute_summary(observations: Observations, alpha: float = DEFAULT_ALPHA) -> Summary:
    """Compute the descriptive statistics of every metric, over independent units.

    Args:
        observations: The runs. Only complete class orders are included.
        alpha: The Student's t confidence intervals have level 1 - `alpha`, without correction for multiplicity.

    Returns:
        The estimates and the mean costs of each arm.

    Raises:
        InvalidInput: `alpha` is out of range.
    """
    validate_alpha(alpha)
    units = Units(observations)
    estimates = {metric: units.compute_estimates(column, alpha) for metric, column in observations.values.items()}
    planned_counts = np.bincount(observations.arm, minlength=len(observations.arms))
    arms = [
        ArmSummary(
            **fields,
            n=estimates[observations.metric][arm]["n"],
            runs=estimates[observations.metric][arm]["runs"],
            runs_planned=int(planned_counts[arm]),
            metrics={metric: Estimate(**by_arm[arm]) for metric, by_arm in estimates.items()},
        )
        for arm, fields in enumerate(observations.build_arm_fields())
    ]
    return Summary(arms=arms, **build_response_fields(observations, alpha, observations.usable))


def compute_curves(
    observations: Observations,
    accuracies: Sequence[Sequence[float]],
    class_counts: Sequence[Mapping[int, int]],
    alpha: float = DEFAULT_ALPHA,
) -> Curves:
    """Compute the descriptive statistics of the accuracy after each task, over independent units.

    Args:
        observations: The runs. Failed and cancelled runs are excluded; running ones contribute their scored tasks.
        accuracies: For each run, the accuracy after each task that has been scored.
        class_counts: For each arm, the number of evaluated classes by task index.
        alpha: The pointwise Student's t confidence intervals have level 1 - `alpha`.

    Returns:
        The curve of each arm, without the tasks that have no data.

    Raises:
        InvalidInput: `alpha` is out of range.
    """
    validate_alpha(alpha)
    by_task = _pad_by_task(accuracies)
    by_task[:, np.isin(observations.state, (FAILED, CANCELLED))] = np.nan
    used = np.isfinite(by_task).sum(axis=0) > 0
    units = Units(observations, used)
    estimates = [units.compute_estimates(values, alpha) for values in by_task]
    arms = []
    for arm, identity in enumerate(observations.identities):
        counts = class_counts[arm]
        axis: CurveAxis = "classes" if len(set(counts.values())) == len(counts) else "tasks"
        axis = "domains" if observations.order_unit == "domain_order" else axis
        points = [
            CurvePoint(task=task, classes=count, seen=count if axis == "classes" else number, **by_arm[arm])
            for number, ((task, count), by_arm) in enumerate(zip(counts.items(), estimates, strict=False), start=1)
        ]
        arms.append(Curve(**dict(identity), axis=axis, tasks=[point for point in points if point.n]))
    return Curves(arms=arms, **build_response_fields(observations, alpha, used))


def _pad_by_task(accuracies: Sequence[Sequence[float]]) -> Floats:
    """Return an array of shape (tasks, runs), padded with NaN."""
    lengths = np.fromiter(map(len, accuracies), np.intp, len(accuracies))
    padded = np.full((len(lengths), lengths.max(initial=0)), np.nan)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate([[], *accuracies])
    return np.ascontiguousarray(padded.T)
