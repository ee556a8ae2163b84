"""Invalid input gets a 4xx response or a one-line error, and nothing is stored. Input at the limits is accepted."""

import json
import socket

import pytest

from cilcore.spec import limits
from tests.support.deployments import snapshot_storage
from tests.support.specs import make_tiny_spec

YAML_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12)
)
INVALID_SPECS = {
    "a billion seeds": (make_tiny_spec(seeds=1_000_000_000), "seeds"),
    "too many runs": (make_tiny_spec(seeds=limits.MAX_SEEDS, class_orders=limits.MAX_CLASS_ORDERS), "runs"),
    "too many epochs": (make_tiny_spec(training={"base": {"epochs": limits.MAX_EPOCHS + 1}}), "epochs"),
    "too many arms": (
        make_tiny_spec(arms=[{"name": f"arm {n}"} for n in range(limits.MAX_ARMS_PER_CONDITION + 1)]),
        "arms",
    ),
    "a long name": (make_tiny_spec(name="n" * (limits.MAX_NAME_LENGTH + 1)), "name"),
    "NaN": (make_tiny_spec(training={"base": {"lr": float("nan")}}), "lr"),
    "infinity": (make_tiny_spec(training={"base": {"lr": float("inf")}}), "lr"),
    "a NUL in a name": (make_tiny_spec(name="a\0b"), "NUL"),
    "half a surrogate pair": (make_tiny_spec(name="a\ud800"), "surrogate"),
    "duplicate arms": (make_tiny_spec(arms=[{"name": "same"}, {"name": "same", "selector": "none"}]), "same"),
    "duplicate seeds": (make_tiny_spec(seeds=[1, 1]), "seeds"),
    "a path as a dataset": (make_tiny_spec(dataset="../token"), "dataset"),
    "a path as a hash": (make_tiny_spec(dataset_hash="../../token"), "dataset_hash"),
    "a path as a preset": (make_tiny_spec(preset="../methods"), "preset"),
    "code as a network": (make_tiny_spec(network="torchvision.models:resnet18"), "network"),
    "code as a selector": (make_tiny_spec(selector={"kind": "random.choice"}), "selector"),
    "a plug-in": (make_tiny_spec(plugin="custom.py"), "plugin"),
}
INVALID_BODIES = {name: (json.dumps(spec), expected_text) for name, (spec, expected_text) in INVALID_SPECS.items()} | {
    "deep nesting": ('{"grid": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested"),
    "a repeated field": ('{"dataset": "digits", "seeds": 1, "seeds": 2}', "seeds"),
    "a huge integer": ('{"dataset": "digits", "seeds": ' + "9" * 5000 + "}", "digits"),
    "a list": ("[]", "mapping"),
    "nothing": ("", "not JSON"),
    "not text": (b"\xff\xff\xff\xff\xff", "not JSON"),
    "YAML": (YAML_BOMB, "not JSON"),
}


def test_invalid_specs_return_422_and_store_nothing(service):
    initial_storage = snapshot_storage(service)
    for route in ("/v1/experiments", "/v1/plan"):
        for name, (body, expected_text) in INVALID_BODIES.items():
            response = service.http.post(route, content=body)
            assert response.status_code == 422, name
            [error] = response.json()["detail"]
            assert expected_text in f"{error['loc']} {error['msg']}", name
    assert snapshot_storage(service) == initial_storage


def test_bad_extensions_change_nothing(service):
    experiment = service.submit(make_tiny_spec(arms=[{"name": "first"}]))
    initial_storage = snapshot_storage(service), service.experiment(experiment)
    for extension in (
        {"seeds": 1_000_000_000},
        {"seeds": limits.MAX_SEEDS, "class_orders": limits.MAX_CLASS_ORDERS},
        {"arms": [{"name": "a\0b"}]},
        {"arms": [{"name": "first", "selector": "none"}]},
        {"dataset": "mnist"},
    ):
        service.request_json("POST", f"/experiments/{experiment}/extend", extension, expect=[422])
    assert (snapshot_storage(service), service.experiment(experiment)) == initial_storage


def test_oversized_body_returns_413_with_or_without_content_length(api):
    body = json.dumps(make_tiny_spec()).ljust(limits.MAX_BODY_BYTES).encode()
    assert api.http.post("/v1/plan", content=body).status_code == 200
    assert api.http.post("/v1/plan", content=body + b" ").status_code == 413
    assert api.http.post("/v1/plan", content=iter([body, b" "])).status_code == 413


def test_invalid_urls_return_4xx(service):
    experiment = service.submit(make_tiny_spec())
    for path, status in {
        "/experiments/a%00b": 422,
        f"/experiments/{experiment}/runs?arm=a%00b": 422,
        "/experiments?limit=1001": 422,
        f"/experiments?offset={2**63}": 422,
        "/experiments/%ED%A0%80": 404,
        f"/runs/{experiment}-{2**63}": 404,
        f"/runs/{experiment}-\N{SUPERSCRIPT TWO}": 404,
    }.items():
        assert service.http.get(f"/v1{path}").status_code == status, path


def test_empty_idempotency_key_causes_no_server_error(api):
    for _ in range(2):
        assert api.http.post("/v1/experiments", json=make_tiny_spec(), headers={"Idempotency-Key": ""}).status_code in (
            201,
            422,
        )


def test_a_spec_cannot_name_a_url_to_fetch(api):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/data.npz"
        for change in ({"dataset": url}, {"preset": url}, {"method": url}, {"network": url}, {"$ref": url}):
            api.request_json("POST", "/experiments", make_tiny_spec(**change), expect=[422])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_cil_submit_rejects_invalid_specs_with_one_line(cil, running_service, tmp_path):
    marker = tmp_path / "marker"
    file = tmp_path / "spec.yaml"
    for text, expected_text in {
        "dataset: digits\nseeds: 1000000000": "seeds",
        "dataset: digits\ntraining: {base: {lr: .nan}}": "lr",
        'dataset: digits\nname: "a\\0b"': "NUL",
        "dataset: digits\narms: [{name: same}, {name: same, selector: random}]": "same",
        "dataset: digits\nseeds: [1, 1]": "seeds",
        f"dataset: {tmp_path}/custom.npz": "dataset",
        f"dataset: !!python/object/apply:os.mkdir ['{marker}']": "line 1",
        YAML_BOMB: "values",
    }.items():
        file.write_text(text)
        result = cil.run("submit", file)
        [line] = result.err.splitlines()
        assert (result.code, result.out) == (1, "")
        assert line.startswith("error: ") and expected_text in line
    assert running_service.get("/experiments")["total"] == 0
    assert not marker.exists()


@pytest.mark.slow
def test_study_with_over_a_thousand_runs_is_stored_planned_and_deleted(api):
    experiment = api.submit(make_tiny_spec(seeds=1100))
    assert (len(api.runs(experiment)), api.post("/plan", make_tiny_spec(seeds=1100))["runs"]) == (1000, 1100)
    api.request_json("DELETE", f"/experiments/{experiment}", expect=[204])
