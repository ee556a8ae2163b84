"""Searches and stopping on the real engine, in the service and in `cil run`."""

import json
from collections import Counter

import numpy as np
import pytest
from sqlalchemy import insert, select

import cilcore
from cilcore.learn.training import runner
from cilcore.runner.study import run_study
from cilcore.storage.sql.queue import worker_registry
from cilcore.storage.sql.tables import stages, task_records, throughput
from tests.support import bundles
from tests.support.engine import write_synthetic_dataset
from tests.support.job_stores import LR, TUNED_ARM, TUNED_SPEC, assert_matches_study, get_tuned_study, make_small_spec
from tests.support.specs import make_tiny_spec


@pytest.fixture
def local_study(tmp_path_factory):
    return get_tuned_study(tmp_path_factory)


@pytest.mark.slow
@pytest.mark.parametrize("service", ["postgres"], indirect=True)  # The next test runs this study on SQLite.
def test_a_study_tunes_then_stops_when_settled(service, local_study):
    cost_bounds = service.post("/plan", TUNED_SPEC)["outlook"]
    experiment = service.run_experiment(TUNED_SPEC)
    assert_matches_study(service, experiment, local_study[0])

    (search,) = service.get(f"/experiments/{experiment}/trials")["searches"]
    assert (search["rungs"], search["trials"][0]["values"]) == ([2, 3, 5], {LR: 0.02})
    assert Counter(len(trial["scores"]) for trial in search["trials"]) == {1: 6, 2: 2, 3: 4}, "trial 0 is resumed"
    winner = search["trials"][search["winner"]]
    complete = [trial for trial in search["trials"][1:] if trial["state"] == "complete"]
    finalists = [search["trials"][0], *sorted(complete, key=lambda trial: -trial["scores"][-1])[:2]]
    assert search["finalists"] == sorted(map(search["trials"].index, finalists))
    assert winner["finalist_score"] == max(trial["finalist_score"] for trial in finalists)
    assert service.experiment(experiment)["spec"]["arms"][0]["training"]["incremental"]["lr"] == winner["values"][LR]

    paired = service.get(f"/experiments/{experiment}/paired")
    runs = service.runs(experiment)
    assert (paired["headline"], paired["anytime_valid"], paired["pairs"][0]["n"]) == (
        "tuned wins",
        True,
        len(runs) // 2,
    )
    table = service.http.get(f"/v1/experiments/{experiment}/export?format=markdown").text
    for text in (" ".join(paired["caveats"]), table):
        assert "with 12 trials" in text and f"lr={winner['values'][LR]}" in text
        assert "rescored on 1 more class order" in text
        assert f"saved {24 - len(runs)} of 24 runs" in text

    paragraph = service.http.get(f"/v1/experiments/{experiment}/export?format=methods").text
    assert "two best trials are rescored on 1 more class order" in " ".join(paragraph.split())

    with service.database.read() as connection:
        records = connection.execute(task_records.select()).all()
    trained = sum(row.images for row in records if row.task) + sum(
        {row.facts["train_seconds"]: row.images for row in records if not row.task}.values()
    )
    assert cost_bounds["least_images"] <= trained <= cost_bounds["most_images"] and cost_bounds["least_runs"] <= len(
        runs
    )
    assert not any(row.checkpoint for row in records), "`keep: none` holds for trials too"
    log = [line for line in service.get_log_messages(experiment) if line.startswith("Task") and "reused" not in line]
    assert len(log) == len(records), "a resumed trial trained a task twice"

    imported = bundles.import_bundle(service, bundles.bundle_run_directory(local_study[1]))
    assert (imported["status"], service.get(f"/experiments/{imported['id']}/paired")["pairs"]) == (
        "succeeded",
        paired["pairs"],
    )
    (error,) = service.post(f"/experiments/{experiment}/extend", {"seeds": 2}, expect=[422])["detail"]
    assert error["loc"] == ["seeds"]


@pytest.mark.slow
def test_cancel_and_retry_change_no_decision(api, local_study):
    experiment = api.submit(TUNED_SPEC)
    retries = 0
    while api.experiment(experiment)["status"] != "succeeded":
        device, job_store = api.create_worker()
        finished = []
        job_store.on_job_completed = lambda finished=finished: (
            finished.append(1) or (len(finished) == 2 and api.post(f"/experiments/{experiment}/cancel"))
        )
        device.drain_queue(job_store)
        api.post(f"/experiments/{experiment}/retry")
        retries += 1
    assert retries > 3
    assert_matches_study(api, experiment, local_study[0])


@pytest.mark.slow
def test_a_cancelled_study_that_is_extended_ends_and_can_be_retried(api):
    experiment = api.submit(
        make_small_spec(grid={"selector": ["none", "random"]}, class_orders={"until": "settled", "max": 4})
    )
    api.post(f"/experiments/{experiment}/cancel")
    api.post(f"/experiments/{experiment}/extend", {"class_orders": 6})
    api.drain_queue()
    assert api.experiment(experiment)["status"] == "cancelled"
    api.post(f"/experiments/{experiment}/retry")
    api.drain_queue()
    assert api.experiment(experiment)["status"] == "succeeded"


