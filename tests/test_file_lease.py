"""`FileLease`: exclusion, expiry, takeover and fencing."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cilcore.file_lease import FileLease, LeaseLost
from cilcore.settings import Settings
from tests.support.servers import wait_until


@pytest.fixture
def lease_path(tmp_path, monkeypatch):
    monkeypatch.setenv("CIL_LEASE_SECONDS", "1")
    return tmp_path / "test.lease"


def acquire_expiring_lease(lease_path, monkeypatch):
    """Acquire a lease that sends no heartbeats and expires after 50 ms, below the minimum of CIL_LEASE_SECONDS."""
    monkeypatch.setattr(os, "utime", lambda *_: None)
    settings = replace(Settings.from_environment(), lease_seconds=0.05)
    with monkeypatch.context() as patch:
        patch.setattr(Settings, "from_environment", lambda: settings)
        return FileLease(lease_path).acquire()


def test_only_one_contender_holds_the_lease_at_a_time(lease_path, monkeypatch):
    monkeypatch.setenv("CIL_LEASE_SECONDS", "60")
    monkeypatch.setattr("cilcore.file_lease.POLL_SECONDS", 0)
    counter_file = lease_path.with_name("counter")
    counter_file.write_text("0")

    def increment_counter(_):
        with FileLease(lease_path):
            counter_file.write_text(str(int(counter_file.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(100)))
    assert counter_file.read_text() == "100"
    assert list(lease_path.parent.iterdir()) == [counter_file]


@pytest.mark.slow
def test_a_holder_whose_clock_is_a_day_behind_keeps_the_lease(lease_path, monkeypatch):
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path: utime(path, (time.time() - 86_400,) * 2))
    with FileLease(lease_path) as holder:
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            assert not FileLease(lease_path).try_acquire()
            time.sleep(0.05)
        assert holder.is_held()


def test_an_expired_holder_can_neither_write_nor_remove_nor_release(lease_path, monkeypatch):
    utime = os.utime
    result_file = lease_path.with_name("result")
    expired_lease = acquire_expiring_lease(lease_path, monkeypatch)
    utime(next(lease_path.iterdir()), (time.time() + 86_400,) * 2)  # Its clock was a day ahead.
    monkeypatch.setenv("CIL_LEASE_SECONDS", "3600")  # The holder's duration applies, not the contender's.
    successor = FileLease(lease_path)
    wait_until(successor.try_acquire, 10)
    successor.write_file(result_file, b"successor")
    with pytest.raises(LeaseLost):
        expired_lease.write_file(result_file, b"expired")
    with pytest.raises(LeaseLost):
        expired_lease.remove_file(result_file)
    expired_lease.release()
    assert (result_file.read_bytes(), successor.is_held()) == (b"successor", True)


def test_a_takeover_in_the_middle_of_a_write_rejects_the_write(lease_path, monkeypatch):
    successor = FileLease(lease_path)
    with acquire_expiring_lease(lease_path, monkeypatch) as lease, pytest.raises(LeaseLost):
        monkeypatch.setattr(os, "fsync", lambda _: successor.acquire())
        lease.write_file(lease_path.with_name("result"), b"expired")
    assert not lease_path.with_name("result").exists()


@pytest.mark.slow
def test_a_dead_holder_is_evicted_at_once_only_on_its_own_host(lease_path, monkeypatch):
    monkeypatch.setenv("CIL_LEASE_SECONDS", "3600")
    code = "import os, pathlib, sys; from cilcore.file_lease import FileLease; "
    code += "lease = FileLease(pathlib.Path(sys.argv[1])).acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, lease_path], check=True)
    with monkeypatch.context() as other_host:
        other_host.setattr(socket, "gethostname", lambda: "other-host")
        assert not FileLease(lease_path).try_acquire()
    assert FileLease(lease_path).try_acquire()


def test_on_wait_can_cancel_the_wait(lease_path):
    with FileLease(lease_path), pytest.raises(SystemExit):
        FileLease(lease_path).acquire(on_wait=sys.exit)
