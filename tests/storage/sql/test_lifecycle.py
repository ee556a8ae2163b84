"""Submitting, sharing, cancelling, retrying, extending and deleting, on both databases."""

import pytest
from sqlalchemy import text

from cilcore.learn.training import trainer
from cilcore.learn.training.runner import run_job
from tests.support.engine import write_synthetic_dataset
from tests.support.job_stores import get_reference_results, make_small_spec
from tests.support.specs import extract_results, make_tiny_spec

CORRECTORS = {"corrector": ["none", "il2m", "bic_an"]}


def list_checkpoints(service):
    return sorted(path.rpartition("/")[2][0] for path in service.artifacts.list_file_sizes("stages"))


@pytest.fixture
def trained_tasks(monkeypatch):
    """A list that receives the index of every task that is trained."""
    tasks = []
    original = trainer.train_phase
    monkeypatch.setattr(trainer, "train_phase", lambda *args: tasks.append(args[1].number) or original(*args))
    return tasks


def test_a_plan_stores_nothing_and_counts_what_is_done(service, trained_tasks):
    spec = make_small_spec(grid={"selector": ["random", "herding"], **CORRECTORS})
    plan = service.post("/plan", spec)
    assert (plan["runs"], plan["stages"], plan["stages_done"], plan["estimated_seconds"]) == (6, 3, 0, None)
    assert service.get("/experiments") == {"items": [], "total": 0}

    runs = service.runs(service.run_experiment(spec))
    assert sorted(trained_tasks) == [0, 1, 1, 2, 2]
    assert plan["images_unshared"] == sum(task["train_images"] for run in runs for task in run["tasks"])
    assert sum(service.artifacts.list_file_sizes("stages").values()) == pytest.approx(plan["disk_bytes"], rel=0.05)
    repeated_plan = service.post("/plan", spec)
    assert (
        repeated_plan["runs_done"],
        repeated_plan["stages_done"],
        repeated_plan["images"],
        repeated_plan["disk_bytes"],
    ) == (6, 3, 0, 0)
    assert service.post("/plan", spec, fresh=True)["images"] == plan["images"]


def test_another_experiment_reuses_all_unless_it_is_fresh(service, trained_tasks):
    first = service.run_experiment(make_tiny_spec())
    second = service.post("/experiments", make_tiny_spec(name="again"))
    assert (second["status"], second["progress"], len(trained_tasks)) == ("succeeded", 1, 3)
    fresh = service.run_experiment(make_tiny_spec(), fresh=True)
    assert len(trained_tasks) == 6
    assert (
        extract_results(service.runs(first))
        == extract_results(service.runs(second["id"]))
        == extract_results(service.runs(fresh))
    )
    reused = [service.get(f"/runs/{service.runs(e)[0]['id']}")["reused"] for e in (first, second["id"], fresh)]
    assert reused == [[], ["base", "trajectory"], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "expected_checkpoints", "expected_tasks"),
    [("all", "0012", []), ("final", "2", [0, 1]), ("none", "", [0, 1, 2])],
)
def test_added_corrector_retrains_only_deleted_checkpoints(
    service, trained_tasks, keep, expected_checkpoints, expected_tasks
):
    experiment = service.run_experiment(make_tiny_spec(keep=keep))
    expected = service.runs(experiment)
    assert list_checkpoints(service) == list(expected_checkpoints)
    assert service.post("/plan", make_tiny_spec(corrector="il2m"))["stages_retrained"] == (0 if keep == "all" else 2)
    trained_tasks.clear()
    service.post(f"/experiments/{experiment}/extend", {"arms": [{"name": "random+il2m", "corrector": "il2m"}]})
    service.drain_queue()
    assert (trained_tasks, list_checkpoints(service)) == (expected_tasks, list(expected_checkpoints))
    assert service.runs(experiment)[:1] == expected
    assert extract_results(service.runs(experiment)[1:]) == get_reference_results(make_tiny_spec(corrector="il2m"))


