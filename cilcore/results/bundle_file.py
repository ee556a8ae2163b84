"""The bundle file: a zip of JSON Lines, streamed one run at a time. docs/exports.md specifies the format."""

import io
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import ijson
from pydantic import BaseModel
from pydantic_core import SchemaValidator, from_json, to_json

from cilcore.errors import InvalidInput
from cilcore.results.bundle import BundledScores, BundledStage, BundledStudy, SucceededRun
from cilcore.spec import limits
from cilcore.spec.fields import parse_model
from cilcore.upgrades import bundles as format_1

STUDY_MEMBER = "study.json"
RUNS_MEMBER = "runs.jsonl"
STAGES_MEMBER = "stages.jsonl"
SCORES_MEMBER = "scores.jsonl"
MAX_EXPANDED_BYTES = 2**34
MAX_LINE_BYTES = 2**27
# Each limit is a constant plus a multiple of the file's size. Real bundles expand less than tenfold.
BASE_EXPANDED_BYTES = 2**23
EXPANDED_BYTES_PER_BYTE = 100
BASE_VALUES = 200_000
VALUES_PER_BYTE = 2
MAX_VALUES = 5_000_000
BYTES_PER_PLAN_LIMIT = 2**15
_UNCOMPRESS_HINT = "if the content is genuine, zip it again without compression (`zip -0`)"
NOT_A_BUNDLE_MESSAGE = "is not a bundle; make one with `cil export ID --format bundle`"


class _ChunkBuffer(list[bytes]):
    """A write-only, unseekable file, so that a zip can be streamed while it is written."""

    def write(self, content: bytes) -> int:
        self.append(content)
        return len(content)

    def flush(self) -> None:
        pass


def stream_zip(study: Any, runs: Iterable[Any], stages: Iterable[Any], scores: Iterable[Any]) -> Iterator[bytes]:
    """Yield the bytes of a bundle file. An item of type `bytes` is already JSON. `scores` has one item per run."""
    buffer: Any = _ChunkBuffer()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, items in {
            STUDY_MEMBER: [study],
            RUNS_MEMBER: runs,
            STAGES_MEMBER: stages,
            SCORES_MEMBER: scores,
        }.items():
            # A ZipInfo is stored uncompressed: many equal arms or errors would compress beyond `BundleFile`'s limits.
            with archive.open(zipfile.ZipInfo(name) if name == STUDY_MEMBER else name, "w", force_zip64=True) as member:
                for item in items:
                    member.write((item if isinstance(item, bytes) else to_json(item)) + b"\n")
                    yield from buffer
                    buffer.clear()
    yield from buffer


def is_bundle(file: IO[bytes]) -> bool:
    """Return whether `file` is a bundle of format 1 or 2. A JSON spec is small and has no provenance."""
    start = file.read(limits.MAX_BODY_BYTES)
    is_large = bool(file.read(1))
    return start.startswith(b"PK\3\4") or (start.lstrip().startswith(b"{") and (b'"provenance":' in start or is_large))


