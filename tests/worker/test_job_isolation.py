"""A job that exits, blocks or runs for long does not block the jobs of other studies."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import pytest

from cilcore.errors import CilError
from cilcore.learn.runtime import loader
from cilcore.learn.training import trainer
from cilcore.scheduling.jobs import Job
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore_worker import job_store as job_store_module
from tests.support.deployments import make_npz_bytes, upload_dataset
from tests.support.engine import run_spec
from tests.support.job_stores import get_reference_results, make_small_spec
from tests.support.servers import wait_until
from tests.support.specs import extract_results, make_tiny_spec


def test_sys_exit_in_training_fails_the_run(api, monkeypatch):
    monkeypatch.setattr(trainer, "train_phase", lambda *_, **__: sys.exit(3))
    for (failed,) in (api.runs(api.run_experiment(make_tiny_spec())), run_spec(make_tiny_spec())):
        assert (failed["status"], "called sys.exit(3)" in failed["error"]) == ("failed", True)


def test_exclusive_job_can_be_stopped_while_waiting_for_slots(api):
    api.submit(make_tiny_spec(seeds=2))
    device, job_store = api.create_worker(lanes=2)
    assert device._acquire_slots(job_store.claim_job())
    exclusive_job = job_store.claim_job()
    exclusive_job.run_exclusively = True
    with ThreadPoolExecutor(1) as pool:
        acquisition = pool.submit(device._acquire_slots, exclusive_job)
        time.sleep(0.3)
        assert not acquisition.done()
        exclusive_job.stop_event.set()
        assert acquisition.result(timeout=2) is None


@pytest.mark.slow
def test_stalled_download_blocks_no_other_dataset_and_fails_all_its_stages(api, monkeypatch):
    download_released = threading.Event()
    downloads = []
    ensure_directory = loader.ensure_dataset_directory

    def fetch_with_stall(datasets, content_hash):
        if content_hash != BUILTIN_DATASETS["digits"].hash:
            return ensure_directory(datasets, content_hash)
        downloads.append(content_hash)
        download_released.wait(60)
        raise CilError("could not download digits")

    monkeypatch.setattr(loader, "ensure_dataset_directory", fetch_with_stall)
    monkeypatch.setattr(loader, "LOAD_TIMEOUT_SECONDS", 2)
    upload_dataset(api, "custom", make_npz_bytes())
    stalled = api.submit(make_tiny_spec(seeds=3))
    other = api.submit(make_tiny_spec(dataset="custom"))
    with ThreadPoolExecutor(1) as pool:
        worker_future = pool.submit(api.drain_queue)
        try:
            wait_until(lambda: api.experiment(other)["status"] == "succeeded", 30)
            assert api.experiment(stalled)["runs"]["failed"] == 0
        finally:
            download_released.set()
        worker_future.result()
    assert ([result["error"] for result in api.runs(stalled)], len(downloads)) == (["could not download digits"] * 3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("min_time_slice", [0, 1000])
def test_small_study_preempts_a_long_stage_after_its_time_slice(service, monkeypatch, min_time_slice):
    monkeypatch.setattr(job_store_module, "MIN_TIME_SLICE_SECONDS", min_time_slice)
    monkeypatch.setattr(job_store_module, "TIME_SLICE_RESUME_FACTOR", 0)  # Make the slice independent of timing.
    spec = make_tiny_spec(scenario={"increment": 2}, training={"base": {"epochs": 2}, "incremental": {"epochs": 6}})
    small_spec = make_small_spec()  # Its estimated work must be less than that of one task of `spec`.
    long = service.submit(spec)
    order = []
    device, job_store = service.create_worker()
    record = job_store.record_task

    def record_and_log(job, result):
        if result.trained and job.parents:
            order.append(("long" if long in job.experiments else "small", result.record.facts.task))
            if order == [("long", 0), ("long", 1)]:
                service.submit(small_spec)
        record(job, result)

    job_store.record_task = record_and_log
    device.drain_queue(job_store)
    assert order.index(("small", 2)) == (4 if min_time_slice == 0 else 7)
    assert len(order) == len(set(order)) == 8
    assert extract_results(service.runs(long)) == get_reference_results(spec)


@pytest.mark.parametrize(
    ("images_loaded", "resume_seconds", "expected"), [(0, 5, [True, True]), (1, 1, [True, True]), (1, 5, [False, True])]
)
def test_a_resumed_job_gets_a_time_slice_of_ten_times_its_resume_time(
    monkeypatch, images_loaded, resume_seconds, expected
):
    """Two tasks train for 24 seconds each, so the first ends after the minimum time slice of 20 seconds."""
    for name in ("recording", "priority_queue", "leases", "manifest", "estimate_image_flops", "time"):
        monkeypatch.setattr(job_store_module, name, MagicMock())
    job_store_module.priority_queue.should_preempt.return_value = True
    job_store_module.time.monotonic.side_effect = [resume_seconds + 24, resume_seconds + 48]
    job_store = job_store_module.SqlJobStore(Mock(), Mock(), "worker", [], lease_seconds=60)
    job = Job(Mock(), "attempt", started_at=0, images_loaded=images_loaded)
    result = Mock(**{"record.facts.train_seconds": 24, "record.facts.train_images": 1})
    assert [job_store._store_task(Mock(), job, result) for _ in expected] == expected
