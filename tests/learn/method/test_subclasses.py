"""Subclasses of `Method` with their own modules and state."""

import numpy as np
import pytest
from safetensors.torch import load_file

from cilcore.learn.model import Model
from cilcore.learn.plugins import manifest
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import export_model, gather_bundle
from tests.support.engine import (
    load_task_records,
    run_on_small_dataset,
    run_spec,
    write_synthetic_dataset,
)
from tests.support.specs import extract_results, make_tiny_spec

ADAPTER_METHOD = """
    @method(
        "adapters",
        overrides={"selector": "none", "training": {"optimizer": "adamw", "base": {"epochs": 5, "lr": 1e-3}}},
        search={"method.rank": [4, 16]},
    )
    class Adapters(Method):
        def __init__(self, architecture, *, rank: int = 16):
            super().__init__(architecture)
            self.freeze(self.body)
            self.rank = rank
            self.adapters = nn.ModuleList()
            self.means = nn.Buffer(torch.zeros(architecture.classes, 64))

        def grow(self, task):
            self.freeze(self.adapters)
            self.adapters.append(nn.Sequential(nn.Linear(64, self.rank), nn.Linear(self.rank, 64, bias=False)))

        def embed(self, images):
            features = self.body(images)
            return features + sum(adapter(features) for adapter in self.adapters)

        def end_task(self, task):
            outputs = task.outputs(task.new_images)
            self.means += outputs.class_means(outputs.features)

        def classify(self, features):
            return self.head(features) + features @ nn.functional.normalize(self.means).T
"""
TWO_PHASE_METHOD = """
    @method("two_phase", needs_teacher=True)
    class TwoPhase(Method):
        def __init__(self, architecture):
            super().__init__(architecture)
            self.dropout = nn.Dropout()
            self.prompts = nn.Parameter(torch.randn(1, 1, 1, 1, 64))

        def embed(self, images):
            return self.dropout(self.body(images)) + self.prompts.view(-1)

        def phases(self, task):
            yield task.phase(transform=lambda images, labels, rng: (images.flip(2), labels))
            outputs = task.outputs(task.new_images)
            stored = getattr(self, "features", outputs.features[:0]), getattr(self, "labels", outputs.labels[:0])
            self.features = nn.Buffer(torch.cat([stored[0], outputs.features[::5]]))
            self.labels = nn.Buffer(torch.cat([stored[1], outputs.labels[::5]]))
            yield task.phase(
                ImageSet.of(self.features, self.labels),
                parameters=self.head.parameters(),
                loss=lambda batch: nn.functional.cross_entropy(self.head(batch.images) + batch.mask, batch.labels),
                sampler=lambda labels, rng: torch.randint(len(labels), [40], generator=rng),
                optimizer="adam", epochs=2, batch_size=4, lr=1e-3,
            )
"""


def delete_last_task(directory):
    for file in directory.rglob("2[-.]*"):
        file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ewc", "der", "adapters", "two_phase"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"scenario": {"increment": [4, 2, 1], "base": "pretrain"}},
        {"training": {"base": {"epochs": 1}, "incremental": {"epochs": 1, "restart": True}}},
    ],
    ids=["plain", "pretrained", "restarts"],
)
def test_a_method_resumes_repeats_and_exports_under_any_corrector(write_plugin, tmp_path, method, changes):
    data = write_synthetic_dataset(tmp_path / "own.npz", range(10), size=8)
    options = {"data": {"own": data}, "plugins": write_plugin(ADAPTER_METHOD + TWO_PHASE_METHOD)}
    spec = make_tiny_spec(
        dataset="own",
        method={"kind": method} | ({"samples": 5} if method == "ewc" else {}),
        grid={"corrector": ["none", "prototypes"]},
        **changes,
    )
    expected_runs = run_spec(spec, out=tmp_path / "out", **options)
    assert [result["error"] for result in expected_runs] == [None, None]
    losses = [record.details.loss for record in load_task_records(tmp_path / "out")]
    delete_last_task(tmp_path / "out")
    assert extract_results(run_spec(spec, out=tmp_path / "out", **options)) == extract_results(expected_runs)
    assert [record.details.loss for record in load_task_records(tmp_path / "out")] == losses
    assert extract_results(run_spec(spec | {"class_orders": [2, 1]}, lanes=2, **options)[2:]) == extract_results(
        expected_runs
    )

    (tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0"))
    model = Model(tmp_path / "model", options["plugins"])
    arrays = np.load(data)
    scored = np.isin(arrays["y_test"], [label for task in expected_runs[0]["tasks"] for label in task["classes"]])
    assert np.mean(model.predict(arrays["x_test"][scored]) == arrays["y_test"][scored]) == model.card.accuracy


def test_method_options_are_grid_axes_and_spec_fields_override_defaults(write_plugin, tmp_path):
    spec = make_tiny_spec(method="adapters", grid={"method.rank": [2, 8]})
    narrow, wide = run_on_small_dataset(spec, plugins=write_plugin(ADAPTER_METHOD), out=tmp_path / "out")
    assert wide["parameters"] - narrow["parameters"] == 3 * 6 * (2 * 64 + 1)
    assert narrow["memory_bytes"] == 50 * 64 + 10 * 64 * 4  # Exemplars and means.
    training = gather_bundle([tmp_path / "out"]).spec.arms[0].training
    assert (training.optimizer.kind, training.base.lr, training.base.epochs) == ("adamw", 1e-3, 2)
    stored = load_file(next((tmp_path / "out").rglob("2-*.safetensors")))
    assert not [name for name in stored if name.startswith("network.body")]
    assert "method.rank" in manifest.build_catalog().get_method_defaults(ComponentConfig(kind="adapters")).search


@pytest.mark.parametrize("method", [None, "ewc", "der"])
def test_a_loss_gets_the_scale_of_a_cosine_head_under_any_method(method, write_plugin, tmp_path):
    plugins = write_plugin("""
        @loss("max_cosine", skips_first_task=True)
        def compute_max_cosine(step):
            return (step.logits / step.scale).max().detach() + 0 * step.features.sum()
    """)
    options = {"kind": method, "auxiliary_weight": 0} if method == "der" else method
    spec = make_tiny_spec(
        method=options, head="cosine", loss="max_cosine", rebalance="none", scenario={"increment": 2, "tasks": 2}
    )
    (run,) = run_on_small_dataset(spec, plugins=plugins, out=tmp_path / "out")
    assert run["error"] is None
    assert 0.5 < load_task_records(tmp_path / "out")[1].details.loss[0] < 1.001


def test_hooks_run_once_for_a_first_task_that_uses_replay(write_plugin, tmp_path):
    plugins = write_plugin("""
        @method("counting")
        class Counting(Method):
            def __init__(self, architecture):
                super().__init__(architecture)
                self.call_count = nn.Buffer(torch.zeros(()))

            def begin_task(self, task):
                self.call_count += 1
                task.log_scalar("call_count", self.call_count.item())
    """)
    run_on_small_dataset(make_tiny_spec(method="counting", replay="memory_only"), plugins=plugins, out=tmp_path / "out")
    assert [record.details.task_scalars["call_count"] for record in load_task_records(tmp_path / "out")] == [1, 2, 3]
