"""Detects the format of a source and dispatches to its converter."""

import glob
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from pathlib import Path

from cilcore.data import limits
from cilcore.data.options import ReadOptions, find_unmatched_pattern
from cilcore.data.readers.archives import ZIP_MAGIC, is_tar, open_zip_tree, read_tar_tree
from cilcore.data.readers.array_files import PICKLE_ERROR_MESSAGE, is_array_file, read_array_files
from cilcore.data.readers.converters import convert_coco, convert_manifest_file, convert_webdataset
from cilcore.data.readers.directory_labels import DirectoryLayout, get_parent_directory
from cilcore.data.readers.encoded_images import is_image
from cilcore.data.readers.huggingface import convert_huggingface
from cilcore.data.readers.layouts import convert_layout
from cilcore.data.readers.manifest import Converter, Manifest, build_samples
from cilcore.data.readers.source import DOCUMENTATION_PATTERN, Source
from cilcore.data.readers.tables.columns import find_table
from cilcore.data.readers.tables.file_matching import FileMatcher, to_tree_name
from cilcore.data.readers.tables.formats import ARROW_SUFFIXES, MIN_IMAGE_COUNT, TEXT_TABLE_SUFFIXES, iter_text_grids
from cilcore.data.readers.tree import FileTree, Spool, build_directory_tree, check_readable, iter_file_chunks
from cilcore.data.samples import ProgressCallback, Samples, format_truncated_list
from cilcore.errors import InvalidInput

_ARCHIVE_SUFFIX = re.compile(r"(?i)\.(zip|tgz|tar(\.(gz|bz2|xz))?)$")