def test_corrector_submitted_during_a_job_is_scored_afterwards(service, trained_tasks, monkeypatch):
    service.submit(make_small_spec())
    late_experiments = []

    def submit_meanwhile(job, *args):
        if job.parents and not late_experiments:
            late_experiments.append(service.submit(make_small_spec(corrector="bic_an")))
        run_job(job, *args)

    monkeypatch.setattr("cilcore.learn.runtime.device.run_job", submit_meanwhile)
    service.drain_queue()
    assert (trained_tasks, service.experiment(late_experiments[0])["status"]) == ([0, 1, 2], "succeeded")


@pytest.mark.slow
def test_extending_trains_only_what_is_new(service, trained_tasks):
    experiment = service.run_experiment(make_tiny_spec())
    extended = service.post(f"/experiments/{experiment}/extend", {"class_orders": 2, "seeds": 2})
    assert (extended["status"], extended["extended"], extended["runs"]["queued"]) == ("queued", True, 3)
    service.drain_queue()
    assert len(trained_tasks) == 12
    assert extract_results(service.runs(experiment)) == get_reference_results(make_tiny_spec(class_orders=2, seeds=2))


def drain_with_callback(service, task, callback):
    """Drain the queue, and call `callback` once, when `task` of a trajectory is first recorded."""
    device, job_store = service.create_worker()
    original = job_store.record_task

    def record_and_call(job, result):
        original(job, result)
        if job.parents and result.record.facts.task == task:
            job_store.record_task = original
            callback()

    job_store.record_task = record_and_call
    device.drain_queue(job_store)


@pytest.mark.slow
def test_cancel_then_retry_resumes(service, trained_tasks):
    spec = make_tiny_spec(seeds=2, grid=CORRECTORS, keep="none")
    experiment = service.submit(spec)
    drain_with_callback(service, 1, lambda: service.post(f"/experiments/{experiment}/cancel"))
    state = service.experiment(experiment)
    assert (state["status"], state["runs"]["cancelled"], state["eta_seconds"]) == ("cancelled", 6, None)
    assert [len(run["tasks"]) for run in service.runs(experiment)] == [2, 2, 2, 0, 0, 0]
    trained_tasks.clear()
    assert service.post(f"/experiments/{experiment}/retry")["status"] == "queued"
    service.drain_queue()
    assert trained_tasks == [2, 0, 1, 2]
    assert extract_results(service.runs(experiment)) == get_reference_results(spec)
    assert service.post(f"/experiments/{experiment}/retry")["status"] == "succeeded"
    assert service.post(f"/experiments/{experiment}/cancel")["status"] == "succeeded"
    assert list_checkpoints(service) == []


@pytest.mark.parametrize(("method", "action"), [("POST", "/cancel"), ("DELETE", "")])
def test_stopping_one_experiment_leaves_one_that_shares_its_stage_untouched(service, trained_tasks, method, action):
    stopped = service.submit(make_tiny_spec(seeds=2))
    other = service.submit(make_tiny_spec(corrector="bic_an"))
    drain_with_callback(
        service, 1, lambda: service.request_json(method, f"/experiments/{stopped}{action}", expect=(200, 204))
    )
    assert (trained_tasks, list_checkpoints(service)) == ([0, 1, 2], list("0012"))
    assert extract_results(service.runs(other)) == get_reference_results(make_tiny_spec(corrector="bic_an"))


def test_deletion_frees_checkpoints_that_no_other_experiment_retains(service):
    larger = service.run_experiment(make_small_spec(seeds=2))
    smaller = service.run_experiment(make_small_spec(keep="final"))
    expected = service.runs(smaller)
    service.request_json("DELETE", f"/experiments/{larger}", expect=[204])
    service.get(f"/experiments/{larger}", expect=[404])
    assert (list_checkpoints(service), service.runs(smaller)) == (["2"], expected)
    service.request_json("DELETE", f"/experiments/{smaller}", expect=[204])
    assert (list_checkpoints(service), service.post("/plan", make_small_spec())["stages_done"]) == ([], 0)


