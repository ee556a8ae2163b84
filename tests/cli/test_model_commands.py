"""`cil model`, `cil predict` and `cil learn`, and the client's `save_model`."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cilcore import Client
from cilcore.results.model_file import read_card
from tests.support.specs import make_tiny_spec


@pytest.mark.slow
def test_model_command_requires_a_condition_if_the_arm_has_several(cil, running_service):
    spec = make_tiny_spec(grid={"memory.per_class": [1, 2]})
    Path("spec.json").write_text(json.dumps(spec))
    cil("run", "spec.json", "--out", "out")
    experiment = running_service.run_experiment(spec)
    [run, _] = running_service.runs(experiment)
    for origin in [experiment, "--arm", run["arm"]], ["--from", "out"]:
        message = cil.run_failing("model", *origin)
        assert message.startswith("condition: ") and "per_class=1, per_class=2" in message
        assert "'per_class=2'" in cil.run_failing("model", *origin, "--condition", "perclass=2")
        assert "holds 20 training images" in cil("model", *origin, "--condition", "per_class=2", "--resumable")
    saved = Client().experiment(experiment).save_model(condition="per_class=1", resumable=True)
    assert read_card(saved).exemplars == 10


@pytest.mark.slow
def test_model_exported_from_the_service_predicts_and_learns(cil, running_service):
    spec = make_tiny_spec(scenario={"base_classes": 4, "increment": 3, "tasks": 2}, grid={"corrector": ["none", "nme"]})
    experiment = running_service.run_experiment(spec)
    assert "'nme'" in cil.run_failing("model", experiment, "--arm", "nmee")
    cil("model", f"{experiment}-1", "-o", "plain.safetensors")
    assert "holds 35 training images" in cil(
        "model", experiment, "--arm", "nme", "--resumable", "-o", "full.safetensors"
    )
    assert read_card(Client().experiment(experiment).save_model("own", arm="nme", resumable=True)).exemplars == 35
    assert cil.run_failing("model", f"{experiment}-1", "--resumable", "-o", "model.onnx").startswith("model.onnx: ")
    assert cil.run_failing("model", "full.safetensors", "-o", "./full.safetensors").startswith("full.safetensors: ")

    for name, column in ("=left", 0), ("right", 7):
        Path("new", name).mkdir(parents=True)
        for index in range(5):
            pixels = np.zeros((8, 8), np.uint8)
            pixels[:, column] = 200 + index
            Image.fromarray(pixels).save(f"new/{name}/{index}.png")
    assert "--resumable" in cil.run_failing("learn", "plain.safetensors", "new", "-o", "next.safetensors")
    _, step = cil.run_json("learn", "full.safetensors", "new", "-o", "next.safetensors")["steps"]
    assert (step["added"], step["images"], step["new"]["after"], step["old"]) == (["=left", "right"], 8, 1, None)

    items = cil.run_json("predict", "next.safetensors", "new", "--top", "2")["items"]
    assert [item["label"] for item in items] == [Path(item["path"]).parent.name for item in items]
    assert all(item["probability"] == item["top"][0]["probability"] > item["top"][1]["probability"] for item in items)

    Path("new/right/broken.jpg").write_text("no image")
    result = cil.run("predict", "next.safetensors", "new", "--csv")
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert result.err.startswith("error: new/right/broken.jpg: ")
    assert [row["label"] for row in csv.DictReader(io.StringIO(result.out))] == ["'=left"] * 5 + ["right"] * 5
    assert cil.run_failing("predict", "next.safetensors", "missing").startswith("missing: ")
