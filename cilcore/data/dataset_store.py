"""Content-addressed storage of decoded datasets in the artifact store. Names point to content hashes."""

import hashlib
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from cilcore import __version__
from cilcore.artifacts import RETRY_TIMEOUT_SECONDS, ArtifactStore
from cilcore.data.derived import DerivedCache
from cilcore.data.options import ReadOptions
from cilcore.data.sample_names import NAMES_FILE, match_train_names
from cilcore.data.samples import ProgressCallback
from cilcore.errors import Conflict, InvalidInput
from cilcore.file_lease import FileLease
from cilcore.settings import Settings
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.dataset_info import INFO_FILE, MARGINS_FILE, DatasetInfo
from cilcore.spec.fields import normalize_name, suggest_name

BUILTIN_NAMES = {info.hash: name for name, info in BUILTIN_DATASETS.items()}
_FORMER_NAMES_DIRECTORY = "datasets/former-names"  # A file HASH/NAME records that NAME once pointed to HASH.


def validate_dataset_name(name: str) -> str:
    """Return the normalized `name`. A variant of a built-in name, such as `CIFAR-100`, overrides that built-in."""
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name := normalize_name(name, BUILTIN_DATASETS)):
        rule = "1 to 100 characters from A-Z, a-z, 0-9, '.', '-' and '_', starting with a letter or digit"
        raise InvalidInput("name", f"must be {rule}, not {name!r}")
    return name


