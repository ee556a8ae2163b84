"""The lock that gives one execution slot exclusive use of the process.

Compilation patches torch globally and graph capture synchronizes the device, so other slots pause between steps.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLock:
    """A readers-writer lock. Every running job is a reader, and one at a time may become the writer."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._reader_count = 0
        self._has_writer = False

    @contextmanager
    def acquire_shared(self) -> Iterator[None]:
        self._add_reader()
        try:
            yield
        finally:
            self._remove_reader()

    def yield_to_writer(self) -> None:
        """Block while another thread requests or holds the exclusive lock. The caller must hold the shared lock."""
        if self._has_writer:
            self._remove_reader()
            self._add_reader()

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        """Block until all other readers have yielded. The caller must hold the shared lock."""
        self._remove_reader()
        with self._changed:
            self._changed.wait_for(lambda: not self._has_writer)
            self._has_writer = True
            self._changed.wait_for(lambda: not self._reader_count)
        try:
            yield
        finally:
            with self._changed:
                self._has_writer = False
                self._reader_count = 1
                self._changed.notify_all()

    def _add_reader(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._has_writer)
            self._reader_count += 1

    def _remove_reader(self) -> None:
        with self._changed:
            self._reader_count -= 1
            self._changed.notify_all()
