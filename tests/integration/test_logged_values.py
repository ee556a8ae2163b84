"""Logged values and the curves of added metrics, from training to the API, the frames, bundles and exports."""

import csv
import io
import json

import pytest

import cilcore
from tests.support import bundles
from tests.support.specs import make_tiny_spec

PLUGIN = """
    @method("logging")
    class Logging(Method):
        def loss(self, batch):
            batch.log_scalar("=old classes", batch.old.sum())
            return super().loss(batch)

        def end_task(self, task):
            task.log_scalar("classes", len(task.class_names))
"""
EXPECTED_ROWS = [
    *[(0, 1, "=old classes", 0), (0, 2, "=old classes", 0), (0, 0, "classes", 4)],
    *[(1, 1, "=old classes", 4), (1, 0, "classes", 7), (2, 1, "=old classes", 7), (2, 0, "classes", 10)],
]
ARMS = [{"name": "logging", "method": "logging", "metrics": ["calibration_error"]}, {"name": "plain"}]


@pytest.mark.slow
def test_logged_values_and_metric_curves_reach_frames_exports_and_the_api(write_plugin, tmp_path, service):
    plugins = write_plugin(PLUGIN)
    results = cilcore.run(make_tiny_spec(arms=ARMS), plugins=plugins, out=tmp_path / "out", progress=False)
    frame = results.scalars().fillna({"epoch": 0})
    assert list(frame[["task", "epoch", "name", "value"]].itertuples(index=False, name=None)) == EXPECTED_ROWS
    curve = results.curves("calibration_error")
    assert list(curve.arm) == ["logging"] * 3
    assert curve["mean"].iloc[-1] == results.runs().calibration_error[0]
    assert "Calibration error" in results.export(tmp_path / "curve.svg", metric="calibration_error").read_text()

    experiment = bundles.import_bundle(service, results.export(tmp_path, "bundle").read_bytes())["id"]
    path = f"/experiments/{experiment}"
    logging_run, plain_run = service.runs(experiment, scalars=True)
    assert "scalars" not in plain_run
    assert logging_run["scalars"][1] == {
        "task": 1,
        "epoch_scalars": {"=old classes": [4]},
        "task_scalars": {"classes": 7},
    }
    assert service.get(f"/runs/{logging_run['id']}")["details"][1]["epoch_scalars"] == {"=old classes": [4]}
    curves = service.get(f"{path}/curves", metric="calibration_error")
    assert [point["mean"] for point in curves["arms"][0]["tasks"]] == list(curve["mean"])
    assert service.get(f"{path}/curves", metric="forgetting")["metric"] == "accuracy"
    service.request_json("GET", f"{path}/curves", metric="unknown", expect=[422])
    rows = list(csv.DictReader(io.StringIO(service.http.get(f"/v1{path}/export?format=scalars-csv").text)))
    assert [float(row["value"]) for row in rows] == [value for *_, value in EXPECTED_ROWS]
    assert not rows[0]["name"].startswith("=")
    assert json.loads(service.http.get(f"/v1{path}/export?format=json").text)["runs"][0] == logging_run
