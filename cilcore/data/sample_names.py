"""Maps the entries of a published sample list to stored images, whose order differs from the source's."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cilcore.errors import InvalidInput
from cilcore.spec.shot_lists import FIELD

# For each stored training image, its path in the source or else its row in the training arrays. It is not hashed.
NAMES_FILE = "train_names.json"


def find_train_indices(dataset_directory: Path, entries: Sequence[int | str]) -> list[int]:
    """Return the index of the stored training image for each of `entries`.

    Args:
        dataset_directory: Directory of a decoded dataset.
        entries: Row numbers in the source's training arrays, counting from 0, or paths. A path matches the image with
            the most trailing components in common, if those include its parent directory or are the whole path.

    Raises:
        InvalidInput: An entry matches no image or several, or the dataset was stored without its names.
    """
    file = dataset_directory / NAMES_FILE
    return match_train_names(file.read_bytes() if file.exists() else None, entries)


def match_train_names(content: bytes | None, entries: Sequence[int | str]) -> list[int]:
    """Like `find_train_indices`, for the `content` of `NAMES_FILE`."""
    if content is None:
        message = "was stored without the paths and row numbers of its source; add it again with `cil dataset add`"
        raise InvalidInput("dataset", message)
    names: list[str] = json.loads(content)
    paths = [str(entry).replace("\\", "/") for entry in entries]
    file_names = {path.rpartition("/")[2] for path in paths}
    indices_by_suffix = defaultdict(list)
    for index, name in enumerate(names):
        for suffix in _list_path_suffixes(name) if name.rpartition("/")[2] in file_names else ():
            indices_by_suffix[suffix].append(index)

    def find_index(entry: str) -> int:
        suffixes = _list_path_suffixes(entry)
        matches = next(filter(None, map(indices_by_suffix.get, suffixes[:-1] or suffixes)), [])
        if len(matches) != 1:
            message = f"{entry!r:.200} matches {len(matches)} training images, whose names are like {names[0]!r}"
            raise InvalidInput(FIELD, message)
        return matches[0]

    return list(map(find_index, paths))


def _list_path_suffixes(path: str) -> list[str]:
    """Return the trailing components of `path`, longest first."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
