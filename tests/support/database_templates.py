"""Migrated databases that are built once per test process and then copied."""

import functools
import tempfile
from pathlib import Path

from cilcore.settings import Settings
from cilcore.storage.sql.schema import migrate_database


def apply_migrations(database_url):
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(Path(home), database_url, broker_url="", artifacts_url="", lease_seconds=30)
        migrate_database(settings).engine.dispose()


@functools.cache
def _build_sqlite_template():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "template.db")
        apply_migrations(f"sqlite:///{path}")
        return path.read_bytes()  # Closing the last connection has checkpointed the WAL into this file.


def prepare_database(home, database_url=""):
    """Migrate the database at `database_url`, by default the one in `home`. A missing SQLite file is copied."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    database_url = database_url or f"sqlite:///{home / 'cilcore.db'}"
    sqlite_path = Path(database_url.removeprefix("sqlite:///"))
    if database_url.startswith("sqlite:///") and not sqlite_path.exists():
        sqlite_path.write_bytes(_build_sqlite_template())
    else:
        apply_migrations(database_url)
