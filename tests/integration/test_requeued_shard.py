"""A `cil run` process that is killed or terminated resumes on another host, where `flock` fails."""

import errno
import fcntl
import json
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.engine import run_spec
from tests.support.job_stores import get_reference_results
from tests.support.servers import wait_until
from tests.support.specs import extract_results, make_tiny_spec

# Blocks indefinitely before it records task 1, in code that does not check for cancellation.
BLOCKING_RUN_SCRIPT = """
import errno, fcntl, pathlib, socket, sys, threading
def reject_flock(*_):
    raise OSError(errno.ENOSYS, "flock")
fcntl.flock = reject_flock
socket.gethostname = lambda: "first-host"
from cilcore.cli import main
from cilcore.storage.files.job_store import FileJobStore
from cilcore.service import supervisor
supervisor.SHUTDOWN_TIMEOUT_SECONDS = 0.5
record = FileJobStore.record_task
def block_or_record(self, job, result):
    if result.record.facts.task == 1:
        pathlib.Path("blocked").touch()
        threading.Event().wait()
    record(self, job, result)
FileJobStore.record_task = block_or_record
main()
"""


def reject_flock(*_):
    raise OSError(errno.ENOSYS, "flock")


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("signal_number", "lease_seconds", "exit_code"), [(signal.SIGKILL, 1, -9), (signal.SIGTERM, 3600, 143)]
)
def test_a_shard_resumes_on_another_host_without_flock(tmp_path, monkeypatch, signal_number, lease_seconds, exit_code):
    monkeypatch.setenv("CIL_LEASE_SECONDS", str(lease_seconds))
    (tmp_path / "spec.json").write_text(json.dumps(make_tiny_spec()))
    process = subprocess.Popen(
        [sys.executable, "-c", BLOCKING_RUN_SCRIPT, "run", "spec.json", "--out", "out"], cwd=tmp_path
    )
    try:
        wait_until((tmp_path / "blocked").exists)
        process.send_signal(signal_number)
        assert process.wait(20) == exit_code
    finally:
        process.kill()
    monkeypatch.setattr(fcntl, "flock", reject_flock)
    monkeypatch.setattr(socket, "gethostname", lambda: "second-host")
    assert extract_results(run_spec(make_tiny_spec(), out=tmp_path / "out")) == get_reference_results(make_tiny_spec())