def test_eta_includes_unscheduled_trials_and_runs(service):
    experiment = service.submit(TUNED_SPEC)
    cost_bounds = service.post("/plan", TUNED_SPEC)["outlook"]
    (_, job_store) = service.create_worker()
    job_store.apply_tuning_decisions()
    with service.database.write() as connection:
        connection.execute(
            insert(throughput).from_select(throughput.c, select(stages.c.workload, 1000, 1000).distinct())
        )
        worker_fields = {"host": "here", "pid": 1, "device": "cpu", "device_name": "cpu", "lanes": 1, "has_bf16": False}
        worker_registry.register_worker(
            connection,
            60,
            id="w",
            capabilities=service.create_worker()[0].get_capabilities(),
            plugins=[],
            **worker_fields,
        )
    state = service.experiment(experiment)
    assert state["eta_is_upper_bound"] and service.get("/experiments")["items"] == [state]
    assert 0.9 < 1000 * state["eta_seconds"] / cost_bounds["most_images"] < 1.5


@pytest.mark.slow
def test_cil_run_resumes_with_its_decisions_and_trains_nothing(local_study, monkeypatch):
    study_result, directory = local_study
    monkeypatch.setattr(runner, "Trainer", None)
    resumed = run_study(TUNED_SPEC, out=directory)
    assert (resumed.runs, resumed.provenance.steering, resumed.notes) == (
        study_result.runs,
        study_result.provenance.steering,
        [],
    )
    assert json.loads((directory / "study.json").read_text())["spec"] == study_result.study.model_dump(mode="json")


def run_small_study(tmp_path, data=None, **changes):
    data = data or {"reported": write_synthetic_dataset(tmp_path / "reported.npz", range(6))}
    spec = (
        make_tiny_spec(dataset="reported", scenario={"increment": 2}, arms=[TUNED_ARM], tuning={"trials": 4}) | changes
    )
    return cilcore.run(spec, data=data, lanes=1, progress=False)


def test_adding_class_orders_to_a_tuned_run_directory_sets_repeats_added(tmp_path):
    spec = make_small_spec(arms=[TUNED_ARM], tuning={"trials": 2})
    added = [run_study(spec | {"class_orders": n}, out=tmp_path).provenance.repeats_added for n in (1, 1, 2, 2)]
    assert added == [False, False, True, True]


def test_test_images_do_not_affect_the_search(tmp_path):
    arrays = dict(np.load(write_synthetic_dataset(tmp_path / "reported.npz", range(6))))
    np.savez(tmp_path / "corrupt.npz", **arrays | {"x_test": 255 - arrays["x_test"], "y_test": arrays["y_test"][::-1]})
    clean, corrupt = (
        run_small_study(tmp_path, {"reported": tmp_path / name}) for name in ("reported.npz", "corrupt.npz")
    )
    assert clean.trials().equals(corrupt.trials()) and "winner" in set(clean.trials().state)
    assert clean.runs().final_accuracy[0] != corrupt.runs().final_accuracy[0]


def test_tuning_on_another_dataset_never_sees_the_reported_one(tmp_path):
    other = write_synthetic_dataset(tmp_path / "other.npz", range(8))
    studies = [
        run_small_study(
            tmp_path,
            {"reported": write_synthetic_dataset(tmp_path / "reported.npz", range(6), size), "other": other},
            tuning={"trials": 3, "dataset": "other"},
        )
        for size in (20, 12)
    ]
    assert studies[0].trials().equals(studies[1].trials()) and "validation images of other" in studies[0].verdict()


def test_a_diverged_trial_is_a_bad_score_and_only_all_of_them_fail_an_arm(api):
    def run_search(rates):
        return api.run_experiment(
            make_small_spec(
                arms=[{"name": "a", "search": {LR: rates}}, {"name": "b", "loss": "lwf"}], tuning={"trials": 6}
            )
        )

    partly_diverged = run_search([1e30, 0.02])
    all_diverged = run_search([1e29, 1e30])
    (search,) = api.get(f"/experiments/{partly_diverged}/trials")["searches"]
    assert {(trial["values"][LR], trial["state"] == "failed") for trial in search["trials"]} == {
        (1e30, True),
        (0.02, False),
    }
    assert api.experiment(partly_diverged)["status"] == "succeeded"
    assert [(run["status"], (run["error"] or "")[:18]) for run in api.runs(all_diverged)] == [
        ("failed", "every trial failed"),
        ("succeeded", ""),
    ]


@pytest.mark.slow
def test_trials_of_a_corrector_train_one_network_and_an_added_arm_searches_too(api):
    experiment = api.run_experiment(
        make_small_spec(
            tuning={"trials": 5},
            arms=[{"name": "lda", "corrector": "lda", "search": {"corrector.shrinkage": {"low": 0.01, "high": 1}}}],
        )
    )
    trained = [line for line in api.get_log_messages(experiment) if line.startswith("Task") and "reused" not in line]
    assert len(trained) == 3 * (1 + 3), "one base and one trajectory each for the trials, the finalists and the report"
    api.post(f"/experiments/{experiment}/extend", {"arms": [{"method": "lwf", "search": "default"}]})
    api.drain_queue()
    searches = api.get(f"/experiments/{experiment}/trials")["searches"]
    assert [(search["name"], len(search["trials"])) for search in searches] == [("lda", 5), ("lwf", 5)]
    assert api.experiment(experiment)["runs"]["succeeded"] == 2


@pytest.mark.slow
def test_verdict_uses_the_metric_alpha_and_margin_of_the_stopping_rule():
    arms = [{"name": "a"}, {"name": "b", "training": {"incremental": {"lr": 0.021}}}]
    rule = {"until": "settled", "margin": 0.2, "metric": "final_accuracy", "alpha": 0.1}
    study = cilcore.run(make_tiny_spec(arms=arms, class_orders=rule), progress=False)
    assert "are equal within 0.2, and lead" in study.headline()
    assert (study.paired().attrs["metric"], study.paired().attrs["alpha"]) == ("final_accuracy", 0.1)
    assert study.paired("average_incremental_accuracy").attrs["metric"] == "average_incremental_accuracy"
