"""The training benchmarks take too long for a test, so their specs are resolved but not run."""

from functools import partial
from types import SimpleNamespace

from cilcore.benchmarks.processes import BenchmarkRunner
from cilcore.benchmarks.training import GPU_METHODS, WORKLOADS, TrainingBenchmarks
from cilcore.learn.baselines import plain_loop
from cilcore.learn.training import trainer
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec


def test_network_and_method_benchmarks_build_valid_specs(resolve_study, monkeypatch, tmp_path):
    studies = []
    measurement = SimpleNamespace(throughput=1, seconds=1)

    def resolve_without_running(runner, spec):
        studies.append(resolve_study(**spec).study)
        return measurement

    monkeypatch.setattr(BenchmarkRunner, "measure_product", resolve_without_running)
    monkeypatch.setattr(BenchmarkRunner, "measure_baseline", lambda *_: measurement)
    monkeypatch.setattr(BenchmarkRunner, "measure_plain_loop", lambda *_: measurement)
    monkeypatch.setattr("cilcore.benchmarks.training.write_random_images", lambda *_: None)
    runner = BenchmarkRunner(tmp_path, "cuda", has_bf16=True, get_used_device_bytes=int)
    benchmarks = TrainingBenchmarks(runner, slot_count=1, scale=1, rounds=1, loader_workers=0)
    benchmarks.measure_networks()
    benchmarks.measure_methods()
    assert len(studies) == 2 * len(WORKLOADS) + sum(map(len, GPU_METHODS.values()))


def test_plain_loop_trains_as_many_images_as_the_engine(monkeypatch, tmp_path):
    data = {"colour": write_synthetic_dataset(tmp_path / "colour.npz", range(7), size=16)}
    phase = {"epochs": 2, "lr": 0.01}
    training = {"batch_size": 16, "last_batch": "drop", "augment": "crop_flip", "base": phase, "incremental": phase}
    spec = make_tiny_spec(dataset="colour", method="foster", training=training)
    (expected,) = run_spec(spec, data=data)
    monkeypatch.setattr(trainer, "train_phase", partial(plain_loop.train_phase, 0))
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    (actual,) = run_spec(spec, data=data)
    assert [task["train_images"] for task in actual["tasks"]] == [task["train_images"] for task in expected["tasks"]]
