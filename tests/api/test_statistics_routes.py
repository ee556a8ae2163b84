"""The statistics routes, on stored runs and on posted observations."""

import json

import numpy as np
import pytest
from scipy import stats

import cilcore
from cilcore.errors import InvalidInput
from cilcore.service.tokens import derive_read_only_token
from tests.support.running_service import DIVERGING_ARM, SPECIAL_ARM_NAMES, write_dataset
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

METRIC = "average_incremental_accuracy"
GRID = make_tiny_spec(grid={"selector": ["random", "herding"], "corrector": ["none", "il2m"]}, class_orders=3)
READ_ONLY = {"Authorization": f"Bearer {derive_read_only_token(TOKEN)}"}
INVALID_ALPHAS = ["1e-300", "5e-324", "9e-10", "0", "0.9999999999999999", "1", "-1", "1e400", "nan", "inf"]
ROUTES = ["summary", "curves", "paired", "tukey", "effects", "report"]
EXPORTS = [{"format": name} for name in ("csv", "json", "latex")] + [{"format": "svg", "figure": "intervals"}]
OBSERVATIONS = [{"arm": arm, "seed": seed, "value": seed**2 * len(arm)} for arm in ("a", "bb") for seed in range(3)]


def get_metric_values(service, experiment, arm):
    return [run["metrics"][METRIC] for run in service.runs(experiment, arm=arm)]


def get_validation_error(service, path, document=None, **params):
    method = "GET" if document is None else "POST"
    (error,) = service.request_json(method, path, document, expect=[422], **params)["detail"]
    return ".".join(error["loc"]), error["msg"]


def get_statistics(service, experiment, **params):
    names = "summary", "curves", "paired", "tukey"
    return {name: service.get(f"/experiments/{experiment}/{name}", **params) for name in names}


@pytest.mark.slow
def test_a_finished_study_agrees_with_scipy(running_service, finished_experiment_id):
    actual = get_statistics(running_service, finished_experiment_id)
    by_arm = [get_metric_values(running_service, finished_experiment_id, arm) for arm in SPECIAL_ARM_NAMES]
    assert actual["paired"]["pairs"][0]["p_adj"] == pytest.approx(min(1, 3 * stats.ttest_rel(*by_arm[:2]).pvalue))
    assert actual["tukey"]["pairs"][0]["p_adj"] == pytest.approx(stats.tukey_hsd(*by_arm).pvalue[0, 1])
    assert [arm["metrics"][METRIC]["mean"] for arm in actual["summary"]["arms"]] == pytest.approx(
        np.mean(by_arm, axis=1)
    )
    assert np.mean([point["mean"] for point in actual["curves"]["arms"][1]["tasks"]]) == pytest.approx(
        np.mean(by_arm[1])
    )
    assert {(a["unit"], a["provisional"], len(a["caveats"])) for a in actual.values()} == {("class_order", False, 0)}
    report = running_service.get(f"/experiments/{finished_experiment_id}/report")
    assert report | {"curves": actual["curves"]} == actual | {"choices": report["choices"]}
    assert [point["classes"] for point in actual["curves"]["arms"][0]["tasks"]] == [4, 7, 10]


@pytest.mark.slow
def test_one_run_and_one_arm_give_nulls_with_reasons(running_service):
    one_run = get_statistics(running_service, running_service.run_experiment(make_tiny_spec()))
    estimate = one_run["summary"]["arms"][0]["metrics"][METRIC]
    assert (estimate["n"], estimate["sd"], estimate["reason"]) == (1, None, "only 1 seed; a standard deviation needs 2")
    one_arm = get_statistics(running_service, running_service.run_experiment(make_tiny_spec(class_orders=3)))
    assert one_arm["summary"]["arms"][0]["metrics"][METRIC]["sd"] > 0
    for test in (study[name] for study in (one_run, one_arm) for name in ("paired", "tukey")):
        assert (test["pairs"], test["reason"]) == ([], "a comparison needs 2 arms with results")


