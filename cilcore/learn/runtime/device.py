"""A CPU or GPU with its execution slots, which claims and runs jobs from a `JobStore`."""

import functools
import logging
import math
import os
import threading
import time

import psutil
import torch

from cilcore.data.dataset_store import DatasetStore
from cilcore.errors import CilError
from cilcore.hardware import count_cpu_cores, get_cgroup_free_bytes
from cilcore.learn.kernels.cpu_layers import HAS_NATIVE_BF16
from cilcore.learn.plugins import manifest
from cilcore.learn.runtime.allocator import enable_memory_retention, release_freed_memory
from cilcore.learn.runtime.device_errors import describe_error, is_context_fatal, is_out_of_memory
from cilcore.learn.runtime.execution_slot import ExecutionSlot, get_device_name, get_thread_count
from cilcore.learn.runtime.gpus import choose_device
from cilcore.learn.runtime.loader import DatasetLoader
from cilcore.learn.runtime.lock import DeviceLock
from cilcore.learn.training.runner import run_job
from cilcore.scheduling.jobs import Job, JobStopped, JobStore
from cilcore.settings import Settings
from cilcore.spec.catalog import ENGINE

log = logging.getLogger(__name__)
POLL_SECONDS = 0.1
MULTIPROCESSORS_PER_SLOT = 16
MIN_FREE_HOST_BYTES = 2**30  # Below this no further job starts, to avoid the kernel's OOM killer.


class BrokenDeviceError(CilError):
    """The CUDA context is unusable until the process restarts."""


