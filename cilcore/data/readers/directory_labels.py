"""Infers each image's class and split from its parent directories."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

from cilcore.data.options import ReadOptions, SplitName
from cilcore.data.readers.tree import FileTree
from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput

PathParts = dict[str, tuple[str, ...]]
"""Maps each directory that contains images to its path components that are not yet consumed."""

_MAX_DEPTH = 100
_MAX_SPLIT_SIBLINGS = 3
_IMAGE_DIRECTORY_NAMES = {"images", "imgs", "jpegimages"}


def get_parent_directory(file: str) -> str:
    return file.rpartition("/")[0]


class DirectoryLayout:
    def __init__(self, directories: Collection[str], options: ReadOptions) -> None:
        if too_deep := [directory for directory in directories if directory.count("/") >= _MAX_DEPTH]:
            raise InvalidInput(too_deep[0][:80], f"is more than {_MAX_DEPTH} directories deep")
        self._options = options
        paths = _strip_wrapper_directories(
            {directory: tuple(directory.split("/")) if directory else () for directory in sorted(directories)}
        )
        level = self._find_split_level(paths)
        self.splits: dict[str, SplitName] = {}
        """The split of each directory below a split directory. Empty if the source has no split level."""
        self._groups: dict[str, PathParts] = defaultdict(dict)
        for directory, parts in paths.items():
            if level is None:
                self._groups[""][directory] = parts
            elif len(parts) > level and (split := options.infer_split(parts[level])):
                self.splits[directory] = split
                self._groups[parts[level]][directory] = parts[:level] + parts[level + 1 :]
        self._split_siblings = options.filter_skipped(
            directory for directory in paths if self.splits and directory not in self.splits
        )
        self.domains: dict[str, str] = {}
        """The domain of each directory. Empty without the `domain_level` option."""
        if options.domain_level:
            self._extract_domains(options.domain_level)

    def _extract_domains(self, level: int) -> None:
        """Move the path component at `level` from the groups to `domains`."""
        paths = _strip_wrapper_directories({k: parts for group in self._groups.values() for k, parts in group.items()})
        self.domains = {directory: parts[level - 1] for directory, parts in paths.items() if len(parts) >= level}
        for group in self._groups.values():
            subtrees: dict[tuple[str, ...], PathParts] = defaultdict(dict)
            for directory in group:
                subtrees[paths[directory][:level]][directory] = paths[directory][level:]
            for prefix, subtree in subtrees.items():
                group |= {k: prefix[: level - 1] + parts for k, parts in _strip_wrapper_directories(subtree).items()}

    def _find_split_level(self, paths: PathParts) -> int | None:
        """Return the depth of the split directories. One class named `train` among many does not define a split."""
        for level in range(max(map(len, paths.values()), default=0)):
            splits = {name: self._options.infer_split(name) for name in _list_level_names(paths, level)}
            split_counts = Counter(splits.values())
            if None not in split_counts and len(split_counts) > 1:
                return level
            in_train = {parts[1:] for parts in paths.values() if parts[1:] and splits.get(parts[0]) == "train"}
            if level == 0 and len(in_train) > 1 and split_counts[None] <= _MAX_SPLIT_SIBLINGS:
                return level
        return None

    def reject_unknown_split(self, classes: set[str]) -> None:
        """Raise if a sibling of the split directories contains one of `classes`, since it is an unrecognized split."""
        for directory in self._split_siblings:
            if (parts := directory.split("/"))[-1] in classes and len(parts) > 1:
                hint = f"specify it with --split '{parts[-2]}=test', or exclude it with --skip"
                raise InvalidInput(get_parent_directory(directory), f"looks like a split; {hint}")

    def infer_labels(self, directories: Collection[str]) -> dict[str, str]:
        """Return the class of each of `directories` that has one."""
        groups = [
            {name: parts for name, parts in paths.items() if name in directories} for paths in self._groups.values()
        ]
        level = self._options.class_level
        if level and level > (self._options.domain_level or level):
            level -= 1  # The domain's component was removed.
        classes_by_group = [self._infer_classes(_strip_wrapper_directories(paths), level) for paths in groups]
        labels = {label for classes in classes_by_group if len(set(classes.values())) > 1 for label in classes.values()}
        # Competition datasets have an unlabeled test directory, with no subdirectory or only one.
        pairs = (pair for classes in classes_by_group for pair in classes.items())
        return {directory: label for directory, label in pairs if label in labels or not self.splits}

    def _infer_classes(self, paths: PathParts, level: int | None) -> dict[str, str]:
        subtrees: dict[str, PathParts] = defaultdict(dict)
        for directory, parts in paths.items():
            if parts:
                subtrees[parts[0]][directory] = parts[1:]
        if level is None:
            _reject_ambiguous_level(subtrees)
        elif level > 1:
            inner = [self._infer_classes(_strip_wrapper_directories(paths), level - 1) for paths in subtrees.values()]
            return {directory: label for classes in inner for directory, label in classes.items()}
        return {directory: name for name, paths in subtrees.items() for directory in paths}


def _list_level_names(paths: PathParts, level: int = 0) -> list[str]:
    return sorted({parts[level] for parts in paths.values() if len(parts) > level})


def _strip_wrapper_directories(paths: PathParts) -> PathParts:
    """Remove the leading components that all `paths` share."""
    while len(_list_level_names(paths)) == 1 and _list_level_names(paths, 1):
        paths = {directory: parts[1:] for directory, parts in paths.items()}
    return paths


def _reject_ambiguous_level(subtrees: dict[str, PathParts]) -> None:
    inner = {name: _list_level_names(_strip_wrapper_directories(paths)) for name, paths in subtrees.items()}
    for names in (list(inner), *inner.values()):
        other_names = [name for name in names if name.lower() not in _IMAGE_DIRECTORY_NAMES]
        if len(names) > 1 and other_names != names:
            message = f"directories {format_truncated_list(names)} do not look like classes; exclude all but the images"
            hint = f"as in --skip '{(other_names or names)[-1]}', or give --class-level"
            raise InvalidInput("dataset", f"{message}, {hint}")
    nested_names = [names for names in inner.values() if len(names) > 1]
    subdirectory_counts = Counter(name for names in nested_names for name in names)
    repeated_count = sum(count > 1 for count in subdirectory_counts.values())
    if len(inner) > 1 and (2 * len(nested_names) >= len(inner) or repeated_count > 1):
        first = f"the directories {format_truncated_list(inner, 3)} (--class-level 1)"
        second = f"their subdirectories {format_truncated_list(subdirectory_counts, 3)} (--class-level 2)"
        hint = "pass one of these options, or --domain-level with the level that names the domains"
        raise InvalidInput("dataset", f"the classes can be {first} or {second}; {hint}")


def reject_masks(files: Collection[str]) -> None:
    """Raise if a file is named as the segmentation mask of another, since it would be read as an image."""
    stems = {file.rpartition(".")[0] for file in files}
    for name in sorted(stems):
        if (match := re.fullmatch(r"(?i)(.+)([_.-](?:mask|seg|segmentation|gt))", name)) and match[1] in stems:
            raise InvalidInput(name, f"looks like the mask of {match[1]}; exclude masks with --skip '*{match[2]}*'")


def reject_empty_classes(tree: FileTree, classes: dict[str, str], options: ReadOptions) -> None:
    roots = {f"/{directory}/".rpartition(f"/{name}/")[0] for directory, name in classes.items()}
    populated = {f"/{parent}" for directory in classes for parent in (directory, *PurePosixPath(directory).parents)}
    all_directories = {f"/{name}" for name in tree.directories | set(map(get_parent_directory, tree.files)) if name}
    unpopulated = (name[1:] for name in sorted(all_directories - populated) if get_parent_directory(name) in roots)
    if empty := format_truncated_list(options.filter_skipped(unpopulated)):
        raise InvalidInput("dataset", f"no images in class directory {empty}; exclude it with --skip")


def match_labels_to_directories(labels: dict[str, str]) -> dict[str, str]:
    """Map labels to directory names if they correspond one to one at some level. `labels` maps files to labels."""
    directories = {(label, get_parent_directory(file)) for file, label in labels.items()}
    for level in (-1, -2):
        pairs = {(label, ["", *directory.split("/")][level]) for label, directory in directories}
        if len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
            return dict(pairs)
    return {}
