"""Imports and deletions use many small transactions. They must leave no orphaned stage, and delete none in use."""

import asyncio

import pytest
from sqlalchemy import event, func, select, update

from cilcore.storage.sql.results import imports
from cilcore.storage.sql.tables import parents, scores, stages, task_records, task_scores
from cilcore_api import deletion
from tests.support.bundles import export_bundle, pack_bundle
from tests.support.job_stores import make_small_spec
from tests.support.specs import extract_results


def make_spec(class_orders=2):
    return make_small_spec(grid={"selector": ["random", "herding"]}, class_orders=class_orders)


@pytest.fixture(autouse=True)
def minimal_batch_sizes(monkeypatch):
    monkeypatch.setattr(imports, "MAX_BATCH_ROWS", 1)
    monkeypatch.setattr(deletion, "STAGE_BATCH_SIZE", 1)
    monkeypatch.setattr(deletion, "BATCH_INTERVAL_SECONDS", 0)


def count_stored(service):
    with service.database.read() as connection:
        tables = stages, parents, task_records, scores, task_scores
        rows = [connection.scalar(select(func.count()).select_from(table)) for table in tables]
    return [*rows, len(service.artifacts.list_file_sizes("stages"))]


def delete_orphans(service):
    asyncio.run(deletion.delete_orphaned_stages(service.app.state.service))


def test_deletion_retains_only_shared_stages(service):
    other = service.run_experiment(make_spec(class_orders=1))
    initial_counts = count_stored(service)
    service.request_json("DELETE", f"/experiments/{service.run_experiment(make_spec())}", expect=[204])
    assert count_stored(service) == initial_counts
    service.request_json("DELETE", f"/experiments/{other}", expect=[204])
    assert not any(count_stored(service))


@pytest.mark.slow
def test_study_resubmitted_during_its_deletion_is_complete(api):
    first = api.run_experiment(make_spec())
    runs = api.runs(first)
    initial_counts = count_stored(api)
    deletion.delete_experiment(api.app.state.service, first)
    assert count_stored(api)[0] >= initial_counts[0] - 1
    resubmitted = api.submit(make_spec())
    delete_orphans(api)
    api.drain_queue()
    assert (extract_results(api.runs(resubmitted)), count_stored(api)) == (extract_results(runs), initial_counts)


def test_cancelled_sweep_returns_without_error(api, monkeypatch):
    deletion.delete_experiment(api.app.state.service, api.run_experiment(make_spec()))
    with monkeypatch.context() as patch:
        patch.setattr(deletion, "BATCH_INTERVAL_SECONDS", 3600)
        asyncio.run(asyncio.wait_for(deletion.delete_orphaned_stages(api.app.state.service), 0.2))
    assert any(count_stored(api))
    delete_orphans(api)
    assert not any(count_stored(api))


def test_failed_import_deletes_its_rows(service):
    bundle = export_bundle(service, service.run_experiment(make_spec()))
    initial_counts = count_stored(service)
    bundle["runs"][-1]["scores"].pop()
    assert service.http.post("/v1/bundles", content=pack_bundle(bundle)).status_code == 422
    assert count_stored(service) == initial_counts


def test_sweep_skips_an_active_import_and_deletes_an_expired_one(api, monkeypatch):
    original = api.run_experiment(make_spec())
    content = pack_bundle(export_bundle(api, original))
    write = imports.BundleImport._flush_rows
    monkeypatch.setattr(imports.BundleImport, "_flush_rows", lambda self: (write(self), delete_orphans(api)))
    post = {"content": content, "headers": {"Idempotency-Key": "once"}}
    imported = api.http.post("/v1/bundles", **post).json()["id"]
    initial_counts = count_stored(api)
    assert extract_results(api.runs(imported)) == extract_results(api.runs(original))
    assert (api.http.post("/v1/bundles", **post).json()["id"], count_stored(api)) == (imported, initial_counts)

    monkeypatch.setattr(imports.BundleImport, "__exit__", lambda *_: None)
    monkeypatch.setattr(imports.BundleImport, "complete_import", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        api.http.post("/v1/bundles", content=content)
    assert count_stored(api) > initial_counts
    with api.database.write() as connection:
        connection.execute(update(stages).values(lease_until=stages.c.lease_until - 2 * 86_400))
    api.post(f"/experiments/{imported}/prune")
    assert count_stored(api) == initial_counts


def test_concurrent_duplicate_import_stores_one_copy(api, monkeypatch):
    content = pack_bundle(export_bundle(api, api.run_experiment(make_spec())))
    store = imports.BundleImport.store_results
    ids = []

    def post_bundle():
        ids.append(api.http.post("/v1/bundles", content=content, headers={"Idempotency-Key": "once"}).json()["id"])

    def store_after_duplicate(self):
        assert not list(api.settings.home.glob(".upload-*")), "a killed API would leave the bundle behind"
        monkeypatch.setattr(imports.BundleImport, "store_results", store)
        post_bundle()
        store(self)

    initial_counts = count_stored(api)
    monkeypatch.setattr(imports.BundleImport, "store_results", store_after_duplicate)
    post_bundle()
    assert (ids[0], count_stored(api)) == (ids[1], [*(2 * rows for rows in initial_counts[:-1]), initial_counts[-1]])


@pytest.mark.parametrize("batch_rows", [1, 10**6], ids=["first batch", "last batch"])
def test_import_fails_if_a_background_commit_fails(service, monkeypatch, batch_rows):
    content = pack_bundle(export_bundle(service, service.run_experiment(make_spec(class_orders=1))))
    initial_counts = count_stored(service)
    insert_missing = imports.insert_missing
    connections = []

    def insert_and_fail_first_commit(connection, table, rows):
        insert_missing(connection, table, rows)
        if not connections:
            connections.append(connection)
            event.listen(connection, "commit", lambda _: 1 / 0)

    monkeypatch.setattr(imports, "MAX_BATCH_ROWS", batch_rows)
    monkeypatch.setattr(imports, "insert_missing", insert_and_fail_first_commit)
    with pytest.raises(ZeroDivisionError):
        service.http.post("/v1/bundles", content=content)
    assert count_stored(service) == initial_counts
