"""A second `cil run` in a run directory that already holds a study."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.runner.study import run_study
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.specs import make_tiny_spec


def test_different_spec_requires_replace(tmp_path):
    run_study(make_tiny_spec(), out=tmp_path)
    with pytest.raises(InvalidInput, match=r"1 of its runs.*random.*--replace"):
        run_study(make_tiny_spec(selector="herding"), out=tmp_path)
    assert [arm.name for arm in gather_bundle([tmp_path]).spec.arms] == ["random"]
    assert run_study(make_tiny_spec(selector="herding"), out=tmp_path, replace=True).notes == [
        f"Replaced the study in {tmp_path}."
    ]
    assert [arm.name for arm in gather_bundle([tmp_path]).spec.arms] == ["herding"]


def test_larger_spec_extends_the_study(tmp_path):
    run_study(make_tiny_spec(), out=tmp_path)
    extended = run_study(spec := make_tiny_spec(grid={"corrector": ["none", "nme"]}), out=tmp_path)
    assert (extended.notes, extended.provenance.repeats_added) == (
        [f"Extended the study in {tmp_path} by 1 runs."],
        False,
    )
    assert run_study(spec | {"class_orders": 2}, out=tmp_path).provenance.repeats_added
    assert run_study(spec | {"class_orders": 2}, out=tmp_path).provenance.repeats_added
