import os
import socket

import pytest

from tests.support.deployments import S3Server


@pytest.fixture
def closed_port():
    """A port that is bound but not listening, so connections to it are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.fixture
def s3(monkeypatch):
    """An `S3Server` with an empty bucket. Request it before `api`, which reads its settings from the environment."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")):
            monkeypatch.delenv(name)
    server = S3Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.make_bucket()
    yield server
    server.stop()
