"""Runs that a stopping rule does not start because another arm failed have the status `skipped`, not `failed`."""

import pytest

import cilcore
from cilcore.runner.study import run_study
from tests.support import bundles
from tests.support.running_service import DIVERGING_ARM
from tests.support.specs import make_tiny_spec

SPEC = make_tiny_spec(arms=[{"name": "healthy"}, DIVERGING_ARM], class_orders={"until": "settled", "max": 6})
EXPECTED_STATUSES = {"healthy": ["succeeded"] * 4 + ["skipped"] * 2, "diverges": ["failed"] * 4 + ["skipped"] * 2}


@pytest.mark.slow
def test_service_reports_unstarted_runs_as_skipped(running_service, cil, tmp_path):
    experiment = running_service.run_experiment(SPEC)
    runs = running_service.runs(experiment)
    assert {arm: [run["status"] for run in runs if run["arm"] == arm] for arm in EXPECTED_STATUSES} == EXPECTED_STATUSES
    assert {run["arm"] for run in running_service.runs(experiment, status="failed")} == {"diverges"}
    skipped = running_service.runs(experiment, status="skipped")
    assert [run["error"] for run in skipped] == [None] * 4
    assert running_service.get(f"/runs/{skipped[0]['id']}")["status"] == "skipped"
    state = running_service.experiment(experiment)
    assert (state["status"], state["runs"]["failed"], state["runs"]["skipped"]) == ("failed", 4, 4)
    metric_lines = running_service.http.get("/v1/metrics").text.splitlines()
    assert {'cil_runs{status="failed"} 4.0', 'cil_runs{status="skipped"} 4.0'} <= set(metric_lines)

    report = running_service.get(f"/experiments/{experiment}/report")
    for response in report["paired"], report["summary"], running_service.get(f"/experiments/{experiment}/curves"):
        excluded = response["left_out"]
        assert (excluded["failed"], excluded["skipped"], response["provisional"]) == (4, 4, False)
    imported = bundles.import_bundle(running_service, bundles.export_bundle(running_service, experiment))
    assert running_service.get(f"/experiments/{imported['id']}/report") == report
    (tmp_path / "runs.csv").write_text(running_service.http.get(f"/v1/experiments/{experiment}/export").text)
    assert cil.run_json("compare", "runs.csv")["paired"]["left_out"]["skipped"] == 4
    assert running_service.post(f"/experiments/{experiment}/retry")["runs"]["queued"] == 8


@pytest.mark.slow
def test_local_study_reports_unstarted_runs_as_skipped(tmp_path):
    runs = run_study(SPEC, lanes=1, out=tmp_path / "out").runs
    assert list(cilcore.open_results(tmp_path / "out").runs().status) == [run.status for run in runs]
    assert {arm: [run.status for run in runs if run.arm == arm] for arm in EXPECTED_STATUSES} == EXPECTED_STATUSES
