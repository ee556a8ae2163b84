"""CUDA graphs, concurrent slots, resuming and the Triton kernels on a GPU."""

import json
import subprocess
import sys
import threading

import pytest
import torch

from cilcore.learn.components.networks.resnet32 import ResNet32
from cilcore.learn.data import dataset
from cilcore.learn.data.images import ImageSource
from cilcore.learn.data.resized_crop import ResizedCropper
from cilcore.learn.plugins import manifest
from cilcore.learn.runtime import graphs
from cilcore.learn.runtime.gpus import choose_device
from cilcore.learn.training.step import TrainingStep
from tests.support.dataset_sources import write_photos
from tests.support.engine import NOISY_SPEC, SELECTOR_CORRECTOR_GRID, load_stage_losses, load_task_records, run_spec
from tests.support.kernel_errors import compute_kernel_errors
from tests.support.reuse_plugin import CAPTURE_COUNTS, REUSE_PLUGIN

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GENERATOR = {"kind": "wgan_gp", "width": 8, "iterations": 5, "batch_size": 8}


def make_training(lr):
    return NOISY_SPEC["training"] | {key: {"epochs": 2, "lr": lr} for key in ("base", "incremental")}


def train_on_gpu(directory, lanes=1, compiled=False, precision="fp32", **changes):
    compute = {"device": "cuda", "precision": precision, "compile": compiled}
    runs = run_spec(NOISY_SPEC | {"compute": compute} | changes, out=directory, lanes=lanes)
    assert [run["error"] for run in runs] == [None] * len(runs)
    return [loss for stage in load_stage_losses(directory).values() for task in stage for loss in task]


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "lwf"},
        {"loss": "lwf", "compiled": True},
        {"loss": "lwf", "network": "resnet32", "precision": "bf16"},
        {"selector": "none", "replay": "gens", "generator": GENERATOR},
    ],
    ids=["plain", "compiled", "kernels", "generators"],
)
def test_cuda_graph_matches_eager_steps(tmp_path, monkeypatch, changes):
    low_lr = {"training": make_training(0.01)}
    graphed = train_on_gpu(tmp_path / "graph", **low_lr | changes)
    monkeypatch.setattr(graphs, "capture_graph", lambda step, rng: step)
    assert graphed == pytest.approx(
        train_on_gpu(tmp_path / "eager", **low_lr | changes | {"compiled": False}), rel=0.03
    )


def test_four_slots_match_one_slot(tmp_path):
    study = {"grid": SELECTOR_CORRECTOR_GRID, "seeds": 3}
    assert train_on_gpu(tmp_path / "4", lanes=4, **study) == pytest.approx(
        train_on_gpu(tmp_path / "1", **study), rel=0.03
    )


def test_dropout_uses_run_seed_and_preserves_global_rng(tmp_path, monkeypatch):
    """At this learning rate the weights do not change, so only the dropout masks affect the losses."""
    study = {"seeds": 4, "network": "lenet", "training": make_training(1e-9)}
    initial_state = torch.cuda.get_rng_state()
    expected = train_on_gpu(tmp_path / "1", **study)
    assert train_on_gpu(tmp_path / "4", lanes=4, **study) == pytest.approx(expected, rel=5e-5)
    begin_phase = TrainingStep.begin_phase
    monkeypatch.setattr(TrainingStep, "begin_phase", lambda self, seed: begin_phase(self, seed + 1))
    assert train_on_gpu(tmp_path / "other masks", **study) != pytest.approx(expected, rel=5e-4)
    assert torch.equal(initial_state, torch.cuda.get_rng_state())


def test_slots_can_load_linalg_concurrently(tmp_path):
    """The library is loaded once per process, so this test needs a new process."""
    (tmp_path / "spec.json").write_text(
        json.dumps(NOISY_SPEC | {"corrector": "lda", "seeds": 8, "compute": {"device": "cuda"}})
    )
    process = subprocess.run([sys.executable, "-m", "cilcore", "run", tmp_path / "spec.json"], capture_output=True)
    assert process.returncode == 0, process.stderr


def test_resumed_run_has_equal_losses(tmp_path):
    expected = train_on_gpu(tmp_path)
    for file in tmp_path.rglob("2[-.]*"):
        file.unlink()
    assert train_on_gpu(tmp_path) == pytest.approx(expected, rel=0.03)


