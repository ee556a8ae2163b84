import numpy as np
import pytest
from scipy import stats

from cilcore.results.metrics import METRICS
from cilcore.stats.summary import compute_curves, compute_summary
from tests.support.synthetic_studies import (
    build_observations,
    compute_run_curves,
    generate_noisy_values,
    generate_runs,
    read_observations,
)


def test_the_interval_is_over_class_orders_not_runs():
    values = generate_noisy_values([0.4, 0.5])
    summary = compute_summary(build_observations(values))
    assert summary.unit == "class_order"
    for arm, means in zip(summary.arms, values.mean(axis=2), strict=True):
        estimate = arm.metrics["value"]
        assert (arm.n, arm.runs, arm.runs_planned) == (6, 18, 18)
        assert (estimate.mean, estimate.sd) == pytest.approx((means.mean(), means.std(ddof=1)))
        assert (estimate.lower, estimate.upper) == pytest.approx(
            tuple(stats.ttest_1samp(means, 0).confidence_interval())
        )


def test_class_orders_have_equal_weight_regardless_of_seed_count():
    assert compute_summary(build_observations([[[1, 1, 1], [3, np.nan, np.nan]]])).arms[0].metrics["value"].mean == 2


def test_every_metric_of_every_arm_is_listed_in_display_order():
    summary = compute_summary(
        read_observations(
            [run | {"status": "queued"} for run in generate_runs({"not started": 0})]
            + generate_runs({"a": 0.8}, tasks=1)
        )
    )
    empty, arm = summary.arms
    assert (empty.name, empty.n, tuple(arm.metrics)) == ("not started", 0, METRICS)
    assert (arm.metrics["forgetting"].mean, arm.metrics["forgetting"].reason) == (None, "no run has a value")


def test_excluded_runs_are_counted_and_failures_are_listed_first():
    summary = compute_summary(
        build_observations(
            generate_noisy_values([0.4], orders=30, seeds=1), status=["queued"] * 28 + ["succeeded", "failed"]
        )
    )
    assert (summary.left_out.total, len(summary.left_out.runs), summary.left_out.runs[0].class_order) == (29, 20, 30)
    assert "Excluded 29 of 30 runs: 1 failed and 28 unfinished." in summary.caveats
    assert summary.arms[0].metrics["value"].sd is None


def test_curves_include_scored_tasks_of_running_runs_and_exclude_failed_runs():
    observations = build_observations(
        np.zeros((2, 3)), status=["succeeded", "running", "failed", "succeeded", "queued", "queued"]
    )
    result = compute_curves(
        observations, [[0.9, 0.7, 0.5], [0.7], [0.0, 0.0], [0.6, 0.4], [], []], [{0: 2, 1: 4, 2: 6}, {1: 2, 2: 4}]
    )
    points = [[(point.task, point.n, round(point.mean, 9)) for point in arm.tasks] for arm in result.arms]
    assert points == [[(0, 2, 0.8), (1, 1, 0.7), (2, 1, 0.5)], [(1, 1, 0.6), (2, 1, 0.4)]]
    assert (result.provisional, result.left_out.failed, result.left_out.unfinished) == (True, 1, 2)


def test_a_curve_ends_at_the_final_accuracy():
    runs = generate_runs({"a": 0.8})
    last = compute_run_curves(runs).arms[0].tasks[-1]
    final = compute_summary(read_observations(runs)).arms[0].metrics["final_accuracy"]
    assert last.model_dump() == {"task": 2, "classes": 10, "seen": 10, **final.model_dump()}
