"""Responses have a caveat if their stages were trained under different versions of torch or timm."""

import json

import pytest
from sqlalchemy import text

from cilcore.learn.runtime.execution_slot import ExecutionSlot
from cilcore.stats.queries import StatisticsQuery
from cilcore.storage.sql import schema
from tests.support import bundles
from tests.support.specs import make_tiny_spec
from tests.support.synthetic_studies import build_reader, generate_runs

ONE_ARM = make_tiny_spec(arms=[{"name": "first"}])
TWO_ARMS = make_tiny_spec(arms=[{"name": "first"}, {"name": "second", "selector": "none"}])


@pytest.fixture
def set_torch_version(monkeypatch):
    describe = ExecutionSlot.describe_environment

    def set_version(version):
        monkeypatch.setattr(
            ExecutionSlot,
            "describe_environment",
            lambda *arguments: describe(*arguments) | {"versions": {"torch": version}},
        )

    return set_version


def find_version_caveats(response):
    return [caveat for caveat in response["caveats"] if "different versions" in caveat]


def get_version_caveats(api, experiment, **query):
    return find_version_caveats(api.get(f"/experiments/{experiment}/paired", **query))


@pytest.mark.slow
def test_service_reports_mixed_versions_after_submission_import_and_migration(service, set_torch_version):
    set_torch_version("2.8.0")
    earlier = service.run_experiment(ONE_ARM)
    set_torch_version("2.9.1")
    mixed = service.run_experiment(TWO_ARMS)
    (caveat,) = get_version_caveats(service, mixed)
    assert "torch 2.8.0 (first and second) and torch 2.9.1 (second)" in caveat and "cil submit --fresh" in caveat
    assert len(get_version_caveats(service, mixed, arms="second")) == 1, "its base has another version"
    assert get_version_caveats(service, mixed, arms="first") == get_version_caveats(service, earlier) == []
    assert get_version_caveats(
        service, bundles.import_bundle(service, bundles.export_bundle(service, mixed))["id"]
    ) == [caveat]

    fresh = service.run_experiment(TWO_ARMS, fresh=True)
    assert get_version_caveats(service, fresh) == []
    (across,) = find_version_caveats(service.get("/compare", experiments=[earlier, fresh], arms="first")["paired"])
    assert f"torch 2.8.0 (first@{earlier}) and torch 2.9.1 (first@{fresh})" in across

    # Migration 0008 must rebuild the table of stage versions from the stored tasks.
    with service.database.write() as connection:
        connection.execute(text("DROP TABLE stage_versions"))
        for column in ("trainable_parameters", "total_bytes", "inference_flops"):  # Migration 0009 adds them.
            connection.execute(text(f"ALTER TABLE scores DROP COLUMN {column}"))
        connection.execute(text("UPDATE alembic_version SET version_num = '0007'"))
    schema.migrate_database(service.settings).engine.dispose()
    assert get_version_caveats(service, mixed) == [caveat]


@pytest.mark.slow
def test_a_stage_that_is_trained_again_for_a_new_corrector_has_both_versions(api, set_torch_version):
    set_torch_version("2.8.0")
    api.run_experiment(make_tiny_spec(keep="none"))
    set_torch_version("2.9.1")
    assert len(get_version_caveats(api, api.run_experiment(make_tiny_spec(grid={"corrector": ["none", "il2m"]})))) == 1


@pytest.mark.slow
def test_cil_run_reports_mixed_versions_until_a_new_output_directory(cil, tmp_path, set_torch_version):
    def run_spec(spec, output_directory):
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        return find_version_caveats(cil.run_json("run", "spec.json", "--out", output_directory)["report"]["paired"])

    set_torch_version("2.8.0")
    assert run_spec(ONE_ARM, "out") == []
    set_torch_version("2.9.1")
    (caveat,) = run_spec(TWO_ARMS, "out")
    assert "torch 2.8.0 (first and second) and torch 2.9.1 (second)" in caveat and "--out" in caveat
    assert run_spec(TWO_ARMS, "new") == []


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("1.0.9", "1.0.22", "timm 1.0.9 (a) and timm 1.0.22 (b)"),
        ("", "1.0.22", "an unrecorded timm (a) and timm 1.0.22 (b)"),
        ("1.0.22", "1.0.22", None),
        ("", "", None),
    ],
)
def test_timm_counts_only_for_the_stages_of_a_timm_network(first, second, expected):
    timm_versions = {"a": first, "b": second, "convnet": ""}
    runs = [
        run | {"versions": [["trajectory", "2.9.1", timm_versions[run["arm"]]], ["generator", "2.9.1", ""]]}
        for run in generate_runs(dict.fromkeys(timm_versions, 0.5))
    ]
    reader = build_reader(runs, {arm: {"network": {"kind": "timm", "name": "resnet18"}} for arm in "ab"})
    caveats = find_version_caveats(reader.get_summary(StatisticsQuery()).model_dump())
    assert [expected in caveat for caveat in caveats] == ([True] if expected else [])
