"""The Celery app. Messages only notify workers; the database holds the queue, so a lost message loses no work."""

import sqlite3
import threading
from contextlib import closing
from urllib.parse import parse_qsl, urlencode, urlsplit

import structlog
from celery import Celery
from filelock import FileLock
from kombu import Queue
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport.sqlalchemy import Transport

from cilcore.errors import InvalidInput
from cilcore.settings import Settings
from cilcore.storage.sql.database import validate_local_disk

log = structlog.get_logger(__name__)
DRAIN_TASK_NAME = "cilcore.drain"
QUEUES = {device: Queue(f"cilcore.{device}", routing_key=f"cilcore.{device}") for device in ("cpu", "cuda")}
SQLITE_URL_PREFIX = "sqla+sqlite:///"
TIMEOUT_SECONDS = 3

# Passed as an option, this would reach `create_engine`, which rejects it.
Transport.polling_interval = 0.1


def make_app(settings: Settings) -> Celery:
    scheme = settings.broker_url.partition("://")[0].partition("+")[0]
    if scheme not in TRANSPORT_ALIASES:
        raise InvalidInput("CIL_BROKER_URL", "should look like redis://:PASSWORD@HOST:6379/0")
    # `health_check_interval` limits a consumer's wait on a silent connection, to which no socket timeout applies.
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "health_check_interval"), TIMEOUT_SECONDS)
    app = Celery("cilcore", broker=_require_tls_verification(settings.broker_url), set_as_current=False)
    app.conf.update(
        broker_transport_options={"max_retries": 0, **(timeouts if scheme.startswith("redis") else {})},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_queues=list(QUEUES.values()),
        task_default_queue=QUEUES["cpu"].name,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
    )
    if settings.broker_url.startswith(SQLITE_URL_PREFIX):
        settings.make_home()
        local_directory = validate_local_disk(settings.broker_url.removeprefix(SQLITE_URL_PREFIX))
        # Processes that start together would race to create the tables.
        with FileLock(local_directory / "broker.lock"), app.connection_for_write() as connection:
            _execute_on_sqlite(settings, "PRAGMA journal_mode = WAL")
            for queue in QUEUES.values():
                queue(connection.default_channel).declare()
    return app


def _require_tls_verification(url: str) -> str:
    """Enable certificate verification, which kombu disables by default, unless the `rediss` URL configures it."""
    if (parts := urlsplit(url)).scheme != "rediss":
        return url
    return parts._replace(query=urlencode({"ssl_cert_reqs": "required", **dict(parse_qsl(parts.query))})).geturl()


def delete_delivered_messages(settings: Settings) -> None:
    """Delete delivered messages from a SQLite broker, whose transport only marks them invisible."""
    if settings.broker_url.startswith(SQLITE_URL_PREFIX):
        _execute_on_sqlite(settings, "DELETE FROM kombu_message WHERE NOT visible")


def _execute_on_sqlite(settings: Settings, statement: str) -> None:
    with closing(
        sqlite3.connect(settings.broker_url.removeprefix(SQLITE_URL_PREFIX), isolation_level=None)
    ) as connection:
        connection.execute(statement)


class JobNotifier:
    """Publishes "work available" messages from a background thread, so that a slow broker blocks no caller."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._pending_counts: dict[str, int] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._run_publish_loop, name="notifier", daemon=True).start()

    def notify_workers(self, device: str, slot_count: int) -> None:
        """Request `slot_count` messages for workers of `device` ("cpu" or "cuda"), and return without waiting."""
        with self._changed:
            self._pending_counts[device] = max(slot_count, self._pending_counts.get(device, 0))
            self._changed.notify()

    def _run_publish_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending_counts)
                device, slot_count = self._pending_counts.popitem()
            try:
                with self._app.connection_for_write() as connection:
                    for _ in range(slot_count):
                        self._app.send_task(
                            DRAIN_TASK_NAME, queue=QUEUES[device].name, connection=connection, ignore_result=True
                        )
            except Exception as error:
                log.warning(
                    "Could not notify workers through the broker; they will be notified again", cause=str(error)
                )
