"""The interface between the engine and its source of jobs, which is a worker or `cil run`."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cilcore.results.records import TaskRecord, TaskScore
from cilcore.spec.planning.stages import Stage
from cilcore.spec.recipe import Scoring

StepCallback = Callable[[int], None]
"""Called between training steps with the number of images just trained on. It raises `JobStopped` to stop the job."""


class JobStopped(Exception):
    """The job was cancelled or preempted, its lease expired, or its process is shutting down."""


class ParentStage(NamedTuple):
    """A completed stage that a job starts from, with the path of its last checkpoint."""

    stage: Stage
    checkpoint: str | None
    parents: Sequence[str]
    """Keys of the parent's own parent stages."""

    @classmethod
    def from_checkpoints(cls, stage: Stage, checkpoints: dict[int, str], parents: Sequence[str]) -> ParentStage:
        return cls(stage, checkpoints[max(checkpoints)] if checkpoints else None, parents)


@dataclass(eq=False)
class Job:
    """One attempt at a stage, with the checkpoints and scores that earlier attempts recorded."""

    stage: Stage
    attempt: str
    parents: list[ParentStage] = field(default_factory=list)
    shot_list_children: list[Stage] = field(default_factory=list)
    """The trajectories that wait for this base, if all have a shot list. It trains only if one list is valid."""
    checkpoints: dict[int, str] = field(default_factory=dict)
    """Checkpoint paths by task index."""
    scorings: dict[str, Scoring] = field(default_factory=dict)
    """Scoring configurations to evaluate, by score key."""
    last_scored_tasks: dict[str, int] = field(default_factory=dict)
    """Index of the last task that has a score, by score key."""
    experiments: list[str] = field(default_factory=list)
    run_exclusively: bool = False
    """Whether the job must have the device to itself, because its stage may have crashed a process."""
    owner: str = ""
    """User whose device-time account is charged for this job. Empty for the service token."""

    stop_event: threading.Event = field(default_factory=threading.Event)
    started_at: float = field(default_factory=time.monotonic)
    charged_until: float = field(default_factory=time.monotonic)
    images_trained: int = 0
    images_loaded: int = 0
    """Training images of the tasks that were loaded from earlier attempts' checkpoints."""
    resume_seconds: float | None = None
    """Seconds spent loading and re-scoring the tasks that earlier attempts checkpointed. None until measured."""
    device_share: float = 1.0
    """Fraction of the device that the job occupies."""
    feature_images: int = 0
    """Number of images whose frozen features the job has computed, which took `feature_seconds`."""
    feature_seconds: float = 0.0

    def record_features(self, image_count: int, seconds: float) -> None:
        self.feature_seconds += seconds
        self.feature_images += image_count

    @property
    def images_done(self) -> int:
        return self.images_trained + self.images_loaded

    def get_checkpoint_path(self, task: int) -> str:
        return f"{get_stage_directory(self.stage.key)}/{task}-{self.attempt}.safetensors"


def get_stage_directory(key: str) -> str:
    return f"stages/{key}"


@dataclass
class TaskResult:
    record: TaskRecord
    trained: bool
    """False if the task was loaded from a checkpoint."""
    checkpoint: bytes | None = None
    scores: dict[str, TaskScore] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """Error messages of the correctors that failed, by score key."""

    def format_log_message(self, job: Job) -> str:
        """Return the task's log line. It omits scores, because every experiment that shares the stage sees it."""
        facts = self.record.facts
        losses = self.record.details.loss
        trained = f"loss {losses[-1]:.3f} in {facts.train_seconds:.1f} s" if losses else "no training"
        return f"Task {facts.task} of {job.stage}: {trained if self.trained else 'reused'}."


class JobStore(Protocol):
    """A job queue that also stores the jobs' results and checkpoints.

    Execution slots call it concurrently, each for its own job. Every claimed job must end with one successful call of
    `complete_job`, `release_job` or `fail_job`; until then no other caller, in any process, can claim its stage. The
    store sets `job.stop_event` when the job should stop. Writes return once they are durable, and may block while
    storage is unavailable or full. After a write raises, the caller releases or fails the job.
    """

    def claim_job(self, excluded_dataset_hashes: Collection[str] = ()) -> Job | None:
        """Lease the next stage whose parents are complete.

        A store that cannot notify an idle slot later blocks while a stage may still become ready, unless
        `excluded_dataset_hashes` is non-empty.

        Args:
            excluded_dataset_hashes: Hashes of the datasets whose stages must not be claimed.

        Returns:
            A job with a new attempt id and the progress of earlier attempts, or None if no stage can be claimed.
        """

    def read_checkpoint(self, path: str) -> bytes | None:
        """Read a checkpoint file.

        Args:
            path: A value of `Job.checkpoints` or `ParentStage.checkpoint`.

        Returns:
            The content, which the caller must verify, or None if the file does not exist.

        Raises:
            OSError: Storage cannot be read.
        """

    def replace_checkpoint(self, job: Job, path: str, content: bytes) -> None:
        """Overwrite a parent's missing or corrupt checkpoint.

        Args:
            job: The job that retrained the parent.
            path: The parent's `checkpoint`.
            content: The serialized checkpoint.

        Raises:
            JobStopped: The job lost its lease, or was stopped while it waited for storage.
            OSError: Storage cannot be written.
        """

    def record_task(self, job: Job, result: TaskResult) -> None:
        """Store one task's record, checkpoint and scores. A record or score that is already stored is not changed.

        Args:
            job: The claimed job.
            result: The task's result. Tasks must be recorded in order.

        Raises:
            JobStopped: The job lost its lease or was stopped, in which case `result` may not be stored; or `result` is
                stored, and the job is now preempted or is a trial that has reached its rung.
            OSError: Storage cannot be written.
        """

    def complete_job(self, job: Job) -> None:
        """Mark the stage and its fully scored runs as complete, and delete the checkpoints that expire as a result.

        Args:
            job: The claimed job, with all its tasks recorded.

        Raises:
            JobStopped: The job lost its lease, or was stopped while it waited for storage.
            OSError: Storage cannot be written.
        """

    def release_job(self, job: Job) -> None:
        """Requeue the stage without counting a failure. The next attempt resumes from the recorded tasks.

        Args:
            job: The claimed job. It may have lost its lease.
        """

    def fail_job(self, job: Job, message: str, retry: bool) -> None:
        """Fail the stage and the runs that depend on it.

        Args:
            job: The claimed job. It may have lost its lease.
            message: The error that the failed runs report.
            retry: Whether the error may be transient, so that the store may requeue the stage instead.
        """