@pytest.mark.slow
def test_unfinished_extension_is_provisional_and_marked_as_extended(running_service):
    experiment = running_service.run_experiment(make_tiny_spec(grid={"selector": ["none", "random"]}, class_orders=3))
    before = get_statistics(running_service, experiment)["paired"]
    running_service.post(f"/experiments/{experiment}/extend", {"class_orders": [21, 22]})
    unfinished = get_statistics(running_service, experiment)
    assert unfinished["paired"]["pairs"][0]["meandiff"] == before["pairs"][0]["meandiff"]
    assert (before["anytime_valid"], unfinished["paired"]["headline"]) == (False, "Too early to tell")
    for response in unfinished.values():
        assert (response["provisional"], response["extended"], response["left_out"]["unfinished"]) == (True, True, 4)
    running_service.drain_queue()
    after = get_statistics(running_service, experiment)["paired"]
    assert (after["n"], after["provisional"], after["extended"]) == (5, False, True)
    assert after["anytime_valid"]
    assert "anytime-valid" in after["caveats"][0]


@pytest.mark.slow
def test_adding_an_arm_keeps_the_fixed_size_test(running_service):
    experiment = running_service.run_experiment(make_tiny_spec(class_orders=3))
    running_service.post(f"/experiments/{experiment}/extend", {"arms": [{"selector": "herding"}]})
    running_service.drain_queue()
    paired = running_service.get(f"/experiments/{experiment}/paired")
    assert (paired["anytime_valid"], paired["reason"]) == (False, None)


@pytest.mark.slow
def test_queued_and_failed_runs_are_excluded(running_service):
    experiment = running_service.submit(make_tiny_spec(arms=[DIVERGING_ARM], seeds=[7]))
    assert get_statistics(running_service, experiment)["tukey"]["reason"] == "no run has a value"
    running_service.drain_queue()
    for response in get_statistics(running_service, experiment).values():
        assert response["left_out"]["runs"] == [
            {"arm": "diverges", "condition": None, "class_order": 1, "seed": 7, "why": "failed"}
        ]


@pytest.mark.slow
def test_level_parameter_filters_arms(running_service):
    experiment = running_service.run_experiment(GRID)
    herding = get_statistics(running_service, experiment, level="selector=herding")
    assert herding == get_statistics(running_service, experiment, arms=["herding+none", "herding+il2m"])
    assert len(herding["paired"]["pairs"]) == len(herding["tukey"]["pairs"]) == 1
    path = f"/experiments/{experiment}/tukey"
    both = running_service.get(path, level=["selector=herding", "corrector=il2m"])
    assert [group["name"] for group in both["groups"]] == ["herding+il2m"]
    assert len(running_service.get(path, level="memory.per_class=5.0")["groups"]) == 4
    for level, fragments in {
        "selector=best": ["'best'", "random and herding"],
        "selecter=herding": ["'selecter'", "selector and corrector"],
        "herding": ["'herding'", "AXIS=VALUE"],
    }.items():
        field, message = get_validation_error(running_service, path, level=level)
        assert field == "level"
        assert all(fragment in message for fragment in fragments)
    assert get_validation_error(running_service, path, level="selector=herding", arms="random+none")[0] == "level"


def test_arms_with_different_scenarios_are_not_paired(running_service):
    experiment = running_service.submit(make_tiny_spec(grid={"scenario.increment": [2, 3]}))
    paired = get_statistics(running_service, experiment)["paired"]
    assert (len(paired["conditions"]), paired["pairs"]) == (2, [])
    plain = running_service.submit(make_tiny_spec())
    assert get_validation_error(running_service, "/compare", experiments=[experiment, plain])[0] == "scenario.increment"
    assert running_service.get("/compare", experiments=[experiment, plain], level="scenario.increment=3")["paired"][
        "pairs"
    ]
    for experiment_id in experiment, plain:
        running_service.post(f"/experiments/{experiment_id}/cancel")


