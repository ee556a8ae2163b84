"""Decodes or previews any supported dataset source."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cilcore.data.manifest_export import check_manifest_path, write_manifest
from cilcore.data.options import ReadOptions
from cilcore.data.readers.manifest import Converter
from cilcore.data.readers.sources import open_samples
from cilcore.data.samples import Preview, ProgressCallback
from cilcore.data.writing import splits
from cilcore.data.writing.sizing import choose_shape
from cilcore.data.writing.writer import write_dataset
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import parse_model


def decode(source: Path, target: Path, *, progress: ProgressCallback | None = None, **options: Any) -> DatasetInfo:
    """Decode `source` and write its arrays and `info.json`.

    A standalone table can reference any local file, so tables are the only format detected by suffix and not by
    content. Never store an upload under a name with a suffix.

    Args:
        source: Directory, archive, table or array file.
        target: Existing empty output directory.
        progress: Receives the decoded and the total image count.
        **options: Fields of `ReadOptions`.

    Returns:
        The dataset's info, including its content hash.

    Raises:
        InvalidInput: An option is invalid, or `source` is unreadable, ambiguous or over a limit.
    """
    read_options = parse_model(ReadOptions, options)
    with (
        TemporaryDirectory(dir=target) as temporary_directory,
        open_samples(source, read_options, Path(temporary_directory), progress=progress) as samples,
    ):
        return write_dataset(samples, target, size=read_options.size, progress=progress)


def preview_source(
    source: Path,
    options: ReadOptions,
    temporary_parent: Path | None = None,
    *,
    manifest_path: Path | None = None,
    converter: Converter | None = None,
    progress: ProgressCallback | None = None,
) -> Preview:
    """Report how `source` would be decoded, from its labels and image headers. Store nothing.

    Args:
        source: Directory, archive, table or array file.
        options: How to read `source`.
        temporary_parent: Parent of the temporary directory. Defaults to the system's.
        manifest_path: New file that receives the manifest.
        converter: Tried before the built-in converters.
        progress: Receives the checked and the total image count.

    Raises:
        InvalidInput: `source` is unreadable, ambiguous or over a limit.
    """
    if manifest_path:
        check_manifest_path(manifest_path)
    with (
        TemporaryDirectory(dir=temporary_parent) as temporary_directory,
        open_samples(source, options, Path(temporary_directory), converter, progress) as samples,
    ):
        if not samples.labels:
            splits.check_classes(samples)
        shape, margin, notes = choose_shape(samples.images, options.size, progress)
        if manifest_path:  # Precedes the check, so that the user can correct the classes that it rejects.
            write_manifest(samples, source, manifest_path)
        splits.check_classes(samples)
    table = splits.SampleTable(samples)
    has_test_split = any(samples.is_test)
    return Preview(
        shape=shape,
        margin=margin,
        labels_from=samples.labels_from,
        split_from=samples.split_from
        if has_test_split
        else f"a fixed draw of {splits.TEST_FRACTION:.0%} of each class",
        notes=[*samples.notes, *notes, *([] if has_test_split else [splits.HELD_OUT_NOTE])],
        **table.describe_contents(table.select_test_samples(np.zeros(len(samples.labels), "S1"))),
    )
