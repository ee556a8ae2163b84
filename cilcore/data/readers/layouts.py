"""Converts a source without a signature: class directories, and tables or lists of images."""

from cilcore.data.options import match_patterns
from cilcore.data.readers import directory_labels as directories
from cilcore.data.readers.directory_labels import DirectoryLayout, get_parent_directory
from cilcore.data.readers.encoded_images import is_image
from cilcore.data.readers.manifest import Manifest, Row
from cilcore.data.readers.source import Source, is_class_list
from cilcore.data.readers.tables.class_names import find_class_names
from cilcore.data.readers.tables.sidecar_files import SidecarFiles
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput


def convert_layout(source: Source) -> Manifest:
    """Labels and splits from tables take precedence over those from directories."""
    options = source.options
    images = source.images
    sidecars = SidecarFiles(source)
    rows_by_table = sidecars.read_rows(images)
    rows = [row for rows in rows_by_table.values() for row in rows if not match_patterns(row.image, options.skip)]
    table_labels = {row.image: str(row.label) for row in rows if row.label is not None}
    table_splits = {row.image: row.split for row in rows if row.split}
    layout = DirectoryLayout({get_parent_directory(file) for file in (*images, *table_labels, *table_splits)}, options)
    splits = _add_directory_splits(table_splits, [row.image for row in rows], images, layout)

    unlabeled_files = [file for file in splits if file not in table_labels]
    directories.reject_masks(unlabeled_files)
    classes = layout.infer_labels({get_parent_directory(file) for file in unlabeled_files})
    if not rows_by_table:
        directories.reject_empty_classes(source.tree, classes, options)
    if len(set(classes.values())) < 2:
        if not table_labels:
            raise _build_no_labels_error(source, sidecars, layout, set(classes.values()))
        classes = {}
    directory_names = directories.match_labels_to_directories(table_labels)
    labels_by_directory = {name: label for label, name in directory_names.items()}
    directory_labels = {
        file: labels_by_directory.get(name, name)
        for file in unlabeled_files
        if (name := classes.get(get_parent_directory(file)))
    }
    labels = {file: label for file, label in sorted((table_labels | directory_labels).items()) if file in splits}
    selected_classes = sidecars.select_classes(set(labels.values()))
    labels = {file: label for file, label in labels.items() if label in selected_classes}

    if not table_labels:
        sidecars.reject_unread_labels(len(selected_classes), len(labels))
    if len({splits[file] for file in labels}) < 2:
        layout.reject_unknown_split(selected_classes)
    # Directory names serve as class names for the numeric labels of a list without a header.
    is_plain_list = any(not any(table.header[1:]) for table in sidecars.tables if table.name in rows_by_table)
    names = find_class_names(source, selected_classes, sidecars.used_files) or (
        directory_names if is_plain_list and labels_by_directory != directory_names else {}
    )

    def describe_origin(attribute: str, uses_directories: bool) -> str:
        tables = [name for name, rows in rows_by_table.items() if rows and getattr(rows[0], attribute)]
        joined_files = sorted(name for name in sidecars.joined_files if attribute in name)
        return format_truncated_list(joined_files + tables + ["the folders"] * uses_directories, 3)

    uses_split_directories = any(get_parent_directory(file) in layout.splits for file in labels.keys() - table_splits)
    rows = [row for row in rows if row.image in labels]
    listed_files = table_labels.keys() & table_splits.keys()
    rows += [Row(file, label, splits[file]) for file, label in labels.items() if file not in listed_files]
    rows = [row if row.label is not None else row._replace(label=labels[row.image]) for row in rows]
    class_lists = list(filter(is_class_list, sidecars.other_files))
    metadata_files = [*rows_by_table, *sidecars.joined_files, *(class_lists if names or options.table else ())]
    origins = describe_origin("label", bool(directory_labels)), describe_origin("split", uses_split_directories)
    return Manifest(rows, metadata_files, names, *origins, parsed_files={*sidecars.used_files, *class_lists})


def _add_directory_splits(
    table_splits: dict[str, str], listed_files: list[str], images: list[str], layout: DirectoryLayout
) -> dict[str, str]:
    """Assign splits to the remaining files. A split that a table defines gets no more files, so it can be a subset."""
    splits = dict(table_splits)
    for files in (listed_files, images):
        assigned_splits = set(splits.values())
        inferred_splits = {
            file: layout.splits.get(get_parent_directory(file), "train") for file in files if file not in splits
        }
        splits |= {file: split for file, split in inferred_splits.items() if split not in assigned_splits}
    return splits


def _build_no_labels_error(
    source: Source, sidecars: SidecarFiles, layout: DirectoryLayout, classes: set[str]
) -> InvalidInput:
    options = source.options
    if sidecars.tables:
        return max(sidecars.tables, key=lambda table: len(table.header)).build_no_labels_error()
    if options.table:
        message = "has no image paths such as cats/1.jpg, and no name of an image file"
        return InvalidInput(format_truncated_list(options.table), message)
    if options.class_level:
        message = f"there are no classes at level {options.class_level}; wrapper directories are not counted"
        return InvalidInput("class_level", message)
    if layout.splits:
        message = f"{format_truncated_list(sorted(layout.splits))} look like splits, but have no class directories"
    elif classes:
        message = f"at least two classes are needed; found {format_truncated_list(classes)}"
    else:
        message = "found no image directories"
    files = format_truncated_list(sorted(source.tree.files, key=lambda name: (is_image(name), name)), 3) or "none"
    hint = "provide a directory for each class, a CSV that names each image and its label, or arrays"
    return InvalidInput("dataset", f"{message}; {hint} (the files are: {files})")
