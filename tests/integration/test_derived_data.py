"""Planning, accounting and removal of derived data: noisy dataset copies and frozen features."""

import pytest

from cilcore.data.dataset_store import DatasetStore
from cilcore.data.derived import get_features_path
from cilcore.runner.study import run_study
from cilcore.settings import Settings
from cilcore.storage.files.leases import DirectoryLeases
from cilcore_worker.cache_cleanup import evict_unused_caches
from tests.support.deployments import make_npz_bytes, upload_dataset
from tests.support.specs import extract_results, make_tiny_spec

NOISY_SPEC = make_tiny_spec(noise={"kind": "salt_pepper", "on_test": True}, grid={"noise.amount": [0.1, 0.2, 0.3]})


def test_noisy_copies_are_planned_counted_and_freed(service):
    planned = service.post("/plan", NOISY_SPEC)
    noiseless_plan = service.post("/plan", make_tiny_spec(grid={"memory.per_class": [3, 4, 5]}))
    assert planned["derived_bytes"] == 3 * 1797 * 8 * 8 < planned["disk_bytes"] - noiseless_plan["disk_bytes"]
    wide = service.run_experiment(NOISY_SPEC)
    narrow = service.run_experiment(NOISY_SPEC | {"grid": {"noise.amount": [0.1]}})
    assert service.get("/disk")["derived_bytes"] == pytest.approx(planned["derived_bytes"], rel=0.01)
    assert service.post("/plan", NOISY_SPEC | {"seeds": 2})["derived_bytes"] == 0
    service.request_json("DELETE", f"/experiments/{wide}", expect=[204])
    assert service.get("/disk")["derived_bytes"] == pytest.approx(planned["derived_bytes"] / 3, rel=0.01)
    disk_usage = service.get("/disk")
    assert (
        service.post(f"/experiments/{narrow}/prune")["freed_bytes"]
        == disk_usage["checkpoint_bytes"] + disk_usage["derived_bytes"]
    )
    rerun = service.run_experiment(NOISY_SPEC | {"grid": {"noise.amount": [0.1]}}, fresh=True)
    assert extract_results(service.runs(rerun)) == extract_results(service.runs(narrow))


def test_cache_cleanup_removes_deleted_datasets(s3, api):
    content_hash = upload_dataset(api, "custom", make_npz_bytes())["hash"]
    api.run_experiment(NOISY_SPEC | {"dataset": "custom", "keep": "none"})
    cache = api.settings.home / "cache" / "datasets"
    assert list(cache.glob("derived/*/*.npy"))
    evict_unused_caches(api.settings, api.database)
    assert (list(cache.glob("derived/*/*.npy")), (cache / content_hash).exists()) == ([], True)
    api.artifacts.remove_files(api.artifacts.list_file_sizes(f"datasets/{content_hash}"))
    evict_unused_caches(api.settings, api.database)
    assert not (cache / content_hash).exists()


def test_frozen_features_in_a_bucket_are_counted_and_freed(s3, api):
    content_hash = upload_dataset(api, "custom", make_npz_bytes())["hash"]
    experiment = api.submit(make_tiny_spec(dataset="custom"))
    api.artifacts.write(get_features_path(content_hash, "network", "train-0"), bytes(1000))
    assert api.get("/disk")["derived_bytes"] == 1000
    assert api.post(f"/experiments/{experiment}/prune")["freed_bytes"] == 0
    api.post(f"/experiments/{experiment}/cancel")
    with_features = api.request_json("DELETE", "/datasets/custom", dry_run=True)["freed_bytes"]
    assert api.post(f"/experiments/{experiment}/prune")["freed_bytes"] == 1000
    assert not s3.list_object_sizes("datasets/derived")
    assert api.request_json("DELETE", "/datasets/custom", dry_run=True)["freed_bytes"] == with_features - 1000


def test_the_last_cil_run_in_a_home_frees_the_noisy_copies(home):
    datasets = DatasetStore(Settings.from_environment())
    spec = NOISY_SPEC | {"grid": {"noise.amount": [0.1]}}
    datasets.artifacts.write(features := get_features_path("0" * 32, "network", "train-0"), b"kept")
    another_run = DirectoryLeases(datasets.directory)
    run_study(spec)
    assert list(home.rglob("derived/*/*.npy"))
    another_run.release_process_lease()
    run_study(spec)
    assert (list(home.rglob("derived/*/*.npy")), datasets.artifacts.read(features)) == ([], b"kept")
