"""Converters of manifest files, WebDataset shards and COCO annotations."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cilcore.data.readers.directory_labels import get_parent_directory, match_labels_to_directories
from cilcore.data.readers.manifest import Manifest, Row
from cilcore.data.readers.source import TABLE_SELECTION_HINT, Source
from cilcore.data.readers.tables.class_names import find_class_names
from cilcore.data.readers.tables.file_matching import select_file, to_tree_name
from cilcore.data.readers.tables.formats import normalize_text
from cilcore.data.readers.tree import normalize_path, reject_corruption
from cilcore.data.samples import format_truncated_list
from cilcore.delimited import detect_delimiter, iter_records
from cilcore.errors import InvalidInput

MANIFEST_SUFFIX = ".manifest.csv"
MANIFEST_COLUMNS = ("image", "label", "split", "domain", "class_name")
_COCO_ERROR_MESSAGE = "is not valid COCO JSON: a key or an id is undefined ({})"
_LABEL_FIELDS = ("cls", "cls2", "class", "label", "category", "target")


def convert_manifest_file(source: Source) -> Manifest | None:
    """Signature: a file named *.manifest.csv. Its columns and paths are exact, and nothing is inferred."""
    if not (files := list(filter(source.is_selected, source.list_files(MANIFEST_SUFFIX)))):
        return None
    if len(files) > 1:
        raise InvalidInput("dataset", f"{format_truncated_list(files)} are all manifests; {TABLE_SELECTION_HINT}")
    name = files[0]
    text = normalize_text(source.tree.read(name).decode("utf-8-sig", errors="replace"), name)
    delimiter = detect_delimiter(text, lambda records: (len(records[0][1]) if records else 0,), name)
    records = iter_records(text, delimiter, name)
    header = [cell.lower() for cell in next(records, (0, []))[1]]
    if not {"image", "label"} <= set(header) <= set(MANIFEST_COLUMNS) or len(set(header)) < len(header):
        message = "the first row must be image, label and optionally split, domain and class_name"
        raise InvalidInput(name, f"{message}, not {format_truncated_list(header)}")
    rows: list[Row] = []
    class_names: dict[str, str] = {}
    for line, cells in records:
        location = f"{name}, line {line}"
        image, label, split, domain, class_name = map(dict(zip(header, cells, strict=False)).get, MANIFEST_COLUMNS)
        if not image or not label or len(cells) > len(header) or (rows and bool(split) != bool(rows[0].split)):
            raise InvalidInput(location, "expected an image, a label, no extra cell, and a split in all rows or none")
        if class_name and class_names.setdefault(label, class_name) != class_name:
            raise InvalidInput(location, f"label {label} has two names, {class_names[label]} and {class_name}")
        path = normalize_path(posixpath.join(posixpath.dirname(name), image))
        path = path if path in source.tree.files else to_tree_name(image)
        rows.append(
            Row(path, label, source.options.infer_split(split or "") or split or None, domain or None, location)
        )
    return Manifest(rows, files, class_names)


def convert_webdataset(source: Source) -> Manifest | None:
    """Signature: KEY.cls beside an image. In shards or a single directory, KEY.json or any other field suffices."""
    options = source.options
    directories = set(map(get_parent_directory, source.images))
    if not (source.archives or len(directories) == 1 or source.list_files(".cls", ".cls2", ".class")):
        return None
    images = set(source.images)
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for name in options.filter_skipped(source.tree.files):
        field = posixpath.basename(name).partition(".")[2]
        if source.is_selected(name) and (name not in images or options.image_column in (None, field)):
            samples[name.removesuffix(field)][field.lower()] = name
    rows = []
    metadata_files: list[str] = []
    for key, files in samples.items():
        if sample_images := [name for name in files.values() if name in images]:
            field_files = {field: name for field, name in files.items() if name not in images}
            metadata_files += field_files.values()
            record = _read_sample_fields(source, field_files)
            fields = [options.label_column] if options.label_column else _LABEL_FIELDS
            labels = [record[field] for field in fields if record.get(field) is not None][:1]
            if labels and len(sample_images) > 1:
                message = f"has the images {format_truncated_list(sample_images)}; select a field with --image-column"
                raise InvalidInput(key[:-1], message)
            for label in map(str, labels[0] if labels and isinstance(labels[0], list) else labels):
                domain = record.get(options.domain_column or "")
                row = Row(sample_images[0], label, record.get("split"), domain, f"{key[:-1]}, label")
                rows += [row] if label not in ("", "-1") else []
    if not rows:
        # Otherwise each numbered shard would be read as a class directory.
        for shard in filter(
            re.compile(r"(^|[-_./])\d{4,}$").search, sorted(set(source.archives.values()) & directories)
        ):
            raise InvalidInput(shard, "is a shard without a label field; name one with --label-column")
        return None
    splits = source.infer_splits(sorted({source.archives.get(row.image, "") for row in rows}))
    rows = [row._replace(split=row.split or splits[source.archives.get(row.image, "")]) for row in rows]
    names = find_class_names(source, {str(row.label) for row in rows})
    return _apply_class_directories(source, Manifest(rows, metadata_files, names, split_from="the shards' names"))


def _read_sample_fields(source: Source, files: dict[str, str]) -> dict[str, Any]:
    """Return the keys of a sample's JSON object and its label fields. Pickled fields are never loaded."""
    record: dict[str, Any] = {}
    for field, name in sorted(files.items(), key=lambda item: item[0] != "json"):
        with reject_corruption(name, "cannot be read ({}); repair it, or exclude it with --skip"):
            if field == "json":
                record |= value if isinstance(value := json.loads(source.tree.read(name)), dict) else {"json": value}
            elif field in (*_LABEL_FIELDS, source.options.label_column, source.options.domain_column):
                record[field] = source.tree.read(name).decode("utf-8-sig").strip()
    return record


