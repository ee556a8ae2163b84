"""Previewing, showing, repairing and deleting datasets over HTTP."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.dataset_sources import make_image_files, write_zip
from tests.support.deployments import make_npz_bytes, snapshot_storage, upload_dataset
from tests.support.specs import make_tiny_spec


def test_a_preview_takes_the_options_and_stores_nothing(api, tmp_path):
    body = write_zip(
        tmp_path / "zip", make_image_files("art/a", "art/b", "real/a", "real/b", "x/a", "y/a")
    ).read_bytes()
    initial_storage = snapshot_storage(api)
    query = {"class_level": 2, "skip": ["x", "y"], "size": 16}
    rejected = api.http.post("/v1/datasets/preview", content=body, params={"skip": ["x", "y"]})
    assert (rejected.status_code, "--class-level 2" in rejected.text) == (422, True)
    preview = api.http.post("/v1/datasets/preview", content=body, params=query).json()
    assert (preview["labels"], preview["train_counts"], preview["shape"]) == (["a", "b"], [5, 5], [16, 16, 3])
    assert snapshot_storage(api) == initial_storage
    omitted_defaults = {"margin": 0} | dict.fromkeys(("domains", "train_domain_counts", "test_domain_counts"))
    added = omitted_defaults | api.http.put("/v1/datasets/custom", content=body, params=query).json()
    assert all(added[key] == preview[key] for key in preview.keys() - {"labels_from", "split_from"})


def test_samples_cover_every_domain(api):
    domains = np.arange(120) // 40
    images = np.ones((120, 8, 8), np.uint8) * domains.astype(np.uint8)[:, None, None]
    np.savez(body := io.BytesIO(), x=images, y=np.arange(120) % 2, domain=domains)
    assert api.http.put("/v1/datasets/styles?domain_column=domain", content=body.getvalue()).is_success
    grid = Image.open(io.BytesIO(api.http.get("/v1/datasets/styles/samples.png").content))
    assert set(np.asarray(grid)[30, 30::66].tolist()) == {0, 1, 2}


def test_samples_show_each_class_in_its_row(api):
    y = np.repeat(np.arange(22), 3)
    np.savez(body := io.BytesIO(), x=np.ones((66, 8, 8), np.uint8) * y.astype(np.uint8)[:, None, None], y=y)
    upload_dataset(api, "custom", body.getvalue())
    response = api.http.get("/v1/datasets/custom/samples.png?offset=20")
    assert (response.headers["Sheet-Rows"], response.headers["Sheet-Columns"]) == ("2", "2")
    assert np.asarray(Image.open(io.BytesIO(response.content)))[[30, 100], 30].tolist() == [20, 21]
    for path, status in (("custom/samples.png?offset=22", 422), ("svhn/samples.png", 404), ("other/samples.png", 404)):
        assert api.http.get(f"/v1/datasets/{path}").status_code == status


def test_names_are_spelled_as_in_papers(api):
    assert upload_dataset(api, "Tiny ImageNet", make_npz_bytes())["name"] == "tinyimagenet"
    datasets = api.app.state.service.datasets
    for spelling, name in (("CIFAR-100", "cifar100"), ("DIGITS", "digits"), ("Fashion-MNIST", "fashion_mnist")):
        assert datasets.find_dataset(spelling) == datasets.find_dataset(name)
    assert api.http.delete("/v1/datasets/Tiny ImageNet").json()["name"] == "tinyimagenet"
    assert len(datasets.find_dataset("Tiny ImageNet").labels) == 200


@pytest.mark.parametrize("file", ["train_images.npy", "test_classes.npy", "info.json"])
def test_adding_a_damaged_dataset_again_repairs_it(api, file):
    path = api.artifacts.directory / "datasets" / upload_dataset(api, "custom", make_npz_bytes())["hash"] / file
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-9])
    assert "cil dataset add" in api.http.get("/v1/datasets/custom/samples.png").text
    assert "digits" in [item["name"] for item in api.get("/datasets")["items"]]
    upload_dataset(api, "custom", make_npz_bytes())
    assert path.read_bytes() == original_bytes


def test_a_dataset_is_deleted_once_no_unfinished_work_needs_it(service):
    content_hash = upload_dataset(service, "custom", make_npz_bytes())["hash"]
    upload_dataset(service, "twin", make_npz_bytes())
    experiment = service.submit(make_tiny_spec(dataset="custom", noise={"kind": "gaussian", "redraw": False}))
    assert service.http.delete("/v1/datasets/twin").json()["freed_bytes"] == 0
    rejected = service.http.delete("/v1/datasets/custom")
    assert (rejected.status_code, experiment in rejected.text) == (409, True)
    service.drain_queue()
    runs = service.runs(experiment)
    directory = service.artifacts.directory / "datasets"
    size = sum(path.stat().st_size for path in directory.rglob("*") if path.parent.name == content_hash)
    dry_run = service.http.delete("/v1/datasets/custom?dry_run=true").json()
    assert (dry_run["freed_bytes"], dry_run["experiments"]) == (size, [experiment])
    assert service.http.delete("/v1/datasets/custom").json() == dry_run
    assert not list(directory.rglob(content_hash))
    assert service.runs(experiment) == runs
    assert service.http.delete("/v1/datasets/custom").status_code == 404


def test_unnamed_content_is_deleted_by_hash(api):
    old, new = (upload_dataset(api, "custom", make_npz_bytes(seed))["hash"] for seed in (0, 1))
    assert [api.http.delete(f"/v1/datasets/{content_hash}").status_code for content_hash in (old, new)] == [200, 409]
    assert not (api.artifacts.directory / "datasets" / old).exists()
