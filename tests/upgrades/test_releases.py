"""The current version opens everything that earlier releases stored."""

import numpy as np
import pytest

from cilcore.errors import InvalidInput
from cilcore.learn.model import Model
from cilcore.spec.catalog import Catalog, load_builtin_entries
from cilcore.spec.resolution.conditions import get_cross_condition_name
from cilcore.storage.files.run_directory import gather_bundle
from tests.support import bundles
from tests.support.engine import run_spec
from tests.support.release_archives import ARCHIVES, FULL_ARCHIVES, extract_archive
from tests.support.specs import make_tiny_spec


def is_superset(actual, expected):
    """Return whether `actual` contains `expected`, ignoring added fields and the text of log messages."""
    if isinstance(expected, dict):
        return all(is_superset(actual[field], value) for field, value in expected.items() if field != "message")
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected))
    return actual == expected


@pytest.mark.parametrize("archive", ARCHIVES)
@pytest.mark.slow
def test_stored_home_bundle_and_model_open_with_same_results(archive, tmp_path, request):
    expected = extract_archive(archive, tmp_path)
    api = request.getfixturevalue("api")
    for path, response in expected["answers"].items():
        assert is_superset(api.get(path), response), path
    runs = api.runs(expected["kept"])
    assert [run["memory_bytes"] for run in runs] == [run["tasks"][-1]["memory_bytes"] for run in runs]
    arms = api.get(f"/experiments/{expected['kept']}/summary")["arms"]
    for cost in ("trainable_parameters", "total_bytes", "inference_flops"):
        assert {row[cost] is None for row in (*runs, *arms, *runs[0]["tasks"])} == {archive < "0.4"}
    assert [run["train_seconds"] for run in runs] == [
        pytest.approx(sum(task["train_seconds"] for task in run["tasks"])) for run in runs
    ]
    assert api.http.get(f"/v1/runs/{expected['run']}/exemplars.png").is_success
    for token in expected.get("tokens", ()):
        assert api.http.get(f"/v1/runs/{expected['run']}", headers={"Authorization": f"Bearer {token}"}).is_success

    for bundle in (next(tmp_path.glob("bundle*")).read_bytes(), bundles.bundle_run_directory(tmp_path / "out")):
        stored = expected["answers"][f"/experiments/{expected['kept']}/runs"]["items"]
        assert has_same_results(api.runs(bundles.import_bundle(api, bundle)["id"]), stored)

    (tmp_path / "again.safetensors").write_bytes(api.http.get(f"/v1/runs/{expected['run']}/model").content)
    images = np.load(tmp_path / "own.npz")
    for file in ("model.safetensors", "again.safetensors"):
        accuracy = np.mean(Model(tmp_path / file).predict(images["x_test"]) == images["y_test"])
        assert accuracy == runs[1]["metrics"]["final_accuracy"]


def has_same_results(runs, expected):
    def strip_timing(run):
        tasks = [{field: task[field] for field in task if field != "train_seconds"} for task in run["tasks"]]
        return {field: run[field] for field in ("arm", "class_order", "seed", "status", "metrics")} | {"tasks": tasks}

    return is_superset(runs, list(map(strip_timing, expected)))


@pytest.mark.parametrize("archive", FULL_ARCHIVES)
@pytest.mark.slow
def test_stored_studies_open_from_home_bundle_and_run_directory(archive, tmp_path, request):
    expected = extract_archive(archive, tmp_path)
    api = request.getfixturevalue("api")
    for name, study in expected["studies"].items():
        runs = api.runs(study["id"])
        assert is_superset(runs, study["runs"]), name
        clone = api.post("/plan", api.get(f"/experiments/{study['id']}/written")["spec"])
        assert clone["runs_done"] == clone["runs"] == len(runs), name
        for bundle in ((tmp_path / f"{name}.bundle").read_bytes(), bundles.bundle_run_directory(tmp_path / name)):
            imported_runs = api.runs(bundles.import_bundle(api, bundle)["id"])
            assert has_same_results(imported_runs, study["runs"]), name
            assert [run["condition"] for run in imported_runs] == [run["condition"] for run in runs]


