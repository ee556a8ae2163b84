"""Import of another deployment's bundle into `running_service`, which lacks the author's dataset."""

import re

import pytest

from tests.support import bundles
from tests.support.running_service import DIVERGING_ARM, serve_in_thread, write_dataset
from tests.support.specs import extract_results, make_tiny_spec

UNREADABLE_PATTERN = "not a bundle: "  # The error of the parser follows.


@pytest.fixture(scope="module")
def author_study(tmp_path_factory):
    """The author's directory, runs and report. The study was extended, and two of its runs failed."""
    directory = tmp_path_factory.mktemp("author")
    with serve_in_thread(directory / "home") as author:
        author.http.put("/v1/datasets/parts", content=write_dataset(directory / "parts.npz").read_bytes())
        arms = [{"name": "replay"}, {"name": "IL2M", "corrector": "il2m"}, DIVERGING_ARM]
        experiment = author.run_experiment(make_tiny_spec(dataset="parts", arms=arms))
        author.post(f"/experiments/{experiment}/extend", {"class_orders": [list(range(9, -1, -1))]})
        author.drain_queue()
        (directory / "study.zip").write_bytes(author.http.get(f"/v1/experiments/{experiment}/bundle").content)
        return directory, author.runs(experiment), author.get(f"/experiments/{experiment}/report")


def extract_succeeded_metrics(runs):
    return extract_results([run for run in runs if run["status"] == "succeeded"])


@pytest.mark.slow
def test_bundle_imports_without_its_dataset_and_reruns_with_it(running_service, cil, author_study):
    directory, runs, report = author_study
    imported = cil.run_json("import", directory / "study.zip")["id"]
    assert running_service.get(f"/experiments/{imported}/report") == report
    assert (report["paired"]["extended"], report["paired"]["left_out"]["failed"]) == (True, 2)
    assert extract_succeeded_metrics(running_service.runs(imported)) == extract_succeeded_metrics(runs)
    assert [run["error"] for run in running_service.runs(imported)] == [run["error"] for run in runs]
    assert running_service.get(f"/runs/{imported}-0")["details"][-1]["confusion"]
    reexported = bundles.export_bundle(running_service, imported)
    assert list(reexported["stages"].values()) == list(
        bundles.unpack_bundle((directory / "study.zip").read_bytes())["stages"].values()
    )

    expected_pattern = "dataset_hash: .*`cil dataset add parts`"
    assert re.fullmatch(expected_pattern, cil.run_failing("submit", directory / "study.zip"))
    cil("dataset", "add", "parts", write_dataset("other.npz", seed=1))
    assert re.fullmatch(expected_pattern, cil.run_failing("submit", directory / "study.zip"))

    cil("dataset", "add", "parts", directory / "parts.npz")
    repeat = cil.run_json("submit", directory / "study.zip")
    assert repeat["runs"]["queued"] == 6, "imported results were reused"
    running_service.drain_queue()
    assert extract_results(running_service.runs(repeat["id"])) == extract_results(runs)
    across = cil.run_json("results", imported, repeat["id"], "--arm", "replay")
    assert across["paired"]["pairs"][0]["differences"] == [0, 0]


@pytest.mark.slow
def test_retry_trains_the_runs_that_a_bundle_lacks(running_service, finished_experiment_id):
    bundle = bundles.export_bundle(running_service, finished_experiment_id)
    imported = bundles.import_bundle(running_service, bundle | {"runs": bundle["runs"][:-4]})
    assert (imported["runs"]["succeeded"], imported["runs"]["cancelled"]) == (5, 4)
    running_service.post(f"/experiments/{imported['id']}/retry")
    running_service.drain_queue()
    assert extract_results(running_service.runs(imported["id"])) == extract_results(
        running_service.runs(finished_experiment_id)
    )


def test_bundle_round_trips_on_each_database(service, author_study):
    imported = service.http.post("/v1/bundles", content=(author_study[0] / "study.zip").read_bytes()).json()["id"]
    copy = bundles.import_bundle(service, bundles.export_bundle(service, imported))["id"]
    assert service.get(f"/experiments/{copy}/report") == author_study[2]


def get_first_task(bundle):
    return bundle["stages"][bundle["runs"][0]["trajectory"]][0]


# Each case is a regular expression for the field and the value that the error names, and a function that corrupts.
CORRUPTIONS = [
    ("--format bundle", lambda b: b.pop("format")),
    ("format: ", lambda b: b.update(format=3)),
    ("provenance: ", lambda b: b.pop("provenance")),
    ("provenance.datasets: ", lambda b: b["spec"].update(dataset_hash="0" * 32)),
    ("provenance.components: ", lambda b: b["provenance"].update(components=[])),
    ("runs.4: ", lambda b: b["runs"].append(b["runs"][0])),
    ("runs.0: ", lambda b: b["runs"][0].update(seed=5)),
    ("failed.0: ", lambda b: b["failed"][0].update(arm=0)),
    ("scores.0: ", lambda b: b["runs"][0]["scores"].pop()),
    ("scores.0.tasks.0.facts.accuracy: ", lambda b: b["runs"][0]["scores"][0]["facts"].update(accuracy=7)),
    ("runs.0.base: ", lambda b: b["stages"].pop(b["runs"][0]["base"])),
    ("task 0 .*class", lambda b: b["spec"]["class_orders"].reverse()),
    ("train_images", lambda b: get_first_task(b)["facts"].update(train_images=10**30)),
    ("memory_bytes", lambda b: get_first_task(b)["facts"].update(memory_bytes=-1)),
    ("loss.0: ", lambda b: get_first_task(b)["details"].update(loss=[float("nan")])),
    (UNREADABLE_PATTERN, lambda b: get_first_task(b)["facts"].update(class_names=["\ud800"])),
]


@pytest.mark.parametrize(("pattern", "corrupt_bundle"), CORRUPTIONS)
def test_corrupt_bundle_is_rejected_and_nothing_is_stored(
    running_service, cil, author_study, tmp_path, pattern, corrupt_bundle
):
    bundle = bundles.unpack_bundle((author_study[0] / "study.zip").read_bytes())
    initial_count = running_service.get("/experiments")["total"]
    corrupt_bundle(bundle)
    (tmp_path / "bad.zip").write_bytes(bundles.pack_bundle(bundle))
    assert re.match(f"bad.zip: .*{pattern}", cil.run_failing("import", "bad.zip"))
    assert running_service.get("/experiments")["total"] == initial_count


def test_truncated_bundle_is_rejected(cil, author_study, tmp_path):
    (tmp_path / "cut.zip").write_bytes((author_study[0] / "study.zip").read_bytes()[:-500])
    assert re.match(f"cut.zip: .*{UNREADABLE_PATTERN}", cil.run_failing("import", "cut.zip"))
    assert re.match(f"cut.zip: .*{UNREADABLE_PATTERN}", cil.run_failing("submit", "cut.zip"))
