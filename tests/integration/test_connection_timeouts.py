"""Connections to Postgres, Redis and S3 that go silent without being closed."""

import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import text

from cilcore.artifacts import ArtifactStore, StorageError
from cilcore.settings import Settings
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS, Database
from cilcore.storage.sql.schema import migrate_database
from tests.support.proxy import StallingProxy
from tests.support.servers import wait_until
from tests.support.specs import make_tiny_spec

SHORT_TIMEOUTS = "?connect_timeout=2&options=-c%20statement_timeout%3D300"


@pytest.fixture
def database_url(postgres, monkeypatch):
    url = postgres.create_migrated_database()
    monkeypatch.setenv("CIL_DATABASE_URL", url)
    return url


@pytest.fixture
def postgres_proxy(postgres):
    with closing(StallingProxy(postgres.port)) as proxy:
        yield proxy


def get_setting(connection, name):
    return connection.scalar(text("SELECT current_setting(:name)"), {"name": name})


@pytest.mark.timeout(30)
def test_a_silent_connection_times_out_and_its_lock_is_released(database_url, postgres_proxy):
    idle_timeout = "%20-c%20idle_in_transaction_session_timeout%3D1000"
    database = Database(postgres_proxy.rewrite_url(database_url) + SHORT_TIMEOUTS + idle_timeout)
    with pytest.raises(UNAVAILABLE_ERRORS), database.write() as connection:
        postgres_proxy.stall_connections()
        connection.execute(text("SELECT 1"))
    with database.write() as connection:
        assert connection.scalar(text("SELECT 1")) == 1


@pytest.mark.timeout(20)
def test_a_silent_pooled_connection_is_replaced_within_the_connect_timeout(database_url, postgres_proxy):
    database = Database(postgres_proxy.rewrite_url(database_url) + "?connect_timeout=2")
    with database.read():
        pass
    postgres_proxy.stall_connections()
    with database.read() as connection:
        assert connection.scalar(text("SELECT 1")) == 1


def test_timeouts_have_defaults_that_do_not_outlast_the_transaction(database_url):
    database = Database(database_url)
    for open_transaction in (database.read, database.write):
        with open_transaction() as connection:
            assert get_setting(connection, "statement_timeout") == "30s"
            assert get_setting(connection, "tcp_keepalives_idle") == "5"
            parameters = connection.connection.driver_connection.info.get_parameters()
            assert (parameters["keepalives_idle"], parameters["tcp_user_timeout"]) == ("5", "15000")
            assert "options" not in parameters  # PgBouncer rejects it.
    with database.engine.connect() as connection:
        assert get_setting(connection, "statement_timeout") == "0"


def test_url_parameters_override_the_defaults(database_url):
    database = Database(f"{database_url}?connect_timeout=9&keepalives_idle=70&options=-c%20statement_timeout%3D0")
    with database.write() as connection:
        parameters = connection.connection.driver_connection.info.get_parameters()
        assert (parameters["connect_timeout"], parameters["keepalives_idle"]) == ("9", "70")
        assert get_setting(connection, "statement_timeout") == "0"


def test_a_migration_may_take_longer_than_the_statement_timeout(postgres, monkeypatch):
    url = postgres.create_database()
    monkeypatch.setenv("CIL_DATABASE_URL", url + SHORT_TIMEOUTS)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as other_migration:
        other_migration.execute("SELECT pg_advisory_xact_lock(211)")
        migration = pool.submit(migrate_database, Settings.from_environment())
        time.sleep(1)
        other_migration.commit()
        migration.result().engine.dispose()


def test_the_service_survives_silent_connections_and_stops_on_signals(cluster, postgres_proxy, redis):
    with closing(StallingProxy(redis.port)) as redis_proxy:
        cluster.migrate_database()
        cluster.environment["CIL_BROKER_URL"] = redis_proxy.rewrite_url(redis.url)
        cluster.environment["CIL_DATABASE_URL"] = postgres_proxy.rewrite_url(cluster.environment["CIL_DATABASE_URL"])
        worker = cluster.start("worker", "--device=cpu", "--lanes=1")
        api = cluster.start_server("api")
        assert cluster.wait(cluster.submit(make_tiny_spec()))["status"] == "succeeded"

        redis_proxy.stall_connections()
        assert cluster.wait(cluster.submit(make_tiny_spec(seeds=[7])), 40)["status"] == "succeeded"

        postgres_proxy.stall_connections(including_new=True)
        cluster.request_json("GET", "/experiments", expect=[503])
        worker.send_signal(signal.SIGTERM)
        api.send_signal(signal.SIGINT)
        wait_until(lambda: None not in (worker.poll(), api.poll()), 10, "both processes to exit")


def test_a_worker_that_waits_for_the_sqlite_lock_stops_on_sigterm(embedded):
    embedded.start_server("api")
    worker = embedded.start("worker", "--device=cpu", "--lanes=1")
    wait_until(lambda: "Ready" in embedded.log_file.read_text())
    with closing(sqlite3.connect(embedded.directory / "home" / "cilcore.db", timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        worker.send_signal(signal.SIGTERM)
        wait_until(lambda: worker.poll() is not None, 10, "the worker to exit")


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_silent_object_store_times_out(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", s3fs.S3FileSystem.read_timeout / 100)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    with closing(StallingProxy(server_port=None)) as proxy:
        proxy.stall_connections(including_new=True)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        with pytest.raises(StorageError):
            ArtifactStore("s3://bucket/prefix", retry_timeout=0).read("file")
