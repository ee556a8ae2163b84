"""File storage for checkpoints and datasets, in a local directory or at an fsspec URL."""

import errno
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from cilcore.errors import InvalidInput
from cilcore.extras import format_install_hint

log = logging.getLogger(__name__)
RETRY_TIMEOUT_SECONDS = 600
RETRY_INTERVAL_SECONDS = 1.0
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
RESERVED_BYTES = 2**25
S3_DELETE_BATCH_SIZE = 1000

WriteFile = Callable[[Path, bytes], None]


class StorageError(OSError):
    """A remote store is unavailable or rejects a request. Replaces the exception types of the storage libraries."""


class StoragePermissionError(StorageError):
    """The credentials do not permit the request, so it is not retried."""


def get_free_bytes(directory: Path) -> int:
    """Return the free bytes on the disk of `directory`, minus a reserve that keeps a database on it writable."""
    disk = shutil.disk_usage(directory)
    return max(0, disk.free - min(RESERVED_BYTES, disk.total // 16))


def write_atomically(path: Path, content: bytes, temporary_directory: Path | None = None) -> None:
    """Write `content` to a file in `temporary_directory` (default: the parent of `path`) and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = (temporary_directory or path.parent) / f".{path.name}.{secrets.token_hex(4)}"
    try:
        with temporary_file.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_file.replace(path)
    finally:
        temporary_file.unlink(missing_ok=True)


class ArtifactStore:
    """A thread-safe, blocking file store. Paths are relative to its root, and `write` is atomic.

    A call to a remote store raises `StorageError` if the store stays unavailable for `retry_timeout`, and
    `StoragePermissionError` immediately if access is denied. A local store raises plain `OSError`, with an errno in
    `DISK_FULL_ERRNOS` if the disk is full.

    Args:
        url: Local directory or fsspec URL.
        retry_timeout: Seconds for which a failed remote call is retried. 0 disables retries.

    Raises:
        InvalidInput: `url` is malformed, or the library for its protocol is not installed.
    """

    def __init__(self, url: str, retry_timeout: float = RETRY_TIMEOUT_SECONDS) -> None:
        self._file_system, self._root = _open_file_system(url)
        self._retry_timeout = retry_timeout
        self.directory = Path(self._root) if isinstance(self._file_system, LocalFileSystem) else None
        """Root of a local store, or None for a remote store."""

    def check_access(self) -> None:
        """Write, read, list and delete a probe file in a remote store, to detect misconfiguration before any job."""
        if self.directory is None:
            directory = f".probe-{secrets.token_hex(4)}"
            self.write(probe := f"{directory}/probe", b"probe")
            try:
                if self.read(probe) != b"probe" or probe not in self.list_file_sizes(directory):
                    raise StoragePermissionError(
                        f"the artifact store cannot read or list {probe}; check its credentials"
                    )
            finally:
                self.remove_files([probe])

    def read(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it does not exist."""
        try:
            return self._call_with_retry(self._file_system.cat_file, self._resolve_path(path))
        except FileNotFoundError:
            return None

    def write(self, path: str, content: bytes, write_file: WriteFile = write_atomically) -> None:
        """Create or replace `path`. `write_file` applies only to a local store."""
        if self.directory:
            if len(content) > (self.get_free_bytes() or 0):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.directory))
            write_file(self.directory / path, content)
        else:
            self._write_with_retry(self._file_system.pipe_file, self._resolve_path(path), content)

    def upload_file(self, file: Path, path: str) -> None:
        self._write_with_retry(self._file_system.put_file, str(file), self._resolve_path(path))

    def download_file(self, path: str, file: Path) -> None:
        self._call_with_retry(self._file_system.get_file, self._resolve_path(path), str(file))

    def list_file_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each file below `directory`, by path. A missing directory has no files."""
        details_by_path = self._call_with_retry(
            lambda: self._file_system.find(self._resolve_path(directory), detail=True)
        )
        return {name.removeprefix(f"{self._root}/"): details["size"] for name, details in details_by_path.items()}

    def remove_files(self, paths: Iterable[str]) -> None:
        """Delete `paths`, ignoring missing files. Raise `OSError` if a file cannot be deleted."""
        full_paths = [self._resolve_path(path) for path in paths]
        if "s3" in self._file_system.protocol:
            for start in range(0, len(full_paths), S3_DELETE_BATCH_SIZE):
                self._call_with_retry(self._remove_from_s3, full_paths[start : start + S3_DELETE_BATCH_SIZE])
            return
        for path in full_paths:
            with suppress(FileNotFoundError):
                self._call_with_retry(self._file_system.rm_file, path)
            if self.directory:
                with suppress(OSError):  # Fails unless the directory is empty.
                    Path(path).parent.rmdir()

    def _remove_from_s3(self, full_paths: list[str]) -> None:
        """Delete one batch. S3 reports per-key errors in a successful response, which s3fs's `rm` ignores."""
        keys = [{"Key": self._file_system.split_path(path)[1]} for path in full_paths]
        bucket = self._file_system.split_path(full_paths[0])[0]
        response = self._file_system.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True})
        for error in response.get("Errors", []):
            error_type = PermissionError if error["Code"] == "AccessDenied" else OSError
            raise error_type(f"{error['Code']} on deleting {error['Key']}")

    def get_free_bytes(self) -> int | None:
        """Return the free bytes of a local store, or None for a remote store."""
        if self.directory is None:
            return None
        self.directory.mkdir(parents=True, exist_ok=True)
        return get_free_bytes(self.directory)

    def _resolve_path(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _write_with_retry(self, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._call_with_retry(call, *arguments)
        except FileNotFoundError as error:
            raise StorageError(f"the artifact store has no {self._root} ({error}); check CIL_ARTIFACTS_URL") from None

    def _call_with_retry[Result](self, call: Callable[..., Result], *arguments: Any) -> Result:
        """Retry a remote call during an outage, so that the checkpoint of a finished task is not lost."""
        if self.directory:
            return call(*arguments)
        deadline = None

        def is_deadline_exceeded(_: RetryCallState) -> bool:
            nonlocal deadline  # It starts at the first failure, because one upload can take longer than the timeout.
            deadline = deadline or time.monotonic() + self._retry_timeout
            return time.monotonic() >= deadline

        retrying = Retrying(
            retry=retry_if_exception(_is_transient_error),
            stop=is_deadline_exceeded,
            wait=wait_fixed(RETRY_INTERVAL_SECONDS),
            before_sleep=self._log_first_retry,
            reraise=True,
        )
        try:
            return retrying(call, *arguments)
        except Exception as error:
            if _is_transient_error(error):
                message = f"the artifact store is unavailable ({_format_error(error)}); try again shortly"
                raise StorageError(message) from None
            if _is_permission_error(error):
                message = f"the artifact store denied access ({_format_error(error)}); check its credentials"
                raise StoragePermissionError(message) from None
            raise

    def _log_first_retry(self, state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            message = _format_error(state.outcome.exception())
            log.warning("The artifact store is unavailable; retrying for up to %g s: %s", self._retry_timeout, message)


def _is_transient_error(error: BaseException) -> bool:
    is_permanent = isinstance(error, FileNotFoundError) or getattr(error, "errno", 0) in DISK_FULL_ERRNOS
    return isinstance(error, Exception) and not is_permanent and not _is_permission_error(error)


def _format_error(error: BaseException | None) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _is_permission_error(error: Exception) -> bool:
    # Match the type by name, because botocore is optional.
    return isinstance(error, PermissionError) or type(error).__name__.endswith("CredentialsError")


def _open_file_system(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    is_s3 = url.startswith(("s3://", "s3a://"))
    try:
        file_system, root = fsspec.url_to_fs(url, use_listings_cache=False, **(_build_s3_options(url) if is_s3 else {}))
    except (ImportError, ValueError) as error:
        is_s3fs_missing = is_s3 and isinstance(error, ImportError)
        message = f"needs s3fs; {format_install_hint('s3')}" if is_s3fs_missing else str(error)
        raise InvalidInput("CIL_ARTIFACTS_URL", message) from None
    if is_s3:
        file_system.retries = 1
    return file_system, root


def _build_s3_options(url: str) -> dict[str, Any]:
    """Validate `url` and limit botocore's retries, which multiply with those of s3fs and can take minutes."""
    if not (bucket := url.split("/")[2]) or {":", "@"} & set(bucket):
        raise ValueError("must have the form s3://BUCKET/PREFIX, with the credentials in the AWS_* variables")
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"config_kwargs": {"retries": {"total_max_attempts": 2}} | configured}