class DatasetStore:
    """Stores, names and looks up decoded datasets.

    Args:
        settings: Provides the artifact store's URL and the home directory for local copies.
        retry_timeout: Seconds for which a failed call to a remote store is retried.
    """

    def __init__(self, settings: Settings, retry_timeout: float = RETRY_TIMEOUT_SECONDS) -> None:
        self.artifacts = ArtifactStore(settings.artifacts_url, retry_timeout)
        # Training memory-maps the arrays, so a remote store needs a local copy.
        self.directory = (self.artifacts.directory or settings.home / "cache") / "datasets"

    def add_dataset(self, write: Callable[[Path], DatasetInfo]) -> DatasetInfo:
        """Store a dataset. A failed `write` leaves no files.

        Args:
            write: Writes the dataset into the empty directory that it receives, and returns its info.

        Returns:
            The info that `write` returned.
        """
        return self._commit_dataset(
            lambda staging_directory: self._upload_dataset(write(staging_directory), staging_directory)
        )

    def decode_source(
        self,
        source: Path,
        options: ReadOptions | None = None,
        progress: ProgressCallback | None = None,
        validate_info: Callable[[DatasetInfo], DatasetInfo] = lambda info: info,
    ) -> DatasetInfo:
        """Decode and store `source`, without naming it.

        Args:
            source: Directory, archive, table or array file.
            options: How to read `source`.
            progress: Receives the decoded and the total image count.
            validate_info: Called with the info before the dataset is stored. Returns it, or raises to reject it.

        Raises:
            InvalidInput: `source` is unreadable, ambiguous or over a limit.
        """
        from cilcore.data.decode import decode  # Imports Pillow, which planning does not require.

        return self.add_dataset(
            lambda target: validate_info(decode(source, target, progress=progress, **dict(options or {})))
        )

    def decode_source_cached(self, source: Path, options: ReadOptions, progress: ProgressCallback) -> DatasetInfo:
        """Call `decode_source`, cached by the content of `source`. A lease serializes concurrent processes."""
        from cilcore.data.pack import hash_source

        key = f"{__version__}-{hash_source(source, options)}"
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLease(self.directory / f".{key}.lease"):
            # Cache the full info: the stored info may have the notes of another source with the same images.
            info = _parse_info(self.artifacts.read(f"datasets/sources/{key}.json"))
            if info is None or self.read_info(info.hash) is None or not _is_complete(self.directory / info.hash):
                info = self.decode_source(source, options, progress)
                self.artifacts.write(f"datasets/sources/{key}.json", info.model_dump_json().encode())
        return info

    def decode_for_study(
        self, source: Path, options: ReadOptions, progress: ProgressCallback, used: Mapping[str, DatasetInfo]
    ) -> DatasetInfo:
        """Call `decode_source_cached`. If the study `used` centre squares of `source`, return those instead."""
        from cilcore.data.writing.sizing import CENTRE_CROP_NOTE

        sides = {info.shape[0] for info in used.values() if any(CENTRE_CROP_NOTE in note for note in info.notes)}
        for side in () if options.size else sorted(sides):
            if (
                info := self.decode_source_cached(source, options.model_copy(update={"size": side}), progress)
            ).hash in used:
                return info
        return self.decode_source_cached(source, options, progress)

    def assign_name(self, name: str, info: DatasetInfo) -> None:
        """Point `name` to `info.hash`, and record it as a former name of the hash that it replaces."""
        # Without the suffix, `Birds` and `birds` collide on a case-insensitive file system.
        case_suffix = "" if name == name.lower() else f"~{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        previous_hash = self.get_hash(name) if name in self._list_name_files() else None
        if previous_hash and previous_hash != info.hash:
            self.artifacts.write(f"{_FORMER_NAMES_DIRECTORY}/{previous_hash}/{name}{case_suffix}", b"")
        self.artifacts.write(f"datasets/names/{name}{case_suffix}", info.hash.encode())

    def list_former_names(self) -> defaultdict[str, list[str]]:
        """Map the hash of each replaced dataset to the names that pointed to it."""
        former_names = defaultdict(list)
        for path in map(Path, sorted(self.artifacts.list_file_sizes(_FORMER_NAMES_DIRECTORY))):
            if not path.name.startswith("."):
                former_names[path.parent.name].append(path.name.partition("~")[0])
        return former_names

    def list_unnamed_hashes(self) -> list[str]:
        """Return the hashes of the stored datasets that no name points to."""
        matches = (re.match("datasets/([0-9a-f]{32})/", path) for path in self.artifacts.list_file_sizes("datasets"))
        return sorted({match[1] for match in matches if match}.difference(map(self.get_hash, self.list_names())))

    def resolve_name(self, name: str) -> str:
        """Return the canonical form of `name` (`cifar100` for `CIFAR-100`), or `name` if no dataset matches."""
        return name if name in BUILTIN_DATASETS else normalize_name(name, self.list_names())

    def list_names(self) -> list[str]:
        return sorted({*BUILTIN_DATASETS, *self._list_name_files()})

    def _list_name_files(self) -> dict[str, str]:
        """Map names to paths. A path with a case suffix sorts last, so it overrides a legacy path without one."""
        files = {
            Path(path).name.partition("~")[0]: path for path in sorted(self.artifacts.list_file_sizes("datasets/names"))
        }
        return {name: path for name, path in files.items() if not name.startswith(".")}

    def read_info(self, content_hash: str) -> DatasetInfo | None:
        return _parse_info(self.artifacts.read(f"datasets/{content_hash}/{INFO_FILE}"))

    def find_train_indices(self, content_hash: str, entries: Sequence[int | str]) -> list[int] | None:
        """Return the stored index of each of a shot list's `entries`, or None if the dataset is not decoded yet."""
        if self.read_info(content_hash) is None:
            return None
        return match_train_names(self.artifacts.read(f"datasets/{content_hash}/{NAMES_FILE}"), entries)

    def get_hash(self, name: str) -> str | None:
        """Return the content hash for the canonical `name`, or None if the name is unknown."""
        # Read a built-in name directly: a listing hides I/O errors, which would silently ignore an override.
        file = f"datasets/names/{name}" if name in BUILTIN_DATASETS else self._list_name_files().get(name)
        stored_hash = self.artifacts.read(file) if file else None
        return (
            stored_hash.decode() if stored_hash else BUILTIN_DATASETS[name].hash if name in BUILTIN_DATASETS else None
        )

    def find_dataset(self, name: str, pinned_hash: str | None = None) -> DatasetInfo:
        """Return the info of a stored or built-in dataset.

        Args:
            name: Dataset name, in any variant that `resolve_name` accepts.
            pinned_hash: Content hash that takes precedence over `name`.

        Raises:
            InvalidInput: The name (field `dataset`) or the hash (field `dataset_hash`) is unknown.
        """
        content_hash = pinned_hash or self.get_hash(self.resolve_name(name))
        if content_hash is None:
            raise InvalidInput("dataset", f"unknown dataset {name!r}; {suggest_name(name, self.list_names())}")
        if info := self.read_info(content_hash) or BUILTIN_DATASETS.get(BUILTIN_NAMES.get(content_hash, "")):
            return info
        raise InvalidInput("dataset_hash", f"no dataset here has this content; add it with `cil dataset add {name}`")

    def get_local_directory(self, content_hash: str) -> Path | None:
        """Return the local directory of a dataset, downloading it from a remote store if necessary.

        Returns:
            None if the dataset is not stored, or is a built-in that must be decoded again.

        Raises:
            Conflict: The files of a dataset that is not built in are corrupt.
        """
        directory = self.directory / content_hash
        if not _is_complete(directory) and self.artifacts.directory is None and (info := self.read_info(content_hash)):
            self._commit_dataset(lambda target: self._download_dataset(info, target))
        if _is_complete(directory):
            return directory
        if directory.is_dir() and content_hash not in BUILTIN_NAMES:
            raise Conflict(
                f"the files of dataset {content_hash} are damaged; `cil dataset add` it again to repair them"
            )
        return None

    def get_size_bytes(self, content_hash: str) -> int:
        """Return the total size of the dataset's arrays and of its derived arrays, local and remote."""
        derived = DerivedCache(self.directory, self.artifacts).list_file_sizes(content_hash)
        return sum((self.artifacts.list_file_sizes(f"datasets/{content_hash}") | derived).values())

    def remove_dataset(self, content_hash: str) -> None:
        """Delete a dataset. The info file is deleted first, so an interrupted deletion leaves no valid dataset."""
        self.artifacts.remove_files([f"datasets/{content_hash}/{INFO_FILE}"])
        for prefix in ("datasets", "datasets/derived", _FORMER_NAMES_DIRECTORY):
            self.artifacts.remove_files(self.artifacts.list_file_sizes(f"{prefix}/{content_hash}"))
        for directory in (self.directory / content_hash, self.directory / "derived" / content_hash):
            if directory.exists():
                shutil.rmtree(directory)

    def remove_name(self, name: str) -> None:
        files = self.artifacts.list_file_sizes(_FORMER_NAMES_DIRECTORY) | self.artifacts.list_file_sizes(
            "datasets/names"
        )
        self.artifacts.remove_files(path for path in files if Path(path).name.partition("~")[0] == name)

    def _upload_dataset(self, info: DatasetInfo, staging_directory: Path) -> DatasetInfo:
        """Upload to a remote store. Precedes the local commit, so every local dataset is available to all hosts."""
        if self.artifacts.directory is None:
            for file in _list_files_info_last(staging_directory):
                self.artifacts.upload_file(file, f"datasets/{info.hash}/{file.name}")
        return info

    def _download_dataset(self, info: DatasetInfo, target: Path) -> DatasetInfo:
        for path in self.artifacts.list_file_sizes(f"datasets/{info.hash}"):
            self.artifacts.download_file(path, target / Path(path).name)
        return info

    def _commit_dataset(self, write: Callable[[Path], DatasetInfo]) -> DatasetInfo:
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.directory, prefix=".") as temporary_directory:
            (staging_directory := Path(temporary_directory) / "draft").mkdir()
            info = write(staging_directory)
            try:
                staging_directory.rename(self.directory / info.hash)
            except OSError:
                # The directory exists but may be corrupt. Existing memory maps of the replaced files stay valid.
                for file in _list_files_info_last(staging_directory):
                    file.replace(self.directory / info.hash / file.name)
        return info


def _list_files_info_last(directory: Path) -> list[Path]:
    """List the files with the info file last, because its presence marks the dataset as complete."""
    return sorted(directory.glob("*.*"), key=lambda file: file.name == INFO_FILE)


def _parse_info(content: bytes | None) -> DatasetInfo | None:
    """Return None for missing or corrupt `content`, so that adding the dataset again repairs it."""
    try:
        return DatasetInfo.model_validate_json(content or b"")
    except ValidationError:
        return None


def _is_complete(directory: Path) -> bool:
    """Return whether all files are valid. NumPy cannot memory-map a truncated array."""
    import numpy as np

    try:
        info = _parse_info((directory / INFO_FILE).read_bytes())
        names = ["train_images.npy", "train_classes.npy", "test_images.npy", "test_classes.npy"]
        for name in [*names, MARGINS_FILE] if info and info.margin else names:
            np.load(directory / name, mmap_mode="r")
        return info is not None
    except FileNotFoundError, ValueError, EOFError:
        return False
