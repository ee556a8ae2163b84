"""An index of the files in a directory or archive. Readers can only access files that it lists."""

import errno
import os
import posixpath
import threading
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from lzma import LZMAError
from pathlib import Path, PureWindowsPath
from tarfile import TarError
from typing import IO, BinaryIO
from zipfile import BadZipFile

from cilcore.data import limits
from cilcore.data.samples import LISTING_REPORT_INTERVAL, ProgressCallback
from cilcore.errors import InvalidInput

ContentReader = Callable[[], Iterable[bytes]]
"""Returns a file's content in chunks, because an array file can exceed the available memory."""

_FORMAT_ERRORS = (BadZipFile, TarError, zlib.error, LZMAError)
CORRUPTION_ERRORS = (*_FORMAT_ERRORS, EOFError, RuntimeError, OSError, ValueError)
_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}


@dataclass
class FileTree:
    files: dict[str, ContentReader] = field(default_factory=dict)
    directories: set[str] = field(default_factory=set)
    """The explicitly listed directories, including empty ones."""

    def add_entry(self, name: str, content: ContentReader | None) -> None:
        """Add a file, or a directory if `content` is None."""
        name = normalize_path(name)
        if _is_outside(name):
            raise InvalidInput(name, "points outside the archive")
        if any(map(_is_ignored, name.split("/"))):
            return
        if content is None:
            self.directories.add(name)
        elif self.files.setdefault(name, content) is not content:
            raise InvalidInput(name, "two files have this name")
        limits.check_entries(len(self.files) + len(self.directories))

    def read(self, name: str) -> bytes:
        content = bytearray()
        for chunk in self.files[name]():
            content += chunk
            if len(content) > limits.MAX_FILE_BYTES:
                max_mib = limits.MAX_FILE_BYTES // limits.MIB
                raise InvalidInput(name, f"is over the limit of {max_mib} MiB for one file; exclude it with --skip")
        return bytes(content)

    def copy_file(self, name: str, target: Path) -> Path:
        with target.open("wb") as file:
            file.writelines(self.files[name]())
        return target


class Spool:
    """Concatenates the files of a sequential source in one temporary file, for random access."""

    def __init__(self, file: BinaryIO, progress: ProgressCallback | None = None) -> None:
        self._file = file
        self._progress = progress
        self._file_count = 0
        self._lock = threading.Lock()
        self.size = 0

    def append_file(self, chunks: Iterable[bytes]) -> ContentReader:
        start = self._file.seek(0, os.SEEK_END)
        self._file.writelines(chunks)
        self.size = self._file.tell()
        self._file_count += 1
        if self._progress and self._file_count % LISTING_REPORT_INTERVAL == 0:
            self._progress(0, self._file_count)
        return partial(self._iter_chunks, start, self.size)

    def _iter_chunks(self, start: int, end: int) -> Iterator[bytes]:
        for position in range(start, end, limits.MIB):
            with self._lock:
                self._file.seek(position)
                chunk = self._file.read(min(limits.MIB, end - position))
            yield chunk


def normalize_path(name: str) -> str:
    """Normalize the separators and the Unicode form of a Windows, macOS or Linux path."""
    printable = name.encode(errors="replace").decode()
    return posixpath.normpath(unicodedata.normalize("NFC", printable).replace("\\", "/"))


def _is_outside(name: str) -> bool:
    return name.partition("/")[0] in ("", "..") or (":" in name and PureWindowsPath(name).is_absolute())


def _is_ignored(part: str) -> bool:
    return part.startswith(".") or part.lower() in _IGNORED_NAMES


@contextmanager
def reject_corruption(name: str, message: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert a parser's error to an `InvalidInput` for the file `name`. Its text replaces `{}` in `message`."""
    caught_types: tuple[type[Exception], ...] = (*CORRUPTION_ERRORS, *error_types)
    try:
        yield
    except caught_types as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # A disk error. A corrupt offset gives EINVAL.
            raise
        raise InvalidInput(name, message.format(" ".join(str(error).split())[:200])) from None


def check_readable(source: Path) -> None:
    if not os.access(source, os.R_OK):
        raise InvalidInput(str(source), "cannot be read" if source.exists() else "no such file or directory")


def iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, limits.CHUNK_BYTES), b"")


def iter_file_chunks(path: str | Path) -> Iterator[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (avoids a Path object per file)
            yield from iter_chunks(file)
    except OSError as error:
        raise InvalidInput(str(path), f"cannot be read ({error.strerror})") from None


def build_directory_tree(root: Path) -> FileTree:
    """List `root` recursively. Follow symlinks, which are common in subsets of large datasets."""
    tree = FileTree()
    _add_directory(tree, root, "", ())
    return tree


def _add_directory(tree: FileTree, directory: Path, prefix: str, ancestors: tuple[Path, ...]) -> None:
    resolved_path = directory.resolve()
    if resolved_path in ancestors:
        raise InvalidInput(str(directory), "is a link to a directory that contains it")
    try:
        entries = [entry for entry in os.scandir(directory) if not _is_ignored(entry.name)]
    except OSError as error:
        raise InvalidInput(str(directory), f"cannot be read ({error.strerror})") from None
    for entry in entries:
        if entry.is_dir():
            tree.add_entry(prefix + entry.name, None)
            _add_directory(tree, directory / entry.name, f"{prefix}{entry.name}/", (*ancestors, resolved_path))
        elif entry.is_file() or entry.is_symlink():
            tree.add_entry(prefix + entry.name, partial(iter_file_chunks, entry.path))
