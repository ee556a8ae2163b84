"""The job store of `cil run`: it queues a plan's stages in order, and records their results in a directory."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from cilcore.artifacts import ArtifactStore
from cilcore.file_lease import LeaseLost
from cilcore.results.bundle import FailedRun
from cilcore.results.metrics import TASK_AWARE_ACCURACY, TASK_METRICS
from cilcore.scheduling.jobs import Job, JobStopped, ParentStage, TaskResult, get_stage_directory
from cilcore.scheduling.readiness import StageStatus, is_stage_ready, needs_training
from cilcore.scheduling.retention import (
    StageUsage,
    decide_retention,
    has_required_checkpoints,
    select_expired_checkpoints,
)
from cilcore.spec.planning.planner import Plan, PlannedRun, PlannedStage
from cilcore.spec.planning.retention import RetentionRule
from cilcore.spec.study import Keep, ResolvedArm, Study
from cilcore.storage.files.leases import DirectoryLeases
from cilcore.storage.files.run_directory import (
    StoredTask,
    StoredTasks,
    get_run_scores,
    read_tasks,
    write_task,
)

POLL_SECONDS = 0.25


class FileJobStore:
    """A `JobStore` whose processes divide the stages by file leases, and share results through the directory."""

    def __init__(self, directory: Path, study: Study, plan: Plan, runs: list[PlannedRun], keep: Keep) -> None:
        self._directory = directory
        self._artifacts = ArtifactStore(str(directory))
        self._leases = DirectoryLeases(directory)
        self._runs = runs
        self._keep = keep
        self._stages: dict[str, PlannedStage] = {}
        self._tasks: dict[str, StoredTasks] = {}
        self._arms: dict[str, ResolvedArm] = {}
        self._task_metric_scores: set[str] = set()
        """The score keys for which an arm requests one of `TASK_METRICS`."""
        self._open_runs: dict[str, list[PlannedRun]] = defaultdict(list)
        self._open_children: dict[str, set[str]] = defaultdict(set)
        self._pending: dict[str, None] = {}
        self._errors: dict[str, str] = {}
        """Error messages by stage key or score key."""
        self._jobs: dict[str, Job] = {}
        self._state_changed = threading.Condition()
        self._closed_stages: set[str] = set()
        self._progress_stages: set[str] = set()
        self._enqueue_runs(plan, study.arms, runs)

    def _enqueue_runs(self, plan: Plan, arms: Sequence[ResolvedArm], runs: list[PlannedRun]) -> None:
        """Queue the stages that `runs` still require."""
        required_stages = plan.get_required_stages(runs)
        self._stages |= {stage.key: stage for stage in required_stages}
        self._tasks |= {s.key: read_tasks(self._directory, s.key) for s in required_stages if s.key not in self._tasks}
        self._arms |= {run.score: arms[run.arm] for run in runs}
        self._task_metric_scores |= {
            run.score for run in runs if any(metric.kind in TASK_METRICS for metric in arms[run.arm].metrics)
        }
        needed = set()
        for run in filter(self._is_open, runs):
            self._open_runs[run.stage].append(run)
            needed |= {run.stage, *(key for key in self._stages[run.stage].parents if self._needs_training(key))}
            for parent in self._stages[run.stage].parents:
                self._open_children[parent].add(run.stage)
        self._pending |= {
            stage.key: None for stage in required_stages if stage.key in needed and stage.key not in self._jobs
        }
        self._progress_stages |= needed

    @property
    def total_images(self) -> int:
        return sum(self._stages[key].images for key in list(self._progress_stages))

    @property
    def images_done(self) -> int:
        return sum(min(self._count_images_done(key), self._stages[key].images) for key in list(self._progress_stages))

    def _count_images_done(self, key: str) -> int:
        """Return a stage's trained images, including the recorded tasks of a paused trial."""
        if job := self._jobs.get(key):
            return job.images_done
        if key in self._closed_stages:
            return self._stages[key].images
        return sum(stored.record.facts.train_images for stored in list(self._tasks[key].values()))

    def claim_job(self, excluded_dataset_hashes: Collection[str] = ()) -> Job | None:
        """Block while every pending stage waits for a parent or is leased by another process."""
        with self._state_changed:
            while self._has_work():
                if (key := self._acquire_next_stage(excluded_dataset_hashes)) is None:
                    if excluded_dataset_hashes:
                        break
                    self._state_changed.wait(POLL_SECONDS)
                    continue
                del self._pending[key]
                if self._is_still_needed(key):
                    self._jobs[key] = self._build_job(key)
                    return self._jobs[key]
                self._complete_stage(key)
            return None

    def _has_work(self) -> bool:
        """Return whether a stage is pending or may become pending."""
        return bool(self._pending)

    def _acquire_next_stage(self, excluded_dataset_hashes: Collection[str]) -> str | None:
        for stage in map(self._stages.__getitem__, self._pending):
            if (
                is_stage_ready(map(self._get_status, stage.parents))
                and stage.setup.dataset_hash not in excluded_dataset_hashes
                and self._leases.try_acquire(stage.key)
            ):
                return stage.key
        return None

    def _get_status(self, key: str) -> StageStatus:
        """Count a stage that is not queued as done. A job retrains a parent whose checkpoint is missing."""
        return "running" if key in self._jobs else "pending" if key in self._pending else "done"

    def _is_still_needed(self, key: str) -> bool:
        """Reload the stage's tasks, which another process may have trained, and return whether it must still run."""
        self._tasks[key] = read_tasks(self._directory, key)
        if key in self._open_runs:
            return any(map(self._is_open, self._open_runs[key]))
        return self._needs_training(key) and any(map(self._is_still_needed, self._open_children[key]))

    def _is_open(self, run: PlannedRun) -> bool:
        """Return whether `run` lacks scores, or checkpoints that the study retains."""
        return not (self._is_complete(run) and has_required_checkpoints(self._get_task_paths(run.stage), self._keep))

    def _build_job(self, key: str) -> Job:
        job = Job(self._stages[key].to_stage(), secrets.token_hex(8), checkpoints=self._get_checkpoints(key))
        for parent in map(self._stages.__getitem__, self._stages[key].parents):
            job.parents.append(
                ParentStage.from_checkpoints(parent.to_stage(), self._get_checkpoints(parent.key), parent.parents)
            )
        for run in self._open_runs.get(key, []):
            job.scorings[run.score] = self._arms[run.score].scoring
            if scored := self._count_scored_tasks(run):
                job.last_scored_tasks[run.score] = list(self._tasks[key])[scored - 1]
        return job

    def _needs_training(self, parent: str) -> bool:
        trained_images = sum(stored.record.facts.train_images for stored in self._tasks[parent].values())
        has_checkpoint = max(self._tasks[parent], default=None) in self._get_checkpoints(parent)
        return needs_training("done" if trained_images >= self._stages[parent].images else "idle", has_checkpoint)

    def _get_task_paths(self, key: str) -> dict[int, str | None]:
        return {task: stored.checkpoint for task, stored in self._tasks[key].items()}

    def _get_checkpoints(self, key: str) -> dict[int, str]:
        return {task: stored.checkpoint for task, stored in self._tasks[key].items() if stored.checkpoint}

    def read_checkpoint(self, path: str) -> bytes | None:
        return self._artifacts.read(path)

    def replace_checkpoint(self, job: Job, path: str, content: bytes) -> None:
        self._artifacts.write(path, content, partial(self._write_under_lease, job))

    def _write_under_lease(self, job: Job, path: Path, content: bytes) -> None:
        try:
            self._leases.get_lease(job.stage.key).write_file(path, content)
        except LeaseLost:
            raise JobStopped from None

    def record_task(self, job: Job, result: TaskResult) -> None:
        task = result.record.facts.task
        write_file = partial(self._write_under_lease, job)
        stored = (self._tasks[job.stage.key].get(task) or StoredTask(record=result.record)).model_copy()
        if result.checkpoint:
            stored.checkpoint = job.get_checkpoint_path(task)
            self._artifacts.write(stored.checkpoint, result.checkpoint, write_file)
        stored.scores = stored.scores | result.scores
        write_task(self._directory, job.stage.key, stored, write_file)
        self._tasks[job.stage.key] = dict(sorted((self._tasks[job.stage.key] | {task: stored}).items()))
        self._errors |= result.errors

    def complete_job(self, job: Job) -> None:
        key = job.stage.key
        self._delete_expired_checkpoints(key, decide_retention(self._get_usage(key)._replace(status="done")))
        with self._state_changed:
            del self._jobs[key]
            self._complete_stage(key)

    def _complete_stage(self, key: str) -> None:
        if key in self._open_runs:
            for parent in self._stages[key].parents:
                self._open_children[parent].discard(key)
            self._expire_unused_parents(self._stages[key].parents)
        self._close_stage(key)

    def _get_usage(self, key: str) -> StageUsage:
        with self._state_changed:
            children = self._open_children[key]
            has_active_child = any(self._get_status(child) != "done" for child in children)
            kind = self._stages[key].setup.kind
            return StageUsage(kind, self._get_status(key), [self._keep], has_active_child, bool(children))

    def _expire_unused_parents(self, keys: Iterable[str]) -> None:
        """Apply retention to those of `keys` that no run of this process still starts from.

        Shards share generators, so any other process counts as an active child. The last one to stop deletes them.
        """
        usages = {key: self._get_usage(key) for key in keys if not self._open_children[key]}
        is_shared = any(usage.kind == "generator" for usage in usages.values()) and self._leases.has_other_processes()
        for key, usage in usages.items():
            rule = decide_retention(usage._replace(has_active_child=is_shared and usage.kind == "generator"))
            self._delete_expired_checkpoints(key, rule)

    def _delete_expired_checkpoints(self, key: str, rule: RetentionRule) -> None:
        """Also delete the files of crashed attempts. Skip a stage that another process has leased."""
        with self._leases.try_lease(key) as lease:
            if lease is None:
                return
            tasks = read_tasks(self._directory, key)
            self._tasks[key] = tasks
            for task in select_expired_checkpoints(self._get_task_paths(key), rule):
                tasks[task].checkpoint = None
                write_task(self._directory, key, tasks[task], lease.write_file)
            paths = self._artifacts.list_file_sizes(get_stage_directory(key))
            for path in {path for path in paths if ".safetensors" in path} - set(self._get_checkpoints(key).values()):
                lease.remove_file(self._directory / path)

    def release_job(self, job: Job) -> None:
        with self._state_changed:
            del self._jobs[job.stage.key]
            self._leases.release_lease(job.stage.key)
            if not job.stop_event.is_set():
                self._pending = {job.stage.key: None, **self._pending}
            self._state_changed.notify_all()

    def fail_job(self, job: Job, message: str, retry: bool) -> None:
        """Ignore `retry`: the user retries by running the command again."""
        with self._state_changed:
            for key in [job.stage.key, *(k for k in self._pending if job.stage.key in self._stages[k].parents)]:
                self._pending.pop(key, None)
                self._errors[key] = message
            del self._jobs[job.stage.key]
            self._close_stage(job.stage.key)

    def _close_stage(self, key: str) -> None:
        self._closed_stages.add(key)
        self._leases.release_lease(key)
        self._state_changed.notify_all()

    def stop_jobs(self) -> None:
        """Stop the running jobs and clear the queue. Call it last, whether or not the study has ended."""
        with self._state_changed:
            self._pending.clear()
            for job in self._jobs.values():
                job.stop_event.set()
            self._state_changed.notify_all()
            self._leases.release_process_lease()
            if self.total_images:
                self._expire_unused_parents(k for k, stage in self._stages.items() if stage.setup.kind == "generator")

    def _is_complete(self, run: PlannedRun) -> bool:
        return self._count_scored_tasks(run) == self._stages[run.stage].checkpoints

    def _count_scored_tasks(self, run: PlannedRun) -> int:
        """Exclude the scores of an earlier release, which lack `TASK_METRICS`, if an arm requests those."""
        scores = get_run_scores(run, self._tasks[run.stage])
        if run.score in self._task_metric_scores:
            scores = list(takewhile(lambda score: TASK_AWARE_ACCURACY in score.facts.added_metrics, scores))
        return len(scores)

    def list_failures(self) -> list[FailedRun]:
        """Return the runs that failed in this process."""
        return [
            FailedRun(arm=run.arm, class_order=run.class_order, seed=run.seed, error=error)
            for run in self._list_runs()
            if (error := self._get_run_error(run))
        ]

    def _list_runs(self) -> list[PlannedRun]:
        return self._runs

    def _get_run_error(self, run: PlannedRun) -> str | None:
        return None if self._is_complete(run) else self._errors.get(run.score) or self._errors.get(run.stage)
