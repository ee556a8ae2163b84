"""The `JobStore` contract, on the file store and the SQL store."""

from collections import Counter

import pytest

from cilcore.errors import CilError
from cilcore.learn.runtime import device
from cilcore.results.stored_runs import describe_run
from cilcore.results.tuning_state import TuningState
from cilcore.scheduling.jobs import JobStopped
from cilcore.settings import Settings
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.storage.files.job_store import FileJobStore
from cilcore.storage.files.run_directory import StoredStudy, iter_runs
from cilcore.storage.files.tuning_job_store import TuningFileJobStore
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.queue import worker_registry
from cilcore_api import submissions
from tests.support.job_stores import LR, get_reference_results, make_small_spec
from tests.support.specs import extract_results, make_tiny_spec

# A non-empty exclusion makes the file store's `claim_job` return None instead of blocking.
UNUSED_DATASETS = ["another dataset"]


class FileBackend:
    def __init__(self, api, directory):
        self._service = api.app.state.service
        self._directory = directory

    def open_store(self, spec, slot_count=1):
        submission = submissions.prepare_submission(self._service, spec, fresh=False)
        study = submission.study
        self._stored = StoredStudy(spec=study, provenance=submission.provenance)
        self._stored.set_runs(submission.plan)
        if study.is_adaptive:
            self._job_store = TuningFileJobStore(
                self._directory, study, submission.provenance, study.keep, slot_count, self._save_decision
            )
        else:
            self._job_store = FileJobStore(self._directory, study, submission.plan, submission.plan.runs, study.keep)
        return self._job_store

    def _save_decision(self, decision, plan):
        self._stored.provenance = self._stored.provenance.model_copy(update={"steering": decision.tuning_state})
        self._stored.set_runs(plan)

    def close_store(self):
        self._job_store.stop_jobs()

    def get_tuning_state(self):
        return self._stored.provenance.steering

    def list_runs(self):
        self._stored.failed = self._job_store.list_failures()
        runs = iter_runs(self._stored, [self._directory])
        return [describe_run(self._stored, run).model_dump(mode="json") for run in runs]

    def list_checkpoints(self):
        """Return the task index of every checkpoint file, as sorted digits."""
        return "".join(sorted(file.name[0] for file in self._directory.rglob("*.safetensors")))


class SqlBackend(FileBackend):
    def __init__(self, api, _):
        self._api = api
        self._directory = api.artifacts.directory

    def open_store(self, spec, slot_count=1):
        self._experiment = self._api.submit(spec)
        if slot_count > 1:
            fields = {"host": "host", "pid": 1, "device": "cpu", "device_name": "cpu", "has_bf16": False}
            with self._api.database.write() as connection:
                worker_registry.register_worker(
                    connection, 600, id="worker", lanes=slot_count, capabilities=[], plugins=[], **fields
                )
        return self._api.create_worker()[1]

    def close_store(self):
        pass

    def get_tuning_state(self):
        with self._api.database.read() as connection:
            provenance = lifecycle.get_experiment(connection, self._experiment).provenance
        return TuningState.model_validate(provenance["steering"])

    def list_runs(self):
        return self._api.runs(self._experiment)


@pytest.fixture(params=[FileBackend, SqlBackend])
def backend(request, api, tmp_path):
    return request.param(api, tmp_path / "out")


def drain_jobs(job_store):
    device.Device(Settings.from_environment(), "cpu", 1).drain_queue(job_store)


def track_trained_tasks(job_store, on_recorded=lambda job, result: None):
    """Return a list that receives the stage and task index of every task that is trained from now on."""
    trained_tasks = []
    record_task = job_store.record_task

    def record_and_track(job, result):
        trained_tasks.extend([(job.stage, result.record.facts.task)] * result.trained)
        record_task(job, result)
        on_recorded(job, result)

    job_store.record_task = record_and_track
    return trained_tasks


def test_claim_job_returns_each_stage_once_and_after_its_parents(backend):
    job_store = backend.open_store(make_tiny_spec(seeds=2))
    first = job_store.claim_job()
    second = job_store.claim_job()
    assert [(job.stage.setup.kind, job.stage.seed) for job in (first, second)] == [("base", 0), ("base", 1)]
    assert job_store.claim_job(UNUSED_DATASETS) is None
    job_store.release_job(first)
    reclaimed = job_store.claim_job()
    assert reclaimed.stage.key == first.stage.key
    assert reclaimed.attempt != first.attempt


def test_claim_job_skips_excluded_datasets(backend):
    job_store = backend.open_store(make_tiny_spec())
    assert job_store.claim_job(excluded_dataset_hashes=[BUILTIN_DATASETS["digits"].hash]) is None
    assert job_store.claim_job(excluded_dataset_hashes=UNUSED_DATASETS) is not None


def test_released_job_resumes_from_its_recorded_tasks(backend):
    def stop_after_task_1(job, result):
        if result.trained and result.record.facts.task == 1:
            raise JobStopped

    job_store = backend.open_store(make_tiny_spec())
    trained_tasks = track_trained_tasks(job_store, stop_after_task_1)
    drain_jobs(job_store)
    actual = [(stage.setup.kind, task) for stage, task in trained_tasks]
    assert actual == [("base", 0), ("trajectory", 0), ("trajectory", 1), ("trajectory", 2)]
    assert extract_results(backend.list_runs()) == get_reference_results(make_tiny_spec())
    assert job_store.claim_job() is None


