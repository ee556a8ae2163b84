"""Global fixtures. Service libraries are imported inside the fixtures, so that engine tests run without them."""

import os
import signal

import pytest

from tests.support.servers import Postgres, Redis

pytest_plugins = [f"tests.support.{name}_fixtures" for name in ("model", "network", "plugin", "service", "spec")]
SLOW_FIXTURES = {"embedded", "cluster", "deployment", "postgres", "redis", "browser", "s3"}


def pytest_configure():
    # A shell's background jobs inherit SIGINT as ignored, and so would the children that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if SLOW_FIXTURES & {*item.fixturenames} or parameters.get("service") == "postgres":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Give each test an empty CIL_HOME, and remove the caller's other CIL_ variables."""
    for name in list(os.environ):
        if name.startswith("CIL_") and not name.startswith("CIL_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.close()


@pytest.fixture
def redis():
    server = Redis()
    yield server
    server.stop()


def _run_in_process_service(monkeypatch, database_url=""):
    from tests.support.services import TOKEN, InProcessService

    monkeypatch.setenv("CIL_TOKEN", TOKEN)
    monkeypatch.setenv("CIL_BROKER_URL", "memory://")
    monkeypatch.setenv("CIL_DATABASE_URL", database_url)
    service = InProcessService()
    yield service
    service.database.engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def service(request, home, monkeypatch):
    """An `InProcessService`, parametrized over SQLite and Postgres."""
    url = request.getfixturevalue("postgres").create_migrated_database() if request.param == "postgres" else ""
    yield from _run_in_process_service(monkeypatch, url)


@pytest.fixture
def api(home, monkeypatch):
    """An `InProcessService` on SQLite, for tests that do not depend on the database backend."""
    yield from _run_in_process_service(monkeypatch)


def _run_service_processes(tmp_path, **environment):
    from tests.support.services import ServiceProcesses

    processes = ServiceProcesses(tmp_path, CIL_LEASE_SECONDS="3", **environment)
    yield processes
    processes.close()


@pytest.fixture
def embedded(tmp_path):
    """`ServiceProcesses` with the default SQLite database and broker. No process is started yet."""
    yield from _run_service_processes(tmp_path)


@pytest.fixture
def cluster(tmp_path, postgres, redis):
    """`ServiceProcesses` on an empty Postgres database and Redis. No process is started yet."""
    yield from _run_service_processes(tmp_path, CIL_DATABASE_URL=postgres.create_database(), CIL_BROKER_URL=redis.url)


@pytest.fixture(params=["embedded", "cluster"])
def deployment(request):
    return request.getfixturevalue(request.param)
