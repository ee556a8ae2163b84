"""Postgres and Redis servers that the tests run on loopback, and polling helpers."""

import functools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=90, description=None):
    """Return the first truthy result of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description or condition}"
        time.sleep(0.05)
    return value


def require_executable(name, *glob_patterns):
    """Return the path of executable `name`. If it is missing, skip the test, or fail it if CIL_TEST_REQUIRE_ALL is
    set.
    """
    executable = shutil.which(name) or next(
        (str(path) for pattern in glob_patterns for path in Path("/").glob(pattern)), None
    )
    if executable is None:
        (pytest.fail if os.environ.get("CIL_TEST_REQUIRE_ALL") else pytest.skip)(f"{name} is not installed")
    return executable


class Postgres:
    def __init__(self):
        self._pg_ctl = require_executable("pg_ctl", "usr/lib/postgresql/*/bin/pg_ctl")
        self.directory = Path(tempfile.mkdtemp(prefix="cil-postgres-"))
        self.port = find_free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_pg_ctl("init", "-o", "--auth=trust --username=cil --encoding=UTF8 --no-sync")
        self.start()

    def _run_pg_ctl(self, *arguments):
        command = [self._pg_ctl, "-D", self.directory / "data", "-s", *arguments]
        subprocess.run(command, user=self._user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.directory} -c fsync=off -c full_page_writes=off"
        self._run_pg_ctl("start", "-l", self.directory / "log", "-o", options)

    def stop(self):
        self._run_pg_ctl("stop", "-m", "immediate")

    def close(self):
        self.stop()
        shutil.rmtree(self.directory)

    def create_database(self, template="template1"):
        """Return the URL of a new copy of the database `template`, which by default is empty."""
        import psycopg

        name = f"test_{secrets.token_hex(4)}"
        server = f"postgresql://cil:not-for-logs@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return f"{server}/{name}"

    def create_migrated_database(self):
        return self.create_database(self._migrated_template)

    @functools.cached_property
    def _migrated_template(self):
        from tests.support.database_templates import apply_migrations

        url = self.create_database()
        apply_migrations(url)
        return url.rpartition("/")[2]


class Redis:
    def __init__(self):
        self._executable = require_executable("redis-server")
        self.port = find_free_port()
        self.url = f"redis://:not-for-logs@127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", "not-for-logs"]
        self.process = subprocess.Popen(
            [self._executable, *options], stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir()
        )
        wait_until(self._is_ready)

    def _is_ready(self):
        import redis

        try:
            return redis.from_url(self.url).ping()
        except redis.ConnectionError:
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()
