"""The job store of `cil run` for a tuned study: it queues the runs that the controller requests."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cilcore.results.bundle import Provenance
from cilcore.results.records import compute_metrics
from cilcore.scheduling.controller import Controller, ControllerDecision, TrialRun
from cilcore.scheduling.jobs import Job, JobStopped, TaskResult
from cilcore.scheduling.retention import StageUsage, decide_retention
from cilcore.scheduling.run_changes import RunChanges, RunIndex, RunState, diff_decisions
from cilcore.spec.planning.planner import Plan, PlannedRun, make_plan
from cilcore.spec.study import Keep, Study
from cilcore.storage.files.job_store import FileJobStore
from cilcore.storage.files.run_directory import get_run_scores, read_tasks

SaveDecision = Callable[[ControllerDecision, Plan], None]
"""Stores a decision, with the plan of the runs that the study still has."""


class TuningFileJobStore(FileJobStore):
    """Also implements `RecordedResults`. All processes that share a directory make the same decisions."""

    def __init__(
        self,
        directory: Path,
        study: Study,
        provenance: Provenance,
        keep: Keep,
        slot_count: int,
        save_decision: SaveDecision,
    ) -> None:
        self._trials: dict[str, TrialRun] = {}
        super().__init__(directory, study, Plan(), [], keep)
        self._provenance = provenance
        self._controller = Controller(study, provenance)
        self._slot_count = slot_count
        self._save_decision = save_decision
        self._decision = ControllerDecision(study, provenance.steering.reset_failed_searches())
        self._scheduled_runs = set[RunIndex]()
        self._blocked_runs: dict[RunIndex, str] = {}
        self._is_stopped = False
        self._plan = make_plan(study, provenance.datasets, provenance.build_catalog())
        self._is_decision_due = True

    def get_curve(self, score: str) -> Sequence[float]:
        if (stage := score.partition("-")[0]) not in self._tasks:
            self._tasks[stage] = read_tasks(self._directory, stage)
        return [
            scored.facts.accuracy for scored in get_run_scores(PlannedRun(0, 0, 0, stage, score), self._tasks[stage])
        ]

    def get_error(self, score: str) -> str | None:
        message = self._errors.get(score) or self._errors.get(score.partition("-")[0])
        return message and message.partition("\n")[0]

    def get_ended_runs(self, metric: str) -> Mapping[RunIndex, float | None]:
        ended_runs: dict[RunIndex, float | None] = {}
        for run in (run for run in self._plan.runs if run[:3] in self._scheduled_runs):
            if self._is_complete(run):
                scores = get_run_scores(run, self._tasks[run.stage])
                ended_runs[run[:3]] = compute_metrics(score.facts for score in scores).get(metric)
            elif self.get_error(run.score):
                ended_runs[run[:3]] = None
        return ended_runs

    def _has_work(self) -> bool:
        self._apply_decisions()
        return bool(self._pending or (self._jobs and not self._is_stopped))

    def _apply_decisions(self) -> None:
        while self._is_decision_due and not self._is_stopped:
            previous = self._decision
            decision = self._controller.make_decision(previous.tuning_state, self, self._slot_count)
            if decision.study != previous.study:
                self._plan = make_plan(decision.study, self._provenance.datasets, self._provenance.build_catalog())
            run_states = {run[:3]: self._get_run_state(run) for run in self._plan.runs}
            changes = diff_decisions(decision, run_states, self._trials)
            self._apply_changes(decision, changes)
            if decision.tuning_state != previous.tuning_state or not previous.class_order_limits:
                self._save_decision(decision, self._plan)
            self._is_decision_due = bool(changes.scheduled_runs)  # Their results may already be stored.
        self._state_changed.notify_all()

    def _get_run_state(self, run: PlannedRun) -> RunState:
        if run[:3] not in self._scheduled_runs:
            return "unscheduled"
        return "started" if run.stage in self._jobs or self._tasks[run.stage] else "not_started"

    def _apply_changes(self, decision: ControllerDecision, changes: RunChanges) -> None:
        decision.tuning_state.runs_ahead += changes.runs_ahead
        self._decision = decision
        self._trials = decision.trials
        self._blocked_runs = changes.blocked_runs
        self._plan.runs = [run for run in self._plan.runs if run[:3] not in changes.dropped_runs]
        self._scheduled_runs = (self._scheduled_runs - changes.dropped_runs) | changes.scheduled_runs
        if changes.withdrawn_trials or changes.dropped_runs:
            self._cancel_unneeded_stages()
        new_runs = [run for run in self._plan.runs if run[:3] in changes.scheduled_runs]
        self._enqueue_runs(self._plan, decision.study.arms, new_runs)
        for trial, run, _ in changes.added_trials:
            self._enqueue_runs(trial.plan, [trial.arm], [run])
        # A trial whose rung another process trained is closed, and must be requeued when it is promoted.
        for stage in [trial.run.stage for trial in decision.trials.values() if trial.run.stage not in self._jobs]:
            self._requeue_stage(stage)

    def _cancel_unneeded_stages(self) -> None:
        """Remove withdrawn trials and dropped runs from the open runs, and stop the stages that are left with none."""
        required_scores = {*self._trials, *(run.score for run in self._plan.runs if run[:3] in self._scheduled_runs)}
        for key in list(self._open_runs):
            self._open_runs[key] = [run for run in self._open_runs[key] if run.score in required_scores]
            if not self._open_runs[key]:
                del self._open_runs[key]
                for parent in self._stages[key].parents:
                    self._open_children[parent].discard(key)
                if key in self._pending:
                    del self._pending[key]
                    self._closed_stages.add(key)
                if key in self._jobs:
                    self._jobs[key].stop_event.set()

    def _is_open(self, run: PlannedRun) -> bool:
        if trial := self._trials.get(run.score):
            return len(self.get_curve(run.score)) < trial.task_limit
        return super()._is_open(run)

    def record_task(self, job: Job, result: TaskResult) -> None:
        super().record_task(job, result)
        if job.stage.setup.evaluate_on == "validation" and job.stage.setup.kind == "trajectory":
            with self._state_changed:
                self._is_decision_due = True
                self._apply_decisions()
            if job.stop_event.is_set():
                raise JobStopped

    def release_job(self, job: Job) -> None:
        """Also requeue a paused trial that the controller has requested again in the meantime."""
        with self._state_changed:
            super().release_job(job)
            self._requeue_stage(job.stage.key)

    def _complete_stage(self, key: str) -> None:
        """Leave the parents' checkpoints to `stop_jobs`, since a later decision may need them."""
        self._close_stage(key)
        self._requeue_stage(key)

    def _requeue_stage(self, key: str) -> None:
        runs = [] if self._is_stopped else self._open_runs.get(key, [])
        if any(self._is_open(run) and not self.get_error(run.score) for run in runs):
            self._pending[key] = None

    def _close_stage(self, key: str) -> None:
        self._is_decision_due = True
        super()._close_stage(key)

    def _get_usage(self, key: str) -> StageUsage:
        return super()._get_usage(key)._replace(is_tuning=not self._is_stopped)

    def stop_jobs(self) -> None:
        with self._state_changed:
            has_ended = not (self._pending or self._jobs)
            self._is_stopped = True
            if has_ended and not self._leases.has_other_processes():
                reported_keys = {stage.key for stage in self._plan.get_required_stages(self._plan.runs)}
                for key in self._stages:
                    usage = self._get_usage(key)
                    if key not in reported_keys and self._keep != "all":  # No model is exported from a trial.
                        usage = usage._replace(keep_levels=())
                    self._delete_expired_checkpoints(key, decide_retention(usage, include_unfinished=True))
            super().stop_jobs()

    def _list_runs(self) -> list[PlannedRun]:
        return self._plan.runs

    def _get_run_error(self, run: PlannedRun) -> str | None:
        return super()._get_run_error(run) if run[:3] in self._scheduled_runs else self._blocked_runs.get(run[:3])
