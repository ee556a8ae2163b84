"""The summary metrics of one run. This module imports only the standard library, so any layer can import it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Literal, get_args

Metric = Literal[
    "average_incremental_accuracy",
    "final_accuracy",
    "forgetting",
    "adaptation",
    "forget_rate",
    "final_top5_accuracy",
    "backward_transfer",
]
METRICS: tuple[Metric, ...] = get_args(Metric)
DEFAULT_METRIC: Metric = METRICS[0]
LOWER_IS_BETTER: frozenset[str] = frozenset({"forgetting", "forget_rate"})
TASK_AWARE_ACCURACY = "task_aware_accuracy"
"""Defined after every task that has any of `TASK_METRICS`. Release 0.3.0 and earlier stored none of them."""
TASK_METRICS = (TASK_AWARE_ACCURACY, "base_accuracy", "novel_accuracy", "harmonic_accuracy")
"""The added metrics that every run stores. A run reports only those that its arm requests."""
AVERAGE_NAMES = {name: f"average_{name}" for name in TASK_METRICS}
"""For each added metric whose mean over the tasks a run also reports, the name of that mean."""


def compute_run_metrics(
    accuracies: Sequence[float], matrix: Sequence[Sequence[float]], final_top5: float | None = None
) -> dict[str, float | None]:
    """Compute every metric in `METRICS`. An undefined metric is None.

    Args:
        accuracies: `accuracies[t]` is the accuracy over all scored classes after task t.
        matrix: `matrix[t][j]` is the accuracy on task j after task t, for j <= t.
        final_top5: The top-5 accuracy after the last task.

    Raises:
        ValueError: `matrix` is not lower triangular with one row per accuracy.
    """
    if [len(row) for row in matrix] != list(range(1, len(accuracies) + 1)):
        raise ValueError("the accuracy matrix must be lower triangular, with one row for each accuracy")
    if not accuracies:
        return dict.fromkeys(METRICS)
    adaptation = fmean(row[-1] for row in matrix)
    return {
        "average_incremental_accuracy": fmean(accuracies),
        "final_accuracy": accuracies[-1],
        "forgetting": _compute_forgetting(matrix),
        "adaptation": adaptation,
        "forget_rate": 1 - accuracies[-1] / adaptation if adaptation else None,
        "final_top5_accuracy": final_top5,
        "backward_transfer": _compute_backward_transfer(matrix),
    }


def summarize_added_metrics(values_by_task: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each added metric's last value and, if it has one, its mean over the tasks in which it is defined."""
    summary = {}
    for name, value in values_by_task[-1].items() if values_by_task else ():
        summary[name] = value
        if name in AVERAGE_NAMES:
            summary[AVERAGE_NAMES[name]] = fmean(values[name] for values in values_by_task if name in values)
    return summary


def list_unrequested_metrics(requested_kinds: Iterable[str]) -> set[str]:
    """Return the `TASK_METRICS` that are not among `requested_kinds`, and the names of their averages."""
    kinds = set(TASK_METRICS).difference(requested_kinds)
    return kinds | {AVERAGE_NAMES[kind] for kind in kinds}


def omit_metrics(values: Mapping[str, float], names: Container[str]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in names}


def _compute_forgetting(matrix: Sequence[Sequence[float]]) -> float | None:
    """Return the mean over old tasks of the best earlier accuracy minus the final one. It may be negative."""
    *earlier, last = matrix
    if not earlier:
        return None
    return fmean(max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier)))


def _compute_backward_transfer(matrix: Sequence[Sequence[float]]) -> float | None:
    """Return the mean over old tasks of the final accuracy minus the accuracy right after training the task."""
    *earlier, last = matrix
    return fmean(last[task] - row[task] for task, row in enumerate(earlier)) if earlier else None
