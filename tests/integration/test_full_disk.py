"""Freeing space when the disk of CIL_HOME is full."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import services
from tests.support.specs import make_tiny_spec


@pytest.fixture
def small_disk(embedded, monkeypatch):
    """Run `cil up` with its home on a 24 MB tmpfs in a mount namespace, and return the path of that home."""
    (home := Path(embedded.environment["CIL_HOME"])).mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=24m,mode=700 tmpfs "$0" && exec "$@"', str(home)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("no file system can be mounted here")
    with monkeypatch.context() as patch:
        patch.setattr(services, "CIL_COMMAND", [*mount, *services.CIL_COMMAND])
        return Path(f"/proc/{embedded.start_server('up', '--lanes=1').pid}/root{home}")


def fill_disk(home):
    with suppress(OSError), (home / "filler").open("ab", buffering=0) as filler:
        while filler.write(os.urandom(4096)):
            pass


def test_prune_and_delete_succeed_on_a_full_disk(embedded, small_disk):
    pruned, deleted = (embedded.wait(embedded.submit(make_tiny_spec(seeds=[seed])))["id"] for seed in (0, 1))
    queued = embedded.submit(make_tiny_spec(compute={"device": "cuda"}, seeds=20, keep="none"))

    def fill_disk_and_wal():
        """Fill the disk, and then SQLite's write-ahead log, which accepts writes while it has free pages."""
        fill_disk(small_disk)
        actions = (f"/v1/experiments/{queued}/{action}" for _ in range(500) for action in ("cancel", "retry"))
        rejected = next(response for response in map(embedded.http.post, actions) if not response.is_success)
        assert (rejected.status_code, "disk is full" in rejected.json()["detail"]) == (507, True)
        fill_disk(small_disk)

    fill_disk_and_wal()
    assert embedded.post(f"/experiments/{pruned}/prune")["files"] == 4
    fill_disk_and_wal()
    embedded.request_json("DELETE", f"/experiments/{deleted}", expect=[204])
    assert embedded.get("/disk")["checkpoint_bytes"] == 0
    (small_disk / "filler").unlink()
    assert embedded.wait(embedded.submit(make_tiny_spec(seeds=[2])))["status"] == "succeeded"
