"""Runs of ESGR and deep generative replay."""

import pytest
import torch

from cilcore.learn.generative.gan import Gan
from cilcore.learn.training import gan_trainer, trainer
from cilcore.learn.training.gan_trainer import GanTrainer
from cilcore.scheduling.jobs import JobStopped
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import load_task_records, run_spec, write_synthetic_dataset
from tests.support.specs import extract_results, make_tiny_spec

pytestmark = pytest.mark.usefixtures("no_entry_points")

TINY_GENERATOR = {"width": 4, "iterations": 4, "batch_size": 4, "critic_steps": 2}
SIX_CLASSES = {"scenario": {"increment": 2}, "class_orders": [[*range(6)]]}


@pytest.mark.slow
def test_generated_digits_are_recognizable_and_reduce_forgetting(tmp_path):
    training = {"base": {"epochs": 5}, "incremental": {"epochs": 5}}
    generator = {"iterations": 100, "critic_steps": 2, "batch_size": 16}
    spec = make_tiny_spec(training=training, generator=generator, **SIX_CLASSES)
    gens, baseline = run_spec(spec | {"grid": {"method": ["esgr_gens", "finetune"]}}, out=tmp_path)
    assert gens["metrics"]["final_accuracy"] > baseline["metrics"]["final_accuracy"] + 0.25
    assert [task["exemplars"] for task in gens["tasks"]] == [0, 0, 0]
    assert min(record.details.generated_accuracy for record in load_task_records(tmp_path)[:2]) > 0.8
    generator_bytes = Gan.from_config(
        ComponentConfig(kind="wgan_gp", width=16), (8, 8, 1), 1, seed=0
    ).generator.parameter_bytes
    assert [task["memory_bytes"] for task in gens["tasks"]] == [
        2 * generator_bytes,
        4 * generator_bytes,
        4 * generator_bytes,
    ]


@pytest.mark.parametrize(
    ("arm", "real", "generated"),
    [
        ({"method": "esgr_mix"}, [5, 5, 20, 20], [25, 25, 0, 0]),
        ({"method": "esgr_gens"}, [0, 0, 20, 20], [30, 30, 0, 0]),
        ({"method": "esgr_mix", "replay": {"balanced": True}}, [5] * 4, [25] * 4),
        ({"method": "esgr_gens", "replay": {"balanced": True}}, [0] * 4, [30] * 4),
        ({"method": "esgr_mix", "generator": TINY_GENERATOR | {"kind": "acgan"}}, [5, 5, 20, 20], [25, 25, 0, 0]),
    ],
)
def test_second_task_has_expected_real_and_generated_counts(tmp_path, monkeypatch, arm, real, generated):
    image_sets = []
    train = trainer.train_phase
    monkeypatch.setattr(trainer, "train_phase", lambda *args: image_sets.append(args[2].images) or train(*args))
    spec = make_tiny_spec(
        dataset="own",
        scenario={"increment": 2},
        memory={"total": 10},
        replay={"per_class": 30},
        generator=TINY_GENERATOR,
    )
    (result,) = run_spec(spec | {"arms": [arm]}, data={"own": write_synthetic_dataset(tmp_path / "own.npz", range(4))})
    assert result["error"] is None
    dataset = image_sets[0].source
    source = image_sets[-1].source
    sample_index = image_sets[-1].samples
    originals = {image.numpy().tobytes() for image in dataset.pixels}
    is_real = torch.tensor([image.numpy().tobytes() in originals for image in source.pixels[sample_index.indices]])
    assert [torch.bincount(sample_index.labels[rows], minlength=4).tolist() for rows in (is_real, ~is_real)] == [
        real,
        generated,
    ]


@pytest.fixture
def segments(monkeypatch):
    """The (classes, segment index) of each generator segment that is trained during the test."""
    recorded = []
    original = GanTrainer.train_segment
    monkeypatch.setattr(
        GanTrainer, "train_segment", lambda self, n: recorded.append((self._classes, n)) or original(self, n)
    )
    return recorded


@pytest.mark.slow
def test_generator_is_shared_across_orders_arms_and_experiments(service, segments, tmp_path):
    data = write_synthetic_dataset(tmp_path / "own.npz", range(4), 8)
    service.http.put("/v1/datasets/own", content=data.read_bytes())
    common = make_tiny_spec(dataset="own", scenario={"base_classes": 2, "increment": 1}, generator=TINY_GENERATOR)
    spec = common | {"arms": [{"method": "esgr_gens", "replay": {"balanced": True}}], "keep": "final"}
    assert service.experiment(service.run_experiment(spec))["status"] == "succeeded"
    assert sorted(segments) == [((label,), 0) for label in range(4)]
    first = service.runs(service.get("/experiments")["items"][0]["id"])[0]["id"]
    response = service.http.get(f"/v1/runs/{first}/generated.png", params={"task": 1})
    assert (response.content[1:4], response.headers["Sheet-Rows"]) == (b"PNG", "1")
    service.get(f"/runs/{first}/generated.png", task=9, expect=[404])
    later = common | {"method": "esgr_mix", "class_orders": [2, 3], "seeds": [4], "corrector": "bic_an"}
    plan = service.post("/plan", later)
    assert plan["stages"] - plan["stages_done"] == 4
    assert extract_results(service.runs(service.run_experiment(later)))
    assert len(segments) == 4
    assert extract_results(service.runs(service.submit(later))) == extract_results(run_spec(later, data={"own": data}))


@pytest.mark.slow
def test_generator_resumes_between_segments_and_is_retrained_if_corrupt(service, segments, monkeypatch):
    monkeypatch.setattr(gan_trainer, "SEGMENT_ITERATIONS", 2)
    monkeypatch.setattr(gan_trainer, "INHERITED_IMAGES", 50)
    spec = make_tiny_spec(method="dgr", generator=TINY_GENERATOR, **SIX_CLASSES)
    expected = extract_results(run_spec(spec))
    segments.clear()
    experiment = service.submit(spec)
    (device, job_store) = service.create_worker()
    record = job_store.record_task

    def stop_after_each_segment(job, result):
        record(job, result)
        if job.stage.setup.kind == "generator":
            raise JobStopped

    job_store.record_task = stop_after_each_segment
    device.drain_queue(job_store)
    assert ([segment for _, segment in segments], extract_results(service.runs(experiment))) == ([0, 1, 0, 1], expected)
    assert len(service.artifacts.list_file_sizes("stages")) == 1 + 2 + 3

    for file in service.artifacts.directory.rglob("*.safetensors"):
        file.write_bytes(b"")
    later = spec | {"corrector": "weight_align"}
    assert extract_results(service.runs(service.run_experiment(later))) == extract_results(run_spec(later))


@pytest.mark.slow
def test_partly_trained_generator_is_not_reused_as_complete(tmp_path, monkeypatch):
    monkeypatch.setattr(gan_trainer, "SEGMENT_ITERATIONS", 2)
    spec = make_tiny_spec(method="esgr_gens", generator=TINY_GENERATOR | {"lr": 0.05}, keep="none", **SIX_CLASSES)
    original = GanTrainer.train_segment
    run_spec(spec, out=tmp_path)
    monkeypatch.setattr(
        GanTrainer, "train_segment", lambda self, segment: 1 / 0 if segment else original(self, segment)
    )
    assert run_spec(spec | {"seeds": [1]}, out=tmp_path, replace=True)[0]["status"] == "failed"
    monkeypatch.setattr(GanTrainer, "train_segment", original)
    assert extract_results(run_spec(spec | {"seeds": [1]}, out=tmp_path, replace=True)) == extract_results(
        run_spec(spec | {"seeds": [1]})
    )
