"""A study ends with the same results after any of its processes or servers fails."""

import functools
import json
import re
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.engine import run_spec
from tests.support.servers import Postgres, wait_until
from tests.support.services import ServiceProcesses
from tests.support.specs import extract_results, make_tiny_spec

FAILING_PLUGIN = Path(__file__).parents[1] / "support" / "fault_injection_plugin.py"
LEASE_EXPIRED = "did not renew its lease"
STAGE_RELEASED = "stopped and released"
JOB_ABANDONED = '"event": "Stopped work on '
STUDY = make_tiny_spec(
    scenario={"increment": 2},
    training={"base": {"epochs": 2}, "incremental": {"epochs": 2}},
    grid={"corrector": ["none", "il2m"]},
    seeds=3,
)


@functools.cache
def compute_expected_results():
    return extract_results(run_spec(STUDY))


def count_trained_tasks(service, experiment):
    events = service.get(f"/experiments/{experiment}/logs", limit=1000)["items"]
    matches = ((re.match(r"Task \d+ of \w+(?=.*: loss)", event["message"]), event["stage"]) for event in events)
    return Counter(f"{task[0]} {stage}" for task, stage in matches if task)


@contextmanager
def pause_in_trajectory(service):
    """Wait until a worker has recorded task 1 of a trajectory, and block it before task 2 until the block exits."""
    paused = service.directory / "home" / "paused"
    wait_until(paused.exists, description="a worker to pause")
    yield
    paused.unlink()


def set_pausing(service, is_enabled):
    flag = service.directory / "home" / "pause"
    flag.parent.mkdir(mode=0o700, exist_ok=True)
    flag.touch() if is_enabled else flag.unlink()


def assert_study_intact(service, experiment):
    """Assert that the study has the expected results, and that no recorded task was trained twice."""
    assert service.wait(experiment)["status"] == "succeeded"
    assert extract_results(service.runs(experiment)) == compute_expected_results()
    assert list(count_trained_tasks(service, experiment).values()) == [1] * 18  # For each seed, a base and five tasks.


def start_worker(service):
    worker = service.start("worker", "--device=cpu", "--lanes=1", "--plugin", FAILING_PLUGIN)
    wait_until(lambda: worker.pid in [registered["pid"] for registered in service.get("/workers")["items"]])
    return worker


def start_api(service):
    service.migrate_database()
    return service.start_server("api")


def count_log_messages(service, experiment, fragment):
    return sum(fragment in message for message in service.get_log_messages(experiment))


def test_study_recovers_after_sigkill_and_sigterm_of_workers(deployment):
    start_api(deployment)
    set_pausing(deployment, True)
    experiment = deployment.submit(STUDY)
    worker = start_worker(deployment)
    with pause_in_trajectory(deployment):
        worker.kill()
        worker.wait()

    deployment.environment["CIL_LEASE_SECONDS"] = "600"  # From now on, only an explicit release frees a stage.
    worker = start_worker(deployment)
    wait_until(lambda: count_log_messages(deployment, experiment, LEASE_EXPIRED))
    wait_until(lambda: deployment.get("/workers")["total"] == 1)
    with pause_in_trajectory(deployment):
        worker.terminate()
        assert worker.wait(10) == 0
        set_pausing(deployment, False)
    assert deployment.get("/workers")["items"] == []
    assert count_log_messages(deployment, experiment, STAGE_RELEASED)

    start_worker(deployment)
    assert_study_intact(deployment, experiment)
    assert count_log_messages(deployment, experiment, LEASE_EXPIRED) == 1


def test_suspended_worker_abandons_its_stage_after_the_lease_expires(deployment):
    start_api(deployment)
    set_pausing(deployment, True)
    experiment = deployment.submit(STUDY)
    suspended = start_worker(deployment)
    with pause_in_trajectory(deployment), ExitStack() as stack:
        # SQLite cannot revoke the lock of a suspended process, so suspend it while it holds none.
        for file in (deployment.directory / "home").glob("*.db"):
            stack.enter_context(closing(sqlite3.connect(file, timeout=30))).execute("BEGIN IMMEDIATE")
        suspended.suspend()
        wait_until(lambda: suspended.status() == psutil.STATUS_STOPPED)
        set_pausing(deployment, False)
    start_worker(deployment)
    wait_until(lambda: count_log_messages(deployment, experiment, LEASE_EXPIRED))
    suspended.resume()
    assert_study_intact(deployment, experiment)
    wait_until(lambda: JOB_ABANDONED in deployment.log_file.read_text())
    wait_until(lambda: deployment.get("/workers")["total"] == 2)


