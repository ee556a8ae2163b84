"""Packs a dataset source into one file for upload, or hashes it without decoding."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from zipfile import ZipFile

from cilcore.data.options import ReadOptions
from cilcore.data.readers.array_files import is_array_file
from cilcore.data.readers.encoded_images import is_image, list_images
from cilcore.data.readers.sources import build_local_tree, find_referenced_files, is_array_source, list_nested_archives
from cilcore.data.readers.tables.formats import TABLE_SUFFIXES, TEXT_TABLE_SUFFIXES
from cilcore.data.readers.tree import FileTree, iter_file_chunks

_DEFAULTS = ReadOptions()


def pack_source(source: Path, temporary_directory: Path, options: ReadOptions = _DEFAULTS) -> Path:
    """Return a single file that decodes like `source`.

    Args:
        source: Directory, archive, table or array file.
        temporary_directory: Receives the uncompressed zip of a directory, or of a table and its images.
        options: The content of files that these options skip is omitted.

    Returns:
        The zip, or `source` itself if it is already a self-contained file.
    """
    if (tree := build_local_tree(source)) is None:
        return source
    packed = temporary_directory / "dataset.zip"
    with ZipFile(packed, "w") as archive:
        for name in sorted(tree.directories):
            archive.writestr(f"{name}/", b"")  # `mkdir` can encode the name as CP437.
        for name, chunks in _iter_members(tree, options):
            with archive.open(name, "w", force_zip64=not is_image(name)) as member:
                member.writelines(chunks)
    return packed


def hash_source(source: Path, options: ReadOptions) -> str:
    """Hash `options` and every byte that decoding would read. Sizes and mtimes could miss a change."""
    tree = build_local_tree(source)
    digest = hashlib.sha256(f"{options.model_dump_json()} {tree and sorted(tree.directories)}".encode())
    for name, chunks in _iter_members(tree, options) if tree else [("", iter_file_chunks(source))]:
        content = hashlib.sha256()
        for chunk in chunks:
            content.update(chunk)
        digest.update(f"{name}\0".encode() + content.digest())
    return digest.hexdigest()


def _iter_members(tree: FileTree, options: ReadOptions) -> Iterator[tuple[str, Iterable[bytes]]]:
    """Yield each file's name and content. Unread files are empty, and are included for the note on excluded files."""
    included_files = set(options.filter_skipped(tree.files))
    field_suffixes = (f".{column}".lower() for column in (options.label_column, options.domain_column))
    suffixes = (*TABLE_SUFFIXES, ".cls", ".cls2", ".class", "readme.md", *field_suffixes)
    read_files = {name for name in included_files if name.lower().endswith(suffixes)}
    read_files.update(list_images(tree, included_files - read_files), list_nested_archives(included_files))
    read_files |= set(filter(is_array_file, included_files)) if is_array_source(included_files) else set()
    if included_files - read_files:  # A table may reference images that have no image suffix.
        tables = [name for name in included_files if name.lower().endswith(TEXT_TABLE_SUFFIXES)]
        read_files |= included_files & set().union(*(find_referenced_files(tree, name, options) for name in tables))
    return ((name, tree.files[name]() if name in read_files else ()) for name in sorted(tree.files))
