import json

import pytest

from cilcore.benchmarks import synthetic_results
from cilcore.benchmarks.service import build_spec
from tests.support import bundles
from tests.support.job_stores import make_small_spec


def test_runs_without_tasks_and_jsonl_logs_match_the_full_responses(service):
    experiment = service.run_experiment(make_small_spec(grid={"corrector": ["none", "il2m"]}))
    service.post(f"/experiments/{experiment}/extend", {"seeds": 2})
    runs = service.runs(experiment)
    assert [(run["tasks_scored"], len(run["tasks"])) for run in runs] == [(3, 3)] * 2 + [(0, 0)] * 2
    assert service.runs(experiment, tasks=False) == [run | {"tasks": []} for run in runs]

    logs = f"/experiments/{experiment}/logs"
    lines = service.http.get(f"/v1{logs}.jsonl", params={"offset": 2}).text.splitlines()
    assert list(map(json.loads, lines)) == service.get(logs)["items"][2:] != []


def test_synthetic_results_survive_export_and_import(api):
    experiment = api.submit(build_spec("experiments", seeds=1))
    synthetic_results.insert_synthetic_results(api.database, experiment)
    report = api.get(f"/experiments/{experiment}/report")
    assert (report["paired"]["n"], report["paired"]["reason"], report["tukey"]["reason"]) == (3, None, None)
    imported = bundles.import_bundle(api, bundles.export_bundle(api, experiment))
    assert api.get(f"/experiments/{imported['id']}/report") == report


def test_run_details_include_losses_timings_and_shared_arms(service):
    experiment = service.run_experiment(make_small_spec(grid={"corrector": ["none", "il2m", "bic_an"]}))
    detail = service.get(f"/runs/{service.runs(experiment, arm='il2m')[0]['id']}")
    assert [len(task["loss"]) for task in detail["details"]] == [2, 1, 1]
    assert detail["details"][0]["lr"] == pytest.approx([0.05, 0.025])
    assert all(task["selection_seconds"] > 0 and task["correction_seconds"] > 0 for task in detail["details"])
    assert (detail["details"][0]["machine"]["device"], detail["shared_with"]) == ("cpu", ["none", "bic_an"])
    service.get(f"/runs/{experiment}-3", expect=[404])
