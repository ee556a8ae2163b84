from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestPower

from cilcore.stats.compare import compare_observations
from cilcore.stats.inference.paired import run_paired_t_tests
from cilcore.stats.inference.power import compute_required_sample_size
from tests.support.synthetic_studies import build_observations, generate_noisy_values, replace_values

NAN = np.nan


def assert_equals_scipy(pair, first, second, family):
    expected = stats.ttest_rel(second, first)
    assert pair.p_adj == pytest.approx(min(1, expected.pvalue * family), rel=1e-9, abs=0)
    assert (pair.lower, pair.upper) == pytest.approx(tuple(expected.confidence_interval(1 - 0.05 / family)))
    assert pair.effect_size == pytest.approx(expected.statistic / np.sqrt(len(first)))
    assert pair.differences == pytest.approx((second - first).tolist())


def test_seeds_are_averaged_within_each_class_order():
    values = generate_noisy_values([0.40, 0.402, 0.46, 0.17])
    result = run_paired_t_tests(build_observations(values))
    assert (result.unit, result.n, result.labels) == ("class_order", 6, [1, 2, 3, 4, 5, 6])
    assert (result.provisional, result.caveats) == (False, [])
    for pair, (first, second) in zip(result.pairs, combinations(values.mean(axis=2), 2), strict=True):
        assert_equals_scipy(pair, first, second, family=6)


def test_single_class_order_pairs_by_seed_and_adds_a_caveat():
    values = generate_noisy_values([0.40, 0.41], orders=1, seeds=5)
    result = run_paired_t_tests(build_observations(values))
    assert (result.unit, result.n) == ("seed", 5)
    assert "from 1 class order" in result.caveats[0]
    assert_equals_scipy(result.pairs[0], *values[:, 0], family=1)


def test_reference_is_added_to_the_selection_and_only_its_pairs_form_the_family():
    values = generate_noisy_values([0.40, 0.45, 0.42, 0.3])
    result = compare_observations(build_observations(values), reference="c", arms=["a", "b"]).paired
    assert [(pair.group1, pair.group2) for pair in result.pairs] == [("c", "a"), ("c", "b")]
    assert_equals_scipy(result.pairs[0], values[2].mean(axis=1), values[0].mean(axis=1), family=2)
    assert "The reference, c, is significantly better than a. It is significantly worse than b." in result.verdict
    assert [arm.among_best for arm in result.ranking] == [True, False, None]


def test_a_study_with_failures_pairs_only_the_cells_that_both_arms_have():
    values = [[[1, 50], [2, 4], [9, 9]], [[2, 7], [4, 8], [0, 0]]]
    status = ["succeeded"] * 7 + ["failed", "succeeded", "succeeded", "failed", "failed"]
    result = run_paired_t_tests(build_observations(values, status=status, extended=True))
    assert (result.labels, result.pairs[0].differences, result.pairs[0].meandiff) == ([1, 2], [1, 3], 2)
    counts = {"total": 6, "failed": 3, "cancelled": 0, "undefined": 0, "unpaired": 3, "incomplete": 0, "unfinished": 0}
    assert result.left_out.model_dump(exclude={"runs"}) == counts | {"skipped": 0}
    assert result.left_out.runs[0].model_dump(exclude_none=True) == {
        "arm": "b",
        "class_order": 1,
        "seed": 1,
        "why": "failed",
    }
    assert "extended after results existed" in result.caveats[0]


def test_an_arm_that_has_only_the_easy_class_orders_does_not_lead():
    result = run_paired_t_tests(build_observations([[0.9, 0.8, 0.2, 0.1], [0.85, 0.76, NAN, NAN]]))
    assert [arm.name for arm in result.ranking] == ["a", "b"]
    assert result.ranking[0].mean < result.ranking[1].mean
    assert "may differ from the order of the means" in result.caveats[-1]


@pytest.mark.parametrize(("metric", "ranking"), [("final_accuracy", "bac"), ("forgetting", "cab")])
def test_the_ranking_follows_the_direction_of_the_metric(metric, ranking):
    result = run_paired_t_tests(build_observations(generate_noisy_values([0.3, 0.4, 0.2]), metric))
    assert [(arm.name, arm.among_best) for arm in result.ranking] == list(
        zip(ranking, [True, False, False], strict=True)
    )
    assert "is significantly better than a and" in result.verdict


def test_nonsignificant_pair_reports_the_additional_units_required():
    result = run_paired_t_tests(build_observations([[0.0, 0.0, 0.0], [-0.5, 0.5, 1.5]]))
    assert result.pairs[0].more_needed == 34 - 3  # An effect size of 0.5 requires n = 34.
    assert [arm.among_best for arm in result.ranking] == [True, True]
    assert "about 31 more class orders" in result.verdict


