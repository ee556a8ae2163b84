"""Priorities, leases and failures in the SQL queue, on both databases."""

import pytest

from cilcore.learn.training.runner import run_job
from cilcore.scheduling.jobs import JobStopped
from cilcore.storage.sql.queue import leases
from cilcore.storage.sql.tables import stages
from tests.support.job_stores import make_small_spec
from tests.support.specs import make_tiny_spec


def test_a_small_experiment_does_not_wait_for_a_large_one(service):
    service.submit(make_tiny_spec(grid={"selector": ["random", "herding"]}, class_orders=20))
    _, job_store = service.create_worker()

    def claim_stages(count):
        jobs = []
        for _ in range(count):
            jobs.append(job_store.claim_job())
            job_store.jobs.clear()
            with service.database.write() as connection:
                connection.execute(stages.update().where(stages.c.key == jobs[-1].stage.key).values(status="done"))
        return [(job.stage.order, job.stage.setup.kind) for job in jobs]

    assert claim_stages(6) == [(order, kind) for order in (1, 2) for kind in ("base", "trajectory", "trajectory")]
    service.submit(make_tiny_spec(class_orders=[99]))
    assert [kind for order, kind in claim_stages(4) if order == 99] == ["base", "trajectory"]


def test_a_failed_base_fails_only_the_runs_that_depend_on_it(service):
    experiment = service.run_experiment(
        make_small_spec(grid={"training.base.lr": [0.05, 1e30], "selector": ["random", "herding"]})
    )
    runs = service.runs(experiment)
    assert [run["status"] for run in runs] == ["succeeded", "succeeded", "failed", "failed"]
    assert all(value in runs[3]["error"] for value in ("task 0", "epoch 2", "training.base.lr", "1e+30"))
    retried = service.post(f"/experiments/{experiment}/retry")["runs"]
    assert (retried["succeeded"], retried["queued"]) == (2, 2)


def test_write_under_an_expired_lease_is_rejected_and_leaves_no_file(service):
    experiment = service.submit(make_small_spec())
    device, expired_store = service.create_worker("expired", lease_seconds=-1)
    job = expired_store.claim_job()
    with service.database.write() as connection:
        leases.requeue_expired_leases(connection)
    service.drain_queue()
    expected = service.runs(experiment), service.artifacts.list_file_sizes("stages")
    with pytest.raises(JobStopped):
        run_job(
            job,
            expired_store,
            device._dataset_loader.get_dataset(job.stage.setup.dataset_hash, job.stop_event),
            device._idle_slots[0],
        )
    assert (service.runs(experiment), service.artifacts.list_file_sizes("stages")) == expected


def test_repeated_lease_expiry_does_not_fail_the_highest_priority_stage(service):
    experiment = service.submit(make_small_spec(seeds=4))
    expired_seeds = []
    for _ in range(6):
        expired_seeds.append(service.create_worker("expired", lease_seconds=-1)[1].claim_job().stage.seed)
        with service.database.write() as connection:
            leases.requeue_expired_leases(connection)
            connection.execute(stages.update().values(not_before=0))
    service.drain_queue()
    assert (expired_seeds, service.experiment(experiment)["status"]) == ([0, 0, 1, 1, 2, 2], "succeeded")


def test_worker_with_other_capabilities_claims_no_job(service):
    experiment = service.submit(make_tiny_spec())
    assert "No worker is running" in service.experiment(experiment)["waiting_for"]
    for changed in ("engine@", "network:convnet@", "device:"):
        _, job_store = service.create_worker()
        job_store._capabilities = [
            f"{tag}-other" if tag.startswith(changed) else tag for tag in job_store._capabilities
        ]
        assert job_store.claim_job() is None
    assert service.create_worker()[1].claim_job().stage.setup.kind == "base"
