"""If the sample size is not fixed, every test is either anytime-valid or reports no p-value."""

from dataclasses import replace

import numpy as np
import pytest

from cilcore.spec.study import StoppingRule
from cilcore.stats.inference.effects import run_factorial_anova
from cilcore.stats.inference.paired import run_paired_t_tests
from cilcore.stats.queries import StatisticsQuery
from tests.support.synthetic_studies import (
    build_observations,
    build_reader,
    generate_condition_runs,
    generate_noisy_values,
    generate_runs,
)

LEVELS = {"none": 0.4, "il2m": 0.6, "bic_an": 0.8}
FIELDS = {name: {"levels": {"corrector": name}} for name in LEVELS}


def build_running_study(finished_orders):
    runs = generate_runs(LEVELS, orders=30)
    return build_reader(
        [run | {"status": "queued"} if run["class_order"] > finished_orders else run for run in runs], FIELDS
    )


def build_grid(level_count):
    return {None: {arm: {"axis": str(arm)} for arm in range(level_count)}}


def build_settled_study(reference=None):
    """Return a study whose rule settled a = b after 10 of 12 class orders in condition x, and left y open."""
    levels = {"a": 0.5, "b": 0.5, "c": 0.6}
    rule = StoppingRule(until="settled", max=12, margin=0.02, reference=reference).model_dump()
    runs = generate_condition_runs({"x": levels, "y": levels}, orders=12)
    for run in runs:  # Later class orders would move the pair outside the margin.
        run["metrics"]["average_incremental_accuracy"] += 0.1 * (run["arm"] == "b" and run["class_order"] > 10)
    reader = build_reader(runs, stopping=rule, seeds=[0, 1])
    settled = [{"first": 0, "second": 1, "class_orders": 10, "outcome": "equal"}]
    reader.provenance["steering"] = {"settled": settled, "class_orders": {1: 10}}
    return reader


def get_notes(response):
    return {note.kind: note.text for note in response.notes}


@pytest.mark.parametrize("fields", [{}, {"alpha": 0.1}, {"condition": ["x"]}, {"reference": "b"}, {"arms": ["a", "b"]}])
def test_a_settled_pair_stays_equal_if_its_interval_cannot_widen(fields):
    pair = build_settled_study().get_paired(StatisticsQuery().with_fields(**fields)).pairs[0]
    assert ({pair.group1, pair.group2}, pair.outcome, pair.within, pair.n) == ({"a", "b"}, "equal", 0.02, 10)


@pytest.mark.parametrize("fields", [{"alpha": 0.01}, {"metric": "final_accuracy"}])
def test_a_smaller_alpha_or_another_metric_uses_all_class_orders(fields):
    pair = build_settled_study().get_paired(StatisticsQuery().with_fields(**fields)).pairs[0]
    assert (pair.within, pair.n) == (None, 12)


def test_stopping_notes_describe_only_the_selected_pairs_and_runs():
    reader = build_settled_study(reference="a")
    all_arms, first, second = (
        get_notes(reader.get_paired(StatisticsQuery(condition=names))) for names in ([], ["x"], ["y"])
    )
    assert all_arms["sample_size"].startswith("The sample size depends on a stopping rule")
    assert all_arms["stopping"].endswith("1 of 4 pairs.") and first["stopping"].endswith("1 of 2 pairs.")
    assert first["open_pairs"] == "Unsettled by the stopping rule: a vs c in x."
    assert "4 of 144 runs" in all_arms["saved_runs"] and "4 of 72 runs" in first["saved_runs"]
    assert "saved_runs" not in second
    assert [len(reader.get_paired(StatisticsQuery(reference=name)).pairs) for name in (None, "*")] == [4, 6]


def test_a_level_with_some_failed_runs_is_named_if_the_grid_cannot_be_tested():
    runs = generate_runs(LEVELS, orders=3)
    runs = [run | {"status": "failed"} if run["arm"] == "il2m" and run["class_order"] > 1 else run for run in runs]
    reason = build_reader(runs, FIELDS).get_effects(StatisticsQuery()).reason
    assert reason == "runs of corrector=il2m failed, so the grid is complete on 1 class order; a test needs 2"