def test_cancellation_interrupts_a_running_task(deployment):
    deployment.start_api_and_worker("--lanes=1")
    endless = deployment.submit(make_tiny_spec(training={"base": {"epochs": 10_000}}))
    wait_until(lambda: deployment.experiment(endless)["progress"] > 0)
    assert deployment.post(f"/experiments/{endless}/cancel")["status"] == "cancelled"
    assert deployment.wait(deployment.submit(make_tiny_spec()), timeout=30)["status"] == "succeeded"


def test_study_recovers_from_damaged_checkpoints_and_deletion_of_a_sharing_experiment(deployment):
    start_api(deployment)
    set_pausing(deployment, True)
    other_experiment = deployment.submit(STUDY | {"seeds": 9})
    experiment = deployment.submit(STUDY)
    worker = start_worker(deployment)
    with pause_in_trajectory(deployment):
        deployment.post(f"/experiments/{other_experiment}/cancel")
        deployment.request_json("DELETE", f"/experiments/{other_experiment}", expect=[204])
    with pause_in_trajectory(deployment):
        assert set(count_trained_tasks(deployment, experiment).values()) == {1}
        worker.terminate()
        worker.wait()
        set_pausing(deployment, False)
    for index, file in enumerate(sorted((deployment.directory / "home").rglob("*.safetensors"))):
        file.write_bytes(file.read_bytes()[:999]) if index % 2 else file.unlink()
    start_worker(deployment)
    assert deployment.wait(experiment)["status"] == "succeeded"
    assert extract_results(deployment.runs(experiment)) == compute_expected_results()


def test_study_recovers_after_redis_hangs_and_restarts_empty(cluster, redis):
    start_api(cluster)
    start_worker(cluster)
    psutil.Process(redis.process.pid).suspend()
    cluster.http.timeout = 2.5  # Less than the broker's timeout, so a submission that blocks on it fails.
    experiment = cluster.submit(STUDY)
    cluster.http.timeout = 60
    wait_until(lambda: "Could not notify workers" in cluster.log_file.read_text())
    assert cluster.experiment(experiment)["status"] == "queued"
    redis.stop()
    redis.start()
    assert_study_intact(cluster, experiment)
    assert "not-for-logs" not in cluster.log_file.read_text()


@pytest.fixture
def restartable_postgres(tmp_path, redis):
    postgres = Postgres()
    service = ServiceProcesses(
        tmp_path, CIL_DATABASE_URL=postgres.create_database(), CIL_BROKER_URL=redis.url, CIL_LEASE_SECONDS="3"
    )
    yield service, postgres
    service.close()
    postgres.close()


def test_study_recovers_after_postgres_restarts(restartable_postgres):
    service, postgres = restartable_postgres
    start_api(service)
    set_pausing(service, True)
    experiment = service.submit(STUDY)
    worker = start_worker(service)
    with pause_in_trajectory(service):
        postgres.stop()
        set_pausing(service, False)
    try:
        assert service.http.get("/healthz").status_code == 503
        assert "database" in service.post("/experiments", STUDY, expect=[503])["detail"]
        time.sleep(4)  # Longer than the lease.
    finally:
        postgres.start()
    assert_study_intact(service, experiment)
    assert worker.poll() is None
    assert "not-for-logs" not in service.log_file.read_text()


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_study_recovers_after_sigkill_of_the_api_and_of_the_supervisor(deployment):
    set_pausing(deployment, True)
    up = deployment.start_server("up", "--lanes=1", "--plugin", FAILING_PLUGIN)
    experiment = deployment.submit(STUDY)
    (api,) = (child for child in up.children() if "api" in child.cmdline())
    api.kill()
    wait_until(lambda: has_exited(api) and deployment.is_healthy())
    assert "The api exited with code -9;" in deployment.log_file.read_text()

    with pause_in_trajectory(deployment):
        children = up.children(recursive=True)
        up.kill()
        wait_until(lambda: all(map(has_exited, children)), 15, "the orphaned processes to exit")
    up = deployment.start_server("up")
    assert_study_intact(deployment, experiment)

    children = up.children(recursive=True)
    up.terminate()
    assert (up.wait(15), len(children), all(map(has_exited, children))) == (0, 2, True)


