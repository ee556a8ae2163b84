"""Workers that share only the database, the broker and an S3 bucket with the API."""

from tests.support.deployments import SECRET, make_npz_bytes, upload_dataset
from tests.support.servers import wait_until
from tests.support.specs import extract_results, make_tiny_spec


def test_workers_with_separate_homes_share_artifacts_through_s3(s3, cluster, tmp_path):
    def start_worker(name):
        return cluster.start("worker", "--device", "cpu", "--lanes", 1, CIL_HOME=str(tmp_path / name), CIL_TOKEN="")

    cluster.environment |= s3.environment
    cluster.run_cil("migrate")
    first = start_worker("first")
    cluster.start_server("api")
    upload_dataset(cluster, "custom", make_npz_bytes())
    custom_experiment = cluster.submit(make_tiny_spec(dataset="custom"))
    digits_experiment = cluster.submit(make_tiny_spec(keep="final"))
    assert [cluster.wait(experiment)["status"] for experiment in (custom_experiment, digits_experiment)] == [
        "succeeded"
    ] * 2
    assert len(s3.list_object_sizes("stages")) == 4 + 1  # A base and three tasks, plus one final task.

    # The API renders images of a built-in dataset that only a worker has decoded.
    assert cluster.http.get(f"/v1/runs/{digits_experiment}-0/exemplars.png").content.startswith(b"\x89PNG")
    disk_usage = cluster.run_cil_json("disk")
    assert (disk_usage["checkpoint_bytes"], disk_usage["dataset_bytes"], disk_usage["free_bytes"]) == (
        sum(s3.list_object_sizes("stages").values()),
        sum(s3.list_object_sizes("datasets").values()),
        None,
    )

    # A second worker scores a new corrector from the first worker's checkpoints.
    first.terminate()
    first.wait()
    second = start_worker("second")
    checkpoints = s3.list_object_sizes("stages")
    wait_until(lambda: [worker["pid"] for worker in cluster.get("/workers")["items"]] == [second.pid])
    cluster.post(f"/experiments/{custom_experiment}/extend", {"arms": [{"name": "IL2M", "corrector": "il2m"}]})
    assert cluster.wait(custom_experiment)["status"] == "succeeded"
    (rewritten,) = wait_until(lambda: checkpoints.keys() - s3.list_object_sizes("stages").keys())
    assert "/2-" in rewritten  # The last checkpoint also contains the correctors' predictors.
    assert len(s3.list_object_sizes("stages")) == len(checkpoints)

    # A worker waits for an unavailable store without consuming an attempt.
    interrupted = cluster.submit(make_tiny_spec(dataset="custom", keep="none", seeds=4))
    cluster.post(f"/experiments/{interrupted}/cancel")  # Prevent completion before the outage.
    s3.stop()
    cluster.post(f"/experiments/{interrupted}/retry")
    wait_until(lambda: "The artifact store is unavailable" in cluster.log_file.read_text())
    s3.start()
    assert cluster.wait(interrupted)["status"] == "succeeded"
    assert not [line for line in cluster.get_log_messages(interrupted) if "Will retry" in line]
    uninterrupted = cluster.submit(make_tiny_spec(dataset="custom", keep="none", seeds=4), fresh=True)
    cluster.wait(uninterrupted)
    assert extract_results(cluster.runs(interrupted)) == extract_results(cluster.runs(uninterrupted))

    assert cluster.post(f"/experiments/{digits_experiment}/prune")["files"] == 1
    cluster.request_json("DELETE", f"/experiments/{custom_experiment}", expect=[204])
    assert s3.list_object_sizes("stages") == {}
    assert not list(tmp_path.rglob("*.safetensors"))
    assert SECRET not in cluster.log_file.read_text()
