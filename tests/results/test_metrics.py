import pytest

from cilcore.results.metrics import METRICS, compute_run_metrics

MATRIX = [[0.9], [0.7, 0.8], [0.5, 0.6, 0.85]]


def test_metrics_equal_precomputed_values():
    assert compute_run_metrics([0.8, 0.6, 0.4], MATRIX, 0.95) == pytest.approx(
        {
            "average_incremental_accuracy": 0.6,
            "final_accuracy": 0.4,
            "forgetting": 0.3,
            "adaptation": 0.85,
            "forget_rate": 1 - 0.4 / 0.85,
            "final_top5_accuracy": 0.95,
            "backward_transfer": -0.3,
        }
    )


def test_forgetting_counts_from_the_best_earlier_accuracy_and_can_be_negative():
    assert compute_run_metrics([0.5] * 3, [[0.5], [0.7, 0.4], [0.6, 0.9, 0.1]])["forgetting"] == pytest.approx(-0.2)


def test_undefined_metrics_are_none():
    assert compute_run_metrics([], []) == dict.fromkeys(METRICS)
    assert compute_run_metrics([0.9], [[0.9]])["forgetting"] is None
    assert compute_run_metrics([0.0], [[0.0]])["forget_rate"] is None


def test_non_triangular_matrix_raises_value_error():
    with pytest.raises(ValueError, match="lower triangular"):
        compute_run_metrics([0.8, 0.6], MATRIX)
