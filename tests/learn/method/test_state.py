"""Checkpoints and model files reproduce a method's state, and state that they cannot store fails the run."""

import pytest
import safetensors.torch
import torch

from cilcore.learn.model import Model
from cilcore.results.model_file import ModelFile
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import (
    load_task_records,
    run_on_small_dataset,
    run_spec,
    write_synthetic_dataset,
)
from tests.support.specs import extract_results, make_tiny_spec

MERGING_METHOD = """
    import copy

    @method("merging", needs_teacher=True, skips_first_task=SKIPS_FIRST_TASK)
    class Merging(Method):
        def __init__(self, architecture):
            super().__init__(architecture)
            self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
            self.fixed_head = nn.Linear(64, architecture.classes)
            self.freeze(self.layers)
            self.freeze(self.fixed_head)
            if SKIPS_FIRST_TASK:
                self.freeze(self.body)
            self.delta = nn.Parameter(torch.zeros(64, 64))
            self.register_buffer("offset", torch.zeros(64), persistent=False)
            self.history = {"norms": [], "heads": []}

        def grow(self, task):
            self.layers[0].weight += self.delta
            self.layers[1 + int(self.delta.any())].bias += self.delta.sum(0)
            self.fixed_head.bias += self.head.bias
            self.offset = self.delta.sum(1)
            self.noise = (torch.randn(64), self.delta[0].numpy(force=True).copy())
            self.history["norms"].append(self.delta.norm().item())
            self.history["heads"].append(copy.deepcopy(self.head).requires_grad_(False))
            self.delta.zero_()

        def embed(self, images):
            features = self.body(images)
            merged = sum(layer(features) for layer in self.layers) + features @ self.delta.T
            constant = self.offset + 0.1 * self.noise[0] + torch.from_numpy(self.noise[1])
            return features + 0.1 * merged / (1 + sum(self.history["norms"])) + constant

        def classify(self, features):
            earlier = self.history["heads"][-1](features)
            earlier = nn.functional.pad(earlier, (0, self.architecture.classes - earlier.shape[1]))
            return self.head(features) + 0.1 * (self.fixed_head(features) + earlier)

        def end_task(self, task):
            self.layers[0].bias.data = self.layers[0].bias.data.roll(1)  # The sum is unchanged.
            torch.save(self(torch.ones(2, 3, 8, 8))[1].detach(), LOGITS_FILE)
"""


def export_and_load(directory, plugins, resumable=False):
    (file := directory / "model.safetensors").write_bytes(export_model(directory / "out", "local-0", resumable))
    return Model(file, plugins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("skips_first_task", "changes"),
    [
        (False, {}),
        (True, {}),
        (False, {"scenario": {"increment": 2, "base": "pretrain"}}),
        (False, {"training": {"base": {"epochs": 2}, "incremental": {"epochs": 2, "restart": True}}}),
    ],
    ids=["own base", "shared base", "pretrain", "restart"],
)
def test_state_derived_in_grow_survives_resume_and_export(write_plugin, tmp_path, skips_first_task, changes):
    logits_file = tmp_path / "logits.pt"
    plugins = write_plugin(
        MERGING_METHOD, preamble=f"LOGITS_FILE = {str(logits_file)!r}\nSKIPS_FIRST_TASK = {skips_first_task}"
    )
    options = {
        "data": {"own": write_synthetic_dataset(tmp_path / "own.npz", range(6))},
        "plugins": plugins,
        "out": tmp_path / "out",
    }
    spec = make_tiny_spec(dataset="own", method="merging", loss="distillation", scenario={"increment": 2}, keep="all")
    spec |= {"metrics": ["calibration_error"]} | changes
    expected_runs = run_spec(spec, **options)
    assert expected_runs[0]["error"] is None
    expected_logits = torch.load(logits_file)
    expected_losses = [record.details.loss for record in load_task_records(tmp_path / "out")]

    for pattern in ("2[-.]*", "[12].json"):  # The first retrains the last task, and the second only rescores.
        for file in (tmp_path / "out").rglob(pattern):
            file.unlink()
        assert extract_results(run_spec(spec, **options)) == extract_results(expected_runs)
        assert [record.details.loss for record in load_task_records(tmp_path / "out")] == expected_losses

    model = export_and_load(tmp_path, plugins, resumable=True)
    assert torch.equal(model._classifier.method(torch.ones(2, 3, 8, 8))[1], expected_logits)

    learned = model.learn(write_synthetic_dataset(tmp_path / "new.npz", [6, 7]))
    assert torch.equal(learned._classifier.method(torch.ones(2, 3, 8, 8))[1], torch.load(logits_file))


