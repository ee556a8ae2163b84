"""A study from POST to Tukey table, with real processes."""

import functools
import json

import numpy as np
import pytest
from statsmodels.stats.multicomp import pairwise_tukeyhsd

from tests.support.engine import run_spec
from tests.support.servers import wait_until
from tests.support.specs import extract_results, make_tiny_spec

STUDY = make_tiny_spec(
    training={"base": {"epochs": 4}, "incremental": {"epochs": 4}},
    memory={"per_class": 20},
    arms=[
        {"name": "baseline", "selector": "none"},
        {"name": "replay", "selector": "random"},
        {"name": "BiC-AN", "selector": "random", "corrector": "bic_an"},
        {"name": "[bold]LwF", "method": "lwf"},
    ],
    class_orders=2,
    seeds=2,
)


@functools.cache
def compute_local_results():
    return extract_results(run_spec(STUDY))


def test_study_runs_from_submission_to_verdict(deployment):
    deployment.start_api_and_worker()
    response = deployment.http.post("/v1/experiments", json=STUDY)
    assert response.status_code == 201
    experiment = response.json()["id"]

    def list_partly_scored_runs():
        return [run for run in deployment.runs(experiment) if run["status"] == "running" and run["tasks"]]

    assert wait_until(list_partly_scored_runs)[0]["metrics"]["final_accuracy"] is None
    with deployment.http.stream("GET", f"/v1/experiments/{experiment}/events") as stream:
        states = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    assert [state["progress"] for state in states] == sorted(state["progress"] for state in states)
    assert (states[-1]["status"], states[-1]["progress"], states[-1]["runs"]["succeeded"]) == ("succeeded", 1, 16)

    runs = deployment.runs(experiment)
    summary = deployment.get(f"/experiments/{experiment}/summary")
    final = {arm["name"]: arm["metrics"]["final_accuracy"]["mean"] for arm in summary["arms"]}
    assert final["baseline"] + 0.2 < final["replay"] < final["BiC-AN"]

    tukey = deployment.get(f"/experiments/{experiment}/tukey", class_order=2)
    selected_runs = [run for run in runs if run["class_order"] == 2]
    oracle = pairwise_tukeyhsd(
        np.array([run["metrics"]["average_incremental_accuracy"] for run in selected_runs]),
        np.array([list(final).index(run["arm"]) for run in selected_runs]),
    )
    assert [pair["p_adj"] for pair in tukey["pairs"]] == pytest.approx(oracle.pvalues, abs=1e-8)
    assert np.array([(pair["lower"], pair["upper"]) for pair in tukey["pairs"]]) == pytest.approx(oracle.confint)

    assert extract_results(runs) == compute_local_results()
    output = deployment.run_cil("results", experiment).stdout
    assert "Tukey HSD" in output
    assert "[bold]LwF" in output
    assert deployment.post("/plan", STUDY | {"class_orders": 3})["estimated_seconds"] > 0

    lines = [json.loads(line) for line in deployment.log_file.read_text().splitlines() if line.startswith("{")]
    assert any(line.get("experiments") == [experiment] and line["stage"] for line in lines)
    assert "not-for-logs" not in deployment.log_file.read_text()
    assert deployment.environment["CIL_TOKEN"] not in deployment.log_file.read_text()


def test_demo_runs_without_configuration(embedded):
    output = embedded.run_cil("demo").stdout
    assert "Verdict" in output
    assert "Tukey HSD on average incremental accuracy" in output
