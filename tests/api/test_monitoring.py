import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.specs import make_tiny_spec


def fetch_metrics(service):
    response = service.http.get("/v1/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_metrics_count_stored_objects_and_requests(service):
    initial_metrics = fetch_metrics(service)
    service.submit(make_tiny_spec(seeds=3))
    service.post(f"/experiments/{service.submit(make_tiny_spec(seeds=[7]))}/cancel")
    final_metrics = fetch_metrics(service)
    assert [final_metrics["cil_runs", status] for status in ("queued", "cancelled", "failed")] == [3, 1, 0]
    assert (final_metrics["cil_stages", "pending"], final_metrics["cil_workers",], final_metrics["cil_lanes",]) == (
        6,
        0,
        0,
    )
    assert final_metrics["cil_disk_free_bytes",] > 0
    submissions = "cil_request_seconds_count", "submit", "201"
    assert final_metrics[submissions] - initial_metrics.get(submissions, 0) == 2


def test_a_crash_is_counted(api, monkeypatch):
    crashes = "cil_request_seconds_count", "list_experiments", "500"
    initial_count = fetch_metrics(api).get(crashes, 0)
    monkeypatch.setattr("cilcore.storage.sql.experiments.overview.list_experiment_states", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        api.get("/experiments")
    assert fetch_metrics(api)[crashes] == initial_count + 1
