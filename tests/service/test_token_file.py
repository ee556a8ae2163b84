"""Generation and storage of the service token."""

import re
import stat

import pytest

from cilcore.errors import InvalidInput
from cilcore.service.tokens import ensure_token
from cilcore.settings import Settings


def test_generated_token_is_private_and_persistent(home):
    settings = Settings.from_environment()
    token = ensure_token(settings)
    assert re.fullmatch("[0-9a-f]{48}", token)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, *home.iterdir())] == [0o700, 0o600]
    settings.token_file.chmod(0o644)
    assert ensure_token(settings) == token
    assert stat.S_IMODE(settings.token_file.stat().st_mode) == 0o600


def test_token_from_the_environment_is_not_written_to_disk(home, monkeypatch):
    monkeypatch.setenv("CIL_TOKEN", "from-environment")
    assert ensure_token(Settings.from_environment()) == "from-environment"
    assert not (home / "token").exists()


@pytest.mark.parametrize("content", [b"\n", b"\xff\xfea\0"], ids=["empty", "not ASCII"])
def test_corrupt_token_file_error_names_the_file(content):
    settings = Settings.from_environment()
    (settings.make_home() / "token").write_bytes(content)
    with pytest.raises(InvalidInput) as error:
        ensure_token(settings)
    assert error.value.field == str(settings.token_file)
