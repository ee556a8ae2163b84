"""Check a database's schema version, and migrate it."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, exc, text

from cilcore.errors import CilError
from cilcore.settings import Settings
from cilcore.storage.sql import postgres
from cilcore.storage.sql.database import Database


def build_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "cilcore_migrations:.")
    return config


def migrate_database(settings: Settings) -> Database:
    """Upgrade the database to the current schema and return it. Raise `CilError` if it is unreachable or newer."""
    with _open_connection(settings) as (database, connection):
        if not database.is_sqlite:
            if _is_current(connection):
                return database
            postgres.configure_transaction(connection, is_write=True, is_migration=True)
        # Two processes may start at once.
        connection.execute(text("BEGIN IMMEDIATE" if database.is_sqlite else "SELECT pg_advisory_xact_lock(211)"))
        if not _is_current(connection):
            command.upgrade(build_alembic_config(connection), "head")
    return database


def open_database(settings: Settings) -> Database:
    """Connect to the database. SQLite is migrated automatically; Postgres only by `cil migrate`.

    Args:
        settings: Supplies `database_url`.

    Returns:
        A database with the current schema.

    Raises:
        CilError: The database is unreachable, has a newer schema, or is Postgres with an older one.
    """
    with _open_connection(settings) as (database, connection):
        if _is_current(connection):
            return database
    if database.is_sqlite:
        return migrate_database(settings)
    raise CilError("the database is empty or from an older version; run `cil migrate`")


@contextmanager
def _open_connection(settings: Settings) -> Iterator[tuple[Database, Connection]]:
    settings.make_home()
    database = Database(settings.database_url)
    try:
        with database.engine.begin() as connection:
            yield database, connection
    except exc.DatabaseError as error:
        message = "its disk is full" if database.is_disk_full_error(error) else str(error.orig).splitlines()[0]
        raise CilError(f"cannot use the database: {message}") from None


def _is_current(connection: Connection) -> bool:
    scripts = ScriptDirectory.from_config(build_alembic_config(connection))
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision is not None and revision not in {script.revision for script in scripts.walk_revisions()}:
        raise CilError(f"the database is from a newer version of cilcore (schema {revision}); upgrade cilcore")
    return revision == scripts.get_current_head()
