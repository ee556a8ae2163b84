"""Which failures of a trial are scores, and how a tuned study replicates."""

import json

import pytest

from cilcore.client.specs import to_document
from cilcore.errors import CilError
from cilcore.learn.runtime import device
from cilcore.runner.study import run_study
from cilcore.scheduling.trials import TrialPlanner
from tests.support.job_stores import LR, make_small_spec
from tests.support.specs import extract_results, make_tiny_spec

BEST_LR = 1e-9  # With one epoch a task, it forgets least.
SPEC = make_tiny_spec(arms=[{"name": "a", "search": {LR: [0.02, BEST_LR, 1e30]}}], tuning={"trials": 3, "prune": False})


@pytest.fixture
def outage(monkeypatch):
    """A list with one error message, which the best trial raises until the list is emptied."""
    messages = ["the dataset is missing"]
    run_job = device.run_job

    def run_or_fail(job, *arguments):
        setup = job.stage.setup
        if messages and setup.kind == "trajectory" and setup.recipe.training.incremental.lr == BEST_LR:
            raise CilError(messages[0])
        run_job(job, *arguments)

    monkeypatch.setattr(device, "run_job", run_or_fail)
    return messages


def assert_best_trial_wins(search):
    states = {trial["values"][LR]: trial["state"] for trial in search["trials"]}
    assert states == {0.02: "complete", BEST_LR: "complete", 1e30: "failed"}
    assert search["trials"][search["winner"]]["values"] == {LR: BEST_LR}


def test_a_transient_failure_fails_the_study_until_a_retry(api, outage):
    experiment = api.run_experiment(SPEC)
    path = f"/experiments/{experiment}"
    assert api.experiment(experiment)["status"] == "failed"
    assert api.get(f"{path}/trials")["searches"][0]["winner"] is None
    assert outage.pop() in api.runs(experiment)[0]["error"]
    api.post(f"{path}/retry")
    api.drain_queue()
    assert api.experiment(experiment)["status"] == "succeeded"
    assert_best_trial_wins(api.get(f"{path}/trials")["searches"][0])


@pytest.mark.slow
@pytest.mark.parametrize("slot_count", [1, 3])
def test_a_transient_failure_fails_cil_run_until_it_runs_again(tmp_path, outage, slot_count):
    failed = run_study(SPEC, out=tmp_path / "out", lanes=slot_count)
    assert (failed.runs[0].status, failed.provenance.steering.searches[0].winner) == ("failed", None)
    assert outage.pop() in failed.runs[0].error
    again = run_study(SPEC, out=tmp_path / "out", lanes=slot_count)
    assert again.runs[0].status == "succeeded"
    assert_best_trial_wins(again.provenance.steering.searches[0].model_dump())


@pytest.mark.slow
def test_a_tuned_study_replicates_from_its_bundle_and_from_its_resolved_spec(api, tmp_path):
    arms = [{"training": {"incremental": {"lr": 1e-9}}, "search": {LR: {"low": 1e-9, "high": 0.02}}}, {"loss": "lwf"}]
    original = api.run_experiment(make_tiny_spec(arms=arms, tuning={"trials": 2}))
    expected = api.get(f"/experiments/{original}/trials")
    assert expected["searches"][0]["winner"] == 1
    (tmp_path / "bundle").write_bytes(api.http.get(f"/v1/experiments/{original}/bundle").content)
    for spec in (to_document(tmp_path / "bundle"), api.experiment(original)["spec"]):
        replica = api.run_experiment(spec)
        assert api.get(f"/experiments/{replica}/trials") == expected
        assert extract_results(api.runs(replica)) == extract_results(api.runs(original))


@pytest.mark.slow
def test_a_search_over_methods_replicates_from_its_bundle_and_can_be_extended(api, tmp_path):
    arms = [{"selector": "k_center", "search": {"selector": ["random", "herding"]}}]
    arms.append({"method": "finetune", "search": {"method": ["finetune", "icarl"]}})
    original = api.run_experiment(make_small_spec(arms=arms, tuning={"trials": 2}, grid={"scenario.increment": [3, 6]}))
    (tmp_path / "bundle").write_bytes(api.http.get(f"/v1/experiments/{original}/bundle").content)
    replica = api.run_experiment(to_document(tmp_path / "bundle"))
    assert api.get(f"/experiments/{replica}/trials") == api.get(f"/experiments/{original}/trials")
    assert api.experiment(replica)["spec"] == api.experiment(original)["spec"]
    assert api.post(f"/experiments/{original}/plan", {"seeds": 2})["runs"] == 8


def test_an_unfinished_search_of_release_0_3_0_continues_without_finalists(tmp_path, outage):
    spec = make_small_spec(arms=SPEC["arms"], tuning={"prune": False})
    assert run_study(spec, out=tmp_path / "out", lanes=1).runs[0].status == "failed"
    stored = json.loads((study_file := tmp_path / "out" / "study.json").read_text())
    del stored["spec"]["tuning"]["finalist_class_orders"]
    stored["spec"]["tuning"]["trials"] = 20
    study_file.write_text(json.dumps(stored))
    outage.clear()

    resumed = run_study(spec, out=tmp_path / "out", lanes=1)
    assert resumed.runs[0].status == "succeeded" and resumed.provenance.steering.searches[0].finalists == []
    assert (resumed.study.tuning.trials, resumed.study.tuning.finalist_class_orders) == (20, 0)


def test_finalists_get_distinct_permutations_of_a_listed_class_order():
    spec = make_small_spec(arms=SPEC["arms"], scenario={"increment": [2, 1]}, class_orders=[[3, 1, 4]])
    result = run_study(spec | {"tuning": {"trials": 2, "finalist_class_orders": 0}}, lanes=1)
    tuning = result.study.tuning.model_copy(update={"finalist_class_orders": 7})
    planner = TrialPlanner(result.study.model_copy(update={"tuning": tuning}), result.provenance, "")
    (trial_run,) = planner.plan_trial(0, {}).plan.runs
    scores = [run.score for run in planner.plan_trial(0, {}, is_finalist=True).plan.runs]
    assert (len(scores), len(set(scores[:6])), scores[0]) == (8, 6, trial_run.score)
