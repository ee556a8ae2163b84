"""A mapping for data that may not fit in memory."""

import io
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping

MAX_BUFFERED_BYTES = 2**20


class SpooledMapping[Key, Value](Mapping[Key, Value]):
    """Holds its keys in memory and its values in a temporary file. Every lookup returns a new copy of the value."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_BUFFERED_BYTES)  # noqa: SIM115 - the finalizer closes it.
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._extents: dict[Key, tuple[int, int]] = {}

    def __setitem__(self, key: Key, value: Value) -> None:
        with self._lock:
            self._extents[key] = self._file.seek(0, io.SEEK_END), self._file.write(pickle.dumps(value))

    def __getitem__(self, key: Key) -> Value:
        offset, byte_count = self._extents[key]
        with self._lock:
            self._file.seek(offset)
            return pickle.loads(self._file.read(byte_count))

    def __contains__(self, key: object) -> bool:
        return key in self._extents

    def __iter__(self) -> Iterator[Key]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)
