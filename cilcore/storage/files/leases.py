"""File leases that let several `cil run` processes, on one host or many, share a directory."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cilcore.file_lease import FileLease, LeaseLost


class DirectoryLeases:
    """Holds a lease for each stage that this process trains, and a process lease that shows that it is alive."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory / ".leases"
        self._process_lease_name = f"process-{secrets.token_hex(8)}"
        self._leases: dict[str, FileLease] = {}
        self.try_acquire(self._process_lease_name)
        self.has_other_processes()  # Starts the expiry timers of processes that died on other hosts.

    def try_acquire(self, name: str) -> bool:
        """Acquire the lease `name`. Return False without blocking if it is already held."""
        if process_lease := self._leases.get(self._process_lease_name):
            process_lease.try_acquire()  # It expires if this process is suspended.
        if name not in self._leases and (lease := FileLease(self._directory / name)).try_acquire():
            self._leases[name] = lease
            return True
        return False

    def get_lease(self, name: str) -> FileLease:
        """Return a lease that `try_acquire` acquired."""
        return self._leases[name]

    @contextmanager
    def try_lease(self, name: str) -> Iterator[FileLease | None]:
        """Yield the lease, or None if another process holds it. `LeaseLost` ends the block and is suppressed."""
        with suppress(LeaseLost):
            if lease := self._leases.get(name):
                yield lease
            elif (lease := FileLease(self._directory / name)).try_acquire():
                with lease:
                    yield lease
            else:
                yield None

    def release_lease(self, name: str) -> None:
        if lease := self._leases.pop(name, None):
            lease.release()

    def release_process_lease(self) -> None:
        self.release_lease(self._process_lease_name)

    def has_other_processes(self) -> bool:
        """Return whether another process holds a process lease in the directory."""
        other_leases = [
            FileLease(path) for path in self._directory.glob("process-*") if path.name != self._process_lease_name
        ]
        return sum(lease.has_holder() for lease in other_leases) > 0  # `any` would not observe every lease.