def test_fail_job_fails_only_dependent_runs(backend):
    job_store = backend.open_store(make_small_spec(seeds=2))
    job_store.fail_job(job_store.claim_job(), "the error", retry=False)
    drain_jobs(job_store)
    actual = [(run["status"], run["error"]) for run in backend.list_runs()]
    assert actual == [("failed", "the error"), ("succeeded", None)]


def test_missing_checkpoint_reads_as_none_and_can_be_replaced(backend):
    job_store = backend.open_store(make_tiny_spec())
    job = job_store.claim_job()
    path = job.get_checkpoint_path(0)
    assert job_store.read_checkpoint(path) is None
    job_store.replace_checkpoint(job, path, b"weights")
    assert job_store.read_checkpoint(path) == b"weights"


def test_deleted_checkpoints_are_retrained_for_a_study_that_retains_them(backend):
    drain_jobs(backend.open_store(make_tiny_spec(keep="none")))
    expected = extract_results(backend.list_runs())
    assert backend.list_checkpoints() == ""
    for keep, expected_checkpoints in ("none", ""), ("final", "2"), ("all", "0012"):
        job_store = backend.open_store(make_tiny_spec(keep=keep))
        trained_tasks = track_trained_tasks(job_store)
        drain_jobs(job_store)
        assert backend.list_checkpoints() == expected_checkpoints
        assert extract_results(backend.list_runs()) == expected
        assert bool(trained_tasks) == (keep != "none")
        assert backend.open_store(make_tiny_spec(keep=keep)).claim_job() is None


def make_search_spec(learning_rates, finalist_class_orders=0, **changes):
    """Return a spec of three tasks, whose search has rungs after two and three."""
    arms = [{"name": "tuned", "search": {LR: learning_rates}}]
    tuning = {"trials": len(learning_rates), "finalist_class_orders": finalist_class_orders}
    return make_tiny_spec(arms=arms, tuning=tuning, **changes)


@pytest.mark.parametrize("slot_count", [1, 8])
def test_trials_pause_at_their_rung_and_resume_without_retraining(backend, slot_count):
    job_store = backend.open_store(make_search_spec([0.02, 1e-9], keep="none"), slot_count)
    trained_tasks = track_trained_tasks(job_store)
    drain_jobs(job_store)
    backend.close_store()

    (search,) = backend.get_tuning_state().searches
    assert [(trial.values[LR], trial.state) for trial in search.trials] == [(0.02, "pruned"), (1e-9, "complete")]
    assert search.winner == 1
    assert set(Counter((stage.key, task) for stage, task in trained_tasks).values()) == {1}
    trial_task_counts = Counter(
        stage.setup.recipe.training.incremental.lr
        for stage, _ in trained_tasks
        if (stage.setup.kind, stage.setup.evaluate_on) == ("trajectory", "validation")
    )
    # With idle slots, the first trial leads its undecided rung, so it continues speculatively.
    assert trial_task_counts == {0.02: 2 if slot_count == 1 else 3, 1e-9: 3}
    assert [run["status"] for run in backend.list_runs()] == ["succeeded"]
    assert backend.list_checkpoints() == ""


@pytest.mark.parametrize(
    ("keep", "finalist_class_orders", "expected_checkpoints"), [("final", 1, "2"), ("all", 0, "0000011122")]
)
def test_trial_checkpoints_are_retained_only_under_keep_all(backend, keep, finalist_class_orders, expected_checkpoints):
    drain_jobs(backend.open_store(make_search_spec([0.02, 1e-9], finalist_class_orders, keep=keep)))
    backend.close_store()
    assert backend.list_checkpoints() == expected_checkpoints


def test_trial_failure_that_is_no_score_blocks_only_its_arm(backend, monkeypatch):
    run_job = device.run_job

    def fail_trials(job, *args):
        if job.stage.setup.evaluate_on == "validation":
            raise CilError("the dataset is missing")
        run_job(job, *args)

    monkeypatch.setattr(device, "run_job", fail_trials)
    spec = make_search_spec([0.02, 1e-9])
    spec["arms"].append({"name": "fixed", "loss": "lwf"})
    drain_jobs(backend.open_store(spec))
    tuned_run, fixed_run = backend.list_runs()
    assert (tuned_run["status"], fixed_run["status"]) == ("failed", "succeeded")
    assert "the dataset is missing" in tuned_run["error"]
    assert backend.get_tuning_state().searches[0].winner is None


@pytest.mark.slow
def test_runs_ahead_of_a_stopped_arm_are_counted_and_dropped(backend):
    # The arms tie, so their pair is settled at the minimum of four class orders. Ten slots schedule five.
    arms = [{"name": name, "training": {"incremental": {"lr": lr}}} for name, lr in (("a", 1e-9), ("b", 2e-9))]
    spec = make_small_spec(scenario={"increment": 5}, arms=arms, class_orders={"until": "settled", "max": 5})
    job_store = backend.open_store(spec, slot_count=10)
    claim_job = job_store.claim_job
    job_store.claim_job = lambda _: claim_job(UNUSED_DATASETS)
    first_base = claim_job()
    drain_jobs(job_store)
    assert backend.get_tuning_state().settled == []

    job_store.release_job(first_base)
    drain_jobs(job_store)
    tuning_state = backend.get_tuning_state()
    assert (tuning_state.class_orders, tuning_state.runs_ahead) == ({0: 4, 1: 4}, 2)
    assert [run["status"] for run in backend.list_runs()] == ["succeeded"] * 8
