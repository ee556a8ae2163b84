"""Reads zip and tar archives. No member is extracted under its own name, which prevents path traversal."""

import bz2
import gzip
import lzma
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from cilcore.data import limits
from cilcore.data.readers.tree import ContentReader, FileTree, Spool, iter_chunks, reject_corruption
from cilcore.errors import InvalidInput

ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ENCRYPTED = 0x1
_UTF8_NAME = 0x800


@contextmanager
def open_zip_tree(path: Path) -> Iterator[FileTree]:
    # Given a path, ZipFile closes it by a reference count that threads race on.
    with path.open("rb") as file:
        with reject_corruption("dataset", "the zip or .npz file is corrupt or truncated ({})"):
            archive = ZipFile(file)
        limits.check_expansion(path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        tree = FileTree()
        for member in archive.infolist():
            member.filename = _decode_member_name(member)
            # zipfile does not limit the decompressed size for other compression methods.
            if member.flag_bits & _ENCRYPTED or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                message = "is encrypted, or compressed with another method than deflate; unpack the zip first"
                raise InvalidInput(member.filename, message)
            is_directory = member.filename.endswith(("/", "\\"))
            tree.add_entry(member.filename, None if is_directory else partial(_iter_zip_chunks, archive, member))
        yield tree


def _decode_member_name(member: ZipInfo) -> str:
    """Decode a name. Without the UTF-8 flag, macOS writes UTF-8, and `ZipFile.mkdir` writes CP437."""
    try:
        return member.filename if member.flag_bits & _UTF8_NAME else member.filename.encode("cp437").decode()
    except UnicodeError:
        # The names differ where an extra field holds the Unicode path.
        if member.is_dir() or member.filename != member.orig_filename:
            return member.filename
        raise InvalidInput("dataset", "the zip's file names are not UTF-8; unpack it and add the directory") from None


def _iter_zip_chunks(archive: ZipFile, member: ZipInfo) -> Iterator[bytes]:
    if stat.S_ISLNK(member.external_attr >> 16):
        _reject_link(member.filename)
    with reject_corruption(member.filename, "cannot be read from the zip ({})"), archive.open(member) as file:
        yield from iter_chunks(file)


def _reject_link(name: str) -> Iterator[bytes]:
    raise InvalidInput(name, "is a link or a special file; an archive must contain the file itself")


def is_tar(header_bytes: bytes) -> bool:
    """Return whether `header_bytes` start a tar or any compressed file, which `read_tar_tree` then validates."""
    return header_bytes.startswith(tuple(_DECOMPRESSORS)) or header_bytes[257:262] == b"ustar"


def read_tar_tree(path: Path, header_bytes: bytes, spool: Spool) -> FileTree:
    """List a tar. Members are copied to `spool`, because a compressed tar only supports sequential reads."""
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if header_bytes.startswith(magic)), open)
    message = "cannot read the file as a tar; it may be truncated ({})"
    with reject_corruption("dataset", message), opener(path, "rb") as file:
        reader: Any = _BoundedReader(file, path.stat().st_size)
        with tarfile.open(fileobj=reader, mode="r:", encoding="utf-8") as archive:
            tree = _list_tar(archive, reader, spool, path.stat().st_size)
        # tarfile treats a truncated or corrupt header as the end, and does not reach the compression checksum.
        if not (trailer := file.read(limits.MIB)) or any(trailer):
            raise tarfile.ReadError("no end marker")
    return tree


def _list_tar(archive: tarfile.TarFile, reader: _BoundedReader, spool: Spool, archive_bytes: int) -> FileTree:
    tree = FileTree()
    contents_by_name: dict[str, ContentReader] = {}
    declared_bytes = 0
    for count, member in enumerate(archive, start=1):
        member.pax_headers = {}  # tarfile keeps every member in memory.
        limits.check_entries(count)
        limits.check_expansion(archive_bytes, declared_bytes := declared_bytes + max(0, member.size))
        if member.isdir():
            tree.add_entry(member.name, None)
        elif member.isfile() and (content := archive.extractfile(member)):
            reader.remaining_bytes = member.size
            contents_by_name[member.name] = spool.append_file(iter_chunks(content))
            tree.add_entry(member.name, contents_by_name[member.name])
        else:
            # tar stores a second name for one file as a hard link to the first.
            original = contents_by_name.get(member.linkname) if member.islnk() else None
            tree.add_entry(member.name, original or partial(_reject_link, member.name))
        reader.remaining_bytes = limits.MIB
    return tree


class _BoundedReader:
    """Limits the bytes that tarfile reads, because it loads extended headers of any declared size into memory."""

    def __init__(self, file: IO[bytes], archive_bytes: int) -> None:
        self._file = file
        self._archive_bytes = archive_bytes
        self.seek = file.seek
        self.tell = file.tell
        self.remaining_bytes = limits.MIB
        """The read limit. The caller resets it for each member's headers and for its content."""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.remaining_bytes:
            raise InvalidInput("dataset", "has a tar header of more than 1 MiB")
        self.remaining_bytes -= size
        limits.check_expansion(self._archive_bytes, self.tell())
        return self._file.read(size)
