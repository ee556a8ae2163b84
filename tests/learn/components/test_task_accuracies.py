"""Task-aware, base, novel and harmonic accuracy."""

import numpy as np
import pytest
import torch
from scipy.stats import hmean
from sklearn.metrics import accuracy_score, confusion_matrix

from cilcore.errors import InvalidInput
from cilcore.learn.parts import Outputs
from cilcore.learn.training import evaluator, trainer
from cilcore.spec.catalog import Catalog
from cilcore.spec.constraints import RecipeVariables
from cilcore.spec.recipe import Recipe
from tests.support import bundles
from tests.support.engine import bind_component, make_outputs, run_spec
from tests.support.specs import extract_results, make_tiny_spec

METRICS = ["task_aware_accuracy", "base_accuracy", "novel_accuracy", "harmonic_accuracy"]
SCENARIO = {"base_classes": 2, "increment": 1, "tasks": 3}
TASKS = [range(6), range(6, 8), range(8, 11)]


def compute_metric(name, scored, tasks=TASKS):
    return bind_component("metric", name)(scored, tasks)


@pytest.fixture
def scored():
    """Outputs on 20 images of each of 11 classes, from a head with a twelfth, unmasked row."""
    labels = torch.arange(11).repeat(20)
    logits = torch.randn(220, 12, generator=torch.Generator().manual_seed(0)) + torch.eye(12)[labels]
    return Outputs(logits, logits, labels)


def test_task_aware_accuracy_equals_masking_the_other_tasks_logits(scored):
    masked = np.full(scored.logits.shape, -np.inf)
    for row, label in enumerate(scored.labels.tolist()):
        (classes,) = (list(task) for task in TASKS if label in task)
        masked[row, classes] = scored.logits[row, classes].numpy()
    assert compute_metric("task_aware_accuracy", scored) == accuracy_score(scored.labels, masked.argmax(1))


def test_base_novel_and_harmonic_accuracy_equal_the_class_means_on_balanced_classes(scored):
    recalls = confusion_matrix(scored.labels, scored.logits.argmax(1), normalize="true").diagonal()
    base, novel = recalls[:6].mean(), recalls[6:11].mean()
    actual = [compute_metric(name, scored) for name in METRICS[1:]]
    assert actual == pytest.approx([base, novel, hmean([base, novel])])


def test_novel_and_harmonic_accuracy_are_undefined_without_novel_classes():
    scored = make_outputs([0, 1], logits=[[1, 0], [1, 0]])
    assert [compute_metric(name, scored, [range(2), range(2, 2)]) for name in METRICS] == [0.5, 0.5, None, None]


def test_harmonic_accuracy_is_zero_if_every_prediction_is_wrong():
    assert (
        compute_metric("harmonic_accuracy", make_outputs([0, 1], logits=[[0, 1], [1, 0]]), [range(1), range(1, 2)]) == 0
    )


def test_task_aware_accuracy_skips_the_pretraining_classes():
    scenario = {"base_classes": 4, "increment": 3, "base": "pretrain"}
    (run,) = run_spec(make_tiny_spec(scenario=scenario, metrics=METRICS[:1], corrector="nme"))
    first, last = run["tasks"]
    assert first["added_metrics"]["task_aware_accuracy"] == first["accuracy"]
    assert last["added_metrics"]["task_aware_accuracy"] > last["accuracy"]


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [({"base": "pretrain"}, "never scored"), ({"tasks": 1}, "only task 0"), ({"base_classes": 10}, "only task 0")],
)
def test_an_undefined_metric_is_rejected_with_the_reason(scenario, reason):
    spec = make_tiny_spec(scenario={"base_classes": 4, "increment": 3} | scenario, metrics=["harmonic_accuracy"])
    with pytest.raises(InvalidInput, match=f"harmonic_accuracy.*{reason}"):
        run_spec(spec)


@pytest.mark.parametrize("name", METRICS)
def test_a_domain_study_rejects_the_metric(name):
    variables = RecipeVariables(Recipe(scenario="domain", metrics=[name]), Catalog.with_plugins(), (8, 8, 1))
    with pytest.raises(InvalidInput, match=f"{name}.*the same classes"):
        variables.check_requirements()


