"""Detection of cgroup limits and network file systems."""

import pytest

from cilcore import hardware
from cilcore.errors import InvalidInput
from cilcore.settings import Settings
from cilcore.storage.sql.schema import migrate_database
from tests.support.engine import run_spec
from tests.support.specs import make_tiny_spec

GIB = 2**30


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    """A function that writes fake /proc and cgroup files from `{relative path: text}`."""

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(hardware, "PROC", tmp_path / "proc")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path / "cgroup")
    return write_files


CGROUP_V2_FILES = {
    "proc/self/cgroup": "0::/job/step\n",
    "cgroup/job/cpu.max": "450000 100000\n",
    "cgroup/job/step/cpu.max": "max 100000\n",
    "cgroup/job/memory.max": f"{8 * GIB}\n",
    "cgroup/job/memory.stat": f"anon {3 * GIB}\nfile {4 * GIB}\n",
    "cgroup/job/step/memory.max": "max\n",
}
CGROUP_V1_FILES = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
    "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "cgroup/memory/memory.stat": f"rss 1\ntotal_rss {3 * GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [(CGROUP_V2_FILES, (4, 5 * GIB)), (CGROUP_V1_FILES, (4, 5 * GIB)), ({}, (128, 1e999))]
)
def test_cgroup_limits_bound_cores_and_memory(write_system_files, monkeypatch, files, expected):
    write_system_files(files)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128), raising=False)
    assert (hardware.count_cpu_cores(), hardware.get_cgroup_free_bytes()) == expected


def test_sqlite_is_rejected_on_a_network_file_system(write_system_files, tmp_path, monkeypatch):
    nas = f"{tmp_path}/my\\040home"
    write_system_files(
        {"proc/self/mounts": f"/dev/a / ext4 rw 0 0\nnas:/h {nas} nfs4 rw 0 0\n/dev/b {nas}/ssd xfs rw 0 0\n"}
    )
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "my home" / ".cilcore"))
    with pytest.raises(InvalidInput, match="nfs4") as error:
        migrate_database(Settings.from_environment())
    assert error.value.field == "CIL_HOME"
    assert run_spec(make_tiny_spec())[0]["status"] == "succeeded"  # `cil run` uses no database.
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "my home" / "ssd"))
    migrate_database(Settings.from_environment()).engine.dispose()