class Device:
    """Runs jobs concurrently on one CPU or GPU, and reduces the concurrency after an out-of-memory error.

    Args:
        settings: The location of the datasets and of the compile cache.
        name: `auto`, `cpu`, `cuda` or `cuda:N`.
        slot_count: The maximum number of concurrent jobs. The default is one per CPU core, or one per
            `MULTIPROCESSORS_PER_SLOT` of a GPU and at least 2.

    Raises:
        InvalidInput: If `name` is malformed or names an unusable GPU.
    """

    def __init__(self, settings: Settings, name: str = "auto", slot_count: int | None = None) -> None:
        settings.make_home()
        self.torch_device = choose_device(name)
        self.kind = self.torch_device.type
        self.name = get_device_name(self.torch_device)
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ.setdefault(variable, str(settings.home / "compiled"))
        if self.kind == "cuda":
            torch.cuda.set_device(self.torch_device)
            torch.backends.cudnn.benchmark = True
            # Load the linear algebra library now, because its lazy loading is not thread-safe.
            torch.linalg.inv(torch.eye(1, device=self.torch_device))
            properties = torch.cuda.get_device_properties(self.torch_device)
            self.has_bf16 = properties.major >= 8
            self.slot_count = slot_count or max(2, properties.multi_processor_count // MULTIPROCESSORS_PER_SLOT)
        else:
            enable_memory_retention()  # Must precede the slots' threads, which keep their first malloc arena.
            self.has_bf16 = HAS_NATIVE_BF16
            self.slot_count = slot_count or count_cpu_cores()
        self._dataset_loader = DatasetLoader(DatasetStore(settings), self.torch_device)
        lock = DeviceLock()
        self._idle_slots = [ExecutionSlot(self.torch_device, lock) for _ in range(self.slot_count)]
        self._slots = list(self._idle_slots)
        self._max_slot_count = self.slot_count
        self._used_slot_count = 0
        self._slots_changed = threading.Condition()
        self._claim_lock = threading.Lock()

    def get_capabilities(self) -> list[str]:
        """Return the tags that a stage's `requires` is matched against."""
        precisions = ["fp32", "bf16"] if self.has_bf16 or self.kind == "cpu" else ["fp32"]
        catalog = manifest.build_catalog()
        tags = [entry.tag for entry in catalog.entries.values()]
        tags += [catalog.get_precision_tag(self.kind, precision) for precision in precisions]
        return [ENGINE, f"device:{self.kind}", *tags]

    def get_used_bytes(self) -> int:
        """Return the GPU memory used by all processes, or 0 for a CPU."""
        free, total = torch.cuda.mem_get_info(self.torch_device) if self.kind == "cuda" else (0, 0)
        return total - free

    def get_preparation_progress(self) -> tuple[str, int, int] | None:
        """Return the `preparation_progress` of the first slot that has any, or None."""
        return next(filter(None, (slot.preparation_progress for slot in self._slots)), None)

    def has_capacity(self) -> bool:
        if self._used_slot_count == 0:
            return True
        return (
            self._used_slot_count < self.slot_count
            and min(psutil.virtual_memory().available, get_cgroup_free_bytes()) > MIN_FREE_HOST_BYTES
        )

    def drain_queue(self, job_store: JobStore) -> None:
        """Claim and run jobs until none is ready. Call it concurrently from one thread per slot.

        Args:
            job_store: The source of jobs. Each claimed job is completed, released or failed there.

        Raises:
            BrokenDeviceError: If a job has left the CUDA context unusable.
        """
        while True:
            with self._claim_lock:
                with self._slots_changed:
                    self._slots_changed.wait_for(self.has_capacity)
                job = job_store.claim_job(pending_hashes := self._dataset_loader.list_pending_hashes())
                allocation = self._acquire_slots(job) if job else None
                if job is None and not pending_hashes:
                    return self._release_idle_resources()
            if job is None:
                time.sleep(10 * POLL_SECONDS)
            elif allocation is None:
                job_store.release_job(job)
            else:
                self._run_and_release_slots(job, job_store, *allocation)

    def _release_idle_resources(self) -> None:
        if not self._used_slot_count:
            self.slot_count = self._max_slot_count  # The next study may need less memory.
            self._dataset_loader.drop_loaded()
            if self.kind == "cpu":
                release_freed_memory()

    def _acquire_slots(self, job: Job) -> tuple[ExecutionSlot, int] | None:
        """Wait for enough free slots, in proportion to the job's thread count. Return None if the job is stopped."""
        thread_count = get_thread_count(job.stage.setup) if self.kind == "cpu" else 1
        if job.run_exclusively:
            required_slot_count = self.slot_count
        elif thread_count == 1:
            required_slot_count = 1
        else:
            required_slot_count = math.ceil(thread_count * self.slot_count / count_cpu_cores())
        job.device_share = 0
        with self._slots_changed:
            while not self._slots_changed.wait_for(
                lambda: self._used_slot_count == 0 or self._used_slot_count + required_slot_count <= self.slot_count,
                POLL_SECONDS,
            ):
                if job.stop_event.is_set():
                    return None
            self._used_slot_count += required_slot_count
            if self.kind == "cpu":
                enable_memory_retention()
            job.started_at = time.monotonic()
            job.device_share = min(1.0, required_slot_count / self.slot_count)
            return self._idle_slots.pop(), required_slot_count

    def _run_and_release_slots(
        self, job: Job, job_store: JobStore, slot: ExecutionSlot, required_slot_count: int
    ) -> None:
        try:
            self._execute_job(job, job_store, slot, required_slot_count)
        finally:
            with self._slots_changed:
                self._used_slot_count -= required_slot_count
                self._idle_slots.append(slot)
                self._slots_changed.notify_all()

    def _execute_job(self, job: Job, job_store: JobStore, slot: ExecutionSlot, required_slot_count: int) -> None:
        try:
            if (dataset := self._dataset_loader.get_dataset(job.stage.setup.dataset_hash, job.stop_event)) is None:
                raise JobStopped
            slot.run(get_thread_count(job.stage.setup), functools.partial(run_job, job, job_store, dataset, slot))
            job_store.complete_job(job)
        except JobStopped:
            job_store.release_job(job)
        except (Exception, SystemExit) as error:
            slot.clear_cache()
            if is_out_of_memory(error) and self._reduce_slot_count(job, required_slot_count):
                job_store.release_job(job)
                return
            # A CilError or a plug-in's SystemExit is deterministic, so a retry would fail again.
            job_store.fail_job(
                job,
                describe_error(error),
                retry=isinstance(error, OSError) or not isinstance(error, CilError | SystemExit),
            )
            if is_context_fatal(error):
                raise BrokenDeviceError(f"the CUDA context is broken: {describe_error(error)}") from error

    def _reduce_slot_count(self, job: Job, required_slot_count: int) -> bool:
        """Reduce the concurrency after an out-of-memory error. Return False if the job already had the whole device."""
        with self._slots_changed:
            if job.device_share == 1:
                self.slot_count = self._max_slot_count
                return False
            self.slot_count = max(1, min(self.slot_count, self._used_slot_count - required_slot_count))
            for slot in self._idle_slots:
                slot.clear_cache()
        log.warning("Out of memory: continuing with %d lane(s)", self.slot_count)
        return True
