"""The fields in which a study's arms differ."""

import pytest

from cilcore.spec.resolution.editable_spec import list_arm_differences


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            {"memory": {"per_class": 2}},
            {"memory": {"total": 500}},
            [{"memory.per_class": 2}, {"memory.total": 500}],
        ),
        (
            {"corrector": "none"},
            {"corrector": {"kind": "nme", "augmented": True}},
            [{"corrector": "none"}, {"corrector": "nme", "corrector.augmented": True}],
        ),
        (
            {"memory": {"per_class": 20}},
            {"memory": {"total": 500}},
            [{"memory.per_class": 20}, {"memory.total": 500}],
        ),
        ({}, {"rebalance": "bic"}, [{}, {"rebalance.kind": "bic"}]),
        ({}, {"noise": "gaussian"}, [{}, {"noise.kind": "gaussian", "noise.redraw": True}]),
    ],
    ids=["memory", "component option", "default memory", "rebalance", "default noise"],
)
def test_a_field_that_only_some_arms_have_differs(resolve_study, first, second, expected):
    study = resolve_study(selector="random", arms=[first, second]).study
    assert [arm.differs for arm in list_arm_differences(study)] == expected
