"""Every view of an arm's results includes its exemplar memory in bytes."""

import csv
import io

import pytest

import cilcore
from cilcore.storage.sql.schema import build_alembic_config
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

SPEC = make_tiny_spec(
    arms=[{"name": "none", "selector": "none"}, {"name": "five"}, {"name": "total", "memory": {"total": 30}}],
    class_orders=2,
)
MEMORY = {"none": 0, "five": 10 * 5 * 64, "total": 30 * 64}


def get_memory_by_arm(frame):
    return dict(zip(frame["arm"], frame["memory_bytes"], strict=True))


@pytest.mark.slow
def test_memory_bytes_agree_between_service_imported_and_local_results(running_service, cil, tmp_path):
    client = cilcore.Client(running_service.url, TOKEN)
    study = client.submit(SPEC)
    local = cilcore.run(SPEC, out=tmp_path / "out", progress=False)
    assert study.summary()["memory_bytes"].isna().all()
    running_service.drain_queue()
    imported = client.import_results(study.export(tmp_path, "bundle"))
    for results in (study, local, imported, client.import_results(tmp_path / "out")):
        for frame in (results.summary(), results.ranking(), results.runs()):
            assert get_memory_by_arm(frame) == MEMORY
    comparison = client.compare(study, imported).ranking(arms="five")
    assert get_memory_by_arm(comparison) == {f"five@{results.id}": MEMORY["five"] for results in (study, imported)}

    rows = csv.DictReader(io.StringIO(cil("export", study.id)))
    assert {row["arm"]: int(row["memory_bytes"]) for row in rows} == MEMORY
    for output in (cil("results", study.id), cil("run", study.export(tmp_path, "bundle"), "--out", "out")):
        assert [line.split()[0] for line in output.splitlines() if line.rstrip().endswith("1.9 kB")] == ["total"]


def test_migration_backfills_memory_bytes(service):
    from alembic import command
    from sqlalchemy import text

    experiment = service.run_experiment(SPEC | {"class_orders": 1})
    with service.database.write() as connection:
        connection.execute(text("ALTER TABLE scores DROP COLUMN memory_bytes"))
        command.stamp(build_alembic_config(connection), "0001")
        command.upgrade(build_alembic_config(connection), "0002")
    arms = service.get(f"/experiments/{experiment}/summary")["arms"]
    assert {arm["name"]: arm["memory_bytes"] for arm in arms} == MEMORY
