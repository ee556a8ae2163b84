import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cilcore.errors import InvalidInput
from cilcore.stats.compare import Observation, compare_observations

labels = st.tuples(st.sampled_from("abcd"), st.sampled_from([1, 2, 3, "reversed"]), st.integers(0, 2))
values = st.none() | st.integers(0, 1000).map(lambda thousandths: thousandths / 1000)
fast_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def build_rows(table):
    return [Observation(arm=arm, class_order=order, seed=seed, value=v) for (arm, order, seed), v in table.items()]


@fast_settings
@given(st.dictionaries(labels, values | st.floats(-1e100, 1e100), min_size=1, max_size=40), st.floats(1e-9, 0.99))
def test_any_table_gives_finite_json_whose_intervals_agree_with_its_verdicts(table, alpha):
    result = compare_observations(build_rows(table), alpha)
    assert json.loads(json.dumps(result.model_dump(), allow_nan=False)) == result.model_dump()
    assert sum(arm.runs for arm in result.paired.ranking) + result.paired.left_out.undefined == len(table)
    for pair in [*result.paired.pairs, *result.tukey.pairs]:
        assert (pair.p_adj is None) == (pair.reason is not None) == (pair.lower is None)
        if pair.p_adj is not None and pair.p_adj != pytest.approx(alpha):
            assert pair.reject == (pair.p_adj < alpha) == (not pair.lower <= 0 <= pair.upper)


@fast_settings
@given(st.dictionaries(labels, values, min_size=12, max_size=40))
def test_neither_the_order_of_rows_nor_the_scale_changes_a_p_value(table):
    def compute_p_values(rows):
        result = compare_observations(rows)
        tests = {"paired": result.paired, "tukey": result.tukey}
        return {(name, *sorted([p.group1, p.group2])): p.p_adj for name, test in tests.items() for p in test.pairs}

    rescaled = build_rows({key: None if value is None else 100 * value + 7 for key, value in table.items()})
    random.Random(0).shuffle(rescaled)
    assert compute_p_values(rescaled) == pytest.approx(compute_p_values(build_rows(table)), abs=1e-8)


@pytest.mark.parametrize(
    ("table", "field", "fragment"),
    [
        ({}, "observations", "empty"),
        ({("a", 1, 0): 0.1, ("a", 2, 0): float("nan")}, "observations.1.value", "nan"),
        ({("a", 1, 0): 1e300}, "value", "1e+100"),
        ({("a", 1, 0): 0.1, ("a", "1", 0): 0.2}, "observations", "class order 1 and seed 0"),
        ({(str(arm), 1, 0): 0.1 for arm in range(201)}, "arms", "200"),
    ],
)
def test_invalid_observations_are_rejected_by_field(table, field, fragment):
    with pytest.raises(InvalidInput) as raised:
        compare_observations(build_rows(table))
    assert raised.value.field == field
    assert fragment in raised.value.cause


def test_misspelled_reference_error_suggests_a_name():
    with pytest.raises(InvalidInput, match="'herding'") as raised:
        compare_observations(build_rows({("herding", 1, 0): 0.1}), reference="hearding")
    assert raised.value.field == "reference"
