"""`cil results`, `cil export` and `open_results` on run directories and bundles."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import pytest

import cilcore
from cilcore.errors import InvalidInput
from cilcore.results import spooled_mapping
from cilcore.runner.study import run_study
from tests.support import bundles
from tests.support.job_stores import get_tuned_study
from tests.support.release_archives import ARCHIVES, extract_archive
from tests.support.running_service import DIVERGING_ARM, SPECIAL_ARM_NAMES, STUDY

SPEC = STUDY | {"arms": [*STUDY["arms"], DIVERGING_ARM], "class_orders": [1, 2, list(range(10))]}
CALLS_WITHOUT_EXTRAS = """
import sys
class MissingExtras:
    def find_spec(self, name, *_):
        if name in ("torch", "sqlalchemy", "matplotlib", "safetensors", "fastapi", "optuna"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, MissingExtras())
import cilcore
results = cilcore.open_results(sys.argv[1])
print(results.headline(), len(results.tasks()), results.export("table.tex"), sep="\\n")
results.export("curves.pdf")
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The separate run directories of the two shards of `SPEC`."""
    root = tmp_path_factory.mktemp("shards")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CIL_HOME", str(root / "home"))
        for index in range(2):
            run_study(SPEC, out=root / f"shard{index}", shard=(index, 2), lanes=1)
    shutil.rmtree(root / "home")
    return [root / "shard0", root / "shard1"]


def read_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_directories_bundle_and_service_give_equal_output(cil, shards):
    initial_files = read_files(shards[0].parent)
    cil("export", *shards, "--output", "study.bundle.zip")
    experiment = cil.run_json("import", "study.bundle.zip")["id"]
    commands = [
        ["results"],
        ["results", "--json", "--metric", "forgetting", "--alpha", 0.2, "--reference", "a_b&c"],
        ["results", "--effects"],
        ["results", "--trials"],
        ["export", "--format", "latex", "--columns", 2],
        ["export", "--arm", "=1+1"],
        # A bundle omits the tasks of a failed run.
        ["export", "--format", "tasks-csv", *(f"--arm={name}" for name in SPECIAL_ARM_NAMES)],
        *(["export", "--format", name] for name in ("csv", "scalars-csv", "markdown", "methods", "bibtex")),
    ]
    for command, *options in commands:
        expected = cil(command, experiment, *options).replace(experiment, "local")
        assert cil(command, *shards, *options) == cil(command, "study.bundle.zip", *options) == expected, options
    runs = cil.run_json("results", *shards, "--runs", "--class-order", 2)["items"]
    assert [(run["class_order"], run["status"]) for run in runs] == [(2, "succeeded")] * 3 + [(2, "failed")]
    pairs = cil.run_json("results", experiment, *shards, "--arm", "=1+1")["paired"]["pairs"]
    assert [(pair["group2"], pair["meandiff"]) for pair in pairs] == [(f"=1+1@{shards[0]}", 0)]
    assert read_files(shards[0].parent) == initial_files


def test_tasks_frame_has_the_values_of_the_runs(cil, shards):
    runs = cil.run_json("results", *shards, "--runs")["items"]
    frame = cilcore.open_results(*shards).tasks()
    tasks = [task for run in runs for task in run["tasks"]]
    for field in ("task", "classes", "accuracy", "accuracy_per_task", "memory_bytes", "train_seconds", "total_bytes"):
        assert list(frame[field]) == [task[field] for task in tasks], field
    assert list(frame.arm.unique()) == [*SPECIAL_ARM_NAMES, "diverges"]
    assert list(frame.class_order.unique()) == [1, 2, "0,1,2,3,4,5,6,7,8,9"]


def test_memory_does_not_grow_with_the_task_records(shards, tmp_path, monkeypatch):
    run_count = 300
    stage_bytes = 25_000
    bundle = bundles.unpack_bundle(bundles.bundle_run_directory(shards[0]))
    run = bundle["runs"][0]
    records = bundle["stages"][run["trajectory"]]
    records[0]["details"]["samples"] = "A" * stage_bytes
    bundle["spec"] |= {"arms": bundle["spec"]["arms"][:1], "class_orders": [1], "seeds": list(range(run_count))}
    bundle["runs"] = [run | {"seed": seed, "trajectory": str(seed)} for seed in reversed(range(run_count))]
    bundle["stages"] |= {str(seed): records for seed in range(run_count)}
    (path := tmp_path / "large.zip").write_bytes(bundles.pack_bundle(bundle | {"failed": []}))
    monkeypatch.setattr(spooled_mapping, "MAX_BUFFERED_BYTES", 1)
    cilcore.open_results(shards[0]).export(tmp_path / "imports.bundle.zip")  # Imports are not traced.
    tracemalloc.start()
    try:
        results = cilcore.open_results(path)
        results.export(tmp_path / "copy.bundle.zip")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < run_count * stage_bytes
    path.unlink()
    assert list(results.tasks().seed) == [seed for seed in range(run_count) for _ in records]


def test_copy_of_an_unfinished_directory_is_provisional(cil, shards, tmp_path):
    copy = shutil.copytree(shards[0], tmp_path / "202701081200", ignore=shutil.ignore_patterns("*.safetensors"))
    trajectory = json.loads((copy / "study.json").read_text())["keys"][0][4]
    (copy / "stages" / trajectory / "2.json").write_text('{"record": {')
    runs = cil.run_json("results", copy.name, "--runs")["items"]
    assert [(run["status"], run["tasks_scored"]) for run in runs[:8]] == [
        *[("queued", 2), ("succeeded", 3), ("succeeded", 3), ("failed", 1)],
        *[("queued", 0)] * 4,
    ]
    assert cil.run_json("results", copy)["paired"]["provisional"]


def test_shards_of_one_directory_keep_each_others_failures(shards, tmp_path):
    directory = shutil.copytree(shards[0], tmp_path / "out")
    assert len(run_study(SPEC, out=directory, shard=(1, 2), lanes=1).runs) == 4
    assert list(cilcore.open_results(directory).runs().status) == (["succeeded"] * 3 + ["failed"]) * 3


def test_model_comes_from_the_shard_that_trained_it(shards, tmp_path):
    assert cilcore.open_results(*shards).save_model(tmp_path / "model.safetensors", "local-5").exists()


@pytest.mark.slow
def test_only_figures_require_an_extra(shards, tmp_path):
    command = [sys.executable, "-c", CALLS_WITHOUT_EXTRAS, shards[0]]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines()[1:] == ["20", "table.tex"], result.stderr
    assert result.stderr.endswith("is not installed; run `pip install 'cilcore[figures]'`\n")


def test_figure_is_saved_under_a_safe_name(cil, shards):
    saved = cil.run_json("export", *shards, "--format", "svg", "--figure", "storage", "--columns", 2)
    assert (saved["file"], saved["bytes"] > 1000) == ("red-odd-name-storage.svg", True)


@pytest.mark.slow
def test_tuned_directory_has_its_trials_and_stopped_runs(tmp_path_factory):
    study_result, directory = get_tuned_study(tmp_path_factory)
    results = cilcore.open_results(directory)
    assert list(results.runs().status) == ["succeeded"] * len(study_result.runs)
    search = study_result.provenance.steering.searches[0]
    states = list(results.trials().state)
    assert (len(states), states.index("winner")) == (len(search.trials), search.winner)
    assert not results.paired().provisional.any()


@pytest.mark.parametrize("archive", ARCHIVES)
def test_directories_and_bundles_of_every_release_open(archive, tmp_path):
    expected = extract_archive(archive, tmp_path)
    stored_runs = expected["answers"][f"/experiments/{expected['kept']}/runs"]["items"]
    cases = [(tmp_path / "out", stored_runs), (next(tmp_path.glob("bundle*")), stored_runs)]
    for name, study in expected.get("studies", {}).items():
        cases += [(tmp_path / name, study["runs"]), (tmp_path / f"{name}.bundle", study["runs"])]
    for path, runs in cases:
        results = cilcore.open_results(path)
        frame = results.runs()
        assert sorted(zip(frame.arm, frame.final_accuracy, strict=True)) == sorted(
            (run["arm"], run["metrics"]["final_accuracy"]) for run in runs
        ), path.name
        assert results.ranking().n.all()


def test_errors_name_the_path(cil, shards, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text").write_text("a,b")
    cil("export", *shards, "--output", "study.bundle.zip")
    assert cil.run_failing("results", "empty").startswith("empty: has no study.json")
    assert cil.run_failing("results", "text").startswith("text: is damaged, or is not a bundle")
    assert cil.run_failing("export", shards[0], "study.bundle.zip").startswith("study.bundle.zip: is not a shard")
    assert cil.run_failing("results", shards[0], "--arm", "absent").startswith("arms: ")
    bundle = bundles.unpack_bundle((tmp_path / "study.bundle.zip").read_bytes())
    bundle["runs"][0]["arm"] = 9
    (tmp_path / "edited.zip").write_bytes(bundles.pack_bundle(bundle))
    with pytest.raises(InvalidInput, match=r"edited\.zip: runs\.0: .*not a run of the spec"):
        cilcore.open_results("edited.zip")
