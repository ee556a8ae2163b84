"""An expiring lock for hosts that share a file system. It needs only atomic `rename` and `rmdir`, not `flock`.

A lease is a directory with one subdirectory, which names its holder. The heartbeat updates that subdirectory's mtime. A
contender removes the subdirectory when the holder's process is dead, or when the mtime has not changed for the lease's
duration on the contender's own monotonic clock, so clock skew has no effect.

filelock's `SoftFileLease` does not fit: its takeover needs `RENAME_EXCHANGE`, which NFS lacks, and it has no fencing.
"""

import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from cilcore.artifacts import write_atomically
from cilcore.errors import CilError
from cilcore.settings import Settings

POLL_SECONDS = 0.1
HEARTBEATS_PER_LEASE = 6
HOLDER_NAME = re.compile(r"(?P<host_id>\w+)-(?P<pid>\d+)-(?P<duration_ms>\d+)-\w+")

_observations: dict[Path, tuple[tuple[str, int], float]] = {}
"""For each contended lease: its holder's name and mtime, and the monotonic time at which they were first seen."""
_held_leases: weakref.WeakSet[FileLease] = weakref.WeakSet()


class LeaseLost(CilError):
    """Another process has taken over the lease, so the write or removal was not made."""


class FileLease:
    """A lease on the directory `path`. Any thread may release it; garbage collection and exit also do."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holder_directory: Path | None = None
        self._finalizer: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, on_wait: Callable[[], object] = lambda: None) -> Self:
        """Block until the lease is held. `on_wait` is called between attempts, and may raise to cancel."""
        while not self.try_acquire():
            on_wait()
            time.sleep(POLL_SECONDS)
        return self

    def try_acquire(self) -> bool:
        """Acquire the lease without blocking, or return False. Expiry is measured across calls, on any instance."""
        if self.is_held():
            return True
        if self.has_holder():
            return False
        self.release()
        duration_seconds = Settings.from_environment().lease_seconds
        holder_name = f"{_get_host_id()}-{os.getpid()}-{round(duration_seconds * 1000)}-{secrets.token_hex(8)}"
        staging_directory = self.path.with_name(f".staging-{holder_name}")
        try:
            (staging_directory / holder_name).mkdir(parents=True)
            staging_directory.rename(self.path)  # It fails unless the target is missing or empty.
        except OSError as error:
            shutil.rmtree(staging_directory, ignore_errors=True)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise
        # NFS can report an error for a rename that succeeded, so the result is read back.
        if not (holder_directory := self.path / holder_name).exists():
            return False
        released = threading.Event()
        self._holder_directory = holder_directory
        self._finalizer = weakref.finalize(self, _release_lease, holder_directory, released, os.getpid())
        _held_leases.add(self)
        arguments = (holder_directory, released, duration_seconds / HEARTBEATS_PER_LEASE)
        threading.Thread(target=_send_heartbeats, args=arguments, name="lease", daemon=True).start()
        return True

    def release(self) -> None:
        self._finalizer()
        _held_leases.discard(self)

    def is_held(self) -> bool:
        """Return whether this instance is the holder."""
        return self._holder_directory is not None and self._holder_directory.exists()

    def has_holder(self) -> bool:
        """Return whether any process holds the lease, after evicting a holder that is dead or has expired."""
        try:
            for holder_directory in self.path.iterdir():
                if not _is_expired(holder_directory):
                    return True
                shutil.rmtree(holder_directory)
            self.path.rmdir()
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ESTALE):
                return True
            if error.errno != errno.ENOENT:
                raise
        _observations.pop(self.path, None)
        return False

    def write_file(self, path: Path, content: bytes) -> None:
        """Create or replace `path`, which must be on the lease's file system, or raise `LeaseLost`."""
        with self._fence_operation() as holder_directory:
            write_atomically(path, content, temporary_directory=holder_directory)

    def remove_file(self, path: Path) -> None:
        """Remove `path` if it exists, or raise `LeaseLost`."""
        with suppress(FileNotFoundError), self._fence_operation() as holder_directory:
            path.rename(holder_directory / secrets.token_hex(8)).unlink()

    @contextmanager
    def _fence_operation(self) -> Iterator[Path]:
        """Yield the holder directory. A takeover removes it first, so later renames into or out of it fail."""
        assert self._holder_directory is not None
        try:
            yield self._holder_directory
        except OSError as error:
            # During a takeover, a temporary file disappears before its directory does.
            was_evicted = isinstance(error, FileNotFoundError) and Path(error.filename).is_relative_to(self.path)
            if was_evicted or error.errno == errno.ESTALE or not self.is_held():
                raise LeaseLost(f"another process took over the lease {self.path}; run the command again") from None
            raise


def release_all_leases() -> None:
    """Release this process's leases. Call before `os._exit`, so that other hosts need not wait for their expiry."""
    for lease in list(_held_leases):
        lease.release()


def _release_lease(holder_directory: Path, released: threading.Event, holder_pid: int) -> None:
    if os.getpid() == holder_pid:  # A forked child must not release its parent's lease.
        released.set()
        shutil.rmtree(holder_directory, ignore_errors=True)
        with suppress(OSError):
            holder_directory.parent.rmdir()


def _send_heartbeats(holder_directory: Path, released: threading.Event, interval_seconds: float) -> None:
    while not released.wait(interval_seconds):
        with suppress(OSError):
            os.utime(holder_directory)


def _is_expired(holder_directory: Path) -> bool:
    if (holder := HOLDER_NAME.fullmatch(holder_directory.name)) is None:
        raise CilError(f"the lease directory {holder_directory.parent} has an unknown entry; remove {holder_directory}")
    if holder["host_id"] == _get_host_id() and not _is_process_alive(int(holder["pid"])):
        return True
    descriptor = os.open(holder_directory, os.O_RDONLY)  # Unlike `stat`, `open` bypasses NFS's attribute cache.
    try:
        heartbeat = (holder_directory.name, os.fstat(descriptor).st_mtime_ns)
    finally:
        os.close(descriptor)
    observation = _observations.get(holder_directory.parent)
    if observation is None or observation[0] != heartbeat:
        _observations[holder_directory.parent] = (heartbeat, time.monotonic())
        return False
    return time.monotonic() - observation[1] > int(holder["duration_ms"]) / 1000


def _get_host_id() -> str:
    """Identify the scope in which a pid is valid. Containers can share a host name but not a pid namespace."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii"))
        parts.append(str(Path("/proc/self/ns/pid").stat().st_ino))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _is_process_alive(pid: int) -> bool:
    if os.name != "posix":  # On Windows, `os.kill` has no signal that only probes.
        return True
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