class BundleFile:
    """A streaming reader of bundles of format 1 or 2.

    Args:
        file: A seekable binary file, which must stay open while the reader is in use.

    Raises:
        InvalidInput: From the constructor or any iterator, if the file is damaged or expands beyond its limits.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.byte_count = file.seek(0, io.SEEK_END)
        expanded_bytes = BASE_EXPANDED_BYTES + EXPANDED_BYTES_PER_BYTE * self.byte_count
        self._max_expanded_bytes = min(expanded_bytes, MAX_EXPANDED_BYTES)
        self._max_values = min(BASE_VALUES + VALUES_PER_BYTE * self.byte_count, MAX_VALUES)
        self.plan_limit_factor = 1 + self.byte_count / BYTES_PER_PLAN_LIMIT
        file.seek(0)
        with _translate_read_errors():
            self._archive = zipfile.ZipFile(file if file.read(2) == b"PK" else _convert_format_1(file))
            if not {STUDY_MEMBER, RUNS_MEMBER, STAGES_MEMBER, SCORES_MEMBER} <= set(self._archive.namelist()):
                raise InvalidInput("body", NOT_A_BUNDLE_MESSAGE)
            members = self._archive.infolist()
            # Other decompressors allocate a dictionary of whatever size their header declares.
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise InvalidInput("body", "uses a compression method other than deflate")
            self.check_expanded_size(sum(member.file_size for member in members))  # zipfile reads no more than this.
            with self._archive.open(STUDY_MEMBER) as member:
                content = member.read(MAX_LINE_BYTES)
            self._check_value_count(content, STUDY_MEMBER)
            study = from_json(content)
        _check_header(study, BundledStudy.model_fields["format"].default)
        _enable_fail_fast(BundledStudy)
        self.study = parse_model(BundledStudy, study)
        self._check_class_count()

    def check_expanded_size(self, byte_count: int) -> None:
        if byte_count > self._max_expanded_bytes:
            message = f"expands to more than {self._max_expanded_bytes:,} bytes, the limit for a file of its size"
            raise InvalidInput("body", f"{message}; {_UNCOMPRESS_HINT}")

    def _check_class_count(self) -> None:
        """Limit arms x classes, since the planner allocates a value for each class of each arm."""
        datasets = self.study.provenance.datasets
        arms = self.study.spec.arms
        count = sum(len(datasets[arm.dataset_hash].labels) for arm in arms if arm.dataset_hash in datasets)
        if count > self._max_values:
            message = f"arms x classes make {count:,}, and the limit for a file of its size is {self._max_values:,}"
            raise InvalidInput("spec.arms", f"{message}; {_UNCOMPRESS_HINT}")

    def _check_value_count(self, line: bytes, name: str) -> None:
        """Limit the values in `line` by counting separators, since parsed values take far more memory than text."""
        if len(line) > self._max_values < sum(map(line.count, b",:[{")):
            message = f"{name} has a line of more than {self._max_values:,} values, the limit for a file of its size"
            raise InvalidInput("body", f"{message}; {_UNCOMPRESS_HINT}")

    def iter_runs(self) -> Iterator[SucceededRun]:
        return self._iter_lines(SucceededRun, RUNS_MEMBER)

    def iter_stages(self, decode_line: Callable[[bytes], BundledStage] | None = None) -> Iterator[BundledStage]:
        return self._iter_lines(BundledStage, STAGES_MEMBER, decode_line)

    def iter_scores(self, decode_line: Callable[[bytes], BundledScores] | None = None) -> Iterator[BundledScores]:
        return self._iter_lines(BundledScores, SCORES_MEMBER, decode_line)

    def _iter_lines[Model: BaseModel](
        self, model: type[Model], name: str, decode_line: Callable[[bytes], Model] | None = None
    ) -> Iterator[Model]:
        """Parse each line with `decode_line`, which may be faster and stricter than `model`, or else with `model`."""
        _enable_fail_fast(model)
        with _translate_read_errors(), io.BufferedReader(self._archive.open(name), 2**20) as lines:  # type: ignore[type-var]
            for index, line in enumerate(iter(partial(lines.readline, MAX_LINE_BYTES), b"")):
                self._check_value_count(line, name)
                try:
                    yield (decode_line or model.model_validate_json)(line)
                except ValueError:  # Parse it again, more slowly, to name the field.
                    yield parse_model(model, from_json(line), f"{name.removesuffix('.jsonl')}.{index}")


@cache
def _enable_fail_fast(model: type[BaseModel]) -> None:
    """Stop validation at the first invalid item of each container, at any depth, since each error takes a kilobyte."""

    def copy_schema(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(copy_schema, node))
        if not isinstance(node, dict):
            return node
        copy = {key: value if key == "default" else copy_schema(value) for key, value in node.items()}
        return copy | {"fail_fast": True} if node.get("type") in ("list", "tuple", "dict") else copy

    model.__pydantic_validator__ = SchemaValidator(copy_schema(model.__pydantic_core_schema__), _use_prebuilt=False)


@contextmanager
def name_bundle_errors(path: Path) -> Iterator[None]:
    """Raise an `InvalidInput` about a bundle again with `path` as its field."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(str(path), error.cause if error.field == "body" else str(error)) from None


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ijson.JSONError) as error:
        message = str(error).partition("\n")[0]
        raise InvalidInput("body", f"is damaged, or is not a bundle: {message}") from None


def _check_header(study: Any, expected_format: int) -> None:
    if not (isinstance(study, dict) and study.get("format")):
        raise InvalidInput("body", NOT_A_BUNDLE_MESSAGE)
    if study["format"] != expected_format:
        raise InvalidInput("format", f"this version of cilcore cannot read format {study['format']!r:.20}")
    # The provenance nests the submitted document and its layers, so both limits exceed those of a submission.
    document = {field: study.get(field) for field in ("spec", "provenance")}
    limits.check_document(document, MAX_VALUES, 3 * limits.MAX_NESTING_DEPTH)


def _convert_format_1(file: IO[bytes]) -> IO[bytes]:
    """Return a temporary file with the same bundle in format 2."""
    _check_header(header := format_1.read_header(file), 1)
    converted = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as its `BundleFile`.
    with tempfile.TemporaryFile() as scores:
        runs = format_1.split_runs(file, scores)
        scores.seek(0)
        stages = format_1.iter_stages(file)
        converted.writelines(stream_zip(format_1.upgrade_header(header), runs, stages, map(bytes.rstrip, scores)))
    return converted