@pytest.mark.slow
def test_cross_experiment_comparison_uses_only_shared_class_orders(running_service):
    explicit_order = np.random.RandomState(2).permutation(10).tolist()
    first = running_service.run_experiment(make_tiny_spec(class_orders=3))
    second = running_service.run_experiment(make_tiny_spec(selector="herding", class_orders=[3, explicit_order, 1, 4]))
    response = running_service.http.get("/v1/compare", params={"experiments": [first, second]}, headers=READ_ONLY)
    within = running_service.get(f"/experiments/{running_service.run_experiment(GRID)}/report", level="corrector=none")
    for name in "paired", "tukey":
        test = response.json()[name]
        assert test["pairs"][0]["p_adj"] == pytest.approx(within[name]["pairs"][0]["p_adj"])
        assert test["left_out"]["runs"] == [
            {"arm": "herding", "condition": None, "class_order": 4, "seed": 0, "why": "unpaired"}
        ]
        assert test["caveats"][0] == "Uses only the 3 class orders and 1 seed that all the experiments have."


@pytest.mark.slow
def test_duplicate_arm_names_are_qualified_by_experiment_id(running_service):
    ids = [
        running_service.run_experiment(make_tiny_spec(class_orders=3, memory={"per_class": size})) for size in (5, 9)
    ]
    names = [f"random@{key}" for key in ids]
    paired = running_service.get("/compare", experiments=ids, arms="random", reference=names[1])["paired"]
    assert (paired["pairs"][0]["group1"], paired["pairs"][0]["group2"]) == (names[1], names[0])
    difference = np.mean(get_metric_values(running_service, ids[0], "random")) - np.mean(
        get_metric_values(running_service, ids[1], "random")
    )
    assert paired["pairs"][0]["meandiff"] == pytest.approx(difference)
    assert paired["caveats"] == ["The experiments also differ in memory, which may confound the comparison."]
    assert get_validation_error(running_service, "/compare", experiments=ids, reference="random")[0] == "reference"
    assert get_validation_error(running_service, "/compare", experiments=ids, arms=names[0])[0] == "arms"
    assert get_validation_error(running_service, "/compare", experiments=[ids[0]] * 2)[0] == "experiments"
    running_service.request_json("GET", "/compare", expect=[404], experiments=[ids[0], "absent"])


@pytest.mark.slow
def test_across_experiments_an_added_metric_keeps_its_direction(running_service):
    ids = [
        running_service.run_experiment(make_tiny_spec(corrector=c, metrics=["calibration_error"], class_orders=3))
        for c in ("none", "nme")
    ]
    report = running_service.get("/compare", experiments=ids, metric="calibration_error")
    first, second = report["paired"]["ranking"]
    assert report["paired"]["lower_is_better"] and report["tukey"]["lower_is_better"]
    assert first["mean"] < second["mean"]


@pytest.mark.slow
def test_different_metric_options_add_a_caveat(running_service):
    options = {"default": {}, "spelled out": {"bins": 15}, "coarse": {"bins": 2}}
    arms = [
        {"name": name, "metrics": [{"kind": "calibration_error", **metric_options}]}
        for name, metric_options in options.items()
    ]
    experiment = running_service.run_experiment(make_tiny_spec(arms=[*arms, {"name": "without"}], class_orders=2))
    path = f"/experiments/{experiment}/paired"
    caveat = "The arms compute calibration_error with different options, which may confound the comparison."
    assert caveat in running_service.get(path)["caveats"]
    assert caveat not in running_service.get(path, arms=["default", "spelled out", "without"])["caveats"]