def test_checkpoint_omits_unchanged_frozen_tensors(write_plugin, tmp_path):
    plugins = write_plugin("""
        @method("merging")
        class Merging(Method):
            def __init__(self, architecture):
                super().__init__(architecture)
                self.frozen = nn.Linear(64, 10)
                self.freeze(self.frozen)

            def grow(self, task):
                self.frozen.bias += self.head.bias
                self.first_new = task.new.start
    """)
    run_on_small_dataset(make_tiny_spec(method="merging"), plugins=plugins, out=tmp_path / "out")
    arrays = export_and_load(tmp_path, plugins)._file.arrays
    assert [name for name in arrays if "frozen" in name or "first_new" in name] == ["network.frozen.bias"]


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("self.ranks = [0] * int(self.count)", "attribute ranks"),
        ("self.extra = nn.Parameter(torch.zeros(1 + int(self.count)))", "parameter extra"),
        ("self.mode = 'trained' if self.count else 'new'", "attribute mode"),
    ],
)
def test_structure_derived_from_trained_state_is_rejected(write_plugin, statement, name):
    plugins = write_plugin(f"""
        @method("derived")
        class Derived(Method):
            def __init__(self, architecture):
                super().__init__(architecture)
                self.count = nn.Buffer(torch.tensor(0))

            def grow(self, task):
                {statement}

            def end_task(self, task):
                self.count += 1
    """)
    assert name in run_on_small_dataset(make_tiny_spec(method="derived"), plugins=plugins)[0]["error"]


@pytest.mark.parametrize(
    ("code", "expected_name"),
    [
        ("def end_task(self, task): self.means = torch.ones(3)", "attribute means"),
        ("def end_task(self, task): self.history.append(task.number)", "attribute history"),
        ("def begin_task(self, task): self.extra = nn.Linear(1, 1)", "module extra"),
        ("def grow(self, task): self.history.append(nn.Linear(1, 1))", "history"),
        ("def phases(self, task): yield task.phase(parameters=self.body.parameters())", "head.bias"),
    ],
)
def test_unsaved_state_and_unoptimized_parameters_fail_the_run(write_plugin, code, expected_name):
    files = write_plugin(f"""
        @method("stateful")
        class Stateful(Method):
            def __init__(self, architecture):
                super().__init__(architecture)
                self.history = []
                self.fixed = nn.Linear(1, 1)
                self.freeze(self.fixed)

            {code}
    """)
    assert run_on_small_dataset(make_tiny_spec(method="stateful"), plugins=files)[0]["error"].startswith(
        f"{expected_name} "
    )


@pytest.mark.slow
def test_bfloat16_and_float8_survive_export_and_learning(write_plugin, tmp_path):
    plugins = write_plugin("""
        from functools import partial

        @method("compact")
        class Compact(Method):
            def __init__(self, architecture):
                super().__init__(architecture)
                self.means = nn.Buffer(torch.zeros(architecture.classes, 64, dtype=torch.bfloat16))
                self.scales = nn.Buffer(torch.ones(3).to(torch.float8_e4m3fn))

            def end_task(self, task):
                outputs = task.outputs(task.new_images)
                self.means += outputs.class_means(outputs.features).bfloat16()

        @corrector("shift")
        def shift(review):
            offset = review.note("offset", torch.zeros(len(review.head_bias), dtype=torch.bfloat16))
            return partial(add_offset, offset=offset.add_(1))

        def add_offset(features, logits, *, offset):
            return logits + offset
    """)
    spec = make_tiny_spec(dataset="own", method="compact", corrector="shift", scenario={"increment": 2})
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", range(4))}
    assert run_spec(spec, data=data, plugins=plugins, out=tmp_path / "out")[0]["error"] is None
    model = export_and_load(tmp_path, plugins, resumable=True)
    means = safetensors.torch.load_file(tmp_path / "model.safetensors")["network.means"]
    assert means.dtype == torch.bfloat16 and means.any() and torch.equal(model._classifier.method.means, means)
    assert (
        ModelFile.from_path(tmp_path / "model.safetensors").to_bytes() == (tmp_path / "model.safetensors").read_bytes()
    )

    model.learn(write_synthetic_dataset(tmp_path / "new.npz", [4, 5]), tmp_path / "learned.safetensors")
    tensors = safetensors.torch.load_file(tmp_path / "learned.safetensors")
    assert tensors["predictor.add_offset.offset"].tolist() == [3, 3, 3, 3, 1, 1]
    assert tensors["network.scales"].dtype == torch.float8_e4m3fn