def test_pruning_deletes_checkpoints_and_unreferenced_files_but_not_results(service):
    experiment = service.run_experiment(make_small_spec())
    expected = service.runs(experiment)
    used = service.get("/disk")
    assert used["checkpoint_bytes"] == used["experiments"][0]["checkpoint_bytes"] > 0
    service.artifacts.write("stages/left-by-a-crash/0-a.safetensors", b"12345")
    assert service.post(f"/experiments/{experiment}/prune")["freed_bytes"] == used["checkpoint_bytes"] + 5
    assert (list_checkpoints(service), service.runs(experiment)) == ([], expected)
    assert service.experiment(experiment)["spec"]["keep"] == "none"


def test_insufficient_disk_error_suggests_a_lower_keep(api, monkeypatch):
    monkeypatch.setattr(api.artifacts, "get_free_bytes", lambda: 40_000_000)
    (error,) = api.post("/experiments", make_tiny_spec(seeds=100), expect=[422])["detail"]
    assert error["loc"] == ["keep"]
    assert "keep: final" in error["msg"]
    assert api.post("/experiments", make_tiny_spec(seeds=100, keep="final"))["status"] == "queued"


def test_an_idempotency_key_submits_once(service):
    def post_spec(spec):
        return service.http.post("/v1/experiments", json=spec, headers={"Idempotency-Key": "k"})

    first = post_spec(make_tiny_spec())
    second = post_spec(dict(reversed(make_tiny_spec().items())))
    assert (second.status_code, second.json()["id"]) == (201, first.json()["id"])
    assert post_spec(make_tiny_spec(seeds=2)).status_code == 409
    assert service.get("/experiments")["total"] == 1


def test_idempotent_resubmission_succeeds_when_its_spec_no_longer_resolves(api, tmp_path):
    def post_with_dataset(classes):
        api.http.put(
            "/v1/datasets/custom", content=write_synthetic_dataset(tmp_path / "custom.npz", range(classes)).read_bytes()
        )
        return api.http.post("/v1/experiments", json=make_tiny_spec(dataset="custom"), headers={"Idempotency-Key": "k"})

    assert post_with_dataset(10).json()["id"] == post_with_dataset(3).json()["id"]
    api.post("/experiments", make_tiny_spec(dataset="custom"), expect=[422])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "corrupt"),
    [("sqlite", lambda file: file.unlink()), ("postgres", lambda file: file.write_bytes(file.read_bytes()[:999]))],
    indirect=["service"],
    ids=["deleted", "truncated"],
)
def test_corrupt_checkpoints_are_retrained_once(service, trained_tasks, corrupt):
    spec = make_tiny_spec(grid={"selector": ["random", "herding"]}, corrector="il2m")
    experiment = service.submit(spec)
    drain_with_callback(service, 1, lambda: service.post(f"/experiments/{experiment}/cancel"))
    for file in service.artifacts.directory.rglob("*.safetensors"):
        corrupt(file)
    trained_tasks.clear()
    service.post(f"/experiments/{experiment}/retry")
    service.drain_queue()
    assert trained_tasks == [0, 1, 2, 1, 2]
    assert extract_results(service.runs(experiment)) == get_reference_results(spec)


def test_retrained_checkpoint_exports_a_model_for_every_finished_run(api):
    first = api.run_experiment(make_small_spec(keep="none", corrector="il2m"))
    assert api.post("/plan", make_small_spec(corrector="il2m"))["stages_retrained"] == 2
    second = api.run_experiment(make_small_spec(corrector="nme"))
    third = api.post("/experiments", make_small_spec(corrector="il2m"))
    assert third["status"] == "succeeded"
    assert [
        api.http.get(f"/v1/runs/{experiment}-0/model").status_code for experiment in (first, second, third["id"])
    ] == [200] * 3


@pytest.mark.parametrize("service", ["postgres"], indirect=True)
def test_large_submission_updates_the_query_planner_statistics(service):
    experiment = service.submit(make_tiny_spec(class_orders=10, seeds=50, keep="none"))
    query = text("SELECT most_common_vals::text FROM pg_stats WHERE attname = 'experiment_id' AND tablename = :name")
    with service.database.read() as connection:
        common_values = [connection.scalar(query, {"name": name}) for name in ("runs", "needs")]
    assert common_values == [f"{{{experiment}}}"] * 2
