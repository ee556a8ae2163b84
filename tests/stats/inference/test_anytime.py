import numpy as np
import pytest
from scipy import integrate, stats

from cilcore.stats.inference import anytime
from cilcore.stats.inference.paired import run_paired_t_tests
from cilcore.stats.inference.units import Moments
from cilcore.stats.queries import StatisticsQuery
from tests.support.synthetic_studies import (
    build_observations,
    build_reader,
    generate_noisy_values,
    generate_runs,
    replace_values,
)

DIFFERENCES = np.random.default_rng(0).normal(0.01, 0.01, 9)


def compute_e_value(differences):
    moments = Moments.from_rows(differences)
    return np.exp(anytime.compute_log_e_value(moments.n, moments.t))


def test_the_e_value_is_the_likelihood_ratio_of_t_averaged_over_the_prior():
    n = len(DIFFERENCES)
    t = stats.ttest_1samp(DIFFERENCES, 0).statistic

    def compute_likelihood(effect):
        return stats.nct.pdf(t, n - 1, effect * np.sqrt(n)) * stats.norm.pdf(effect, scale=2)

    expected = integrate.quad(compute_likelihood, -2, 6)[0] / stats.t.pdf(t, n - 1)
    assert compute_e_value(DIFFERENCES) == pytest.approx(expected, rel=1e-6)
    assert compute_e_value([[np.nan, *DIFFERENCES]] * 2) == pytest.approx([expected] * 2, rel=1e-6)


def test_confidence_sequence_inverts_the_e_value_and_is_infinite_for_small_samples():
    for end in anytime.compute_confidence_sequence(DIFFERENCES, 0.01):
        assert compute_e_value(DIFFERENCES - end) == pytest.approx(100)
    assert anytime.compute_confidence_sequence(DIFFERENCES[:3], 0.05) == (-np.inf, np.inf)
    assert (anytime.compute_min_units(0.05), anytime.compute_min_units(0.05 / 28)) == (4, 6)


def test_e_value_controls_type_i_error_under_optional_stopping_unlike_the_t_test():
    differences = np.random.default_rng(0).normal(size=(20_000, 30))
    sequential = np.any([compute_e_value(differences[:, :n]) >= 20 for n in range(2, 31)], axis=0)
    t_tests = [stats.ttest_1samp(differences[:, :n], 0, axis=1).pvalue < 0.05 for n in range(3, 31)]
    assert 0.02 < sequential.mean() < 0.03
    assert 0.25 < np.any(t_tests, axis=0).mean() < 0.27
    assert 0.06 < (sequential | t_tests[-1]).mean() < 0.075


@pytest.mark.slow
def test_paired_tests_control_type_i_error_over_interim_analyses():
    """Arms interact with class orders, so treating the seeds of an unfinished order as units would inflate the rate."""
    arms = 3
    orders = 12
    seeds = 4
    rng = np.random.default_rng(0)
    run_index = np.tile(np.arange(orders * seeds), arms)
    interim_studies = [
        build_observations(
            np.zeros((arms, orders, seeds)), status=np.where(run_index < count, "succeeded", "queued").tolist()
        )
        for count in range(4, orders * seeds, 6)
    ]

    def has_false_positive():
        values = rng.normal(0, 0.01, (arms, orders, 1)) + rng.normal(0, 0.001, (arms, orders, seeds))
        results = (run_paired_t_tests(replace_values(study, values)) for study in interim_studies)
        return any(pair.reject for result in results for pair in result.pairs)

    assert np.mean([has_false_positive() for _ in range(150)]) <= 0.05


def test_open_ended_pair_equals_the_bonferroni_corrected_e_value():
    values = generate_noisy_values([0.4, 0.41, 0.5], orders=8)
    pair = run_paired_t_tests(build_observations(values, open_ended_cause="unfinished")).pairs[0]
    differences = (values[1] - values[0]).mean(axis=1)
    assert pair.p_adj == pytest.approx(3 / compute_e_value(differences))
    assert (pair.lower, pair.upper) == pytest.approx(anytime.compute_confidence_sequence(differences, 0.05 / 3))


def test_the_unit_follows_the_spec_and_only_complete_orders_count():
    runs = generate_runs({"a": 0.53, "b": 0.86}, orders=5, seeds=10)
    runs = [run if (run["class_order"], run["seed"]) < (2, 4) else run | {"status": "queued"} for run in runs]
    report = build_reader(runs).get_report(StatisticsQuery())
    assert (report.paired.unit, report.paired.n, report.paired.left_out.incomplete) == ("class_order", 1, 8)
    assert [arm.runs for arm in report.summary.arms] == [10, 10]
    assert report.paired.headline == "Too early to tell"
    assert report.paired.verdict == "Too early to tell: 1 class order in common, and an anytime-valid test needs 4."
    assert [arm.among_best for arm in report.paired.ranking] == [None, None]


def test_selecting_finished_arms_of_an_unfinished_study_stays_anytime_valid():
    runs = generate_runs({"a": 0.5, "b": 0.6, "c": 0.7})
    assert not build_reader(runs).get_paired(StatisticsQuery()).anytime_valid
    assert build_reader(runs, repeats_added=True).get_paired(StatisticsQuery()).anytime_valid
    runs[-1]["status"] = "cancelled"
    assert build_reader(runs).get_paired(StatisticsQuery(arms=["a", "b"])).anytime_valid