def test_a_stored_grid_over_noise_gains_conditions_and_extends_in_each(tmp_path, request):
    studies = extract_archive("0.2.0-more.tar.xz", tmp_path)["studies"]
    api = request.getfixturevalue("api")

    def list_arm_names(name):
        spec = api.experiment(studies[name]["id"])["spec"]
        return [(arm["condition"], arm["name"], get_cross_condition_name(arm, spec)) for arm in spec["arms"]]

    assert list_arm_names("zero-noise") == [(None, "random", "random")]
    assert list_arm_names("two-scenarios") == [("increment=1", "ones", "ones"), ("increment=2", "twos", "twos")]
    api.post(f"/experiments/{studies['noise-grid']['id']}/extend", {"arms": [{"corrector": "lda"}]})
    assert list_arm_names("noise-grid") == [
        ("variance=0", "variance=0+none", "none"),
        ("variance=0", "variance=0+nme", "nme"),
        ("variance=0.5", "variance=0.5+none", "none"),
        ("variance=0.5", "variance=0.5+nme", "nme"),
        ("variance=0", "lda", "lda"),
        ("variance=0.5", "lda", "lda"),
    ]
    *_, clean, noisy = api.experiment(studies["noise-grid"]["id"])["spec"]["arms"]
    assert (clean["noise"]["variance"], noisy["noise"]["variance"], noisy["selector"]) == (0, 0.5, "random")


@pytest.mark.parametrize("archive", FULL_ARCHIVES)
def test_a_stored_study_that_was_unfinished_finishes(archive, tmp_path, request):
    unfinished = extract_archive(archive, tmp_path)["unfinished"]
    api = request.getfixturevalue("api")
    assert api.experiment(unfinished["id"])["runs"]["queued"] == 1
    api.drain_queue()
    assert api.experiment(unfinished["id"])["status"] == "succeeded"
    assert api.post("/plan", unfinished["spec"])["runs_done"] == 1


@pytest.mark.slow
def test_study_with_outdated_training_finishes_unchanged_and_rejects_extension(api, monkeypatch):
    spec = make_tiny_spec(loss="balanced_softmax")
    spec["training"]["mask_unseen"] = False
    with monkeypatch.context() as release:  # Release 0.2.0 planned it so.
        entries = [entry.model_copy(update={"masks_unseen": False}) for entry in load_builtin_entries()]
        release.setattr(Catalog, "with_plugins", lambda *_: Catalog(entries))
        experiment = api.submit(spec)
    api.drain_queue()
    losses = [task["loss"][0] for task in api.get(f"/runs/{experiment}-0")["details"][1:]]
    assert losses == pytest.approx([2.17132, 1.32950], rel=1e-3), "these are what 0.2.0 gave"
    response = api.post(f"/experiments/{experiment}/extend", {"class_orders": 2}, expect=[409])
    assert "random+balanced_softmax" in response["detail"]
    api.post(f"/experiments/{api.submit(spec)}/extend", {"class_orders": 2})


@pytest.mark.parametrize("archive", FULL_ARCHIVES)
@pytest.mark.slow
def test_stored_models_give_the_recorded_scores(archive, tmp_path):
    expected = extract_archive(archive, tmp_path)
    for name, scores in expected["scores"].items():
        actual = Model(tmp_path / f"{name}.safetensors").scores(np.load(tmp_path / "own.npz")["x_test"])
        np.testing.assert_allclose(actual, scores, rtol=1e-3, atol=1e-3, err_msg=name)


def test_stored_run_directory_resumes_without_training(tmp_path):
    study = extract_archive("0.2.0-more.tar.xz", tmp_path)["studies"]["noise-grid"]
    task_files = {file: file.read_bytes() for file in (tmp_path / "noise-grid").rglob("[0-9]*.json")}
    runs = run_spec(study["spec"], out=tmp_path / "noise-grid", data={"own": tmp_path / "own.npz"})
    assert [result["metrics"]["final_accuracy"] for result in runs] == [
        result["metrics"]["final_accuracy"] for result in study["runs"]
    ]
    assert {file: file.read_bytes() for file in (tmp_path / "noise-grid").rglob("[0-9]*.json")} == task_files


def test_run_directory_of_an_earlier_engine_is_not_overwritten(tmp_path):
    extract_archive("0.1.0.tar.xz", tmp_path)
    before = gather_bundle([tmp_path / "out"])
    with pytest.raises(InvalidInput, match="2 of its runs"):
        run_spec(make_tiny_spec(), out=tmp_path / "out")
    assert before.runs and gather_bundle([tmp_path / "out"]) == before
