"""`ResultsReader` compares arms within each condition."""

import numpy as np
import pytest
from scipy import stats

from cilcore.errors import InvalidInput
from cilcore.stats.queries import StatisticsQuery
from tests.support.synthetic_studies import build_reader, build_thesis_grid, generate_condition_runs, generate_runs

GRID = build_thesis_grid()
BUDGETS = {"per_class=5": {"a": 0.5, "b": 0.4}, "per_class=20": {"a": 0.6, "b": 0.5}}


def test_each_condition_is_tested_independently():
    combined = GRID.get_report(StatisticsQuery())
    separate = [GRID.get_report(StatisticsQuery(condition=[name])) for name in combined.choices.condition]
    assert len(combined.paired.pairs) == 2 * 36
    for test, field in ("paired", "pairs"), ("paired", "ranking"), ("paired", "conditions"), ("tukey", "pairs"):
        parts = [item for report in separate for item in getattr(getattr(report, test), field)]
        assert getattr(getattr(combined, test), field) == parts
    assert GRID.get_report(StatisticsQuery(level=["noise.variance=0.5"])) == separate[1]


def test_the_verdict_names_each_winner_and_the_reversals_in_a_few_lines():
    result = GRID.get_paired(StatisticsQuery())
    assert result.headline == "The winner depends on the condition"
    assert result.lines[1:4] == [
        "In variance=0: herding+bic_an wins.",
        "In variance=0.5: core_high+bic_an wins.",
        "Reversal: herding+bic_an is significantly better than core_high+bic_an in variance=0, "
        "and significantly worse in variance=0.5.",
    ]
    assert len(result.lines) <= 8
    assert (result.mean_ranks[0].row, result.mean_ranks[0].mean_rank) == ("core_high+bic_an", 1.5)
    assert (
        build_reader(generate_condition_runs(BUDGETS)).get_paired(StatisticsQuery()).headline
        == "a wins in every condition"
    )
    with_reference = GRID.get_paired(StatisticsQuery(reference="random+none"))
    assert (
        with_reference.headline
        == "The leader is significantly better than the reference random+none in 2 of 2 conditions"
    )


def test_a_bound_is_shown_but_neither_ranked_nor_tested():
    report = GRID.get_report(StatisticsQuery())
    assert [(arm.name, arm.rank, arm.among_best) for arm in report.paired.bounds] == [("joint", None, None)] * 2
    assert "joint" in {arm.name for arm in report.summary.arms}
    assert "joint" not in {arm.name for arm in (*report.paired.ranking, *report.tukey.groups)}
    assert report.paired.left_out.total == 0
    assert GRID.get_report(StatisticsQuery(arms=["joint"])).paired.headline == "No verdict"
    with pytest.raises(InvalidInput, match=r"'joint'.*bound") as raised:
        GRID.get_paired(StatisticsQuery(reference="joint"))
    assert raised.value.field == "reference"


def test_friedman_takes_one_block_for_each_of_five_datasets():
    means = np.random.default_rng(0).permuted(np.tile([0.3, 0.5, 0.7, 0.9], (5, 1)), axis=1)
    levels = {f"d{number}": dict(zip("abcd", row, strict=True)) for number, row in enumerate(means)}
    runs = generate_condition_runs(levels | {"d0 again": levels["d0"]}, orders=2, seeds=1)
    fields = {name: {"dataset_hash": name[:2]} for name in (*levels, "d0 again")}
    friedman = build_reader(runs, fields).get_paired(StatisticsQuery()).friedman
    assert (friedman.statistic, friedman.p) == pytest.approx(tuple(stats.friedmanchisquare(*means.T)))
    four_datasets = (
        build_reader(runs, fields).get_paired(StatisticsQuery(condition=["d0", "d0 again", "d1", "d2", "d3"])).friedman
    )
    assert (four_datasets.datasets, four_datasets.p) == (4, None)


def test_an_arm_that_a_condition_lacks_takes_no_mean_rank_and_is_no_reference_there():
    reader = build_reader(
        generate_condition_runs({"easy": {"a": 0.5, "b": 0.6, "new": 0.9}, "hard": {"a": 0.3, "b": 0.2}})
    )
    assert [(mean_rank.row, mean_rank.mean_rank) for mean_rank in reader.get_paired(StatisticsQuery()).mean_ranks] == [
        ("b", 1.5),
        ("a", 1.5),
    ]
    assert (
        reader.get_paired(StatisticsQuery(reference="new"))
        .conditions[1]
        .reason.startswith("the reference does not run")
    )


def test_one_method_is_tested_across_conditions_only_where_they_score_the_same_images():
    runs = generate_condition_runs(BUDGETS, seeds=1)
    result = build_reader(runs).get_paired(StatisticsQuery(arms=["a"], reference="per_class=20"))
    small, large = (
        [run["metrics"][result.metric] for run in runs if (run["arm"], run["condition"]) == ("a", name)]
        for name in BUDGETS
    )
    (pair,) = result.pairs
    assert (result.across, result.headline, pair.group1) == ("a", "per_class=20 wins", "per_class=20")
    assert pair.p_adj == pytest.approx(stats.ttest_rel(small, large).pvalue)
    incomparable = build_reader(runs, {"per_class=5": {"dataset_hash": "other"}}).get_paired(
        StatisticsQuery(arms=["a"])
    )
    assert (incomparable.across, incomparable.pairs) == (None, [])


def test_condition_prefixed_arm_names_select_arms_and_references():
    runs = [run | {"arm": f"{run['condition']}+{run['arm']}"} for run in generate_condition_runs(BUDGETS)]
    fields = {f"per_class={size}": {"levels": {"memory.per_class": size}} for size in (5, 20)}
    reader = build_reader(runs, fields | {run["arm"]: {"levels": {"selector": run["arm"][-1]}} for run in runs})

    def get_pairs(**query):
        return [(pair.group1, pair.group2) for pair in reader.get_paired(StatisticsQuery(**query)).pairs]

    expected = [("per_class=5+b", "per_class=5+a"), ("per_class=20+b", "per_class=20+a")]
    assert get_pairs(reference="b") == get_pairs(reference="per_class=5+b") == expected
    assert get_pairs(arms=["per_class=5+a"], reference="per_class=5+b") == expected[:1]
    assert get_pairs(arms=["per_class=5+a"], reference="per_class=20+a") == [("per_class=20+a", "per_class=5+a")]
    assert [mean_rank.row for mean_rank in reader.get_paired(StatisticsQuery()).mean_ranks] == ["a", "b"]


def test_shared_generators_add_a_caveat():
    reader = build_reader(generate_runs({"esgr": 0.5, "b": 0.4}), {"esgr": {"replay": {"kind": "mix"}}})
    assert (
        reader.get_paired(StatisticsQuery()).caveats[0].startswith("The generators of esgr are trained once and shared")
    )
    assert reader.get_paired(StatisticsQuery(arms=["b"])).caveats == []
