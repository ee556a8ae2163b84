import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import cilcore
from cilcore.learn.parts import Outputs
from cilcore.learn.plugins import registry
from tests.support import bundles
from tests.support.engine import bind_component, make_outputs
from tests.support.specs import make_tiny_spec


def test_balanced_accuracy_equals_scikit_learn():
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 6, generator=rng)
    labels = torch.randint(3, (200,), generator=rng) ** 2
    with pytest.warns(UserWarning):
        expected = balanced_accuracy_score(labels, logits.argmax(1))
    assert bind_component("metric", "balanced_accuracy")(Outputs(logits, logits, labels)) == pytest.approx(expected)


def test_calibration_error_matches_worked_example():
    """Two predictions at 0.9, one of them correct, and a correct one at 0.6: (|1.8 - 1| + |0.6 - 1|) / 3."""
    scored = make_outputs([0, 1, 1], logits=torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6]]).log().tolist())
    assert bind_component("metric", "calibration_error", bins=4)(scored) == pytest.approx(0.4)


@pytest.mark.slow
def test_an_added_metric_trains_nothing_and_is_tested_and_exported(service):
    spec = make_tiny_spec(grid={"corrector": ["none", "nme"]}, class_orders=3)
    baseline_runs = service.runs(service.run_experiment(spec))
    spec["metrics"] = [{"kind": "calibration_error", "bins": 5}]
    assert service.post("/plan", spec)["images"] == 0
    runs = service.runs(experiment := service.run_experiment(spec))
    values = [run["metrics"].pop("calibration_error") for run in runs]
    assert [run["metrics"] for run in runs] == [run["metrics"] for run in baseline_runs]
    assert values == [run["tasks"][-1]["added_metrics"]["calibration_error"] for run in runs]
    for experiment_id in (experiment, bundles.import_bundle(service, bundles.export_bundle(service, experiment))["id"]):
        paired = service.get(f"/experiments/{experiment_id}/paired", metric="calibration_error")
        best = min(sum(values[0::2]), sum(values[1::2])) / 3
        assert (paired["lower_is_better"], paired["ranking"][0]["mean"]) == (True, pytest.approx(best))
    assert str(values[0]) in service.http.get(f"/v1/experiments/{experiment}/export").text
    service.request_json("GET", f"/experiments/{experiment}/paired", metric="balanced_accuracy", expect=[422])


@pytest.mark.slow
def test_plugin_metric_is_computed_and_ranked(tmp_path, monkeypatch):
    registry.load_builtins()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))
    (tmp_path / "error_metric.py").write_text(
        "from cilcore.learn.parts import metric\n\n@metric('error', lower_is_better=True)\n"
        "def error(scored):\n    return (scored.logits.argmax(1) != scored.labels).double().mean()\n"
    )
    spec = make_tiny_spec(
        metrics=["error"], name="x", arms=[{"name": "replay"}, {"name": "none", "selector": "none"}], class_orders=3
    )
    with pytest.raises(cilcore.errors.CilError, match="metric 'error'"):
        cilcore.run(spec, plugins=[tmp_path / "error_metric.py"], progress=False)
    (tmp_path / "error_metric.py").write_text((tmp_path / "error_metric.py").read_text().replace("'error'", "'misses'"))
    study = cilcore.run(spec | {"metrics": ["misses"]}, plugins=[tmp_path / "error_metric.py"], progress=False)
    assert list(study.runs().misses) == pytest.approx(list(1 - study.runs().final_accuracy))
    assert list(study.ranking("misses").iloc[:, 0]) == list(study.ranking("final_accuracy").iloc[:, 0])
