"""Converts the Parquet and Arrow files of a Hugging Face dataset. A loading script is never run."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from cilcore.data import limits
from cilcore.data.readers.manifest import Manifest, Row
from cilcore.data.readers.source import Source
from cilcore.data.readers.tables.class_names import find_class_names
from cilcore.data.readers.tables.columns import LABEL_SEPARATOR, ImageTable, find_table
from cilcore.data.readers.tables.file_matching import MASK_WORDS
from cilcore.data.readers.tables.formats import ARROW_SUFFIXES, Grid, format_cell
from cilcore.data.readers.tree import reject_corruption
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput


def convert_huggingface(source: Source) -> Manifest | None:
    """Signature: Parquet or Arrow files with embedded images or a ClassLabel feature."""
    # `Dataset.map` writes cache files beside the saved shards.
    files = [name for name in source.list_files(*ARROW_SUFFIXES) if not re.search(r"(^|/)cache-\w+\.arrow$", name)]
    files = list(filter(source.is_selected, files))
    splits: dict[str, Any] = _read_card_splits(source, files) or source.infer_splits(files)
    grids = {name: read_arrow_grid(source, name) for name in splits}
    tables = [
        ImageTable(name, grid, grid.header or [], grid.image_column, 0, False, source.options)
        if grid.image_column is not None
        else grid.class_names and find_table(name, [grid], source.matcher, source.options)
        for name, grid in grids.items()
    ]
    if not (image_tables := [table for table in tables if table]):
        return None
    if not (labeled_tables := [table for table in image_tables if table.label_column is not None]):
        raise image_tables[0].build_no_labels_error()
    rows: list[Row] = []
    class_names: dict[str, str] = {}
    # The training split keeps its numbering, and names that it lacks are appended.
    for table in sorted(labeled_tables, key=lambda table: splits[table.name] != "train"):
        names = table.get_class_names()
        existing_names = set(class_names.values())
        new_names = [name for name in names.values() if name not in existing_names]
        class_names |= {str(index): name for index, name in enumerate(new_names, len(class_names))}
        table_rows = list(table.iter_rows(source.matcher, splits[table.name]))
        rows += _renumber_labels(table_rows, names, class_names) if names else table_rows
    class_names = class_names or find_class_names(source, {str(row.label) for row in rows})
    metadata_files = source.list_files("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
    return Manifest(rows, [*grids, *metadata_files], class_names)


def _read_card_splits(source: Source, files: list[str]) -> dict[str, str]:
    """Return the split of each of `files` that the `configs` of the dataset card assign to one."""
    splits_by_config: dict[str, dict[str, str]] = {}
    for card in source.list_files("readme.md") if files else ():
        with suppress(YAMLError, ValueError, LookupError, TypeError):  # Without `data_files`, file names apply.
            front_matter = re.split(r"(?m)^---\s*$", source.tree.read(card).decode("utf-8-sig"))[1]
            for config in YAML(typ="safe", pure=True).load(front_matter)["configs"][:1000]:
                for entry in config["data_files"][:100]:
                    for pattern in [entry["path"]] if isinstance(entry["path"], str) else entry["path"][:100]:
                        pattern = card[: -len("readme.md")] + pattern.replace("**/", "*")
                        for name in (name for name in files if fnmatchcase(name, pattern)):
                            splits_by_config.setdefault(config["config_name"], {})[name] = entry["split"]
    if len({frozenset(splits.items()) for splits in splits_by_config.values()}) > 1:
        message = f"has the configurations {format_truncated_list(splits_by_config)}"
        raise InvalidInput("dataset", f"{message}; select the files of one with --table")
    splits = next(iter(splits_by_config.values()), {})
    return {name: source.options.require_split(str(split), name) for name, split in splits.items()}


def _renumber_labels(rows: list[Row], names: dict[str, str], merged_names: dict[str, str]) -> list[Row]:
    """Translate the labels of `rows` from the numbering of `names` to that of `merged_names`."""
    counts = Counter(merged_names.values())
    labels_by_name = {name: label for label, name in merged_names.items() if counts[name] == 1}
    translated: dict[Any, str | None] = {
        label: label if merged_names.get(label) == name else labels_by_name.get(name) for label, name in names.items()
    }
    for row in (row for row in rows if translated.get(row.label) is None):
        message = f"label {row.label} has no unique name in the ClassLabel lists; save all splits with one full list"
        raise InvalidInput(row.location, message)
    return [row._replace(label=translated[row.label]) for row in rows]


def read_arrow_grid(source: Source, name: str) -> Grid:
    """Parse a Parquet or Arrow file. Embedded images are added to `source`, and their cells become their names."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    copy = source.tree.copy_file(name, source.temporary_directory / "table")
    message = "cannot be read; it may be truncated or a Git LFS pointer ({})"
    with reject_corruption(name, message, pa.ArrowException, AttributeError, TypeError), pa.OSFile(str(copy)) as file:
        if name.lower().endswith(".parquet"):
            parquet = ParquetFile(file, buffer_size=limits.MIB, pre_buffer=False)
            limits.check_entries(parquet.metadata.num_rows)
            schema = parquet.schema_arrow
            batches = parquet.iter_batches(64)
        else:
            file.seek(8 if file.read(6) == b"ARROW1" else 0)  # The file format wraps the stream format.
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        class_names = dict(_iter_class_labels(metadata.get("info", {}).get("features", {}), ""))
        header = list(dict.fromkeys([*schema.names, *class_names]))
        image_key = _find_image_column(source, name, schema)
        grid = Grid([], header, class_names, header.index(image_key) if image_key else None)
        expanded_bytes = 0
        for batch in batches:
            limits.check_expansion(file.size(), expanded_bytes := expanded_bytes + batch.nbytes)
            limits.check_entries(max(len(source.tree.files), len(grid.rows) + batch.num_rows))
            for row, record in enumerate(batch.to_pylist(), len(grid.rows) + 1):
                cells = [_format_feature(record, key, key in class_names or key == "labels") for key in header]
                image = record.get(image_key)
                if content := image.get("bytes") if isinstance(image, dict) else image:
                    image_name = source.add_image(f"{name}, row {row}, {image_key}", content)
                    cells[header.index(image_key)] = image_name.rpartition("/")[2]
                grid.rows.append((row, cells))
    return grid