@contextmanager
def open_samples(
    path: Path,
    options: ReadOptions,
    temporary_directory: Path,
    converter: Converter | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[Samples]:
    """Yield the samples of `path`, readable until the context exits. `converter` precedes the built-in converters."""
    with ExitStack() as exit_stack:
        spool = Spool(exit_stack.enter_context((temporary_directory / "spool").open("w+b")), progress)
        tree = build_local_tree(path) or _open_archive_tree(path, spool, exit_stack)
        if tree is None and converter is None:
            message = "not an .npz, a zip or a tar, Parquet or Arrow file (upload a CSV in an archive with its images)"
            raise InvalidInput("dataset", message)
        tree = tree or FileTree({path.name: partial(iter_file_chunks, path)})
        source = Source(tree, resolve_options(path, options), temporary_directory, spool)
        _expand_archives(source, 0 if path.is_dir() else path.stat().st_size)
        if unmatched_pattern := find_unmatched_pattern(options.skip, [*tree.files, *tree.directories]):
            raise InvalidInput("skip", f"{unmatched_pattern} matches no file or directory of this source")
        manifest = (converter and converter(source)) or convert_manifest_file(source)
        if manifest is None and is_array_source(options.filter_skipped(tree.files)):
            yield read_array_files(source)
        else:
            yield build_samples(manifest or _convert_by_signature(source), source)


def _convert_by_signature(source: Source) -> Manifest:
    converters = [convert_huggingface, *([] if _has_image_table(source) else [convert_webdataset, convert_coco])]
    if len(manifests := [manifest for convert in converters if (manifest := convert(source))]) > 1:
        files = " and ".join(format_truncated_list(manifest.metadata_files, 1) for manifest in manifests)
        raise InvalidInput("dataset", f"{files} have labels in different formats; exclude all but one with --skip")
    if not manifests:
        return convert_layout(source)
    rows = manifests[0].rows
    splits = DirectoryLayout({get_parent_directory(row.image) for row in rows}, source.options).splits
    rows[:] = [row if row.split else row._replace(split=splits.get(get_parent_directory(row.image))) for row in rows]
    return manifests[0]


def _has_image_table(source: Source) -> bool:
    """Return whether a table gives labels or a split. Annotations beside it then describe objects, not classes."""
    if source.archives or not source.list_files(".json", ".cls", ".cls2", ".class"):
        return False
    names = [name for name in source.list_files(*TEXT_TABLE_SUFFIXES) if not name.lower().endswith(".json")]
    names = [name for name in names if source.is_selected(name) and not DOCUMENTATION_PATTERN.search(name)]
    grids = ((name, iter_text_grids(source.tree, name)) for name in filterfalse(source.is_per_image_file, names))
    tables = (find_table(*pair, source.matcher, source.options) for pair in grids)
    return any(table and (table.label_column is not None or table.has_split()) for table in tables)


def is_array_source(files: Collection[str]) -> bool:
    return not _has_images(files) and any(map(is_array_file, files))


def list_nested_archives(files: Collection[str]) -> list[str]:
    """Return the archives of a source that has no other images, such as WebDataset shards or a zip for each split."""
    archives = sorted(filter(_ARCHIVE_SUFFIX.search, files))
    return [] if not archives or _has_images(files) or is_array_source(files) else archives


def _has_images(files: Collection[str]) -> bool:
    return sum(map(is_image, files)) >= MIN_IMAGE_COUNT or any(name.endswith(ARROW_SUFFIXES) for name in files)


def _expand_archives(source: Source, outer_bytes: int) -> None:
    """Replace each nested archive by a directory of its name. The expansion limit applies to their total size."""
    archive_bytes = 0
    for name in list_nested_archives(source.options.filter_skipped(source.tree.files)):
        copy = source.tree.copy_file(name, source.temporary_directory / "archive")
        archive_bytes += copy.stat().st_size
        directory = _ARCHIVE_SUFFIX.sub("", name)
        is_zip = next(iter_file_chunks(copy), b"").startswith(ZIP_MAGIC)  # A tar's members are already spooled.
        with ExitStack() as exit_stack:
            try:
                members = _open_archive_tree(copy, source.spool, exit_stack)
            except InvalidInput as error:
                raise InvalidInput(name, str(error).removeprefix("dataset: ")) from None
            if members is None:
                raise InvalidInput(name, "is not an archive; it may be a Git LFS pointer")
            for member, read in members.files.items():
                source.tree.add_entry(f"{directory}/{member}", source.spool.append_file(read()) if is_zip else read)
                source.archives[f"{directory}/{member}"] = directory
                limits.check_expansion(outer_bytes or archive_bytes, source.spool.size)
        del source.tree.files[name]


def resolve_options(source: Path, options: ReadOptions) -> ReadOptions:
    """Return `options`, with `table` defaulting to `source` if that is a standalone table."""
    is_selected = _is_table(source) and not options.table
    return options.model_copy(update={"table": [glob.escape(to_tree_name(source.name))]}) if is_selected else options


def build_local_tree(source: Path) -> FileTree | None:
    """Return the files of a directory, or of a table and its images. Return None for any other file."""
    check_readable(source)
    if source.is_dir():
        return build_directory_tree(source)
    return _build_table_tree(source) if _is_table(source) else None


def _is_table(source: Path) -> bool:
    return source.name.lower().endswith(TEXT_TABLE_SUFFIXES) and not source.is_dir()


def _build_table_tree(source: Path) -> FileTree:
    """List a local table and the files that it references. If no path resolves, search the table's directory."""
    name = to_tree_name(source.name)
    tree = FileTree()
    tree.add_entry(name, partial(iter_file_chunks, source))
    cells = {cell for grid in iter_text_grids(tree, name) for _, cells in grid.rows for cell in cells}
    for raw_path in (cell for cell in cells if "/" in cell or is_image(cell)):
        # macOS writes NFD names, and other systems do not treat NFC and NFD paths as equal.
        for variant in (raw_path, unicodedata.normalize("NFC", raw_path), unicodedata.normalize("NFD", raw_path)):
            if os.path.isfile(file := source.parent / variant.replace("\\", "/")):  # noqa: PTH113 (it never raises)
                tree.files[to_tree_name(raw_path)] = partial(iter_file_chunks, file)
    if len(tree.files) == 1:
        sibling_files = build_directory_tree(source.parent).files | tree.files
        files = find_referenced_files(FileTree(sibling_files), name, resolve_options(source, ReadOptions()))
        tree.files |= {file: sibling_files[file] for file in files}
    return tree


def find_referenced_files(tree: FileTree, table: str, options: ReadOptions) -> set[str]:
    matcher = FileMatcher(tree.files, list(filter(is_image, tree.files)))
    image_table = find_table(table, iter_text_grids(tree, table), matcher, options)
    return {file for files in image_table.iter_matching_files(matcher) for file in files} if image_table else set()


def _open_archive_tree(source: Path, spool: Spool, exit_stack: ExitStack) -> FileTree | None:
    with source.open("rb") as file:
        header_bytes = file.read(512)
    if header_bytes.startswith(ZIP_MAGIC):
        return exit_stack.enter_context(open_zip_tree(source))
    if is_tar(header_bytes):
        return read_tar_tree(source, header_bytes, spool)
    if header_bytes.startswith(b"PAR1"):
        return FileTree({"data.parquet": partial(iter_file_chunks, source)})
    if header_bytes.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return FileTree({"data.arrow": partial(iter_file_chunks, source)})
    if header_bytes.startswith(b"\x80"):
        hint = "pass the entire CIFAR directory, or save arrays with np.savez"
        raise InvalidInput("dataset", f"the file {PICKLE_ERROR_MESSAGE}; {hint}")
    return None
