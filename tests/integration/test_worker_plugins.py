"""Plug-ins in a running service: the example of docs/own-methods.md, missing plug-ins and reloading."""

from pathlib import Path

import numpy as np
from PIL import Image

from cilcore.learn.model import Model
from tests.support.engine import write_synthetic_dataset
from tests.support.servers import wait_until
from tests.support.specs import extract_results, make_tiny_spec

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_method"


def test_example_selector_runs_from_dataset_upload_to_model_export(embedded, tmp_path):
    arrays = np.load(
        write_synthetic_dataset(tmp_path / "own.npz", [f"kind {index}" for index in range(10)], shape=(12, 12, 3))
    )
    for index, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / label / f"{index}.png")

    embedded.start_api_and_worker("--plugin", EXAMPLE / "typical.py")
    wait_until(lambda: embedded.get("/workers")["total"])
    embedded.run_cil("dataset", "add", "photos", tmp_path / "photos")
    (listed,) = (method for method in embedded.get("/methods")["items"] if method["name"] == "typical")
    assert listed["options"]["properties"]["neighbours"]["default"] == 10
    response = embedded.post(
        "/experiments", {"dataset": "photos", "selector": {"kind": "typical", "neighbours": 0}}, expect=[422]
    )
    assert response["detail"][0]["loc"] == ["selector", "neighbours"]

    output = embedded.run_cil("submit", EXAMPLE / "study.yaml", "--watch").stdout
    assert "Paired t-tests, Bonferroni-corrected, over 5 class orders" in output
    assert "typical - herding" in output

    result = embedded.runs(embedded.get("/experiments")["items"][0]["id"], arm="typical")[0]
    embedded.run_cil("model", result["id"], "--output", tmp_path / "model.safetensors")
    predicted = Model(tmp_path / "model.safetensors").predict(sorted((tmp_path / "photos").rglob("*.png")))
    assert np.mean(predicted == arrays["y_train"]) > 0.3


def test_worker_without_a_plugin_does_not_claim_its_runs(embedded):
    embedded.start_server("api")
    plugin_worker = embedded.start("worker", "--plugin", EXAMPLE / "typical.py")
    wait_until(lambda: embedded.get("/workers")["total"])
    plugin_worker.terminate()
    plugin_worker.wait()
    experiment = embedded.submit(make_tiny_spec(grid={"selector": ["typical", "random"]}))
    embedded.start("worker")
    wait_until(lambda: embedded.experiment(experiment)["runs"]["succeeded"])
    assert embedded.runs(experiment)[0]["status"] == "queued"
    assert "selector:typical@" in embedded.experiment(experiment)["waiting_for"]


PLUGIN = """
import time
from pathlib import Path

import torch
from sibling import START

from cilcore.learn.parts import selector


@selector("custom")
def select_range(images, count, generator):
    while START == 1 and Path(__file__).with_name("block").exists():
        time.sleep(0.05)
    return torch.arange(START, START + count)
"""


def test_edited_plugin_is_reloaded_and_earlier_studies_finish(embedded, tmp_path):
    (directory := tmp_path / "code").mkdir()
    (directory / "custom.py").write_text(PLUGIN)

    def submit_with_source(source):
        (directory / "sibling.py").write_text(source)
        return embedded.submit(make_tiny_spec(selector="custom", seeds=2))

    def wait_for_results(experiment):
        assert embedded.wait(experiment)["status"] == "succeeded"
        return extract_results(embedded.runs(experiment))

    (directory / "sibling.py").write_text("START = 0")
    embedded.environment["CIL_PLUGINS"] = str(directory / "custom.py")
    embedded.start_server("up", "--lanes=1", "--device=cpu")
    original = wait_for_results(submit_with_source("START = 0"))

    (directory / "block").touch()
    blocked = submit_with_source("START = 1")
    assert embedded.experiment(blocked)["status"] != "succeeded"
    assert wait_for_results(submit_with_source("START = 2")) != original
    (directory / "block").unlink()
    assert wait_for_results(blocked) != original

    (directory / "sibling.py").write_text("START = = 0")
    embedded.post("/experiments", make_tiny_spec(selector="custom"), expect=[422])
    assert "SyntaxError" in embedded.run_cil("workers").stdout
    assert wait_for_results(submit_with_source("START = 0")) == original
    wait_until(lambda: embedded.get("/workers")["total"] == 1)
