"""Dataset uploads: invalid names, failures, interruptions and races."""

import errno
from concurrent.futures import ThreadPoolExecutor

import anyio

from cilcore.data import limits
from tests.support.dataset_sources import make_image_files, write_zip
from tests.support.deployments import make_npz_bytes, snapshot_storage, upload_dataset
from tests.support.specs import extract_results, make_tiny_spec


def test_invalid_dataset_names_are_rejected(api):
    initial_storage = snapshot_storage(api)
    for name in (".hidden", "%2E%2E", "..%2Ftoken", "a%20b", "a%00b", "a%0A", "a%5Cb", "caf%C3%A9", "*", "n" * 101):
        assert api.http.put(f"/v1/datasets/{name}", content=make_npz_bytes()).status_code in (404, 422), name
    assert snapshot_storage(api) == initial_storage


def test_upload_stores_domains_and_whole_photos(api, tmp_path):
    files = make_image_files("art/ant", "art/bee", shape=(9, 14, 3)) | make_image_files("real/ant", "real/bee")
    content = write_zip(tmp_path / "photos.zip", files).read_bytes()
    preview = api.http.post("/v1/datasets/preview?domain_level=1", content=content).json()
    added = api.http.put("/v1/datasets/photos?domain_level=1", content=content).json()
    expected = {"domains": ["art", "real"], "train_domain_counts": [[2, 2], [2, 2]], "shape": [8, 8, 3], "margin": 2}
    assert {key: added[key] for key in expected} == {key: preview[key] for key in expected} == expected
    assert api.http.get("/v1/datasets/photos/samples.png").headers["Sheet-Columns"] == "4"


def test_a_failed_upload_leaves_nothing(api, monkeypatch):
    original = upload_dataset(api, "custom", make_npz_bytes())
    initial_storage = snapshot_storage(api)
    for content in (
        b"",
        b"not a dataset",
        make_npz_bytes(1)[:-100],
        make_npz_bytes(1)[:5000] + bytes(100) + make_npz_bytes(1)[5100:],
    ):
        assert api.http.put("/v1/datasets/custom", content=content).status_code == 422
    assert api.http.put("/v1/datasets/custom?size=1", content=make_npz_bytes(1)).status_code == 422

    def raise_disk_full(source, target, **_):
        (target / "train_images.npy").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("cilcore.data.decode.decode", raise_disk_full)
    assert api.http.put("/v1/datasets/custom", content=make_npz_bytes(1)).status_code == 507
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    assert api.http.put("/v1/datasets/custom", content=iter([make_npz_bytes(1)])).status_code == 413
    assert snapshot_storage(api) == initial_storage
    assert original in api.get("/datasets")["items"]


def test_an_interrupted_upload_leaves_nothing(api):
    initial_storage = snapshot_storage(api)
    messages = [{"type": "http.request", "body": make_npz_bytes()[:1000], "more_body": True}]
    headers = [(b"authorization", api.http.headers["Authorization"].encode())]
    scope = {"type": "http", "method": "PUT", "path": "/v1/datasets/custom", "query_string": b"", "headers": headers}

    async def receive_message():
        return messages.pop() if messages else {"type": "http.disconnect"}

    async def send_message(_):
        pass

    anyio.run(api.app, scope, receive_message, send_message)
    assert not messages
    assert snapshot_storage(api) == initial_storage


def test_equal_content_is_stored_once_even_when_uploads_race(api):
    with ThreadPoolExecutor(4) as pool:
        [content] = {
            added["hash"] for added in pool.map(lambda name: upload_dataset(api, name, make_npz_bytes()), "abcd")
        }
    assert {path.name for path in (api.artifacts.directory / "datasets").iterdir()} == {content, "names"}


def test_replacing_a_dataset_does_not_change_existing_experiments(api):
    old = upload_dataset(api, "custom", make_npz_bytes(0))
    spec = make_tiny_spec(dataset="custom")
    finished_id = api.run_experiment(spec)
    queued_id = api.submit(spec, fresh=True)
    runs = api.runs(finished_id)
    new = upload_dataset(api, "custom", make_npz_bytes(1, classes=7))
    later_id = api.run_experiment(spec)

    hashes = [api.experiment(experiment)["spec"]["dataset_hash"] for experiment in (finished_id, queued_id, later_id)]
    assert hashes == [old["hash"], old["hash"], new["hash"]]
    assert api.runs(finished_id) == runs
    assert extract_results(api.runs(queued_id)) == extract_results(runs)
    api.post(f"/experiments/{finished_id}/extend", {"seeds": 2})
    api.drain_queue()
    assert [len(run["tasks"]) for run in api.runs(finished_id) + api.runs(later_id)] == [3, 3, 2]