def convert_coco(source: Source) -> Manifest | None:
    """Signature: a JSON object with `images` and `annotations` that use at least two values of `category_id`."""
    documents = dict(_iter_coco_documents(source))
    labeled = [name for name, document in documents.items() if document.get("annotations")]
    rows = []
    class_names: dict[str, str] = {}
    for name, split in source.infer_splits(labeled).items():
        with reject_corruption(name, _COCO_ERROR_MESSAGE, KeyError, TypeError, AttributeError):
            category_items = documents[name].get("categories", ())
            categories = {str(item["id"]): normalize_text(str(item["name"]), name) for item in category_items}
            images = {str(image["id"]): image for image in documents[name]["images"]}
            if len(images) < len(documents[name]["images"]):
                raise InvalidInput(name, "two images have the same id")
            for label, class_name in categories.items():
                if class_names.setdefault(label, class_name) != class_name:
                    message = f"category {label} is {class_name}, but {class_names[label]} in another file"
                    raise InvalidInput(name, f"{message}; number the categories alike, or {TABLE_SELECTION_HINT}")
            for number, annotation in enumerate(documents[name]["annotations"], 1):
                image = images[str(annotation["image_id"])]
                label = str(annotation["category_id"])
                if categories and label not in categories:
                    raise KeyError(label)
                location = f"{name}, annotation {number}"
                # COCO's own files have the split's directory only in the URL.
                path = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
                row = Row(path, label, image.get("split") or split, image.get(source.options.domain_column), location)
                matches = source.matcher.find_files(name, path) or [path]
                rows.append(row._replace(image=select_file(name, matches, row, source.options)))
    has_classes = len({row.label for row in rows}) > 1
    return _apply_class_directories(source, Manifest(rows, list(documents), class_names)) if has_classes else None


def _iter_coco_documents(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the documents that have category annotations or, as an unlabeled test split does, no annotations."""
    for name in filter(source.is_selected, source.list_files(".json")):
        content = source.tree.read(name)
        try:
            document = json.loads(content)
            annotations = document.get("annotations") or [{"category_id": None}]
            if "id" in document["images"][0] and any("category_id" in annotation for annotation in annotations):
                yield name, document
        except (ValueError, RecursionError) as error:
            if b'"category_id"' in content:
                raise InvalidInput(name, f"is not valid JSON ({error}); repair it, or exclude it with --skip") from None
        except LookupError, TypeError, AttributeError:
            continue  # The document has another structure.


def _apply_class_directories(source: Source, manifest: Manifest) -> Manifest:
    """Use the class directories that match the labels, so the hash equals that of the images."""
    labels = {row.image: str(row.label) for row in manifest.rows}
    names = {} if source.archives else match_labels_to_directories(labels)
    classes = set(names.values())
    listed_directories = set(map(get_parent_directory, labels))
    for directory in sorted(set(map(get_parent_directory, source.images)) - listed_directories):
        if posixpath.basename(directory) in classes:
            raise InvalidInput(directory, "is a class directory without annotations; exclude it or them with --skip")
    rows = [row._replace(label=names.get(str(row.label), row.label)) for row in manifest.rows]
    return replace(manifest, rows=rows, class_names={} if names else manifest.class_names)
