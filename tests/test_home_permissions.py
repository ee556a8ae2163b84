"""Permissions of CIL_HOME."""

import stat

import pytest

from cilcore.errors import InvalidInput
from cilcore.settings import Settings
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec


@pytest.mark.parametrize("existed", [False, True])
def test_home_directory_is_private(home, tmp_path, existed):
    if existed:
        home.mkdir(mode=0o755)
    run_spec(
        make_tiny_spec(dataset="custom"), data={"custom": write_synthetic_dataset(tmp_path / "custom.npz", range(10))}
    )
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


def test_world_writable_home_is_rejected_and_keeps_its_mode(home):
    home.mkdir()
    home.chmod(0o1777)
    with pytest.raises(InvalidInput) as error:
        Settings.from_environment().make_home()
    assert error.value.field == "CIL_HOME"
    assert stat.S_IMODE(home.stat().st_mode) == 0o1777