@pytest.mark.parametrize("alpha", [0.05, 0.05 / 1225])
def test_required_sample_size_is_the_minimum_with_the_target_power(alpha):
    effects = np.array([0.3, 0.8, 1.5])

    def compute_critical_t(n):
        return stats.t.isf(alpha / 2, n - 1)

    needed = compute_required_sample_size(effects, compute_critical_t)
    assert (TTestPower().power(effects, needed, alpha / 2, alternative="larger") >= 0.8).all()
    assert (TTestPower().power(effects, needed - 1, alpha / 2, alternative="larger") < 0.8).all()
    assert np.isnan(compute_required_sample_size(np.array([0, 0.01]), compute_critical_t)).all()


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        ([[0.1, 0.2, 0.7], [0.2, 0.3, 0.8]], "no variance"),
        ([[0.1], [0.2]], "only 1 seed"),
        ([[0.1, NAN], [NAN, 0.2]], "no paired runs"),
        ([[0.1, 0.2]], "needs 2 arms"),
        ([[NAN], [NAN]], "no run has a value"),
    ],
)
def test_untestable_data_gives_null_p_values_and_a_reason(values, expected_reason):
    result = run_paired_t_tests(build_observations(values))
    assert expected_reason in result.verdict
    assert not any(pair.reject or pair.p_adj is not None for pair in result.pairs)
    assert all(arm.among_best is None for arm in result.ranking)


def test_an_arm_identical_to_the_best_is_among_the_best():
    values = generate_noisy_values([0.4, 0.4, 0.2])
    values[1] = values[0]
    result = run_paired_t_tests(build_observations(values))
    assert [arm.among_best for arm in result.ranking] == [True, True, False]
    assert "gives the same results as b" in result.verdict


@pytest.mark.slow
def test_paired_tests_control_type_i_error_for_correlated_arms():
    """Simulate the null hypothesis for 2 selectors x 3 correctors with shared trajectories and order interactions."""
    studies = 1000
    orders = 6
    seeds = 4
    rng = np.random.default_rng(0)

    def draw_effect(sd, *shape):
        return rng.normal(0, sd, (studies, *shape))

    shared = 0.4 + draw_effect(0.015, 1, 1, orders, 1) + draw_effect(0.004, 1, 1, orders, seeds)
    trajectory = draw_effect(0.003, 2, 1, orders, 1) + draw_effect(0.005, 2, 1, orders, seeds)
    values = (shared + trajectory + draw_effect(0.001, 2, 3, orders, seeds)).reshape(studies, 6, orders, seeds)
    observations = build_observations(values[0])
    results = (run_paired_t_tests(replace_values(observations, study_values)) for study_values in values)
    false_positives = [any(pair.reject for pair in result.pairs) for result in results]
    assert 0.01 < np.mean(false_positives) <= 0.05


def test_failed_arm_does_not_enlarge_the_family_or_rank_first():
    values = generate_noisy_values([0.40, 0.43, 0.9, 0.9], seeds=1)
    values[2] = NAN
    values[3, 1:] = NAN
    with_failures = compare_observations(build_observations(values))
    without = compare_observations(build_observations(values[:2]))
    for name in "paired", "tukey":
        assert getattr(with_failures, name).pairs[0] == getattr(without, name).pairs[0]
        assert getattr(with_failures, name).verdict.startswith("b ranks first")
    assert [arm.name for arm in with_failures.paired.ranking] == ["b", "a", "d", "c"]
    assert with_failures.paired.headline == "b leads, but could not be tested against d"


@pytest.mark.parametrize(
    ("values", "finding", "headline"),
    [
        (
            [[0.5, 0.53, 0.56], [0.99, 0.86, 0.73]],
            "too_early",
            "Too little data: 3 class orders cannot distinguish b from a",
        ),
        ([[0.5] * 6, [0.4, 0.6, 0.5, 0.7, 0.3, 0.6]], "open", "b leads, but not significantly over a"),
        ([[0.5, 0.53, 0.56], [0.85, 0.86, 0.9]], "winner", "b wins"),
        ([[0.5, 0.6], [0.5, 0.6]], "equal", "The arms give the same results"),
        ([[0.5, 0.6]], "none", "No verdict"),
    ],
)
def test_headline_matches_the_finding(values, finding, headline):
    result = run_paired_t_tests(build_observations(values))
    assert (result.conditions[0].finding, result.headline) == (finding, headline)


def test_leader_that_beats_only_the_reference_is_not_the_winner():
    assert (
        run_paired_t_tests(build_observations(generate_noisy_values([0.3, 0.5, 0.4])), reference="a").headline
        == "b leads, and is significantly better than the reference a"
    )


def test_sample_sizes_of_many_effects_need_few_power_evaluations():
    evaluation_counts = []

    def compute_critical_t(n):
        evaluation_counts.append(len(n))
        return stats.t.isf(0.025, n - 1)

    effects = np.random.default_rng(0).normal(size=2000)
    effects[:2] = 0, np.nan
    sizes = compute_required_sample_size(effects, compute_critical_t)
    assert sum(evaluation_counts) < 2 * len(effects)
    expected = [compute_required_sample_size(batch, compute_critical_t) for batch in effects[:320].reshape(-1, 16)]
    np.testing.assert_array_equal(sizes[:320], np.concatenate(expected))
