"""A service on a real port, and a runner for `cil` in the test's process."""

import json
import socket
import sys
import threading
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import uvicorn
from structlog.testing import capture_logs
from typer.main import get_command

from cilcore.cli import main
from tests.support.servers import wait_until
from tests.support.services import TOKEN, InProcessService
from tests.support.specs import make_tiny_spec

SPECIAL_ARM_NAMES = ["=1+1", "a_b&c", "[bold]<img src=x>[/]"]
STUDY = make_tiny_spec(
    name='[red]"odd"/..\\\u202e$name',
    arms=[
        {"name": SPECIAL_ARM_NAMES[0], "selector": "none"},
        {"name": SPECIAL_ARM_NAMES[1]},
        {"name": SPECIAL_ARM_NAMES[2], "corrector": "il2m"},
    ],
    class_orders=3,
)
DIVERGING_ARM = {"name": "diverges", "training": {"incremental": {"lr": 1e30, "epochs": 2}}}


def create_service(home):
    """Return an `InProcessService` on `home`, leaving the environment unchanged."""
    with pytest.MonkeyPatch.context() as patch:
        environment = {"CIL_HOME": str(home), "CIL_TOKEN": TOKEN, "CIL_BROKER_URL": "memory://"}
        for name, value in (environment | {"CIL_DATABASE_URL": "", "CIL_ARTIFACTS_URL": ""}).items():
            patch.setenv(name, value)
        return InProcessService()


@contextmanager
def serve_in_thread(home):
    """Serve the API from `home`. Nothing trains until `drain_queue()` is called."""
    service = create_service(home)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(service.app, log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    service.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with capture_logs():  # Keeps the in-process service's log out of a command's output.
            yield service
    finally:
        server.should_exit = True
        thread.join()
        service.database.engine.dispose()


def write_dataset(path, seed=0):
    """Write ten classes of 8x8 images, each a fixed pattern plus noise."""
    rng = np.random.default_rng(seed)
    patterns = rng.integers(0, 200, (10, 8, 8))
    arrays = {}
    for split, images_per_class in (("train", 12), ("test", 4)):
        labels = np.repeat(np.arange(10), images_per_class)
        images = patterns[labels] + rng.integers(0, 50, (len(labels), 8, 8))
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez(path, **arrays)
    return path


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


get_cached_command = cache(get_command)
"""Typer would otherwise rebuild all commands in every call."""


class CilRunner:
    """Calls `cilcore.cli.main`, which converts an exception to a one-line error message and an exit code."""

    def __init__(self, monkeypatch, capsys, url):
        self._monkeypatch = monkeypatch
        self._capsys = capsys
        monkeypatch.setattr("typer.main.get_command", get_cached_command)
        for name, value in {"CIL_URL": url, "CIL_TOKEN": TOKEN, "COLUMNS": "200"}.items():
            monkeypatch.setenv(name, value)

    def run(self, *arguments):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["cil", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return CommandResult(exit.value.code or 0, *self._capsys.readouterr())

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.code == 0, result.err
        return result.out

    def run_json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def run_failing(self, *arguments):
        """Return the error message of a command that must fail and print nothing else."""
        result = self.run(*arguments)
        assert (result.code != 0, result.out, result.err.count("\n")) == (True, "", 1), result
        assert result.err.startswith("error: ")
        return result.err.removeprefix("error: ").strip()