@pytest.mark.slow
def test_comparison_with_a_tuned_experiment_is_independent_of_argument_order(running_service):
    rule = {"until": "settled", "max": 4, "metric": "forgetting", "reference": "random"}
    search = {"name": "tuned", "search": {"corrector": ["none", "nme"]}}
    tuned = running_service.run_experiment(make_tiny_spec(arms=[{}, search], tuning={"trials": 2}, class_orders=rule))
    plain = running_service.run_experiment(make_tiny_spec(class_orders=3))
    first, second = (
        running_service.get("/compare", experiments=ids)["paired"] for ids in ([tuned, plain], [plain, tuned])
    )
    assert (first["metric"], first["reference"], first["anytime_valid"]) == (METRIC, None, True)
    assert (first["headline"], first["caveats"]) == (second["headline"], second["caveats"])
    selection_line = running_service.get(f"/experiments/{tuned}/trials")["lines"][-1]
    assert f"In experiment {tuned}: {selection_line}" in first["caveats"]
    assert not any("Unsettled" in caveat for caveat in first["caveats"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"dataset": "uploaded"}, "dataset_hash"),
        ({"evaluate_on": "validation"}, "evaluate_on"),
        ({"scenario": {"base_classes": 4, "increment": 3, "base": "pretrain"}}, "scenario.base"),
        ({"noise": {"on_test": True}}, "noise.on_test"),
        ({"class_orders": [9]}, "class_orders"),
        ({"seeds": [9]}, "seeds"),
    ],
)
def test_incomparable_experiments_are_rejected_by_field(
    running_service, finished_experiment_id, change, field, tmp_path
):
    if "dataset" in change:
        content = write_dataset(tmp_path / "images.npz").read_bytes()
        running_service.http.put("/v1/datasets/uploaded", content=content).raise_for_status()
    second = running_service.submit(make_tiny_spec(**change))
    running_service.post(f"/experiments/{second}/cancel")
    assert get_validation_error(running_service, "/compare", experiments=[finished_experiment_id, second])[0] == field


@pytest.mark.slow
def test_posted_observations_give_the_same_pairs_as_stored_runs(running_service, finished_experiment_id):
    rows = [
        {field: run[field] for field in ("arm", "class_order", "seed")} | {"value": run["metrics"][METRIC]}
        for run in running_service.runs(finished_experiment_id)
    ]
    posted = running_service.http.post("/v1/compare?alpha=0.1", json={"observations": rows}, headers=READ_ONLY).json()
    stored = get_statistics(running_service, finished_experiment_id, alpha=0.1)
    assert [posted[name]["pairs"] for name in posted] == [stored[name]["pairs"] for name in ("tukey", "paired")]


@pytest.mark.slow
def test_openapi_examples_of_compare_are_accepted(running_service):
    body = running_service.http.get("/openapi.json").json()["paths"]["/v1/compare"]["post"]["requestBody"]
    examples = body["content"]["application/json"]["examples"].values()
    assert [running_service.post("/compare", e["value"])["paired"]["ranking"][0]["name"] for e in examples] == [
        "herding",
        "ours",
    ]


