import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from cilcore.errors import CilError
from cilcore.settings import Settings
from cilcore.storage.sql.schema import migrate_database, open_database
from cilcore.storage.sql.tables import metadata


def test_migrations_equal_the_models(service):
    with service.database.read() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, metadata) == []


@pytest.mark.parametrize("open_function", [migrate_database, open_database])
def test_a_database_from_a_newer_version_is_rejected(service, open_function):
    with service.database.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(CilError, match="from a newer version of cilcore"):
        open_function(service.settings)


def test_postgres_database_is_not_migrated_implicitly(postgres, monkeypatch):
    monkeypatch.setenv("CIL_DATABASE_URL", postgres.create_database())
    with pytest.raises(CilError, match="run `cil migrate`"):
        open_database(Settings.from_environment())
