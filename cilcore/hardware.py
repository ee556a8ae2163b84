"""Detection of CPU, memory and file system limits, without importing torch."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
NETWORK_FILE_SYSTEMS = re.compile(r"nfs4?|cifs|smb3?|lustre|gpfs|beegfs|ceph|afs|panfs|wekafs|fuse\.(sshfs|glusterfs)")


def count_cpu_cores() -> int:
    """Return the number of usable cores, limited by the CPU affinity and by cgroup quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _iter_cgroups("cpu"):
        quota = _read_tokens(group / "cpu.max") or _read_tokens(group / "cpu.cfs_quota_us") + _read_tokens(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def get_cgroup_free_bytes() -> float:
    """Return the bytes available under the cgroup memory limits, or infinity. The page cache counts as free."""
    free_bytes = math.inf
    for group in _iter_cgroups("memory"):
        limit = _read_tokens(group / "memory.max") or _read_tokens(group / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            tokens = _read_tokens(group / "memory.stat")
            usage = dict(zip(tokens[::2], tokens[1::2], strict=False))
            free_bytes = min(free_bytes, int(limit[0]) - int(usage.get("anon") or usage.get("total_rss", "0")))
    return free_bytes


def has_cpu_bf16_flag() -> bool:
    """Return whether /proc/cpuinfo lists bf16. The API uses this until a worker reports torch's result."""
    return "avx512_bf16" in _read_tokens(PROC / "cpuinfo")


def detect_network_file_system(path: Path) -> str | None:
    """Return the type of the network file system that contains `path`, or None if it is local."""
    types_by_mount_point = {}
    for line in _read_text(PROC / "self/mounts").splitlines():
        _, mount_point, file_system_type, *_ = line.split()
        types_by_mount_point[Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount_point))] = (
            file_system_type
        )
    file_system_type = next(
        (
            types_by_mount_point[directory]
            for directory in (path.resolve(), *path.resolve().parents)
            if directory in types_by_mount_point
        ),
        "",
    )
    return file_system_type if NETWORK_FILE_SYSTEMS.fullmatch(file_system_type) else None


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup (v1 or v2) and its ancestors, each of which may set a limit."""
    for line in _read_text(PROC / "self/cgroup").splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative_path = Path(cgroup_path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (relative_path, *relative_path.parents))


def _read_tokens(file: Path) -> list[str]:
    return _read_text(file).split()


def _read_text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
