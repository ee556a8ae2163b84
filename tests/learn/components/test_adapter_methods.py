"""Aper, EASE and SLCA, on worked examples and on a small transformer with random weights."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cilcore.errors import InvalidInput
from cilcore.learn.data.task_sequence import Task
from cilcore.learn.method.base import Architecture
from cilcore.learn.method.state import MethodState
from cilcore.learn.method.vit import Vit
from cilcore.learn.parts import sample_class_gaussians, scale_means_by_age
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import load_task_records, make_outputs, run_spec, to_float_tensor, write_synthetic_dataset
from tests.support.specs import make_tiny_spec

pytestmark = pytest.mark.usefixtures("single_thread", "no_entry_points", "shallow_vit")

VIT = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}
WIDTH = 64


def build_method(kind, *stops, network=VIT, shape=(8, 8, 3), **options):
    architecture = Architecture(
        network and ComponentConfig(**network), shape, stops[-1], method=ComponentConfig(kind=kind, **options)
    )
    state = MethodState(architecture, torch.device("cpu"))
    tasks = [Task(n, range(start), range(start, stops[n])) for n, start in enumerate((0, *stops[:-1]))]
    state.grow(tasks)
    return state.method.eval()


def make_task_context(new, labels, features):
    new_outputs = make_outputs(labels, features)
    return SimpleNamespace(new=new, get_new_outputs=lambda augmented: new_outputs)


def pad_subspaces(*subspaces):
    return [value for subspace in subspaces for value in (*subspace, *[0] * (WIDTH - len(subspace)))]


def test_ease_estimates_old_prototype_from_similar_classes():
    ease = build_method("ease", 1, 3)
    ease.head.weight[0] = to_float_tensor(pad_subspaces([2, 0], []))
    ease.end_task(
        make_task_context(range(1, 3), [1, 2], [pad_subspaces([5, 0], [0, 1]), pad_subspaces([0, 3], [1, 0])])
    )
    softmax_weight = math.e / (math.e + 1)  # The softmax of the cosines 1 and 0.
    assert ease.head.weight[0].tolist() == pytest.approx(pad_subspaces([2, 0], [1 - softmax_weight, softmax_weight]))


def test_ease_divides_alpha_among_other_tasks_subspaces():
    ease = build_method("ease", 1, 2, 3, alpha=0.5)
    ease.head.weight[:] = to_float_tensor(pad_subspaces([7], [7], [7]))
    logits = ease.classify(to_float_tensor([pad_subspaces([3, 4], [9, 0], [0, 2])]))  # The cosines are 0.6, 1 and 0.
    assert logits[0].tolist() == pytest.approx([0.6 + 0.25, 1 + 0.15, 0.25 * 1.6])


def test_slca_samples_class_gaussians_with_scaled_old_means():
    slca = build_method("slca", 1, 2, network=None, shape=(1, 1, 2))
    features = [[10.0, 0], [12, 3], [8, -1], [10, 2]]
    slca.record_class_statistics(make_task_context(range(1), [0] * 4, features))
    slca.record_class_statistics(make_task_context(range(1, 2), [1], [[5.0, 5]]))  # Zero covariance.
    means = scale_means_by_age(slca.means, slca.task_classes)
    old, new = sample_class_gaussians(means, slca.roots, 25600, torch.Generator().manual_seed(0)).view(2, -1, 2).numpy()
    assert old.mean(0) == pytest.approx(0.95 * np.mean(features, 0), abs=0.05)
    assert np.cov(old.T) == pytest.approx(np.cov(np.transpose(features)), abs=0.1)
    assert new == pytest.approx(np.full_like(new, 5), abs=0.1)


def test_slca_alignment_divides_logits_by_mean_task_norm():
    slca = build_method("slca", 2, 3, network=None, shape=(1, 1, 3), temperature=0.5)
    slca.head = torch.nn.Identity()
    loss = slca.compute_alignment_loss(SimpleNamespace(images=to_float_tensor([[3, 4, -1]]), labels=torch.tensor([0])))
    assert loss.item() == pytest.approx(math.log(1 + math.exp(2 / 3) + math.exp(-8 / 3)))  # The norms are 5 and 1.


def run_study(tmp_path, *arms, class_count=6, **fields):
    phase = {"epochs": 2}
    short_training = {"training": {"batch_size": 8, "base": phase, "incremental": phase}}
    spec = {"dataset": "own", "network": VIT, "scenario": {"increment": 2}, "keep": "all"}
    spec |= {
        "compute": {"device": "cpu", "precision": "fp32", "threads": 1},
        "arms": [short_training | arm for arm in arms],
    }
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", list(range(class_count)), 8)}
    runs = run_spec(spec | fields, data=data, out=tmp_path / "out")
    assert [result["error"] for result in runs] == [None] * len(arms)
    return runs


@pytest.mark.parametrize(("kind", "trained"), [("aper", [True, False, False]), ("ease", [True] * 3)])
def test_only_newest_adapters_train_and_checkpoints_omit_backbone(kind, trained, tmp_path):
    (result,) = run_study(tmp_path, {"method": kind})
    assert result["memory_bytes"] == 0  # Prototypes are the head, which counts among the parameters.
    assert [bool(record.details.loss) for record in load_task_records(tmp_path / "out")] == trained
    first, last = (load_file(max((tmp_path / "out").rglob(f"{task}-*.safetensors"))) for task in (0, 2))
    assert first["network.adapters.0.0.up.weight"].any()
    assert all(tensor.equal(last[name]) for name, tensor in first.items() if name.startswith("network.adapters"))
    assert not [name for name in last if "blocks" in name or "patch_embed" in name]


def test_each_adapter_processes_each_test_image_once(tmp_path, monkeypatch):
    image_counts = []
    forward = Vit.forward

    def count_images(self, images, adapters=()):
        image_counts.append(0 if self.training else len(images))
        return forward(self, images, adapters)

    monkeypatch.setattr(Vit, "forward", count_images)
    run_study(tmp_path, {"method": "ease"})
    probes = 8 + (1 + 2 + 3)
    prototypes = 16 * (1 + 2 + 3)
    scored = 3 * 24
    flop_counting = 1 + 2 + 3
    assert sum(image_counts) == probes + prototypes + scored + flop_counting


def test_run_fails_if_branch_changes_after_its_task(write_plugin):
    plugins = write_plugin("""
        @method("drifts")
        class Drifts(Method):
            def branches(self):
                return [self.body]
    """)
    (result,) = run_spec(make_tiny_spec(method="drifts"), plugins=plugins)
    assert "branch 0" in result["error"]
    assert "task 1" in result["error"]


@pytest.mark.parametrize("kind", ["aper", "ease", "slca"])
def test_incremental_restart_is_rejected(kind):
    with pytest.raises(InvalidInput) as error:
        run_spec(make_tiny_spec(method=kind, network=VIT, training={"incremental": {"restart": True}}))
    assert error.value.field.endswith("training.incremental.restart")


@pytest.mark.slow
def test_methods_learn_uneven_tasks_after_pretraining_in_bf16(tmp_path):
    arms = [{"method": "aper"}, {"method": {"kind": "aper", "merge": False}}, {"method": "ease"}, {"method": "slca"}]
    scenario = {"base": "pretrain", "base_classes": 2, "increment": [3, 2]}
    compute = {"device": "cpu", "precision": "bf16", "threads": 1}
    arms[-1]["method"] = {"kind": "slca", "alignment_epochs": 30}
    runs = run_study(tmp_path, *arms, class_count=7, network=VIT | {"frozen": True}, scenario=scenario, compute=compute)
    assert min(result["tasks"][-1]["accuracy"] for result in runs) > 0.5  # Chance is 0.2.


@pytest.mark.parametrize(
    ("arm", "field"),
    [
        ({"method": "ease", "network": "convnet"}, "network"),
        ({"method": "aper", "network": {"name": "resnet18"}}, "network"),
        ({"method": "slca", "network": {"frozen": True}}, "network.frozen"),
    ],
)
def test_unsupported_network_is_rejected_at_submission(arm, field, tmp_path):
    with pytest.raises(InvalidInput, match=arm["method"]) as error:
        run_study(tmp_path, arm)
    assert error.value.field.endswith(field)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["aper", "ease", "slca"])
def test_method_passes_plugin_check(kind, write_plugin, run_short_plugin_check):
    trait = "needs_images" if kind == "slca" else "needs_vit"
    (file,) = write_plugin(f"""
        from cilcore.learn.components.methods.{kind} import {kind.title()}

        @method("again", {trait}=True)
        class Again({kind.title()}): ...
    """)
    assert [finding.problem for finding in run_short_plugin_check(file)] == [None] * 6
