import pytest

from cilcore.errors import InvalidInput
from cilcore.service import broker
from cilcore.settings import Settings
from cilcore.storage.sql.schema import migrate_database


def test_databases_are_created_in_a_home_with_special_characters(tmp_path, monkeypatch):
    home = tmp_path / "Application Support é #1 100%"
    monkeypatch.setenv("CIL_HOME", str(home))
    settings = Settings.from_environment()
    migrate_database(settings).engine.dispose()
    broker.make_app(settings)
    broker.delete_delivered_messages(settings)
    assert list(tmp_path.iterdir()) == [home]
    assert {"cilcore.db", "broker.db"} <= {file.name for file in home.iterdir()}


@pytest.mark.parametrize("name", ["why?", "a%20b"])
def test_home_that_is_ambiguous_in_a_url_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.setenv("CIL_HOME", str(tmp_path / name))
    with pytest.raises(InvalidInput, match="CIL_HOME"):
        Settings.from_environment()
