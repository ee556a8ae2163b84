"""Timeouts for Postgres, so that an unresponsive server or a disconnected client cannot block others indefinitely."""

from functools import cached_property
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import timeout_from_conninfo
from sqlalchemy import Connection

CONNECTION_DEFAULTS = {
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
"""libpq connection parameters. The URL may override them."""

TRANSACTION_DEFAULTS = {
    "jit": "off",
    "statement_timeout": "30000",
    "tcp_keepalives_idle": CONNECTION_DEFAULTS["keepalives_idle"],
    "tcp_keepalives_interval": CONNECTION_DEFAULTS["keepalives_interval"],
    "tcp_keepalives_count": CONNECTION_DEFAULTS["keepalives_count"],
    "tcp_user_timeout": CONNECTION_DEFAULTS["tcp_user_timeout"],
}
"""Server settings. They are set per transaction, because PgBouncer rejects startup options and shares sessions."""

WRITE_DEFAULTS = {"idle_in_transaction_session_timeout": "10000"}
"""A client that is suspended or disconnected in mid-transaction must not block the other writers."""


class TimeoutConnection(psycopg.Connection[Any]):
    """Limits each wait for a response. TCP keepalives do not detect a stalled proxy or a suspended server."""

    statement_timeout_seconds = int(TRANSACTION_DEFAULTS["statement_timeout"]) / 1000
    user_settings: dict[str, str]
    """Server settings from the URL's `options`, `ALTER ROLE` or `ALTER DATABASE`."""

    @cached_property
    def connect_timeout_seconds(self) -> float:
        return timeout_from_conninfo(dict(self.info.get_parameters()))

    def wait[Result](self, gen: PQGen[Result], *args: Any, timeout: float | None = None, **kwargs: Any) -> Result:
        if timeout is None and self.autocommit:  # Only the pool's ping runs outside a transaction.
            timeout = self.connect_timeout_seconds
        elif timeout is None and self.statement_timeout_seconds:
            timeout = self.statement_timeout_seconds + self.connect_timeout_seconds
        try:
            return super().wait(gen, *args, timeout=timeout, **kwargs)  # type: ignore[misc]
        except psycopg.errors._WaitTimeout:
            self.close()  # SQLAlchemy then replaces the pool's connections.
            raise psycopg.OperationalError(f"the server sent no response within {timeout:g} s") from None


def open_connection(_dialect: Any, _record: Any, args: list[Any], parameters: dict[str, Any]) -> TimeoutConnection:
    """Handle SQLAlchemy's `do_connect` event."""
    # Disable prepared statements, whose plans for small tables would be reused once the tables are large.
    options: dict[str, Any] = CONNECTION_DEFAULTS | parameters | {"prepare_threshold": None}
    connection = TimeoutConnection.connect(*args, **options)
    query = "SELECT name, setting FROM pg_settings WHERE source IN ('client', 'user', 'database', 'database user')"
    connection.user_settings = dict(connection.execute(query).fetchall())
    connection.rollback()
    return connection


def configure_transaction(connection: Connection, *, is_write: bool, is_migration: bool = False) -> None:
    """Apply the defaults that the user has not overridden. A read gets one snapshot; a migration has no timeout."""
    driver_connection = connection.connection.driver_connection
    assert isinstance(driver_connection, TimeoutConnection)
    defaults = TRANSACTION_DEFAULTS | (WRITE_DEFAULTS if is_write else {})
    settings = {name: driver_connection.user_settings.get(name, value) for name, value in defaults.items()}
    if is_migration:
        settings |= {"statement_timeout": "0", "idle_in_transaction_session_timeout": "300000"}
    statements = [] if is_write else ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"]
    statements += [f"SET LOCAL {name} = {value}" for name, value in settings.items()]
    driver_connection.statement_timeout_seconds = int(settings["statement_timeout"]) / 1000
    connection.exec_driver_sql("; ".join(statements))
