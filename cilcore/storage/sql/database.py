"""Connections and transactions for Postgres and SQLite, and the SQL that differs between them."""

import itertools
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import pydantic_core
from sqlalchemy import (
    ARRAY,
    JSON,
    Connection,
    Double,
    Table,
    create_engine,
    event,
    exc,
    func,
    literal,
    make_url,
    select,
    text,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from cilcore.artifacts import get_free_bytes
from cilcore.errors import InvalidInput
from cilcore.hardware import detect_network_file_system
from cilcore.storage.sql import postgres
from cilcore.storage.sql.tables import experiment_stages, parents, runs, stages, write_lock

UNAVAILABLE_ERRORS = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
"""Transient errors: the same request may succeed later."""

MAX_CONNECTIONS = 20
WRITE_LOCK_TIMEOUT_SECONDS = 60
POSTGRES_DISK_FULL = "53100"
MIN_RUNS_TO_ANALYZE = 500


class JsonText(str):
    """Already serialized JSON. It uses less memory than objects, and costs no serialization inside a transaction."""


def _serialize_json(value: Any) -> str:
    return str(value) if isinstance(value, JsonText) else pydantic_core.to_json(value).decode()


class CurrentTime(FunctionElement[float]):
    """Seconds since the epoch by the database's clock, the only clock that all machines share."""

    type = Double()
    inherit_cache = True


@compiles(CurrentTime, "postgresql")
def _compile_postgres_time(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(CurrentTime, "sqlite")
def _compile_sqlite_time(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


class Database:
    """A connection pool whose write transactions are serialized.

    Args:
        url: A Postgres or SQLite URL.

    Raises:
        InvalidInput: `url` names another database, or a SQLite file on a network file system.
    """

    def __init__(self, url: str) -> None:
        try:
            parsed_url = make_url(url.replace("postgres://", "postgresql://", 1))
        except exc.ArgumentError, ValueError:
            parsed_url = make_url("unknown://")
        self.is_sqlite = parsed_url.get_backend_name() == "sqlite"
        if not self.is_sqlite and parsed_url.get_backend_name() != "postgresql":
            raise InvalidInput("CIL_DATABASE_URL", "should look like postgresql://USER:PASSWORD@HOST/DATABASE")
        self._directory = validate_local_disk(parsed_url.database or "") if self.is_sqlite else None
        self.engine = create_engine(
            parsed_url if self.is_sqlite else parsed_url.set(drivername="postgresql+psycopg"),
            connect_args={"timeout": WRITE_LOCK_TIMEOUT_SECONDS} if self.is_sqlite else {},
            pool_pre_ping=not self.is_sqlite,
            max_overflow=MAX_CONNECTIONS - 5,
            hide_parameters=True,
            json_serializer=_serialize_json,
            json_deserializer=pydantic_core.from_json,
        )
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
        else:
            event.listen(self.engine, "do_connect", postgres.open_connection)
        self._write_lock = threading.Lock()  # Threads block here instead of polling the database's lock.

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a read transaction on one consistent snapshot."""
        with self.engine.connect() as connection:
            if self.is_sqlite:
                connection.execute(text("BEGIN"))
            else:
                postgres.configure_transaction(connection, is_write=False)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a write transaction that holds the global write lock. It commits unless the block raises."""
        with self._lock_writer(), self.engine.begin() as connection:
            if not self.is_sqlite:
                postgres.configure_transaction(connection, is_write=True)
            else:
                # On a full disk, changes must stay in memory until the commit, so that files can be removed first.
                connection.execute(text(f"PRAGMA cache_spill = {'OFF' if self.is_low_on_disk() else 'ON'}"))
            connection.execute(update(write_lock).values(turn=write_lock.c.turn + 1))
            yield connection

    @contextmanager
    def _lock_writer(self) -> Iterator[None]:
        if not self._write_lock.acquire(timeout=WRITE_LOCK_TIMEOUT_SECONDS):
            raise exc.TimeoutError(f"another thread held the write lock for {WRITE_LOCK_TIMEOUT_SECONDS} s")
        try:
            yield
        finally:
            self._write_lock.release()

    def is_low_on_disk(self) -> bool:
        """Return whether the SQLite file's disk is full or nearly full. Always false for Postgres."""
        return self._directory is not None and get_free_bytes(self._directory) == 0

    def describe_error(self, error: BaseException) -> str:
        """Return a message for users about one of the `UNAVAILABLE_ERRORS`."""
        return "the database's disk is full" if self.is_disk_full_error(error) else "the database is not answering"

    def is_disk_full_error(self, error: BaseException) -> bool:
        """Return whether a full disk caused `error`. SQLite reports some such errors as generic I/O errors."""
        driver_error = getattr(error, "orig", error)
        if getattr(driver_error, "sqlite_errorname", "").startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN")):
            return self.is_low_on_disk()
        return getattr(driver_error, "sqlite_errorname", getattr(driver_error, "sqlstate", "")) in (
            "SQLITE_FULL",
            POSTGRES_DISK_FULL,
        )


def validate_local_disk(sqlite_file: str) -> Path:
    """Return the directory of `sqlite_file`. Raise `InvalidInput` on a network file system, where locks are unsafe."""
    if kind := detect_network_file_system(directory := Path(sqlite_file).parent):
        hint = "choose a directory on a local disk, or set CIL_DATABASE_URL and CIL_BROKER_URL to Postgres and Redis"
        raise InvalidInput("CIL_HOME", f"{directory} is on a network file system ({kind}), unsafe for SQLite; {hint}")
    return directory


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    # Applies only to a new file. Reading uncached results takes half as many disk reads as with the default of 4096.
    connection.execute("PRAGMA page_size = 8192")
    # Some builds default to `secure_delete = ON`, which makes deleting as slow as inserting.
    for setting in ("journal_mode = WAL", "foreign_keys = ON", "cache_size = -32000", "secure_delete = FAST"):
        connection.execute(f"PRAGMA {setting}")


def insert_missing(connection: Connection, table: Table, rows: Iterable[dict[str, Any]]) -> None:
    """Insert the `rows` whose primary key is not in `table`."""
    for batch in iter_batches(rows):
        if connection.dialect.name == "sqlite":
            _insert_missing_in_sqlite(connection, table, batch)
            continue
        # Send one array per column: in Postgres, one statement per row is several times slower.
        arrays = {
            name: literal([row[name] for row in batch], ARRAY(table.c[name].type, dimensions=1)) for name in batch[0]
        }
        values = select(*map(func.unnest, arrays.values()))
        connection.execute(postgresql.insert(table).from_select(list(arrays), values).on_conflict_do_nothing())


def _insert_missing_in_sqlite(connection: Connection, table: Table, rows: Sequence[dict[str, Any]]) -> None:
    """Convert the values by column, since SQLAlchemy's conversion by row takes longer than the insert."""
    statement = sqlite.insert(table).on_conflict_do_nothing()
    compiled = statement.compile(dialect=connection.dialect, column_keys=list(rows[0]))
    columns = []
    for name in compiled.positiontup or ():
        values = map(itemgetter(name), rows)
        columns.append(map(_serialize_json, values) if isinstance(table.c[name].type, JSON) else values)
    connection.exec_driver_sql(str(compiled), list(zip(*columns, strict=True)))


def update_planner_statistics(connection: Connection, changed_run_count: int) -> None:
    """Analyze the queue's tables on Postgres after a large write. Autovacuum cannot see the uncommitted rows.

    With outdated statistics, Postgres estimates one row for a new experiment, and chooses joins of quadratic cost.
    """
    if connection.dialect.name == "postgresql" and changed_run_count >= MIN_RUNS_TO_ANALYZE:
        table_names = ", ".join(table.name for table in (runs, stages, parents, experiment_stages))
        connection.execute(text(f"ANALYZE {table_names}"))


def iter_batches[Item](items: Iterable[Item], size: int = 5_000) -> Iterator[Sequence[Item]]:
    """Split `items` into lists of at most `size`, since both databases limit the parameters of a statement."""
    return map(list, itertools.batched(items, size))  # noqa: B911 (Python 3.12 has no `strict`)
