"""The retry policy of `ArtifactStore`."""

import errno
import time

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from cilcore import artifacts
from cilcore.artifacts import ArtifactStore, StorageError, StoragePermissionError


@pytest.fixture
def pending_errors(monkeypatch):
    """Errors that successive reads of a `memory://` store raise before a read succeeds."""
    errors = []

    def read_file(*_):
        if errors:
            raise errors.pop(0)
        return b"content"

    monkeypatch.setattr(MemoryFileSystem, "cat_file", read_file)
    monkeypatch.setattr(artifacts, "RETRY_INTERVAL_SECONDS", 0)
    return errors


def test_transient_errors_are_retried_and_logged_once(pending_errors, monkeypatch):
    warnings = []
    monkeypatch.setattr(artifacts.log, "warning", lambda *arguments: warnings.append(arguments))
    pending_errors += [ConnectionError(), RuntimeError(), TimeoutError()]
    assert ArtifactStore("memory://store").read("file") == b"content"
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("error", "retry_timeout", "expected_type"),
    [
        (ConnectionError(), 0, StorageError),
        (PermissionError(), 60, StoragePermissionError),
        (OSError(errno.ENOSPC, "full"), 60, OSError),
        (SystemExit(), 60, SystemExit),
    ],
)
def test_permanent_errors_and_a_zero_timeout_are_not_retried(pending_errors, error, retry_timeout, expected_type):
    pending_errors.append(error)
    with pytest.raises(expected_type) as raised:
        ArtifactStore("memory://store", retry_timeout).read("file")
    assert raised.type is expected_type


def test_retry_timeout_starts_at_the_first_failure(pending_errors, monkeypatch):
    pending_errors += [ConnectionError()] * 10
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0 * (11 - len(pending_errors)))  # Each attempt takes 1,000 s.
    with pytest.raises(StorageError):
        ArtifactStore("memory://store", retry_timeout=600).read("file")
    assert len(pending_errors) == 8
