"""Methods that edit their backbone resume, export and continue learning."""

import numpy as np
import pytest
import torch

from cilcore.learn.method.state import MethodState
from cilcore.learn.model import Model
from cilcore.learn.parts import Architecture
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import export_model
from tests.docs.pages import extract_code_blocks
from tests.support.engine import load_task_records, run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec

VIT = {"kind": "timm", "name": "test_vit.r160_in1k", "size": 32, "pretrained": False}
SPLITTING_METHOD = """
    @method("splitting", needs_teacher=True)
    class Splitting(Method):
        def __init__(self, architecture):
            super().__init__(architecture)
            self.body, self.upper = self.backbone.split("5")
            self.freeze(self.body)

        def grow(self, task):
            self.backbone.add_parallel("3", lambda layer: nn.Conv2d(layer.in_channels, layer.out_channels, 1, 2))
            if task.number == 1:
                self.unfreeze(self.backbone.find_modules("1")["1"])
                self.backbone.replace_modules("2", lambda _: nn.PReLU())

        def embed(self, images):
            return self.upper(self.body(images))

        def loss(self, batch):
            student, teacher = (model(batch.images, feature_maps="5") for model in (self, batch.teacher))
            return batch.loss(*student) + (student.feature_maps["5"] - teacher.feature_maps["5"]).square().mean()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("shallow_vit")
@pytest.mark.parametrize("name", ["merged_lora", "splitting"])
def test_edited_backbone_resumes_exports_and_learns(write_plugin, tmp_path, name):
    documented_method = extract_code_blocks("docs/own-methods.md", "python")[0]
    plugins = write_plugin(SPLITTING_METHOD, preamble=documented_method)
    data = write_synthetic_dataset(tmp_path / "own.npz", range(6), size=8)
    options = {"data": {"own": data}, "plugins": plugins, "out": tmp_path / "out"}
    network = {"network": VIT} if name == "merged_lora" else {}
    spec = make_tiny_spec(dataset="own", method=name, scenario={"increment": 2}, keep="all", **network)
    assert run_spec(spec, **options)[0]["error"] is None
    expected_losses = [record.details.loss for record in load_task_records(tmp_path / "out")]
    for file in (tmp_path / "out").rglob("2[-.]*"):
        file.unlink()
    run_spec(spec, **options)
    assert [record.details.loss for record in load_task_records(tmp_path / "out")] == expected_losses

    (tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0", True))
    model = Model(tmp_path / "model", plugins)
    arrays = np.load(data)
    assert np.mean(model.predict(arrays["x_test"]) == arrays["y_test"]) == model.card.accuracy
    if name == "merged_lora":
        assert not [key for key in model._file.arrays if "backbone" in key and ".qkv.parametrizations." not in key]
    learned = model.learn(write_synthetic_dataset(tmp_path / "new.npz", [6, 7], size=8))
    assert len(learned.card.labels) == 8
    if name == "merged_lora":
        onnxruntime = pytest.importorskip("onnxruntime")
        learned.save(tmp_path / "model.onnx")
        (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": arrays["x_test"]})
        np.testing.assert_allclose(actual, learned.probabilities(arrays["x_test"]), atol=1e-3)


def test_vit_tensors_load_under_their_released_names():
    architecture = Architecture(ComponentConfig(**VIT), (8, 8, 3), 4, method=ComponentConfig(kind="l2p"))
    state = MethodState(architecture, torch.device("cpu"))
    bias = torch.rand(state.method.feature_count)
    state.load_weights({"body.blocks.0.norm1.bias": bias, "body.norm.0.bias": bias})
    stored = state.get_checkpoint_tensors()
    assert torch.equal(stored["body.network.backbone.blocks.0.norm1.bias"], bias)
    assert torch.equal(stored["body.network.backbone.norm.bias"], bias)
