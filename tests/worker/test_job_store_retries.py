"""`SqlJobStore` retries writes while the database is unavailable or the disk is full."""

import errno
from unittest.mock import Mock

import pytest
from sqlalchemy import exc

from cilcore.scheduling.jobs import JobStopped
from cilcore_worker import job_store as job_store_module
from tests.support.specs import make_tiny_spec


@pytest.fixture
def claimed_job(api, monkeypatch):
    monkeypatch.setattr(job_store_module, "RETRY_INTERVAL_SECONDS", 0)
    experiment = api.submit(make_tiny_spec())
    _, job_store = api.create_worker()
    return experiment, job_store, job_store.claim_job()


def test_transaction_is_retried_until_the_database_is_available(api, claimed_job, monkeypatch):
    experiment, job_store, job = claimed_job
    with monkeypatch.context() as patch:
        patch.setattr(
            api.database, "write", Mock(side_effect=[exc.TimeoutError(), exc.TimeoutError(), api.database.write()])
        )
        job_store.fail_job(job, "the error", retry=False)
    assert api.runs(experiment)[0]["error"] == "the error"


def test_checkpoint_write_is_retried_on_a_full_disk_with_one_warning(api, claimed_job, monkeypatch):
    experiment, job_store, job = claimed_job
    write = Mock(side_effect=[OSError(errno.ENOSPC, "full"), OSError(errno.ENOSPC, "full"), None])
    monkeypatch.setattr(api.artifacts, "write", write)
    job_store.replace_checkpoint(job, "path", b"weights")
    assert write.call_count == 3
    assert [event["level"] for event in api.get(f"/experiments/{experiment}/logs")["items"]].count("warning") == 1


@pytest.mark.parametrize(
    ("error_number", "expected_type"), [(errno.ENOSPC, JobStopped), (errno.EACCES, PermissionError)]
)
def test_checkpoint_write_is_not_retried_for_a_stopped_job(api, claimed_job, monkeypatch, error_number, expected_type):
    _, job_store, job = claimed_job
    monkeypatch.setattr(api.artifacts, "write", Mock(side_effect=OSError(error_number, "failed")))
    job.stop_event.set()
    with pytest.raises(expected_type):
        job_store.replace_checkpoint(job, "path", b"weights")
