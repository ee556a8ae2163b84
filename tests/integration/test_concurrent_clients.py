"""Fifty clients at once, against a real API process."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.specs import make_tiny_spec

CLIENT_COUNT = 50


def test_fifty_clients_submit_and_poll_at_once(deployment):
    deployment.migrate_database()
    deployment.start_server("api")
    barrier = threading.Barrier(CLIENT_COUNT)

    def run_client(index):
        barrier.wait()
        repeated = deployment.http.post("/v1/experiments", json=make_tiny_spec(), headers={"Idempotency-Key": "shared"})
        assert repeated.status_code == 201, repeated.text
        experiment_id = deployment.submit(make_tiny_spec(seeds=[index, index + 1]))  # Adjacent clients share stages.
        for page in ("", "/runs", "/logs", "/summary", ""):
            deployment.get(f"/experiments/{experiment_id}{page}")
        deployment.get("/experiments", limit=5)
        if index % 2:
            deployment.post(f"/experiments/{experiment_id}/cancel")
        return repeated.json()["id"]

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        assert len(set(pool.map(run_client, range(CLIENT_COUNT)))) == 1
    statuses = [experiment["status"] for experiment in deployment.get("/experiments")["items"]]
    assert sorted(statuses) == ["cancelled"] * 25 + ["queued"] * 26
    assert '"level": "error"' not in deployment.log_file.read_text()
    assert '"level": "warning"' not in deployment.log_file.read_text()