def test_every_method_and_corrector_runs(tmp_path):
    catalog = manifest.build_catalog()
    correctors = [
        entry.kind for entry in catalog.entries.values() if entry.role == "corrector" and entry.version.isdigit()
    ]
    selectors = [
        entry.kind for entry in catalog.entries.values() if entry.role == "selector" and entry.version.isdigit()
    ]
    arms = [{"name": f"c {kind}", "corrector": kind} for kind in correctors]
    arms += [{"name": f"s {kind}", "selector": kind} for kind in selectors]
    for name in catalog.list_kinds("method"):
        arms.append({"name": name, "method": name, "training": {"base": {"epochs": 1}, "incremental": {"epochs": 1}}})
        if name in ("esgr_mix", "esgr_gens", "dgr"):
            arms[-1]["generator"] = GENERATOR
        if ("method", name) in catalog.entries and catalog.entries["method", name].needs_text_encoder:
            del arms[-1]  # It needs class names and the CLIP network.
        elif ("method", name) in catalog.entries and catalog.entries["method", name].needs_vit:
            arms[-1]["network"] = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}
    assert train_on_gpu(tmp_path, lanes=4, precision="bf16", arms=arms)


@pytest.mark.parametrize(("count", "shape", "has_maps"), [(128, (32, 32, 3), False), (37, (27, 21, 1), True)])
def test_the_kernels_are_as_exact_as_cudnn(count, shape, has_maps):
    def run_cudnn(network, images):
        with torch.autocast("cuda", torch.bfloat16):
            return network.blocks(network.stem(images).relu()).mean((2, 3))

    actual, expected = (
        compute_kernel_errors(count, shape, "cuda", torch.bfloat16, forward, has_maps=has_maps)
        for forward in (ResNet32.run_triton_kernels, run_cudnn)
    )
    assert all(actual[name] < 1.5 * expected[name] for name in actual), (actual, expected)


def test_synchronizing_method_runs_eagerly_with_equal_losses(write_plugin, tmp_path):
    files = write_plugin("""
        @method("optional_sync")
        class OptionalSync(Method):
            def __init__(self, architecture, *, synchronizes: bool):
                super().__init__(architecture)
                self.synchronizes = synchronizes

            def loss(self, batch):
                loss = super().loss(batch)
                return loss * (loss.item() > 0) if self.synchronizes else loss
    """)

    def train_losses(synchronizes):
        spec = NOISY_SPEC | {
            "method": {"kind": "optional_sync", "synchronizes": synchronizes},
            "training": make_training(0.01),
        }
        run_spec(
            spec | {"compute": {"device": "cuda", "precision": "fp32"}}, out=tmp_path / str(synchronizes), plugins=files
        )
        return [loss for record in load_task_records(tmp_path / str(synchronizes)) for loss in record.details.loss]

    assert train_losses(synchronizes=True) == pytest.approx(train_losses(synchronizes=False), rel=0.03)


def test_loss_that_uses_host_rng_is_not_captured(write_plugin, tmp_path):
    plugin_files = write_plugin("""
        import numpy

        @loss("random_value")
        def compute_loss(step):
            return 0 * step.features.sum() + numpy.random.rand()
    """)
    run_spec(NOISY_SPEC | {"loss": "random_value", "compute": {"device": "cuda"}}, out=tmp_path, plugins=plugin_files)
    epoch_losses = [loss for record in load_task_records(tmp_path) for loss in record.details.loss]
    assert len({round(loss, 5) for loss in epoch_losses}) == len(epoch_losses) == 6