def _find_image_column(source: Source, name: str, schema: Any) -> str:
    """Return the name of the column of encoded images, or an empty string."""
    keys = [field.name for field in schema if re.match(r"(struct<.*\bbytes: )?(large_)?binary", str(field.type))]
    if requested_key := source.options.image_column:
        matches = [key for key in keys if key == requested_key]
    else:
        matches = [key for key in keys if key in ("image", "img")] or [k for k in keys if k not in MASK_WORDS] or keys
    if keys and len(matches) != 1:
        raise InvalidInput(name, f"has the image columns {format_truncated_list(keys)}; select one with --image-column")
    return matches[0] if keys else ""


def _iter_class_labels(feature: Any, key: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the dotted key and the names of each ClassLabel, including those in lists and structs."""
    if isinstance(feature, list) or feature.get("_type") in ("Sequence", "List", "LargeList"):
        yield from _iter_class_labels(feature[0] if isinstance(feature, list) else feature["feature"], key)
    elif isinstance(feature.get("names"), list):
        yield key, feature["names"]
    elif "_type" not in feature:
        for child_key, child in feature.items():
            yield from _iter_class_labels(child, f"{key}.{child_key}" if key else child_key)


def _format_feature(value: Any, key: str, is_label: bool) -> str:
    """Return the cell at the dotted `key` of `value`. A list of labels is joined with `LABEL_SEPARATOR`."""
    if isinstance(value, list) and is_label:
        return LABEL_SEPARATOR.join(_format_feature(item, key, is_label) for item in value)
    if isinstance(value, dict) and key:
        head, _, tail = (key, "", "") if key in value else key.partition(".")
        return _format_feature(value.get(head), tail, is_label)
    return format_cell(value.get("path") if isinstance(value, dict) else value)
