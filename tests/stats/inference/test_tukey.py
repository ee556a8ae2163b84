import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multicomp import pairwise_tukeyhsd

from cilcore.errors import InvalidInput
from cilcore.stats.inference.tukey import run_tukey_hsd
from tests.support.synthetic_studies import build_observations, generate_noisy_values

NAN = np.nan


def assert_equals_references(result, samples):
    expected = pairwise_tukeyhsd(
        np.concatenate(samples), np.repeat(range(len(samples)), [len(s) for s in samples]), result.alpha
    )
    actual = np.array([(pair.meandiff, pair.p_adj, pair.lower, pair.upper) for pair in result.pairs])
    assert actual == pytest.approx(np.column_stack([expected.meandiffs, expected.pvalues, expected.confint]), abs=1e-9)
    assert [pair.reject for pair in result.pairs] == expected.reject.tolist()
    assert (result.anova.f, result.anova.p) == pytest.approx(tuple(stats.f_oneway(*samples)), rel=1e-9)
    assert [group.shapiro_p for group in result.groups] == pytest.approx([stats.shapiro(s).pvalue for s in samples])


def test_tukey_on_class_order_means_equals_statsmodels():
    values = generate_noisy_values([0.40, 0.41, 0.46, 0.17])
    result = run_tukey_hsd(build_observations(values))
    assert (result.unit, result.n) == ("class_order", 6)
    assert_equals_references(result, list(values.mean(axis=2)))
    assert result.verdict.startswith("c ranks first")


def test_tukey_kramer_on_the_seeds_of_one_order_equals_statsmodels():
    values = generate_noisy_values([0.40, 0.405, 0.42], seeds=8)
    values[0, 1, :3] = NAN
    result = run_tukey_hsd(build_observations(values), alpha=0.01, class_order="2")
    assert (result.unit, result.class_order, result.left_out.undefined) == ("seed", 2, 3)
    assert_equals_references(result, [row[~np.isnan(row)] for row in values[:, 1]])


def test_effect_size_is_in_pooled_sds():
    assert run_tukey_hsd(build_observations([[1, 2, 3], [4, 5, 6]])).pairs[0].effect_size == pytest.approx(3)


def test_an_arm_without_results_does_not_change_the_others():
    values = generate_noisy_values([0.40, 0.41, 0.42])
    values[1] = NAN
    empty, tested, _ = run_tukey_hsd(build_observations(values)).pairs
    assert (empty.p_adj, empty.reason) == (None, "one of the arms has no result")
    assert [tested] == run_tukey_hsd(build_observations(values).select_arms([0, 2])).pairs


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        ([[0.1] * 7, [0.1] * 3 + [NAN] * 4], "no variance"),
        ([[0.1], [0.2]], "only 1 seed"),
        ([[0.1, 0.2]], "needs 2 arms"),
        ([[NAN], [NAN]], "no run has a value"),
    ],
)
def test_untestable_data_gives_null_p_values_and_a_reason(values, expected_reason):
    result = run_tukey_hsd(build_observations(values))
    assert expected_reason in result.reason
    assert expected_reason in result.verdict
    assert result.anova.p is None
    assert not any(pair.reject or pair.p_adj is not None for pair in result.pairs)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"alpha": 0}, "alpha"),
        ({"alpha": NAN}, "alpha"),
        ({"class_order": 9}, "class_order"),
    ],
)
def test_invalid_options_are_rejected_by_field(options, field):
    with pytest.raises(InvalidInput) as raised:
        run_tukey_hsd(build_observations(generate_noisy_values([0.4, 0.5])), **options)
    assert raised.value.field == field
