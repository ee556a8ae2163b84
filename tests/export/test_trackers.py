"""Each tracker's own library reads back what `cil export` wrote."""

import json
import subprocess
import sys

import pytest

import cilcore
from cilcore.errors import CilError, InvalidInput
from cilcore.export import tracker_writers
from cilcore.export.trackers import OFFLINE_ENVIRONMENT
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.running_service import DIVERGING_ARM
from tests.support.specs import make_tiny_spec

STUDY_NAME = "../a <b>study</b>?"
ARM_NAME = "../=it's %s"
SCALAR_NAME = "../kd (old)"
ARMS = [{"name": ARM_NAME, "metrics": ["calibration_error"]}, {"name": "other", "corrector": "nme"}, DIVERGING_ARM]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A study with two succeeded runs and a failed one, whose task 1 has logged values."""
    root = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="diverges"):
        patch.setenv("CIL_HOME", str(root / "home"))
        cilcore.run(make_tiny_spec(name=STUDY_NAME, arms=ARMS), out=root / "out", lanes=1, progress=False)
    for file in root.glob("out/stages/*/1.json"):
        task = json.loads(file.read_text())
        task["record"]["details"] |= {"epoch_scalars": {SCALAR_NAME: [0.5]}, "task_scalars": {"rank": 7, "nan": None}}
        file.write_text(json.dumps(task))
    return cilcore.open_results(root / "out")


@pytest.fixture(scope="module")
def expected(results):
    """The steps and values of some curves of the first run."""
    bundle = gather_bundle([results.out])
    run = bundle.runs[0]
    losses = [loss for record in bundle.stages[run.trajectory] for loss in record.details.loss]
    scores = list(enumerate(score.facts for score in run.scores))
    return {
        "epoch/loss": dict(enumerate(losses, start=1)),
        "task/accuracy": {task: score.accuracy for task, score in scores},
        "task/calibration_error": {task: score.added_metrics["calibration_error"] for task, score in scores},
        "task/total_bytes": {task: score.total_bytes for task, score in scores},
        "accuracy_on_task/1": {task: score.accuracy_per_task[1] for task, score in scores[1:]},
        "task_scalars/rank": {1: 7},
    }


def test_tensorboard_reads_the_curves_and_the_configuration(results, expected, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.plugins.hparams import metadata

    results.export(tmp_path / "logs", "tensorboard", arms=ARM_NAME)
    results.export(tmp_path / "logs", "tensorboard")
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "logs")).Reload()
    run, other_run = sorted(events.Runs())
    assert "/other/order-1-seed-0-" in other_run
    for tag, curve in (expected | {f"epoch_scalars/{SCALAR_NAME}": {3: 0.5}}).items():
        assert [event.step for event in events.Scalars(run, tag)] == list(curve)
        assert [event.value for event in events.Scalars(run, tag)] == pytest.approx(list(curve.values()))
    assert events.Scalars(run, "forgetting")[0].value == pytest.approx(results.runs().forgetting[0])
    (content,) = events.PluginRunToTagToContent("hparams")[run].values()
    config = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (config["arm"].string_value, config["memory.per_class"].number_value) == (ARM_NAME, 5)


def test_mlflow_reads_the_curves_and_the_configuration(results, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(results.export(tmp_path / "a %3F?", "mlflow"))
    from mlflow import MlflowClient

    client = MlflowClient(tracker_writers.MLFLOW_URI)
    experiment_ids = [client.get_experiment_by_name(STUDY_NAME).experiment_id]
    run, other_run = client.search_runs(experiment_ids, order_by=["attributes.run_name"])
    assert (run.info.run_name, run.info.status) == (f"{ARM_NAME}/order-1-seed-0", "FINISHED")
    assert (run.data.params["arm"], run.data.params["memory.per_class"]) == (ARM_NAME, "5")
    assert run.data.metrics["forgetting"] == results.runs().forgetting[0]
    (scalar_key,) = (key for key in run.data.metrics if "kd" in key)
    for key, curve in (expected | {scalar_key: {3: 0.5}}).items():
        assert {point.step: point.value for point in client.get_metric_history(run.info.run_id, key)} == curve

    # The second export runs in this process, since importing MLflow takes seconds.
    client.set_terminated(other_run.info.run_id, "RUNNING")
    fields = {"study": STUDY_NAME, "group": [], "repeat": "again", "config": {}, "summary": {}, "points": []}
    repeated = [fields | {"id": stored.data.tags[tracker_writers.MLFLOW_ID_TAG]} for stored in (run, other_run)]
    assert list(tracker_writers.write_mlflow(repeated)) == repeated[1:]
    assert {stored.info.run_name for stored in client.search_runs(experiment_ids)} == {run.info.run_name, "again"}


def test_wandb_reads_the_curves_and_the_configuration(results, expected, tmp_path, monkeypatch):
    for name, value in (OFFLINE_ENVIRONMENT | {"HOME": str(tmp_path), "WANDB_RUN_ID": "users-run"}).items():
        monkeypatch.setenv(name, value)
    results.export(tmp_path / "logs", "wandb", arms=ARM_NAME)
    (directory,) = (tmp_path / "logs" / "wandb").iterdir()
    results.export(tmp_path / "logs", "wandb")
    assert len(list(directory.parent.iterdir())) == 2

    def read_run(command):
        arguments = [sys.executable, "-m", "wandb", "leet", *command.split(), directory]
        return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)

    history = read_run("history --keys *")
    for key, curve in (expected | {f"epoch_scalars/{SCALAR_NAME}": {3: 0.5}}).items():
        assert {row[history["axes"][key]]: row[key] for row in history["rows"] if key in row} == curve
    run = read_run("summary")
    assert (run["state"], run["config"]["arm"], run["config"]["memory.per_class"]) == ("finished", ARM_NAME, 5)
    assert run["summary"]["forgetting"] == results.runs().forgetting[0]


def test_service_and_directory_export_the_same_runs(results, cil):
    experiment = cil.run_json("import", results.out)["id"]
    assert cil("export", results.out, "-f", "tensorboard", "-o", "logs") == "Added 2 runs to logs.\n"
    saved = cil.run_json("export", experiment, "-f", "tensorboard", "-o", "logs")
    assert saved == {"file": "logs", "format": "tensorboard", "added_runs": 0, "existing_runs": 2}
    assert cil.run_failing("export", experiment, "-f", "wandb").startswith("--output: ")


def test_errors_name_the_extra_or_the_path(results, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInput, match="file: is a file"):
        results.export(tmp_path / "file", "tensorboard")
    (tmp_path / tracker_writers.STAGING_DIRECTORY).touch()
    with pytest.raises(CilError, match=r"tensorboard could not write to .*File exists"):
        results.export(tmp_path, "tensorboard")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(CilError, match=r"wandb is not installed; run `pip install 'cilcore\[wandb\]'`"):
        results.export(tmp_path / "logs", "wandb")
    assert not (tmp_path / "logs").exists()
