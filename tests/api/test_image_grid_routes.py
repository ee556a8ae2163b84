"""The routes that serve exemplars, samples and generated images, and the grids that they render."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load

from cilcore.export import image_grids
from cilcore.spec.recipe import Noise
from tests.support import bundles
from tests.support.deployments import make_npz_bytes, upload_dataset
from tests.support.specs import make_tiny_spec


def split_tiles(png, rows, columns, scale):
    """Split a grid into `rows` x `columns` images, and undo its upscaling by `scale`."""
    pixels = np.atleast_3d(np.asarray(Image.open(io.BytesIO(png))))[image_grids.GAP :, image_grids.GAP :]
    cells = [np.split(row, columns, axis=1) for row in np.split(pixels, rows)]
    return np.array(cells)[:, :, : -image_grids.GAP : scale, : -image_grids.GAP : scale]


def fetch_exemplar_tiles(api, run, **params):
    response = api.http.get(f"/v1/runs/{run}/exemplars.png", params=params)
    assert response.headers["content-type"] == "image/png", response.text
    return split_tiles(response.content, int(response.headers["sheet-rows"]), int(response.headers["sheet-columns"]), 8)


def test_exemplar_grid_matches_the_training_pixels(api):
    import torch

    from cilcore.learn.data.dataset import DeviceDataset

    scenario = {"base_classes": 4, "increment": 3, "clean_base": True}
    experiment = api.run_experiment(
        make_tiny_spec(scenario=scenario, noise={"kind": "salt_pepper", "amount": 0.5, "share": 0.5})
    )
    spec = api.experiment(experiment)["spec"]
    run = api.runs(experiment)[0]["id"]
    exemplar_indices = [task["chosen"] for task in api.get(f"/runs/{run}")["details"]]
    datasets = api.app.state.service.datasets
    dataset = DeviceDataset(datasets.get_local_directory(spec["dataset_hash"]), datasets.artifacts, torch.device("cpu"))
    clean = dataset.load_pixels("train").numpy()
    noisy = dataset.load_pixels("train", Noise(**spec["noise"])).numpy()

    assert np.array_equal(fetch_exemplar_tiles(api, run), clean[exemplar_indices[2]])
    assert np.array_equal(fetch_exemplar_tiles(api, run, task=1, view="trained"), noisy[exemplar_indices[1]])
    assert 0 < (noisy[exemplar_indices[1]] != clean[exemplar_indices[1]]).any(axis=(2, 3, 4)).mean() < 1
    assert np.array_equal(
        fetch_exemplar_tiles(api, run, task=0, view="trained", offset=1), clean[exemplar_indices[0][1:]]
    )


def test_exemplar_grid_of_a_domain_has_the_images_that_it_added_to_the_memory(api):
    labels, domains = np.arange(120) % 2, np.arange(120) // 40
    images = np.random.default_rng(0).integers(0, 256, (120, 8, 8), np.uint8)
    images[:, 4, 4] = 10 * domains + labels
    np.savez(body := io.BytesIO(), x=images, y=labels, domain=domains)
    assert api.http.put("/v1/datasets/styles?domain_column=domain", content=body.getvalue()).is_success
    spec = make_tiny_spec(dataset="styles", scenario="domain", memory={"per_class": 6}, class_orders="unshuffled")
    run = api.runs(api.run_experiment(spec))[0]["id"]

    assert fetch_exemplar_tiles(api, run, task=0)[:, :, 4, 4, 0].tolist() == [[0] * 6, [1] * 6]
    assert fetch_exemplar_tiles(api, run, task=1, offset=1)[:, :, 4, 4, 0].tolist() == [[11] * 3]
    assert fetch_exemplar_tiles(api, run)[:, :, 4, 4, 0].tolist() == [[20] * 2, [21] * 2]
    assert api.http.get(f"/v1/runs/{run}/exemplars.png").headers["sheet-mislabelled"] == "0"


def test_unavailable_exemplar_grid_reports_the_reason(api):
    experiment = api.run_experiment(make_tiny_spec(arms=[{"name": "replay"}, {"name": "none", "selector": "none"}]))
    replay_run, run_without_exemplars = (run["id"] for run in api.runs(experiment))

    def get_error_detail(run, status=404, **params):
        return str(api.request_json("GET", f"/runs/{run}/exemplars.png", expect=(status,), **params)["detail"])

    assert "no exemplars" in get_error_detail(run_without_exemplars)
    assert "task 9" in get_error_detail(replay_run, task=9)
    assert "3 classes" in get_error_detail(replay_run, 422, offset=3)
    assert "'clean' or 'trained'" in get_error_detail(replay_run, 422, view="other")

    bundle = bundles.export_bundle(api, experiment)
    bundle["stages"][bundle["runs"][0]["trajectory"]][-1]["details"]["chosen"][0][0] = 10**6
    imported = api.runs(bundles.import_bundle(api, bundle)["id"])[0]["id"]
    assert "exemplar indices" in get_error_detail(imported)
    shutil.rmtree(api.app.state.service.datasets.directory)
    assert "digits" in get_error_detail(imported, task=0)


def test_mislabelled_exemplars_are_framed(service):
    experiment = service.run_experiment(make_tiny_spec(label_noise=0.4))
    run = service.get(f"/runs/{service.runs(experiment)[0]['id']}")
    directory = service.app.state.service.datasets.get_local_directory(
        service.experiment(experiment)["spec"]["dataset_hash"]
    )
    is_mislabeled = (
        np.load(directory / "train_classes.npy")[run["details"][-1]["chosen"]] != np.c_[run["tasks"][-1]["classes"]]
    )

    assert 0 < is_mislabeled.mean() < 1
    assert np.array_equal(
        (fetch_exemplar_tiles(service, run["id"])[:, :, 0, 0] == image_grids.FRAME_RED).all(axis=-1), is_mislabeled
    )
    response = service.http.get(f"/v1/runs/{run['id']}/exemplars.png", params={"offset": 1})
    assert int(response.headers["sheet-mislabelled"]) == is_mislabeled.sum()


def test_grid_uses_the_condition_dataset_and_reports_a_missing_one(api):
    upload_dataset(api, "pictures", make_npz_bytes())
    experiment = api.run_experiment(make_tiny_spec(conditions=[{"dataset": "digits"}, {"dataset": "pictures"}]))
    gray_run, color_run = (run["id"] for run in api.runs(experiment))
    assert (fetch_exemplar_tiles(api, gray_run).shape[-1], fetch_exemplar_tiles(api, color_run).shape[-1]) == (1, 3)

    api.request_json("DELETE", "/datasets/pictures")
    detail = api.request_json("GET", f"/runs/{color_run}/exemplars.png", expect=(404,))["detail"]
    assert "`cil dataset add pictures PATH --size 8`" in detail


def test_image_grids_and_model_are_served_from_s3(s3, api):
    upload_dataset(api, "pictures", make_npz_bytes(classes=44))
    generator = {"kind": "acgan", "width": 4, "iterations": 1, "batch_size": 4}
    spec = make_tiny_spec(dataset="pictures", scenario={"increment": 22}, replay="mix", generator=generator)
    run = api.runs(api.run_experiment(spec))[0]["id"]
    expected = fetch_exemplar_tiles(api, run)
    shutil.rmtree(api.app.state.service.datasets.directory)  # The local cache, which the worker filled.

    assert np.array_equal(fetch_exemplar_tiles(api, run), expected)
    shutil.rmtree(api.app.state.service.datasets.directory)
    assert api.http.get("/v1/datasets/pictures/samples.png").headers["sheet-rows"] == "20"
    pages = [api.http.get(f"/v1/runs/{run}/generated.png", params={"task": 0, "offset": offset}) for offset in (0, 20)]
    assert [page.headers["sheet-rows"] for page in pages] == ["20", "2"]
    assert s3.list_object_sizes("datasets") and load(api.http.get(f"/v1/runs/{run}/model").content)


def test_a_class_with_fewer_exemplars_keeps_its_row(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 16, 3), np.uint8)
    np.save(tmp_path / "train_images.npy", images)
    grid = image_grids.render_exemplar_grid(tmp_path, [[3], [2, 0]], None)
    blank = np.full_like(images[0], image_grids.GAP_GRAY)
    assert np.array_equal(split_tiles(grid.png, 2, 2, 2), [[images[3], blank], [images[2], images[0]]])


@pytest.mark.parametrize(("side", "columns", "tile"), [(32, 20, 64), (224, 20, 112), (1024, 1, 128)])
def test_image_grid_size_is_limited(tmp_path, side, columns, tile):
    np.save(tmp_path / "train_images.npy", np.zeros((1, side, side, 3), np.uint8))
    grid = image_grids.render_exemplar_grid(tmp_path, [[0] * 500] * 100, None)
    assert (grid.rows, grid.columns) == (20, columns)
    assert Image.open(io.BytesIO(grid.png)).size == (columns * (tile + 2) + 2, 20 * (tile + 2) + 2)