def test_a_stopping_rule_needs_its_metric_in_every_arm(resolve_study):
    rule = {"until": "settled", "metric": "average_novel_accuracy"}
    arms = [{"name": "with", "metrics": ["novel_accuracy"]}, {"name": "without"}]
    with pytest.raises(InvalidInput, match="'without' does not compute it; add novel_accuracy"):
        resolve_study(**make_tiny_spec(class_orders=rule, arms=arms))


@pytest.mark.slow
def test_adding_the_metrics_trains_nothing_and_every_statistic_accepts_them(api):
    spec = make_tiny_spec(grid={"corrector": ["none", "nme"]}, class_orders=2, scenario=SCENARIO, keep="none")
    api.run_experiment(spec)
    spec["metrics"] = METRICS
    assert api.post("/plan", spec)["images"] == 0
    runs = api.runs(experiment := api.run_experiment(spec))
    for run in runs:
        values = [task["added_metrics"] for task in run["tasks"]]
        assert [value["base_accuracy"] for value in values] == [task["accuracy_per_task"][0] for task in run["tasks"]]
        assert values[1]["novel_accuracy"] == run["tasks"][1]["accuracy_per_task"][1]
        for name, first_task in zip(METRICS, (0, 0, 1, 1), strict=True):
            assert run["metrics"][name] == values[-1][name]
            expected = np.mean([value[name] for value in values[first_task:]])
            assert run["metrics"][f"average_{name}"] == pytest.approx(expected)

    imported = bundles.import_bundle(api, bundles.export_bundle(api, experiment))["id"]
    assert [run["metrics"] for run in api.runs(imported)] == [run["metrics"] for run in runs]
    metric = "average_harmonic_accuracy"
    means = [np.mean([run["metrics"][metric] for run in runs[arm::2]]) for arm in range(2)]
    for test in ("paired", "tukey"):
        (pair,) = api.get(f"/experiments/{experiment}/{test}", metric=metric)["pairs"]
        assert abs(pair["meandiff"]) == pytest.approx(abs(means[0] - means[1]))
    curves = api.get(f"/experiments/{experiment}/curves", metric=metric)
    assert [point["task"] for point in curves["arms"][0]["tasks"]] == [1, 2]
    assert str(runs[0]["metrics"][metric]) in api.http.get(f"/v1/experiments/{experiment}/export").text


@pytest.mark.parametrize("store", ["sql", "files"])
@pytest.mark.parametrize("has_stored_metrics", [True, False], ids=["current scores", "scores of 0.3.0"])
def test_a_finished_study_gains_a_metric_without_training(api, tmp_path, monkeypatch, store, has_stored_metrics):
    def run_study(*arms):
        spec = make_tiny_spec(arms=list(arms), keep="none" if has_stored_metrics else "all")
        return api.runs(api.run_experiment(spec)) if store == "sql" else run_spec(spec, out=tmp_path / "out")

    with monkeypatch.context() as patch:
        if not has_stored_metrics:
            patch.setattr(evaluator, "TASK_METRICS", ())
        original_runs = run_study({"name": "plain"})
    monkeypatch.delattr(trainer, "train_phase")
    plain, extended = run_study({"name": "plain"}, {"name": "extended", "metrics": ["novel_accuracy"]})
    assert extract_results([plain]) == extract_results(original_runs)
    assert not any("added_metrics" in task for task in plain["tasks"])
    assert extended["metrics"].keys() - plain["metrics"].keys() == {"novel_accuracy", "average_novel_accuracy"}
    assert extended["tasks"][1]["added_metrics"] == {"novel_accuracy": plain["tasks"][1]["accuracy_per_task"][1]}


def test_statistics_omit_a_stored_metric_for_an_arm_that_does_not_request_it(api):
    arms = [{"name": "plain"}, {"name": "extended", "metrics": ["base_accuracy"]}]
    experiment = api.run_experiment(make_tiny_spec(arms=arms))
    for identifier in (experiment, bundles.import_bundle(api, bundles.export_bundle(api, experiment))["id"]):
        summary = api.get(f"/experiments/{identifier}/summary")
        assert [arm["metrics"]["base_accuracy"]["n"] for arm in summary["arms"]] == [0, 1]
