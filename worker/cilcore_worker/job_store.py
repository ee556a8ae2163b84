"""The worker's job store: it leases stages from the database, and writes results only while the lease is valid."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

import structlog
from sqlalchemy import Connection
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from cilcore.artifacts import DISK_FULL_ERRNOS, ArtifactStore
from cilcore.learn.plugins import manifest
from cilcore.scheduling.jobs import Job, JobStopped, TaskResult, get_stage_directory
from cilcore.spec.planning.stages import estimate_image_flops
from cilcore.storage.sql import events
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS, Database
from cilcore.storage.sql.experiments import retention
from cilcore.storage.sql.experiments.tuning_coordinator import TuningCoordinator
from cilcore.storage.sql.queue import fairness, leases, priority_queue, worker_registry
from cilcore.storage.sql.results import recording

log = structlog.get_logger(__name__)
RETRY_INTERVAL_SECONDS = 1.0
# A resumed stage first reloads its earlier tasks, so a time slice must be long enough to amortize that.
MIN_TIME_SLICE_SECONDS = 20
TIME_SLICE_RESUME_FACTOR = 10


class SqlJobStore:
    """A `JobStore` whose `claim_job` never waits for work, because the broker notifies idle slots."""

    def __init__(
        self, database: Database, artifacts: ArtifactStore, worker: str, capabilities: list[str], lease_seconds: float
    ) -> None:
        self._database = database
        self._artifacts = artifacts
        self._worker = worker
        self._capabilities = capabilities
        self._lease_seconds = lease_seconds
        self._tuning_coordinator = TuningCoordinator(database)
        self._tuning_lock = threading.Lock()
        self.jobs: set[Job] = set()
        self.closed = False
        self.on_job_completed: Callable[[], None] = lambda: None

    def apply_tuning_decisions(self) -> None:
        """Advance every tuned experiment. If storage is unavailable, the next call catches up."""
        with self._tuning_lock, suppress(*UNAVAILABLE_ERRORS, OSError):
            self._artifacts.remove_files(self._tuning_coordinator.apply_decisions())

    def claim_job(self, excluded_dataset_hashes: Collection[str] = ()) -> Job | None:
        self.apply_tuning_decisions()
        try:
            with self._database.write() as connection:
                if self.closed:
                    return None
                job = leases.claim_job(
                    connection, self._worker, self._capabilities, self._lease_seconds, excluded_dataset_hashes
                )
        except UNAVAILABLE_ERRORS:
            return None
        if job:
            self.jobs.add(job)
            structlog.contextvars.bind_contextvars(
                stage=job.stage.key, experiments=job.experiments, attempt=job.attempt
            )
            log.info(f"Started {job.stage}")
        return job

    def read_checkpoint(self, path: str) -> bytes | None:
        return self._artifacts.read(path)

    def replace_checkpoint(self, job: Job, path: str, content: bytes) -> None:
        self._run_transaction(job, lambda connection: leases.require_lease(connection, job))
        self._write_checkpoint(job, path, content)

    def record_task(self, job: Job, result: TaskResult) -> None:
        path = job.get_checkpoint_path(result.record.facts.task)
        if result.checkpoint:
            self._write_checkpoint(job, path, result.checkpoint)
        try:
            is_preempted = self._run_transaction(job, lambda connection: self._store_task(connection, job, result))
        except JobStopped:
            self._artifacts.remove_files([path])
            raise
        log.info(result.format_log_message(job))
        if job.stage.setup.evaluate_on == "validation":  # It may be a trial that has reached its rung.
            self.apply_tuning_decisions()
            self._run_transaction(job, lambda connection: leases.require_lease(connection, job))
        if is_preempted:
            raise JobStopped

    def _store_task(self, connection: Connection, job: Job, result: TaskResult) -> bool:
        """Store `result`, and return whether another experiment's stage should now preempt `job`."""
        recording.record_task(connection, job, result)
        if not result.trained:
            return False
        flops = result.record.facts.train_images * estimate_image_flops(job.stage.setup, manifest.build_catalog())
        priority_queue.advance_virtual_time(connection, job, flops / 1e9)
        elapsed = time.monotonic() - job.started_at
        if job.images_loaded and job.resume_seconds is None:
            job.resume_seconds = elapsed - result.record.facts.train_seconds
        time_slice = max(MIN_TIME_SLICE_SECONDS, TIME_SLICE_RESUME_FACTOR * (job.resume_seconds or 0))
        if elapsed < time_slice or not leases.has_remaining_training(connection, job):
            return False
        return priority_queue.should_preempt(connection, job, self._capabilities)

    def complete_job(self, job: Job) -> None:
        # List the files first: once the lease is released, another attempt may write to the directory.
        existing_files = self._artifacts.list_file_sizes(get_stage_directory(job.stage.key)).keys()

        def store_completion(connection: Connection) -> set[str]:
            worker_registry.record_throughput(connection, job)
            return {
                *recording.complete_job(connection, job),
                *(existing_files - retention.list_checkpoint_files(connection, job.stage.key)),
            }

        expired_files = self._run_transaction(job, store_completion)
        self.jobs.discard(job)
        self.on_job_completed()
        self._artifacts.remove_files(expired_files)

    def release_job(self, job: Job) -> None:
        self._abandon_job(job, lambda connection: leases.release_job(connection, job))
        log.info(f"Stopped work on {job.stage}")

    def fail_job(self, job: Job, message: str, retry: bool) -> None:
        self._abandon_job(
            job, lambda connection: leases.fail_stage(connection, leases.require_lease(connection, job), message, retry)
        )
        log.error(f"Failed {job.stage}", cause=message)

    def _abandon_job(self, job: Job, write: Callable[[Connection], None]) -> None:
        try:
            with suppress(JobStopped):
                self._run_transaction(job, write)
        finally:
            self.jobs.discard(job)

    def _run_transaction[Result](self, job: Job, write: Callable[[Connection], Result]) -> Result:
        """Call `write` in a transaction. Retry while the database is unavailable, so that no trained task is lost."""

        def try_transaction() -> Result:
            with self._database.write() as connection:
                fairness.charge_device_time(connection, job)
                return write(connection)

        def log_outage(state: RetryCallState) -> None:
            if state.outcome and (error := state.outcome.exception()):
                log.warning(self._database.describe_error(error).capitalize(), cause=str(error).partition("\n")[0])

        return _build_retrying(job, lambda error: isinstance(error, UNAVAILABLE_ERRORS), log_outage)(try_transaction)

    def _write_checkpoint(self, job: Job, path: str, content: bytes) -> None:
        """Write a checkpoint file. Retry while the disk is full, so that no trained task is lost."""

        def warn_once(state: RetryCallState) -> None:
            if state.attempt_number == 1:
                message = f"The disk is full. {job.stage} continues when space is available; see `cil disk`."
                log.warning(message)
                self._run_transaction(
                    job, lambda connection: events.log_event(connection, message, "warning", stage=job.stage.key)
                )

        _build_retrying(job, _is_disk_full_error, warn_once)(self._artifacts.write, path, content)


def _is_disk_full_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS


def _build_retrying(
    job: Job, is_transient: Callable[[BaseException], bool], before_sleep: Callable[[RetryCallState], None]
) -> Retrying:
    """Return a policy that retries transient errors indefinitely, and raises `JobStopped` once `job` is stopped."""

    def wait_unless_stopped(seconds: float) -> None:
        if job.stop_event.wait(seconds):
            raise JobStopped

    return Retrying(
        retry=retry_if_exception(is_transient),
        wait=wait_fixed(RETRY_INTERVAL_SECONDS),
        sleep=wait_unless_stopped,
        before_sleep=before_sleep,
    )
