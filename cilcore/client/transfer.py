"""Uploads and downloads, shared by the CLI and the Python client."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from pydantic_core import from_json

from cilcore.client.connection import Connection, build_experiment_path
from cilcore.errors import CilError
from cilcore.jsontypes import Json

if TYPE_CHECKING:
    from cilcore.data.options import ReadOptions

CHUNK_BYTES = 2**20
ProgressCallback = Callable[[str, int, int], None]


def _iter_chunks(file: Path, progress: ProgressCallback = lambda *_: None) -> Iterator[bytes]:
    with file.open("rb") as source:
        sent_bytes = 0
        while chunk := source.read(CHUNK_BYTES):
            yield chunk
            progress("Uploading", sent_bytes := sent_bytes + len(chunk), file.stat().st_size)


@contextmanager
def _poll_decoding_progress(connection: Connection, name: str, progress: ProgressCallback) -> Iterator[None]:
    """Poll the decoding progress in a thread, since the upload request blocks until decoding ends."""
    from cilcore.data.samples import report_progress

    stop_event = threading.Event()

    def poll_progress() -> None:
        while not stop_event.wait(0.5):
            with suppress(CilError):
                state = connection.get_json(f"{_build_path('datasets', name)}/progress")
                if state["total"] and not stop_event.is_set():
                    report_progress(progress, "Decoding", state["done"], state["total"])

    threading.Thread(target=poll_progress, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def check_upload(connection: Connection, name: str) -> None:
    """Validate `name` and the token before packing a dataset, which can take minutes."""
    from cilcore.data.dataset_store import validate_dataset_name

    validate_dataset_name(name)
    connection.require_write_access()


def preview_dataset(
    source: Path,
    options: ReadOptions,
    progress: ProgressCallback,
    manifest_path: Path | None = None,
    converter_file: Path | None = None,
) -> Json:
    """Return how `source` would be read. Runs in this process, without a service."""
    from cilcore.data.converter_plugins import load_converter
    from cilcore.data.decode import preview_source
    from cilcore.data.samples import report_progress

    converter = load_converter(converter_file) if converter_file else None
    on_progress = partial(report_progress, progress, "Reading")
    preview = preview_source(source, options, manifest_path=manifest_path, converter=converter, progress=on_progress)
    return preview.model_dump(mode="json")


def upload_dataset(
    connection: Connection,
    name: str,
    source: Path,
    options: ReadOptions | None,
    progress: ProgressCallback,
    replace: bool = True,
    converter_file: Path | None = None,
) -> Json:
    from cilcore.data.options import ReadOptions
    from cilcore.data.pack import pack_source
    from cilcore.data.readers.sources import resolve_options

    options = options or ReadOptions()
    with tempfile.TemporaryDirectory() as temp_directory, ExitStack() as exit_stack:
        if converter_file:  # The service runs no plug-in, so it receives the manifest and its images.
            manifest_path = Path(temp_directory) / "converted.manifest.csv"
            preview_dataset(source, options, progress, manifest_path, converter_file)
            source = manifest_path
            options = ReadOptions(size=options.size, bits=options.bits)
        query = resolve_options(source, options).model_dump(exclude_defaults=True)
        query |= {} if replace else {"replace": False}
        content = partial(_iter_chunks, pack_source(source, Path(temp_directory), options), progress)
        exit_stack.enter_context(_poll_decoding_progress(connection, name, progress))
        return connection.send_request("PUT", _build_path("datasets", name), content, params=query, timeout=None).json()


def delete_dataset(connection: Connection, name: str, dry_run: bool = False) -> Json:
    response = connection.send_request("DELETE", _build_path("datasets", name), params={"dry_run": dry_run})
    # A 404 is returned only if an earlier attempt deleted the dataset and its response was lost.
    return response.json() if response.is_success else {"name": name, "freed_bytes": 0, "experiments": [], "note": ""}


def upload_weights(connection: Connection, name: str, file: Path) -> Json:
    from cilcore.data.weights_store import validate_weights_file, validate_weights_name

    validate_weights_name(name)
    validate_weights_file(file, str(file))
    connection.require_write_access()
    content = partial(_iter_chunks, file)
    return connection.send_request("PUT", _build_path("weights", name), content, timeout=None).json()


def delete_weights(connection: Connection, name: str) -> None:
    connection.delete_resource(_build_path("weights", name))


def _build_path(collection: str, name: str) -> str:
    return f"/{collection}/{quote(name, safe='').replace('.', '%2E')}"


def upload_results(connection: Connection, sources: Sequence[Path]) -> Json:
    """Upload one bundle, or the output directories of one `cil run` study."""
    from cilcore.results import bundle_file

    content: Callable[[], Any]
    if len(sources) == 1 and not sources[0].is_dir():
        sources[0].open("rb").close()  # Fail before the request if the file is unreadable.
        content = partial(_iter_chunks, sources[0])
    else:
        from cilcore.storage.files.run_directory import stream_directories

        content = partial(stream_directories, sources)
    connection.require_write_access()
    with bundle_file.name_bundle_errors(sources[0]):
        return connection.send_request("POST", "/bundles", content, timeout=None).json()


@contextmanager
def download_export(connection: Connection, experiment_id: str, **query: Any) -> Iterator[tuple[str, IO[bytes]]]:
    """Download an export to a temporary file, and yield its file name and the open file."""
    with tempfile.TemporaryFile() as file:
        response = connection.send_request(
            "GET", build_experiment_path(experiment_id, "export"), output_file=file, params=query
        )
        file.seek(0)
        yield Path(response.headers["content-disposition"].partition("filename=")[2].strip('"')).name, file


def iter_log_events(connection: Connection, experiment_id: str, offset: int = 0, **query: Any) -> Iterator[Json]:
    """Download the log in one request, since each page of a long log would cost as much as the entire log."""
    with tempfile.TemporaryFile() as file:
        connection.send_request(
            "GET",
            build_experiment_path(experiment_id, "logs.jsonl"),
            output_file=file,
            params={"offset": offset, **query},
        )
        file.seek(0)
        yield from map(from_json, file)


def save_file(name: str, content: IO[bytes], target: Path) -> Path:
    """Copy `content` to `target`, or to `target / name` if `target` is a directory. Return the path."""
    path = target / name if target.is_dir() else target
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    return path