@pytest.mark.slow
def test_compare_accepts_100_000_observations(running_service):
    cells = zip(np.ndindex(4, 250, 100), np.random.default_rng(0).random(100_000).tolist(), strict=True)
    rows = [{"arm": f"method number {a}", "class_order": o, "seed": s, "value": v} for (a, o, s), v in cells]
    assert running_service.post("/compare", {"observations": rows})["paired"]["n"] == 250


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ([], "body"),
        ({"observations": []}, "observations"),
        ({"observations": [{"arm": "a", "value": 1}] * 2}, "observations"),
        ({"observations": [{"arm": "a", "value": float("nan")}]}, "observations.0.value"),
        ({"observations": [{"arm": "a", "value": 10**400}]}, "observations.0.value"),
        ({"observations": [{"arm": "a", "value": "0.5"}]}, "observations.0.value"),
        ({"observations": [{"arm": "a", "seed": "\ud800", "value": 1}]}, "observations.0.seed"),
        ({"observations": [{"arm": "a", "value": 1}], "alpha": 5}, "alpha"),
        ({"observations": [{"arm": "a", "value": 1}], "referense": "a"}, "referense"),
        ({"observations": [{"arm": str(n % 200), "seed": n // 2, "value": 1} for n in range(4000)]}, "arms"),
        ({"observations": [{"arm": str(n % 200), "class_order": n // 200, "value": n} for n in range(12_000)]}, "arms"),
        ({"observations": [{"arm": "a", "value": 1}, {"arm": "a", "condition": "b", "value": 1}]}, "condition"),
    ],
)
def test_invalid_observations_are_rejected_by_field(running_service, body, field):
    response = running_service.http.post("/v1/compare", content=json.dumps(body))
    assert (response.status_code, ".".join(response.json()["detail"][0]["loc"])) == (422, field)


@pytest.mark.slow
def test_conditions_are_matched_by_name_across_experiments_and_in_posted_observations(running_service):
    grid = {"memory.per_class": [2, 5]}
    ids = [
        running_service.run_experiment(make_tiny_spec(selector=name, grid=grid, class_orders=3))
        for name in ("random", "herding")
    ]
    combined = running_service.run_experiment(
        make_tiny_spec(grid=grid | {"selector": ["random", "herding"]}, class_orders=3)
    )
    pairs = running_service.get(f"/experiments/{combined}/paired")["pairs"]
    assert [pair["condition"] for pair in pairs] == ["per_class=2", "per_class=5"]
    assert running_service.get("/compare", experiments=ids)["paired"]["pairs"] == pairs
    rows = [
        {field: run[field] for field in ("arm", "condition", "class_order")} | {"value": run["metrics"][METRIC]}
        for run in running_service.runs(combined)
    ]
    assert running_service.post("/compare", {"observations": rows})["paired"]["pairs"] == pairs
    assert (
        running_service.post("/compare", {"observations": rows, "condition": ["per_class=5"]})["paired"]["pairs"]
        == pairs[1:]
    )
    filtered_runs = running_service.runs(combined, condition="per_class=5", arm="herding")
    assert [(run["condition"], run["arm"]) for run in filtered_runs] == [("per_class=5", "herding")] * 3


@pytest.mark.slow
@pytest.mark.parametrize("alpha", INVALID_ALPHAS)
def test_routes_reject_invalid_alpha(running_service, finished_experiment_id, alpha):
    requests = [("GET", f"/experiments/{finished_experiment_id}/{route}", None, {}) for route in ROUTES]
    requests += [("GET", f"/experiments/{finished_experiment_id}/export", None, query) for query in EXPORTS]
    requests += [("GET", "/compare", None, {"experiments": [finished_experiment_id, finished_experiment_id]})]
    requests += [("POST", "/compare", {"observations": OBSERVATIONS}, {})]
    for method, path, document, query in requests:
        (error,) = running_service.request_json(method, path, document, expect=[422], alpha=alpha, **query)["detail"]
        assert error["loc"][-1] == "alpha", path


@pytest.mark.slow
def test_cli_and_client_reject_invalid_alpha(running_service, finished_experiment_id, cil, tmp_path):
    (tmp_path / "runs.csv").write_text("seed,a,b\n0,1,2\n1,2,4\n")
    for alpha in "1e-300", "nan":
        assert cil.run_failing("results", finished_experiment_id, "--alpha", alpha).startswith("alpha:")
        assert cil.run_failing("compare", "runs.csv", "--alpha", alpha).startswith("alpha:")
    with pytest.raises(InvalidInput) as raised:
        cilcore.Client(running_service.url, TOKEN).experiment(finished_experiment_id).paired(alpha=1e-300)
    assert raised.value.field == "alpha"


@pytest.mark.parametrize("alpha", [1e-300, 1e-12, 1 - 1e-16])
@pytest.mark.parametrize("path", ["/plan", "/experiments"])
def test_stopping_rule_rejects_invalid_alpha(running_service, path, alpha):
    spec = make_tiny_spec(
        grid={"selector": ["none", "random"]}, class_orders={"until": "settled", "max": 90, "alpha": alpha}
    )
    (error,) = running_service.request_json("POST", path, spec, expect=[422])["detail"]
    assert error["loc"][-2:] == ["class_orders", "alpha"]
