"""Backbone weights from a file, on a service and in a local run."""

import numpy as np
import pytest
import safetensors.numpy

from tests.support.specs import make_tiny_spec

NETWORK = {"kind": "timm", "name": "test_resnet", "size": 16}


def make_content(value=0):
    return safetensors.numpy.save({"weight": np.full(2, value, np.float32)})


def upload_weights(api, name, content):
    return api.http.put(f"/v1/weights/{name}", content=content)


@pytest.fixture
def weights_file(tmp_path):
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "own.safetensors")
    return tmp_path / "own.safetensors"


def test_a_service_accepts_no_path(api, tmp_path):
    (file := tmp_path / "own.safetensors").write_bytes(make_content())
    for reference in (str(file), "../own", f"own@{'0' * 32}"):
        response = api.http.post("/v1/plan", json=make_tiny_spec(network=NETWORK | {"weights": reference}))
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["network", "weights"])


@pytest.mark.parametrize(
    "content",
    [b"", b"PK\x03\x04" + bytes(20), b"\x80\x02}q", make_content()[:-1]],
    ids=["empty", "zip", "pickle", "truncated"],
)
def test_other_formats_are_rejected(api, content):
    response = upload_weights(api, "own", content)
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body"])
    assert api.get("/weights")["items"] == []


def test_keys_depend_on_the_content_and_not_on_the_name(api):
    for name, value in (("first", 0), ("copy", 0), ("other", 1)):
        assert upload_weights(api, name, make_content(value)).status_code == 201
    plan = api.post("/plan", make_tiny_spec(network=NETWORK, grid={"network.weights": ["first", "copy", "other"]}))
    assert (plan["runs"], plan["stages"]) == (3, 4)
    assert not any("@" in arm["name"] for arm in plan["spec"]["arms"])
    upload_weights(api, "other", make_content(0))
    assert api.post("/plan", plan["spec"])["stages"] == 4


def test_weights_in_use_are_not_deleted(api):
    upload_weights(api, "own", make_content())
    experiment = api.submit(make_tiny_spec(network=NETWORK | {"weights": "own"}))
    api.request_json("DELETE", "/weights/own", expect=[409])
    api.post(f"/experiments/{experiment}/cancel")
    api.request_json("DELETE", "/weights/own")
    assert api.artifacts.list_file_sizes("weights") == {}
    for action, document in (("retry", None), ("extend", {"seeds": 2})):
        response = api.http.post(f"/v1/experiments/{experiment}/{action}", json=document)
        assert response.status_code == 409 and "cil weights add" in response.text


@pytest.mark.slow
def test_mismatched_tensors_fail_the_run(api):
    upload_weights(api, "own", make_content())
    (run,) = api.runs(api.run_experiment(make_tiny_spec(network=NETWORK | {"weights": "own"})))
    assert "conv1.0.weight" in run["error"] and "unexpected (weight)" in run["error"]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_has_the_files_weights_and_loads_without_the_store(weights_file, tmp_path, monkeypatch, frozen):
    import cilcore
    from cilcore.learn.method import timm_weights
    from cilcore.learn.model import Model

    network = NETWORK | {"weights": str(weights_file), "frozen": frozen}
    training = {"base": {"epochs": 0}, "incremental": {"epochs": 0}}
    spec = make_tiny_spec(network=network, corrector="prototypes", training=training, scenario={"increment": 5})
    results = cilcore.run(spec, out=tmp_path / "out", lanes=1)
    path = results.save_model(tmp_path / "model.safetensors", resumable=True)
    assert str(weights_file) not in (tmp_path / "out" / "study.json").read_text()
    (stored,) = (array for name, array in safetensors.numpy.load_file(path).items() if name.endswith("conv1.0.weight"))
    np.testing.assert_array_equal(stored, safetensors.numpy.load_file(weights_file)["conv1.0.weight"])
    monkeypatch.setenv("CIL_HOME", str(tmp_path / "other"))
    timm_weights._download_weights.cache_clear()
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8), np.uint8)
    labels = np.arange(10, 12).repeat(4)
    np.savez(tmp_path / "new.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    assert Model(path).learn(tmp_path / "new.npz").scores(images).shape == (8, 12)


@pytest.mark.slow
def test_the_commands_add_list_and_delete(cil, tmp_path):
    (tmp_path / "own.safetensors").write_bytes(make_content())
    assert "own" in cil("weights", "add", "Own", "own.safetensors")
    assert "own" in cil("weights", "list")
    cil("weights", "delete", "own")
    assert "own" not in cil("weights", "list")