def test_full_disk_pauses_the_study(deployment):
    start_api(deployment)
    set_pausing(deployment, True)
    experiment = deployment.submit(STUDY)
    start_worker(deployment)
    full = deployment.directory / "home" / "full"
    with pause_in_trajectory(deployment):
        full.touch()
        set_pausing(deployment, False)
    wait_until(lambda: count_log_messages(deployment, experiment, "disk is full"))
    full.unlink()
    assert_study_intact(deployment, experiment)


def test_stage_fails_after_five_attempts_without_affecting_other_stages(deployment):
    deployment.environment["CIL_LEASE_SECONDS"] = "2"
    arguments = "--lanes=2", "--plugin", FAILING_PLUGIN
    workers = [deployment.start_api_and_worker(*arguments)[1]]
    wait_until(lambda: deployment.get("/workers")["total"])
    experiment = deployment.submit(
        make_tiny_spec(grid={"selector": ["breaks_cuda_once", "random", "greedy", "crashes"]})
    )

    def has_ended():
        if workers[-1].poll() is not None:
            workers.append(deployment.start("worker", "--device=cpu", *arguments))
        return deployment.experiment(experiment)["status"] not in ("queued", "running")

    wait_until(has_ended, 240)
    assert deployment.experiment(experiment)["status"] == "failed"
    once, healthy, greedy, crashes = deployment.runs(experiment)
    assert extract_results([healthy]) == extract_results(run_spec(make_tiny_spec()))
    assert (once["status"], greedy["status"], crashes["status"]) == ("succeeded", "failed", "failed")
    assert greedy["error"].startswith("after 5 attempts: out of memory")
    assert re.match("after 5 attempts: worker .* its process crashed", crashes["error"])
    assert 1 in [worker.returncode for worker in workers]  # A CUDA error makes the worker exit.


def list_imported_packages(import_time_log):
    return set(re.findall(r"\| +(\w+)", import_time_log))


def test_cil_run_resumes_after_sigkill_without_service_libraries_and_its_shards_import(embedded):
    spec = embedded.write_spec(STUDY)
    first = embedded.directory / "first"
    second = embedded.directory / "second"
    killed = embedded.start("run", spec, "--out", first, "--shard", "0/2", "--lanes=1")
    (task_file,) = wait_until(lambda: list(first.rglob("2.json"))[:1])
    killed.kill()
    recorded = task_file.read_bytes()
    embedded.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    resumed = embedded.run_cil("run", spec, "--out", first, "--shard", "0/2", "--json")
    del embedded.environment["PYTHONPROFILEIMPORTTIME"]
    assert len(json.loads(resumed.stdout)["items"]) == 4
    assert list_imported_packages(resumed.stderr) & {"torch", "fastapi", "celery", "sqlalchemy"} == {"torch"}
    assert task_file.read_bytes() == recorded
    run_spec(STUDY, out=second, shard=(1, 2))

    embedded.start_server("api")
    partial = embedded.run_cil_json("import", first)
    assert (partial["status"], partial["runs"]["succeeded"], partial["runs"]["cancelled"]) == ("cancelled", 4, 2)
    assert (
        extract_results(embedded.runs(embedded.run_cil_json("import", first, second)["id"]))
        == compute_expected_results()
    )


def test_cil_help_imports_no_heavy_library(embedded):
    embedded.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    assert not list_imported_packages(embedded.run_cil("--help").stderr) & {"torch", "numpy", "pydantic", "httpx"}
