"""A study that was stored before a limit existed still opens."""

import json
import sqlite3
from contextlib import closing

import pytest

import cilcore
from cilcore.spec import limits
from tests.support import bundles
from tests.support.release_archives import extract_archive
from tests.support.specs import make_tiny_spec


def add_conditions(spec):
    """Add arms to a spec of release 0.2.0 up to its limit of 200, each with a different `label_noise`."""
    indices = range(len(spec["arms"]), 200)
    spec["arms"] += [spec["arms"][0] | {"name": f"arm{index}", "label_noise": index / 400} for index in indices]


def test_study_with_200_conditions_opens_from_home_bundle_and_run_directory(tmp_path, request):
    experiment = extract_archive("0.2.0-more.tar.xz", tmp_path)["studies"]["two-scenarios"]["id"]
    paths = [tmp_path / "two-scenarios.bundle", tmp_path / "two-scenarios"]
    for file in (paths[0], paths[1] / "study.json"):
        stored = json.loads(file.read_bytes())
        add_conditions(stored["spec"])
        file.write_text(json.dumps(stored))
    (database,) = (file for file in tmp_path.rglob("*") if file.suffix in (".db", ".sqlite", ".sqlite3"))
    with closing(sqlite3.connect(database, autocommit=True)) as connection:
        connection.execute("UPDATE experiments SET spec = ? WHERE id = ?", (json.dumps(stored["spec"]), experiment))

    for path in paths:
        assert cilcore.open_results(path).runs().condition.nunique() == 200
    api = request.getfixturevalue("api")
    assert len(api.experiment(experiment)["spec"]["conditions"]) == 200
    imported = bundles.import_bundle(api, api.http.get(f"/v1/experiments/{experiment}/bundle").content)
    assert len(api.get(f"/experiments/{imported['id']}/report")["summary"]["arms"]) == 200
    assert len(api.get(f"/experiments/{imported['id']}/written")["spec"]["conditions"]) == 200


def test_plan_limit_does_not_prevent_removing_an_arm(api, monkeypatch):
    experiment = api.submit(make_tiny_spec(grid={"selector": ["random", "herding"]}))
    monkeypatch.setattr(limits, "MAX_ORDERED_CLASSES", 1)
    assert api.http.delete(f"/v1/experiments/{experiment}/arms", params={"name": "herding"}).is_success


@pytest.fixture
def bundle(api):
    """The unpacked bundle of a study with a stopping rule, before it has results."""
    spec = make_tiny_spec(grid={"selector": ["random", "herding"]}, class_orders={"until": "settled", "max": 8})
    return bundles.export_bundle(api, api.submit(spec))


def test_plan_limit_of_an_import_grows_with_the_file(api, bundle, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ORDERED_CLASSES", 10)
    assert api.http.post("/v1/bundles", content=bundles.pack_bundle(bundle)).status_code == 422
    bundle["provenance"]["cilcore"] += " " * 2**19
    bundles.import_bundle(api, bundle)


def test_document_limits_do_not_apply_to_a_bundle(api, bundle):
    document = bundle["provenance"]["origin"]["document"]
    document["class_orders"] = [list(range(1000))] * (limits.MAX_DOCUMENT_VALUES // 1000)
    document["network"] = json.loads("[" * (limits.MAX_NESTING_DEPTH - 1) + "]" * (limits.MAX_NESTING_DEPTH - 1))
    bundles.import_bundle(api, bundle)


@pytest.mark.parametrize(("alpha", "expected"), [(1e-12, limits.MIN_ALPHA), (1 - 1e-9, limits.MAX_ALPHA)])
def test_stored_alpha_is_clamped_and_submitted_alpha_is_rejected(api, bundle, alpha, expected):
    bundle["spec"]["stopping"]["alpha"] = alpha
    experiment = bundles.import_bundle(api, bundle)["id"]
    assert api.get(f"/experiments/{experiment}/paired")["alpha"] == expected
    (error,) = api.post("/plan", bundle["spec"], expect=[422])["detail"]
    assert error["loc"][-2:] == ["class_orders", "alpha"]