def test_no_effect_is_significant_after_2_of_30_class_orders():
    reader = build_running_study(2)
    result = reader.get_effects(StatisticsQuery())
    assert reader.get_paired(StatisticsQuery()).conditions[0].finding == "too_early"
    assert [(effect.reject, effect.p, effect.p_adj) for effect in result.effects] == [(False, None, None)]
    assert (result.anytime_valid, result.provisional, result.reason) == (True, True, result.effects[0].reason)
    assert "significant" not in result.verdict
    assert result.caveats[:2] == reader.get_paired(StatisticsQuery()).caveats[:2]


def test_a_large_effect_is_significant_before_the_study_ends():
    (effect,) = build_running_study(8).get_effects(StatisticsQuery()).effects
    assert (effect.reject, effect.reason) == (True, None)


@pytest.mark.parametrize("order_count", [3, 4, 9])
def test_an_axis_of_two_levels_has_the_p_value_of_the_verdict(order_count):
    observations = build_observations(
        generate_noisy_values([0.4, 0.41], orders=order_count), open_ended_cause="unfinished"
    )
    (effect,) = run_factorial_anova(observations, build_grid(2), 0.05).effects
    (pair,) = run_paired_t_tests(observations).pairs
    assert (effect.reject, effect.p_adj) == (pair.reject, pytest.approx(pair.p_adj))


def test_the_p_value_does_not_depend_on_the_order_of_levels():
    values = generate_noisy_values([0.4, 0.41, 0.405], orders=8)
    first, second = (
        run_factorial_anova(build_observations(item, open_ended_cause="unfinished"), build_grid(3), 0.05).effects[0].p
        for item in (values, values[[2, 0, 1]])
    )
    assert first == pytest.approx(second) and first < 1


@pytest.mark.slow
def test_effects_control_type_i_error_over_interim_analyses():
    rng = np.random.default_rng(0)
    rejections = {True: [], False: []}
    for _ in range(60):
        values = rng.normal(0, 1, (3, 14)) * [[0.001], [0.001], [0.02]]
        interim_studies = [build_observations(values[:, :count]) for count in range(2, 15)]
        for is_open_ended, outcomes in rejections.items():
            results = (
                run_factorial_anova(
                    replace(item, open_ended_cause="unfinished" if is_open_ended else None), build_grid(3), 0.05
                )
                for item in interim_studies
            )
            outcomes.append(any(result.effects[0].reject for result in results))
    assert np.mean(rejections[True]) <= 0.05 < 0.15 < np.mean(rejections[False])


@pytest.mark.parametrize("class_order", [None, 1])
@pytest.mark.parametrize("reader", [build_running_study(2), build_reader(generate_runs(LEVELS), repeats_added=True)])
def test_tukey_and_its_anova_report_no_p_value(reader, class_order):
    result = reader.get_tukey(StatisticsQuery(class_order=class_order))
    assert {(pair.reject, pair.p_adj, pair.lower, pair.outcome) for pair in result.pairs} == {
        (False, None, None, "untested")
    }
    assert (result.anova.p, result.anova.reason) == (None, result.reason)
    assert result.pairs[0].meandiff == pytest.approx(0.2, abs=0.02)


def test_conditions_as_arms_follow_the_same_rule():
    runs = generate_condition_runs({"small": {"a": 0.4}, "large": {"a": 0.8}}, orders=3)
    report = build_reader(runs, repeats_added=True).get_report(StatisticsQuery())
    assert (report.tukey.across, report.tukey.pairs[0].reject, report.paired.pairs[0].reject) == ("a", False, False)


def test_friedman_reports_no_p_value_after_repeats_were_added():
    runs = generate_condition_runs(dict.fromkeys("vwxyz", LEVELS), orders=2)
    fields = {name: {"dataset": name, "dataset_hash": name} for name in "vwxyz"}
    assert build_reader(runs, fields).get_paired(StatisticsQuery()).friedman.p < 0.05
    assert build_reader(runs, fields, repeats_added=True).get_paired(StatisticsQuery()).friedman.p is None
