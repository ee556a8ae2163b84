"""A worker plug-in that injects failures and pauses. Flag files in CIL_HOME control it."""

import errno
import os
import time
from pathlib import Path

import torch

from cilcore.artifacts import ArtifactStore
from cilcore.learn.parts import selector
from cilcore_worker.job_store import SqlJobStore


@selector("crashes")
def crash_process(images, count, generator):
    os._exit(70)


@selector("greedy")
def allocate_too_much(images, count, generator):
    return torch.empty(2**60, dtype=torch.uint8)


@selector("breaks_cuda_once")
def raise_cuda_error_once(images, count, generator):
    flag = Path(os.environ["CIL_HOME"]) / "broke"
    if not flag.exists():
        flag.touch()
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    return torch.arange(count)


def write_unless_full(self, path, content, write=ArtifactStore.write):
    if (Path(os.environ["CIL_HOME"]) / "full").exists():
        raise OSError(errno.ENOSPC, "No space left on device")
    write(self, path, content)


def record_after_pause(self, job, result, record_task=SqlJobStore.record_task):
    """If `pause` exists, create `paused` before recording task 2 of a trajectory, and block until it is deleted."""
    home = Path(os.environ["CIL_HOME"])
    if job.parents and result.record.facts.task == 2 and (home / "pause").exists():
        (home / "paused").touch()
        while (home / "paused").exists():
            time.sleep(0.02)
    record_task(self, job, result)


ArtifactStore.write = write_unless_full
SqlJobStore.record_task = record_after_pause
