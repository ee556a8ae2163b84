"""Recovery of a device from out-of-memory errors."""

import torch

from cilcore.learn.runtime import device
from tests.support.engine import run_on_small_dataset
from tests.support.specs import extract_results, make_tiny_spec


def test_jobs_are_retried_with_fewer_slots_after_out_of_memory(monkeypatch):
    spec = make_tiny_spec(seeds=3)
    original = device.run_job
    pending_errors = [torch.OutOfMemoryError("CUDA out of memory")] * 2
    expected = extract_results(run_on_small_dataset(spec))

    def run_job_with_oom(job, *arguments):
        if job.device_share < 1 and pending_errors:
            raise pending_errors.pop()
        original(job, *arguments)

    monkeypatch.setattr(device, "run_job", run_job_with_oom)
    assert extract_results(run_on_small_dataset(spec, lanes=3)) == expected
    assert len(pending_errors) < 2
