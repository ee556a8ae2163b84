"""Several `cil run` processes in one directory. Leases are files, so threads can simulate the processes."""

import fcntl
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cilcore.errors import CilError
from cilcore.runner.study import run_study
from cilcore.storage.files.job_store import FileJobStore
from cilcore.storage.files.run_directory import export_model, read_study
from tests.support.engine import run_spec
from tests.support.job_stores import LR, get_reference_results, make_small_spec
from tests.support.specs import extract_results, make_tiny_spec

GENERATIVE_REPLAY = {
    "replay": "gens",
    "selector": "none",
    "generator": {"kind": "wgan_gp", "iterations": 2, "width": 4},
}


@pytest.fixture
def training_counts(monkeypatch):
    counts = Counter()
    record = FileJobStore.record_task

    def count_and_record(self, job, result):
        counts[job.stage.key, result.record.facts.task] += result.trained
        record(self, job, result)

    monkeypatch.setattr(FileJobStore, "record_task", count_and_record)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "expected_file_count"), [("all", 8), ("final", 2), ("none", 0)])
def test_concurrent_runs_of_one_spec_train_each_task_once(tmp_path, training_counts, keep, expected_file_count):
    spec = make_tiny_spec(seeds=2, keep=keep)
    output_directory = tmp_path / "out"
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: run_spec(spec, out=output_directory), range(2))
    assert (set(training_counts.values()), len(list(output_directory.rglob("*.safetensors")))) == (
        {1},
        expected_file_count,
    )
    assert extract_results(first) == extract_results(second) == get_reference_results(make_tiny_spec(seeds=2))
    assert keep == "none" or all(export_model(output_directory, run_result["id"]) for run_result in first)


def test_shards_train_each_generator_once_and_the_last_removes_them(tmp_path, training_counts):
    spec = make_small_spec(seeds=2, keep="none", **GENERATIVE_REPLAY)
    output_directory = tmp_path / "out"
    del spec["memory"]
    with ThreadPoolExecutor(2) as pool:
        shards = list(pool.map(lambda index: run_spec(spec, out=output_directory, shard=(index, 2)), range(2)))
    assert [run_result["status"] for shard in shards for run_result in shard] == ["succeeded"] * 2
    assert (set(training_counts.values()), list(output_directory.rglob("*.safetensors"))) == ({1}, [])


def test_no_task_is_trained_twice_where_flock_is_local_to_a_host(tmp_path, monkeypatch, training_counts):
    spec = make_small_spec(seeds=2)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run_spec(spec, out=tmp_path / "out"), range(2)))
    assert set(training_counts.values()) == {1}


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_run_whose_lease_expired_changes_no_file_of_its_successor(tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    is_paused = threading.Event()
    may_continue = threading.Event()
    record = FileJobStore.record_task

    def wait_and_record(self, job, result):
        if result.record.facts.task == 1 and not is_paused.is_set():
            is_paused.set()
            may_continue.wait(50)
        record(self, job, result)

    def read_stage_files():
        return {path: path.read_bytes() for path in output_directory.glob("stages/*/*")}

    monkeypatch.setenv("CIL_LEASE_SECONDS", "1")
    monkeypatch.setattr(FileJobStore, "record_task", wait_and_record)
    monkeypatch.setattr(os, "utime", lambda *_, **__: None)  # No heartbeat arrives.
    with ThreadPoolExecutor(1) as pool:
        paused_run = pool.submit(run_spec, make_tiny_spec(keep="all"), out=output_directory)
        assert is_paused.wait(50)
        expected_runs = run_spec(make_tiny_spec(keep="all"), out=output_directory)
        expected_files = read_stage_files()
        may_continue.set()
        assert paused_run.result() == expected_runs
    assert read_stage_files() == expected_files
    assert export_model(output_directory, expected_runs[0]["id"])


def test_tuned_study_promotes_a_trial_that_another_process_trained_to_its_rung(tmp_path, monkeypatch):
    spec = make_small_spec(arms=[{"name": "tuned", "search": {LR: [0.02, 1e-9]}}], tuning={"trials": 2})
    acquire_next_stage = FileJobStore._acquire_next_stage
    record_task = FileJobStore.record_task

    def fail_after_first_rung(self, job, result):
        if result.record.facts.task == 2:
            raise CilError("the other process ends here")
        record_task(self, job, result)

    def run_other_process_first(self, excluded_dataset_hashes):
        monkeypatch.setattr(FileJobStore, "_acquire_next_stage", acquire_next_stage)
        with monkeypatch.context() as patch:
            patch.setattr(FileJobStore, "record_task", fail_after_first_rung)
            assert [run["status"] for run in run_spec(spec, out=tmp_path / "out")] == ["failed"]
        return acquire_next_stage(self, excluded_dataset_hashes)

    monkeypatch.setattr(FileJobStore, "_acquire_next_stage", run_other_process_first)
    assert [run["status"] for run in run_spec(spec, out=tmp_path / "out")] == ["succeeded"]


@pytest.mark.parametrize(
    "changes", [{}, {"class_orders": 2}, {"seeds": [7]}], ids=["same study", "extended study", "replaced study"]
)
def test_outdated_decision_does_not_overwrite_the_study_file(tmp_path, monkeypatch, changes):
    arms = [{"name": "tuned", "search": {LR: [0.02, 1e-9]}}]
    spec = make_small_spec(scenario={"increment": 5}, arms=arms, tuning={"trials": 2})
    output_directory = tmp_path / "out"
    claim_job = FileJobStore.claim_job
    expected_studies = []

    def run_other_process_first(self, excluded_dataset_hashes=()):
        monkeypatch.setattr(FileJobStore, "claim_job", claim_job)
        run_study(spec | changes, out=output_directory, lanes=1, replace=True)
        expected_studies.append(read_study(output_directory))
        # This process has not seen the trials' results, as with NFS's attribute cache, and stops after one decision.
        monkeypatch.setattr(self, "get_curve", lambda _: [])
        with self._state_changed:
            self._apply_decisions()

    monkeypatch.setattr(FileJobStore, "claim_job", run_other_process_first)
    run_study(spec, out=output_directory, lanes=1)
    assert [read_study(output_directory)] == expected_studies
