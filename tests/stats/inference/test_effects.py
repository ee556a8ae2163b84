import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.anova import AnovaRM

from cilcore.stats.inference.effects import run_factorial_anova
from cilcore.stats.queries import StatisticsQuery
from tests.support.synthetic_studies import (
    build_observations,
    build_reader,
    build_thesis_grid,
    generate_condition_runs,
    generate_noisy_values,
    generate_runs,
    replace_values,
)

GRID = build_thesis_grid(orders=5)


def test_every_effect_equals_statsmodels():
    result = GRID.get_effects(StatisticsQuery())
    runs = [run for run in GRID.read_runs(range(20)) if run["arm"] != "joint"]
    frame = pd.DataFrame(runs).assign(value=[run["metrics"][result.metric] for run in runs])
    frame[["selector", "corrector"]] = frame["arm"].str.split("+", expand=True)
    expected = AnovaRM(
        frame, "value", "class_order", ["condition", "selector", "corrector"], aggregate_func="mean"
    ).fit()
    assert [(effect.f, effect.df, effect.df_error) for effect in result.effects] == [
        pytest.approx(tuple(row)) for row in expected.anova_table.to_numpy()[:, :3]
    ]
    significant = [effect.name for effect in result.effects if effect.reject]
    assert significant == ["noise.variance", "selector", "corrector", "noise.variance x selector"]
    means = {item.level: item.mean for item in result.means if item.axis == "selector"}
    assert means == pytest.approx(frame.groupby("selector")["value"].mean().to_dict())


def test_epsilon_equals_that_of_the_double_centered_covariance():
    values = generate_noisy_values([0.4, 0.401, 0.402, 0.4], orders=8, seeds=1)
    (effect,) = run_factorial_anova(
        build_observations(values), {None: {arm: {"axis": str(arm)} for arm in range(4)}}, 0.05
    ).effects
    centering = np.eye(4) - 1 / 4
    covariance = centering @ np.cov(values[..., 0]) @ centering
    epsilon = np.trace(covariance) ** 2 / (3 * (covariance**2).sum())
    assert (effect.epsilon, effect.p) == pytest.approx((epsilon, stats.f.sf(effect.f, 3 * epsilon, 21 * epsilon)))


@pytest.mark.slow
def test_anova_controls_type_i_error_without_sphericity():
    """Four of five correctors are strongly correlated on one trajectory, and the fifth has a much larger variance."""
    rng = np.random.default_rng(0)
    orders = 10
    grid = {
        5 * selector + corrector: {"selector": str(selector), "corrector": str(corrector)}
        for selector, corrector in np.ndindex(2, 5)
    }
    spread = np.array([0.0005] * 4 + [0.01])[:, None]
    observations = build_observations(np.zeros((10, orders)))
    results = []
    for _ in range(1000):
        values = rng.normal(0, 0.015, orders) + rng.normal(0, 0.005, (2, 1, orders))
        values = values + rng.normal(0, 1, (2, 5, orders)) * spread
        results.append(run_factorial_anova(replace_values(observations, values), {None: grid}, 0.05).effects)
    assert 0.02 < np.mean([any(effect.reject for effect in effects) for effects in results]) < 0.06
    statistics = np.array([[(effect.f, effect.df, effect.df_error) for effect in effects] for effects in results])
    uncorrected = stats.f.sf(*np.moveaxis(statistics, -1, 0)) < 0.05 / 3
    assert np.any(uncorrected, axis=1).mean() > 0.1


def test_level_filter_tests_the_simple_effect_of_the_other_axis():
    result = GRID.get_effects(StatisticsQuery(level=["corrector=bic_an"], condition=["variance=0"]))
    assert [effect.name for effect in result.effects] == ["selector"]
    assert result.verdict == "Over 5 class orders on average incremental accuracy, selector has a significant effect."


def test_named_arms_and_conditions_are_axes_and_each_dataset_has_its_own_table():
    runs = generate_condition_runs({name: {"a": 0.5, "b": 0.6} for name in ("short", "long", "birds")})
    result = build_reader(runs, {"birds": {"dataset": "birds"}}).get_effects(StatisticsQuery())
    expected = [("digits", "arm"), ("digits", "condition"), ("digits", "arm x condition"), ("birds", "arm")]
    assert [(effect.dataset, effect.name) for effect in result.effects] == expected


def test_incomplete_grid_has_a_reason_and_no_effects():
    incomplete = GRID.get_effects(StatisticsQuery(arms=["random+none", "random+il2m", "herding+none"]))
    assert (incomplete.effects, "has 6 of the 8 combinations" in incomplete.reason) == ([], True)
    assert "need a grid" in build_reader(generate_runs({"a": 0.5})).get_effects(StatisticsQuery()).reason
    assert "need a grid" in GRID.get_effects(StatisticsQuery(arms=["joint"])).reason
