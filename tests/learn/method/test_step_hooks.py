"""The optimizer hooks, clipping, warm-up, logged values, and the task's class metadata."""

import pytest
import torch

import cilcore
from cilcore.errors import CilError
from cilcore.learn.method.scalars import MAX_SCALAR_COUNT, ScalarMeans
from cilcore.learn.model import Model
from tests.support.engine import load_task_records, run_on_small_dataset, write_synthetic_dataset
from tests.support.specs import make_tiny_spec

CONSTANT_LR = {"epochs": 3, "lr": 0.5, "schedule": "constant", "weight_decay": 0}


def run_plugin(write_plugin, output_directory, code, **changes):
    run_on_small_dataset(make_tiny_spec(method="probe", **changes), out=output_directory, plugins=write_plugin(code))
    return [record.details for record in load_task_records(output_directory)]


def test_hooks_surround_the_clipped_update_and_trial_steps_leave_no_trace(write_plugin, tmp_path):
    code = """
        @method("probe")
        class Probe(Method):
            def __init__(self, architecture):
                super().__init__(architecture)
                self.step_count = nn.Parameter(torch.zeros(()), requires_grad=False)
                self.register_buffer("previous_bias", self.head.bias.clone())

            def before_optimizer_step(self, batch):
                self.zero_grad(set_to_none=False)
                self.head.bias.grad[0] = 100
                self.previous_bias.copy_(self.head.bias)

            def after_optimizer_step(self, batch):
                self.step_count += 1
                batch.log_scalar("update", (self.previous_bias - self.head.bias).sum())

            def end_task(self, task):
                task.log_scalar("steps", self.step_count)
    """
    training = {"batch_size": 34, "momentum": 0, "max_grad_norm": 0.2, "base": CONSTANT_LR}
    training["incremental"] = CONSTANT_LR | {"warmup_epochs": 1}
    base, second, _ = run_plugin(write_plugin, tmp_path / "out", code, training=training)
    assert base.task_scalars == {"steps": 3 * 2}
    assert base.epoch_scalars["update"] == pytest.approx([0.1] * 3, rel=1e-4)
    assert second.lr == [0.25, 0.5, 0.5]
    assert second.epoch_scalars["update"] == pytest.approx([0.05, 0.1, 0.1], rel=1e-4)


def test_epoch_scalars_are_aligned_with_the_losses_of_all_phases(write_plugin, tmp_path):
    code = """
        @method("probe")
        class Probe(Method):
            def phases(self, task):
                task.log_scalar("undefined", float("nan"))
                yield task.phase(epochs=1)
                yield task.phase(epochs=2, loss=self.compute_logged_loss)

            def compute_logged_loss(self, batch):
                batch.log_scalar("total", loss := self.loss(batch))
                return loss
    """
    for details in run_plugin(write_plugin, tmp_path / "out", code):
        assert details.epoch_scalars == {"total": [None, *map(pytest.approx, details.loss[1:])]}
        assert details.task_scalars == {"undefined": None}


@pytest.mark.parametrize(("name", "value"), [("", 1), ("a" * 65, 1), ("a\n", 1), (3, 1), ("a", torch.ones(2))])
def test_invalid_scalars_are_refused(name, value):
    with pytest.raises(CilError, match="log_scalar"):
        ScalarMeans(torch.device("cpu")).add_value(name, value)


def test_scalar_count_is_limited():
    means = ScalarMeans(torch.device("cpu"))
    for index in range(MAX_SCALAR_COUNT):
        means.add_value(str(index), index)
    with pytest.raises(CilError, match="log_scalar"):
        means.add_value("last", 0)


def test_task_count_requires_its_trait(write_plugin):
    plugins = write_plugin("""
        @method("probe")
        class Probe(Method):
            def grow(self, task):
                self.task_count = task.task_count
    """)
    with pytest.raises(CilError, match="needs_task_count"):
        (run,) = run_on_small_dataset(make_tiny_spec(method="probe"), plugins=plugins)
        raise CilError(run["error"])


@pytest.mark.slow
def test_task_metadata_is_the_same_in_training_resuming_export_and_continued_learning(write_plugin, tmp_path):
    plugins = write_plugin("""
        @method("probe", needs_task_count=True)
        class Probe(Method):
            history = ()

            def grow(self, task):
                self.history += ((task.class_names, task.task_of_class.tolist(), task.task_count),)

            def begin_task(self, task):
                assert self.history[-1] == (task.class_names, task.task_of_class.tolist(), task.task_count)

            def loss(self, batch):
                assert torch.equal(batch.sample_ids // 20, batch.labels)
                return super().loss(batch)
    """)
    data = write_synthetic_dataset(tmp_path / "data.npz", list("abcd"))
    spec = make_tiny_spec(dataset="data", method="probe", scenario={"increment": 2}, class_orders=[list("abcd")])
    for _ in range(2):
        for file in (tmp_path / "out").rglob("1[-.]*"):
            file.unlink()
        results = cilcore.run(spec, data=data, out=tmp_path / "out", plugins=plugins, progress=False)
    model = Model(results.save_model(tmp_path / "model.safetensors", resumable=True), plugins)
    expected = ((list("ab"), [0, 0], 2), (list("abcd"), [0, 0, 1, 1], 2))
    assert model._classifier.method.history == expected
    model = model.learn(write_synthetic_dataset(tmp_path / "new.npz", list("ef")))
    assert model._classifier.method.history == (*expected, (list("abcdef"), [0, 0, 1, 1, 2, 2], 3))
    model.learn(write_synthetic_dataset(tmp_path / "last.npz", list("gh")))
