import numpy as np
import pytest
from scipy import stats

from cilcore.stats.inference.studentized_range import compute_critical_value, compute_survival


@pytest.mark.parametrize("groups", [2, 3, 10, 50])
@pytest.mark.parametrize("df", [1, 2, 7, 260, 90_000])
def test_survival_and_critical_value_equal_scipy(groups, df):
    q = np.array([0.01, 1, 3, 4.5, 6, 40])
    assert compute_survival(q, groups, df) == pytest.approx(stats.studentized_range.sf(q, groups, df), abs=1e-9)
    assert stats.studentized_range.sf(compute_critical_value(0.05, groups, df), groups, df) == pytest.approx(
        0.05, abs=1e-9
    )


@pytest.mark.parametrize("df", [1, 3, 30, 1e3, 1e6, 1e9])
def test_small_p_values_keep_relative_precision(df):
    """With two groups the distribution reduces to Student's t, whose tail SciPy computes in full precision."""
    q = np.array([0, 1, 10, 30, 50, 1e4])
    assert compute_survival(q, 2, df) == pytest.approx(2 * stats.t.sf(q / np.sqrt(2), df), rel=1e-9, abs=1e-300)


def test_the_far_tail_of_many_groups_is_the_sum_over_pairs():
    q = np.array([18, 25, 45])
    assert compute_survival(q, 50, 1e6) == pytest.approx(1225 * 2 * stats.t.sf(q / np.sqrt(2), 1e6), rel=1e-8, abs=0)
