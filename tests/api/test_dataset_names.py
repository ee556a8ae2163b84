"""Dataset names: concurrent uploads, alternative spellings and replaced content."""

import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from cilcore.data.dataset_store import DatasetStore
from tests.support.deployments import make_npz_bytes, snapshot_storage, upload_dataset
from tests.support.specs import make_tiny_spec


def put_dataset(api, name, seed, token=None, **query):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return api.http.put(f"/v1/datasets/{name}", content=make_npz_bytes(seed), params=query, headers=headers)


def list_stored_hashes(api):
    return {path.name for path in (api.artifacts.directory / "datasets").glob("[0-9a-f]" * 32)}


def list_added_datasets(api, **query):
    return {item["name"]: item for item in api.get("/datasets", **query)["items"] if not item["built_in"]}


@pytest.mark.parametrize(
    ("names", "is_personal", "expected_status"),
    [(["birds", "birds"], True, 403), (["birds", "Birds"], True, 403), (["birds", "birds"], False, 409)],
)
def test_one_of_two_concurrent_uploads_gets_the_name(api, monkeypatch, names, is_personal, expected_status):
    tokens = [api.post("/tokens", {"name": name})["token"] if is_personal else None for name in ("ada", "bob")]
    barrier = threading.Barrier(2, timeout=30)
    decode = DatasetStore.decode_source

    def decode_then_wait(*arguments):
        info = decode(*arguments)
        barrier.wait()
        return info

    monkeypatch.setattr(DatasetStore, "decode_source", decode_then_wait)
    query = {} if is_personal else {"replace": False}
    with ThreadPoolExecutor(2) as pool:
        responses = pool.map(lambda index: put_dataset(api, names[index], index, tokens[index], **query), range(2))
    accepted, rejected = sorted(responses, key=lambda response: response.status_code)
    assert (accepted.status_code, rejected.status_code) == (201, expected_status)
    assert list(list_added_datasets(api).values()) == [accepted.json()]
    assert list_stored_hashes(api) == {accepted.json()["hash"]}


def test_an_upload_whose_content_is_deleted_concurrently_gets_no_name(api, monkeypatch):
    decode = DatasetStore.decode_source

    def decode_then_remove(datasets, *arguments):
        info = decode(datasets, *arguments)
        datasets.remove_dataset(info.hash)
        return info

    monkeypatch.setattr(DatasetStore, "decode_source", decode_then_remove)
    assert put_dataset(api, "birds", 0).status_code == 503
    assert "birds" not in api.app.state.service.datasets.list_names()


def test_a_create_only_upload_replaces_nothing(api):
    created = put_dataset(api, "birds", 0, replace=False)
    initial_storage = snapshot_storage(api)
    assert created.status_code == 201
    assert [put_dataset(api, name, 1, replace=False).status_code for name in ("birds", "digits")] == [409, 409]
    assert put_dataset(api, "birds", 0, replace=False).json() == created.json()
    assert snapshot_storage(api) == initial_storage


def test_another_spelling_never_becomes_a_second_name(api):
    original = upload_dataset(api, "my-birds", make_npz_bytes())
    assert upload_dataset(api, "my_birds", make_npz_bytes()) == original
    rejected = put_dataset(api, "MyBirds", 1)
    assert (rejected.status_code, rejected.json()["detail"][0]["loc"][-1]) == (422, "name")
    assert list(list_added_datasets(api)) == ["my-birds"]
    assert api.app.state.service.datasets.find_dataset("MyBirds").hash == original["hash"]


def test_spellings_that_an_older_version_stored_stay_separate(api):
    datasets = api.app.state.service.datasets
    original = upload_dataset(api, "birds", make_npz_bytes())
    datasets.assign_name("Birds", datasets.read_info(original["hash"]))
    assert put_dataset(api, "BIRDS", 1).status_code == 422
    replacement = upload_dataset(api, "Birds", make_npz_bytes(1))
    assert [datasets.get_hash(name) for name in ("birds", "Birds")] == [original["hash"], replacement["hash"]]


def test_deleting_a_name_frees_its_former_content(api):
    hashes = [upload_dataset(api, "birds", make_npz_bytes(seed))["hash"] for seed in range(3)]
    unnamed = list_added_datasets(api, include_unnamed=True)
    assert {name: item["former_names"] for name, item in unnamed.items()} == {
        "birds": [],
        hashes[0]: ["birds"],
        hashes[1]: ["birds"],
    }
    assert list(list_added_datasets(api)) == ["birds"]
    expected_bytes = sum(map(api.app.state.service.datasets.get_size_bytes, hashes))
    assert api.http.delete("/v1/datasets/birds").json()["freed_bytes"] == expected_bytes
    assert api.artifacts.list_file_sizes("datasets") == {}


def test_former_content_stays_while_another_name_has_or_had_it(api):
    hashes = [upload_dataset(api, "birds", make_npz_bytes(seed))["hash"] for seed in range(3)]
    for seed in range(2):
        upload_dataset(api, "copy", make_npz_bytes(seed))
    api.http.delete("/v1/datasets/birds")
    assert list_stored_hashes(api) == set(hashes[:2])
    api.http.delete("/v1/datasets/copy")
    assert api.artifacts.list_file_sizes("datasets") == {}


def test_an_unfinished_experiment_protects_former_content(api):
    upload_dataset(api, "birds", make_npz_bytes())
    experiment = api.submit(make_tiny_spec(dataset="birds"))
    upload_dataset(api, "birds", make_npz_bytes(1))
    initial_storage = snapshot_storage(api)
    rejected = api.http.delete("/v1/datasets/birds")
    assert (rejected.status_code, experiment in rejected.text) == (409, True)
    assert snapshot_storage(api) == initial_storage


def test_the_written_spec_reports_a_name_whose_content_changed(api):
    original_hash = upload_dataset(api, "birds", make_npz_bytes())["hash"]
    path = f"/experiments/{api.submit(make_tiny_spec(dataset='birds'))}"
    api.post(f"{path}/cancel")
    assert api.get(f"{path}/written")["changed_datasets"] == []
    current_hash = upload_dataset(api, "birds", make_npz_bytes(1))["hash"]
    expected = {"name": "birds", "hash": original_hash, "current_hash": current_hash, "is_stored": True}
    assert api.get(f"{path}/written")["changed_datasets"] == [expected]
    api.http.delete("/v1/datasets/birds")
    assert api.get(f"{path}/written")["changed_datasets"] == [expected | {"current_hash": None, "is_stored": False}]


def test_former_content_is_freed_in_a_bucket(s3, api):
    original_hash = upload_dataset(api, "Birds", make_npz_bytes())["hash"]
    upload_dataset(api, "Birds", make_npz_bytes(1))
    assert list_added_datasets(api, include_unnamed=True)[original_hash]["former_names"] == ["Birds"]
    api.http.delete("/v1/datasets/Birds")
    assert s3.list_object_sizes("datasets") == {}


@pytest.mark.parametrize("name", ["my birds/2024", "Vögel"])
def test_invalid_name_is_rejected_by_the_preview_and_the_upload(api, name):
    preview = api.http.post("/v1/datasets/preview", content=make_npz_bytes(0), params={"name": name})
    for response in (preview, put_dataset(api, quote(name, safe=""), 0)):
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["name"])
        assert "A-Z" in response.text
