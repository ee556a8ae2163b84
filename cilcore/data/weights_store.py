"""Content-addressed storage of backbone weights in the artifact store. Names point to content hashes."""

import hashlib
import json
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from cilcore.artifacts import ArtifactStore
from cilcore.errors import Conflict, InvalidInput
from cilcore.spec.fields import suggest_name
from cilcore.spec.weights import HASH_PATTERN, NAME_PATTERN

MAX_WEIGHTS_BYTES = 16 * 2**30
MAX_HEADER_BYTES = 2**24
CONVERSION_HINT = (
    'convert a file that you trust with `state = torch.load("FILE.pth", "cpu", weights_only=True)`, select the '
    'backbone\'s tensors if it is nested, and call `safetensors.torch.save_file(state, "FILE.safetensors")`'
)
_create_hasher = partial(hashlib.blake2b, digest_size=16)


class StoredWeights(BaseModel):
    name: str
    """The name, or the content hash if no name refers to the content."""
    hash: str
    size_bytes: int


def validate_weights_name(name: str) -> str:
    """Return `name` in lower case, so that it is unique on a case-insensitive file system."""
    if not re.fullmatch(NAME_PATTERN, name) or re.fullmatch(HASH_PATTERN, name.lower()):
        message = "must be 1 to 100 letters, digits, dots, dashes or underscores, and not a hash"
        raise InvalidInput("name", f"{message}, not {name!r:.120}")
    return name.lower()


def validate_weights_file(file: Path, field: str) -> None:
    """Raise `InvalidInput` for `field` unless `file` is a complete safetensors file. Only its header is read."""
    if (size := file.stat().st_size) > MAX_WEIGHTS_BYTES:
        raise InvalidInput(field, f"has {size:,} bytes; the limit is {MAX_WEIGHTS_BYTES:,}")
    with file.open("rb") as source:
        prefix = source.read(8)
        header_size = int.from_bytes(prefix, "little")
        try:
            header = json.loads(source.read(header_size) if header_size <= MAX_HEADER_BYTES else b"")
            data_size = max(int(tensor["data_offsets"][1]) for name, tensor in header.items() if name != "__metadata__")
        except ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError:
            is_pickle = prefix.startswith((b"PK", b"\x80"))
            problem = "is a pickle or a zip file, which is never loaded" if is_pickle else "is not a safetensors file"
            raise InvalidInput(field, f"{problem}; {CONVERSION_HINT}") from None
    if size != (expected_size := len(prefix) + header_size + data_size):
        raise InvalidInput(field, f"has {size:,} bytes, but its header describes {expected_size:,}; copy it again")


def hash_weights_file(file: Path) -> str:
    with file.open("rb") as source:
        return hashlib.file_digest(source, _create_hasher).hexdigest()


class WeightsStore:
    """Stores, names and looks up safetensors files."""

    def __init__(self, artifacts: ArtifactStore) -> None:
        self._artifacts = artifacts

    def add_file(self, file: Path, content_hash: str) -> None:
        path = f"weights/files/{content_hash}"
        if (directory := self._artifacts.directory) is None:
            self._artifacts.upload_file(file, path)
            return
        (target := directory / path).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent.parent, prefix=".") as staging_directory:
            Path(shutil.copyfile(file, Path(staging_directory) / content_hash)).replace(target)

    def assign_name(self, name: str, content_hash: str) -> None:
        self._artifacts.write(f"weights/names/{name}", content_hash.encode())

    def get_hash(self, name: str) -> str | None:
        is_valid = re.fullmatch(NAME_PATTERN, name)
        content = self._artifacts.read(f"weights/names/{name.lower()}") if is_valid else None
        return content.decode() if content else None

    def list_weights(self) -> list[StoredWeights]:
        """Return the named weights, and then the content that no name refers to."""
        sizes = self._list_sizes("files")
        hashes = {name: self.get_hash(name) or "" for name in self._list_sizes("names")}
        hashes |= {content_hash: content_hash for content_hash in sizes if content_hash not in hashes.values()}
        return [
            StoredWeights(name=name, hash=content_hash, size_bytes=sizes[content_hash])
            for name, content_hash in hashes.items()
            if content_hash in sizes
        ]

    def read_content(self, content_hash: str) -> bytes:
        is_valid = re.fullmatch(HASH_PATTERN, content_hash)  # A hash from a model file is unvalidated.
        content = self._artifacts.read(f"weights/files/{content_hash}") if is_valid else None
        if content is None or _create_hasher(content).hexdigest() != content_hash:
            raise Conflict(f"weights {content_hash:.32} are missing or damaged; add the file again")
        return content

    def remove_name(self, name: str) -> None:
        self._artifacts.remove_files([f"weights/names/{name}"])

    def remove_content(self, content_hash: str) -> None:
        self._artifacts.remove_files([f"weights/files/{content_hash}"])

    def pin_name(self, reference: str) -> str:
        """Return `NAME@HASH` for a stored name, hash or `NAME@HASH`. `reference` is never opened as a path."""
        name, _, content_hash = reference.partition("@")
        content_hash = content_hash or self.get_hash(name) or name
        if re.fullmatch(NAME_PATTERN, name) and content_hash in self._list_sizes("files"):
            return f"{name}@{content_hash}"
        hint = "a service reads no path, so store the file with `cil weights add NAME FILE` and write its name"
        names = suggest_name(name, self._list_sizes("names"))
        raise InvalidInput("network.weights", f"unknown weights {reference!r:.200}; {hint}; {names}")

    def pin_path(self, reference: str) -> str:
        """Store the local file `reference` and return `NAME@HASH`. If there is no such file, use `pin_name`."""
        file = Path(reference).expanduser()
        if not file.is_file():
            try:
                return self.pin_name(reference)
            except InvalidInput:
                message = f"{file.absolute()} is not a file, and no stored weights have the name {reference!r:.200}"
                raise InvalidInput("network.weights", message) from None
        validate_weights_file(file, "network.weights")
        self.add_file(file, content_hash := hash_weights_file(file))
        name = re.sub("[^A-Za-z0-9._-]", "_", file.stem).lstrip("._-")[:100]
        return f"{name or 'weights'}@{content_hash}"

    def _list_sizes(self, directory: str) -> dict[str, int]:
        sizes = {
            Path(path).name: size for path, size in self._artifacts.list_file_sizes(f"weights/{directory}").items()
        }
        return {name: sizes[name] for name in sorted(sizes) if not name.startswith(".")}
