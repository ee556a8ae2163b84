"""Validation of `alpha`, and the tests at the limits of its range."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.stats.compare import compare_observations
from cilcore.stats.queries import StatisticsQuery
from tests.support.synthetic_studies import build_observations, build_thesis_grid, generate_noisy_values


@pytest.mark.parametrize("alpha", [1e-300, float("nan"), 10**400, "0.05"], ids=["tiny", "nan", "huge", "text"])
def test_query_rejects_invalid_alpha(alpha):
    with pytest.raises(InvalidInput) as raised:
        build_thesis_grid(orders=2).get_paired(StatisticsQuery(alpha=alpha))
    assert raised.value.field == "alpha"


@pytest.mark.parametrize("is_open_ended", [False, True])
@pytest.mark.parametrize("order_count", [2, 3, 30])
@pytest.mark.parametrize("alpha", [1e-9, 0.999999])
def test_boundary_alpha_gives_consistent_rejections(alpha, order_count, is_open_ended):
    tests = compare_observations(
        build_observations(
            generate_noisy_values([0.4, 0.5, 0.501], orders=order_count),
            open_ended_cause="unfinished" if is_open_ended else None,
        ),
        alpha,
    )
    assert all(pair.reject == (pair.p_adj < alpha) for pair in tests.paired.pairs if pair.p_adj is not None)
