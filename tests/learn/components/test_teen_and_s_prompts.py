"""TEEN's calibration on a worked example, and S-Prompts on a small transformer with random weights."""

import math
import runpy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cilcore.learn.components.methods.s_prompts import fit_centers
from cilcore.learn.model import Model
from cilcore.learn.parts import MASKED, Architecture, Task
from cilcore.spec.files import parse_document
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import export_model, format_run_id
from tests.docs.pages import ROOT, SPECS
from tests.support.engine import bind_component, make_outputs, make_review, run_spec, write_synthetic_dataset

NETWORK = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}


def test_teen_shifts_novel_prototypes_towards_base_prototypes_only():
    fit = bind_component("corrector", "teen", shift_weight=0.5, similarity_scale=5 * math.log(4 / 3))
    notes = {}
    for old, new, labels, features in [
        (range(0), range(2), [0, 0, 1], [[2, 1], [2, -1], [0, 3]]),
        (range(2), range(2, 3), [2], [[8, 6]]),
        (range(3), range(3, 4), [3], [[6, 8]]),
    ]:
        images = make_outputs(labels, features, logits=[[0] * 4] * len(labels))
        predict = fit(make_review(old, new, images, classes=4, notes=notes))
    # The softmax weights are 4/7 and 3/7, so each shift equals its prototype. Another novel class would change that.
    expected = torch.tensor([[1, 0], [0, 1], [0.8, 0.6], [0.6, 0.8]])
    torch.testing.assert_close(predict(torch.eye(2), None).T, expected)

    fit = bind_component("corrector", "teen", shift_weight=0.5, similarity_scale=1000)
    predict = fit(make_review(old, new, images, classes=4, notes=notes))
    torch.testing.assert_close(predict(torch.eye(2), None).T[3], torch.tensor([1, 3]) / math.sqrt(10))


def test_teen_options_share_one_training(plan_study):
    plan = plan_study(method="teen", grid={"corrector.shift_weight": [0.1, 0.5]})
    assert (len(plan.runs), len(plan.stages)) == (2, 2)


def test_fixed_cosine_head_does_not_train_its_scale():
    method = Architecture(None, (1, 1, 2), 3, ComponentConfig(kind="fixed_cosine")).build_method(seed=0)
    assert method.head(method.head.weight).diagonal().tolist() == pytest.approx([16] * 3)
    assert [name for name, parameter in method.named_parameters() if parameter.requires_grad] == ["head.weight"]


def test_s_prompts_predicts_with_the_expert_of_the_nearest_center():
    architecture = Architecture(ComponentConfig(**NETWORK), (32, 32, 3), 4, method=ComponentConfig(kind="s_prompts"))
    method = architecture.build_method(seed=0).eval()
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    outputs = []
    with torch.no_grad():
        for index in range(2):
            method.grow(Task(index, range(2 * index), range(2 * index, 2 * index + 2)))
            method.experts[-1].centers[:] = torch.nn.functional.normalize(method.body(images))[index]
            method.experts[-1].is_absent[2 * index : 2 * index + 2] = False
            outputs.append(method(images))
    assert outputs[1].features[:, -2:].tolist() == [[1, 0], [0, 1]]
    assert (outputs[1].logits == MASKED).tolist() == [[False, False, True, True], [True, True, False, False]]
    assert torch.equal(outputs[1].logits[0], outputs[0].logits[0])
    trainable_names = {name for name, parameter in method.named_parameters() if parameter.requires_grad}
    assert trainable_names == {"experts.1.prompt", "head.weight", "head.bias"}


@pytest.mark.parametrize(("values", "expected"), [([0, 2, 10, 12], {1, 11}), ([3], {3}), ([3, 3, 3], {3})])
def test_fit_centers_returns_the_requested_count(values, expected):
    centers = fit_centers(torch.tensor(values).float()[:, None], 2, torch.Generator().manual_seed(0))
    assert centers.shape == (2, 1)
    assert set(centers.flatten().tolist()) == expected


@pytest.mark.slow
def test_styles_example_trains_resumes_exactly_and_exports(tmp_path, monkeypatch):
    source = write_synthetic_dataset(tmp_path / "cifar100.npz", range(0, 100, 10), size=8)
    monkeypatch.setattr(sys, "argv", ["make_dataset.py", str(source), str(file := tmp_path / "styles.npz")])
    runpy.run_path(str(ROOT / "examples/styles/make_dataset.py"), run_name="__main__")
    spec = parse_document(SPECS["examples/styles/study.yaml"], "study")
    spec |= {"network": spec["network"] | NETWORK, "arms": spec["arms"][:2], "class_orders": 1, "keep": "all"}
    spec["compute"] = {"device": "cpu", "precision": "fp32", "threads": 1}
    out = tmp_path / "out"

    def compute_accuracies():
        results = run_spec(spec, data={"styles": file}, out=out, domain_column="domain")
        assert [result["error"] for result in results] == [None, None]
        return [task["accuracy"] for task in results[0]["tasks"]]

    accuracies = compute_accuracies()
    (tmp_path / "model").write_bytes(export_model(out, format_run_id(0)))
    arrays = np.load(file)
    assert len(accuracies) == 4
    assert np.mean(Model(tmp_path / "model").predict(arrays["x_test"]) == arrays["y_test"]) == accuracies[-1]

    def load_last_prompt():
        checkpoints = map(load_file, out.rglob("3-*.safetensors"))
        (prompt,) = (tensors[name] for tensors in checkpoints if (name := "network.experts.3.prompt") in tensors)
        return prompt

    prompt = load_last_prompt()
    for path in out.rglob("3[-.]*"):
        path.unlink()
    assert compute_accuracies() == accuracies
    assert torch.equal(load_last_prompt(), prompt)