def test_a_graph_is_not_freed_while_another_thread_captures():
    total = torch.zeros((), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        old_graphs = [graphs.capture_graph(lambda: total.add_(1), torch.Generator("cuda"))]
        freeing_thread = threading.Thread(target=old_graphs.clear)

        def run_step():
            total.add_(1)
            if torch.cuda.is_current_stream_capturing():
                freeing_thread.start()
                freeing_thread.join(timeout=0.5)
                assert freeing_thread.is_alive()

        replay = graphs.capture_graph(run_step, torch.Generator("cuda"))
        freeing_thread.join()
        total.zero_()
        replay()
        assert total.item() == 1


def test_fp32_convolutions_are_not_rounded_to_tf32():
    device = choose_device("cuda")
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(64, 64, 16, 16, generator=generator).to(memory_format=torch.channels_last)
    weight = torch.randn(64, 64, 3, 3, generator=generator)
    expected = torch.conv2d(images.double(), weight.double())
    actual = torch.conv2d(images.to(device), weight.to(device)).cpu()
    assert (actual - expected).norm() / expected.norm() < 1e-5  # TF32 gives 3e-4.


@pytest.mark.parametrize("changes", [{"network": "resnet32"}, {"network": "lenet", "loss": "lwf"}, {"method": "der"}])
def test_built_in_steps_are_captured(tmp_path, monkeypatch, changes):
    warm_up = TrainingStep.warm_up
    is_captured = []

    def record_warm_up(step, *arguments):
        warm_up(step, *arguments)
        is_captured.append(step._replay is not None)

    monkeypatch.setattr(TrainingStep, "warm_up", record_warm_up)
    train_on_gpu(tmp_path, precision="bf16", **changes)
    assert set(is_captured) == {True}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("state", CAPTURE_COUNTS)
def test_reused_graphs_match_eager_steps(write_plugin, tmp_path, monkeypatch, state, compiled):
    """The method has a teacher, an optimizer hook and a logged value, and its steps are clipped."""
    plugins = write_plugin(REUSE_PLUGIN)
    training = make_training(0.01) | {"max_grad_norm": 1.0}
    spec = NOISY_SPEC | {"method": {"kind": "weighted", "state": state}, "network": "flatten", "training": training}

    def train_values(name, compiled):
        compute = {"device": "cuda", "precision": "fp32", "compile": compiled}
        run_spec(spec | {"seeds": 2, "compute": compute}, out=tmp_path / name, plugins=plugins)
        tasks = [record.details for record in load_task_records(tmp_path / name)]
        return [value for details in tasks for value in details.loss + details.epoch_scalars["distance"]]

    capture_graph = graphs.capture_graph
    captures = []
    monkeypatch.setattr(graphs, "capture_graph", lambda *arguments: captures.append(1) or capture_graph(*arguments))
    graphed = train_values("graph", compiled)
    assert len(captures) == CAPTURE_COUNTS[state]
    monkeypatch.setattr(graphs, "supports_graphs", lambda device: False)
    assert graphed == pytest.approx(train_values("eager", compiled=False), rel=0.01)


@pytest.mark.parametrize("method", ["l2p", "inflora"])
def test_compiled_blocks_with_weight_copies_match_eager_steps(tmp_path, monkeypatch, method):
    network = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}
    changes = {"method": method, "network": network, "precision": "bf16", "training": make_training(1e-3)}
    graphed = train_on_gpu(tmp_path / "graph", compiled=True, **changes)
    assert {record.details.machine["compiled"] for record in load_task_records(tmp_path / "graph")} == {True}
    monkeypatch.setattr(graphs, "supports_graphs", lambda device: False)
    assert graphed == pytest.approx(train_on_gpu(tmp_path / "eager", **changes), rel=0.03)


@pytest.mark.parametrize("is_margin_resident", [False, True])
def test_prefetched_chunks_equal_resident_reads(is_margin_resident):
    """A slow consumer would expose a copy that overwrites a chunk which queued kernels still read."""
    pixels = torch.randint(256, (500, 32, 32, 3), dtype=torch.uint8)
    margins = torch.randint(256, (500, 12 + 32 * 16 * 3), dtype=torch.uint8)
    margins[:, :12] = torch.tensor([5, 6, 1], dtype=torch.int32).view(torch.uint8)
    indices = torch.randperm(500, device="cuda")

    def read_all(pixels, margins):
        scale = torch.ones(32, 3, device="cuda")
        source = ImageSource(pixels, scale, 0 * scale, cropper=ResizedCropper((24, 24)), margins=margins)
        chunks = []
        for images, _ in source.read_chunks(indices, 48, torch.Generator("cuda").manual_seed(0)):
            chunks.append(images)
            torch.cuda._sleep(10**7)
        return torch.cat(chunks)

    actual = read_all(pixels, margins.cuda() if is_margin_resident else margins)
    assert torch.equal(actual, read_all(pixels.cuda(), margins.cuda()))


def test_photos_on_the_host_train_as_resident_photos_do(tmp_path, monkeypatch):
    data = {"photos": write_photos(tmp_path / "photos", range(4))}
    training = make_training(0.01) | {"batch_size": 8, "augment": "resized_crop_flip"}
    compute = {"device": "cuda", "precision": "fp32", "compile": False}
    spec = NOISY_SPEC | {"dataset": "photos", "scenario": {"increment": 2}, "training": training, "compute": compute}

    def train_losses(name):
        (run,) = run_spec(spec, data=data, out=tmp_path / name)
        assert run["error"] is None
        return [loss for record in load_task_records(tmp_path / name) for loss in record.details.loss]

    expected = train_losses("resident")
    monkeypatch.setattr(dataset, "MAX_RESIDENT_FRACTION", 0)
    assert train_losses("host") == pytest.approx(expected, rel=0.01)
