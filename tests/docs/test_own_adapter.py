"""The walk-through runs as written, outside the checkout, on a tiny transformer with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from cilcore.learn.plugins import registry
from cilcore.spec.files import parse_document
from tests.docs.pages import ROOT, extract_commands


@pytest.mark.slow
def test_the_walk_through_ends_with_a_verdict_against_ease(cil, tmp_path, monkeypatch):
    registry.load_builtins()
    monkeypatch.setattr(registry, "REGISTERED", dict(registry.REGISTERED))
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/own_method/adapters", tmp_path / "mine"))
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:120], digits.target, strict=False)):
        (directory := Path("photos", "train" if index < 40 else "test", str(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * image)).save(directory / f"{index}.png")
    spec = parse_document(Path("study.yaml").read_text(), "study.yaml")
    spec["network"] |= {"name": "test_vit", "pretrained": False, "size": 32}
    for arm in spec["arms"]:
        arm["training"] = {"base": {"epochs": 1}, "incremental": {"epochs": 1}}
    Path("study.yaml").write_text(json.dumps(spec))

    check_output, verdict = (cil(*line.split()[1:]) for line in extract_commands("docs/own-adapter.md"))
    assert check_output.count("ok ") == 6
    assert "Verdict on average incremental accuracy" in verdict
    assert "No verdict" not in verdict
