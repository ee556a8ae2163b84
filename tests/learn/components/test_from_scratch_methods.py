"""PODNet, FOSTER, MEMO and FeTrIL, on worked examples and in small runs."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.svm import LinearSVC

from cilcore.errors import InvalidInput
from cilcore.learn.components.methods.fetril import fit_svm
from cilcore.learn.components.methods.foster import Foster, compute_class_weights
from cilcore.learn.data.task_sequence import Task
from cilcore.learn.method.base import Architecture
from cilcore.learn.method.state import MethodState
from cilcore.learn.parts import MASKED, ModelOutput
from cilcore.learn.plugins.timm_limitations import find_limitations
from cilcore.spec.recipe import ComponentConfig
from cilcore.spec.timm_limitations import LIMITATIONS, has_limitation
from tests.support.engine import bind_component, make_outputs, make_step, run_on_small_dataset, to_float_tensor
from tests.support.specs import make_tiny_spec


def build_method(kind, *stops, shape=(8, 8, 1), network="convnet", class_count=None, **options):
    network = network and ComponentConfig(kind=network)
    architecture = Architecture(network, shape, class_count or stops[-1], method=ComponentConfig(kind=kind, **options))
    state = MethodState(architecture, torch.device("cpu"))
    state.grow([Task(n, range(start), range(start, stops[n])) for n, start in enumerate((0, *stops[:-1]))])
    return state.method.eval()


def run_method(kind, directory, **changes):
    """Return the result of a small run, and the checkpoints of its last two tasks."""
    phase = {"epochs": 6, "lr": 0.03}
    training = {"batch_size": 16, "augment": "none", "base": phase, "incremental": phase}
    spec = make_tiny_spec(method=kind, training=training, memory={"per_class": 10}, **changes)
    (result,) = run_on_small_dataset(spec, out=directory)
    assert result["metrics"]["final_accuracy"] > 0.6  # Forgetting the old classes would give 0.3.
    return result, *(load_file(next(directory.rglob(f"{task}-*.safetensors"))) for task in (1, 2))


def test_nca_subtracts_the_margin_from_the_label_only():
    step = make_step([[1.6, 2, 0, MASKED]], [0], [False] * 4, [1, 1, 1, 0])
    assert bind_component("loss", "nca")(step).item() == pytest.approx(math.log(2 * math.e**2 + 1) - 1)


def test_podnet_weights_proxies_by_the_softmax_of_their_cosines():
    head = build_method("podnet", 1, class_count=2, proxy_count=2).head.requires_grad_(False)
    head.task_proxies[0][0] = 3 * torch.eye(2, 64)
    head.scale.fill_(2)
    assert head(5 * torch.eye(1, 64))[0].tolist() == pytest.approx([2 * math.e / (math.e + 1), 0])


def test_podnet_loss_sums_the_scaled_spatial_and_flat_distances(monkeypatch):
    podnet = build_method("podnet", 3, 4)

    def make_output(features, feature_map):
        output = ModelOutput(to_float_tensor([features]), torch.zeros(1, 4))
        output.feature_maps = dict.fromkeys(podnet.stage_names, to_float_tensor([[feature_map]]))
        return lambda images, feature_maps: output

    # The maps have equal row sums and disjoint column sums, so their pooled unit vectors are at distance 1.
    monkeypatch.setattr(podnet, "forward", make_output([1, 0], [[2, 0], [0, 0]]))
    batch = SimpleNamespace(images=None, teacher=make_output([3, 4], [[0, -3], [0, 0]]), loss=lambda *outputs: 7)
    assert podnet.loss(batch).item() == pytest.approx(7 + math.sqrt(4 / 1) * (5 * 1 + (1 - 0.6)))


@pytest.mark.slow
def test_podnet_never_changes_old_proxies(tmp_path):
    _, second, last = run_method("podnet", tmp_path, rebalance={"epochs": 4})
    for name in "network.head.task_proxies.0", "network.head.task_proxies.1":
        assert torch.equal(second[name], last[name])


def test_foster_weights_classes_by_inverse_effective_number():
    # The effective numbers of 1 and 2 images are 1 and 1.5.
    assert compute_class_weights(to_float_tensor([1, 2, 0]), 0.5).tolist() == pytest.approx([1.2, 0.8, 1])


def test_foster_compression_target_is_the_reweighted_boosted_softmax():
    foster = build_method("foster", 1, 3, shape=(1, 1, 1), network=None, compression_beta=0.5).requires_grad_(False)
    foster.head.weight.zero_()
    foster.head.bias[:] = 2 * to_float_tensor([1, 3, 5]).log()
    foster.booster = lambda images, old_features: (None, 2 * to_float_tensor([[1, 3, 9]]).log())
    batch = SimpleNamespace(
        images=torch.zeros(1, 1, 1, 1),
        teacher=foster,
        class_counts=to_float_tensor([1, 2, 0]),
        mask=to_float_tensor([0, 0, MASKED]),
    )
    # The probabilities 1/4 and 3/4, weighted by 1.2 and 0.8, are renormalized to 1/3 and 2/3.
    assert foster.compute_compression_loss(batch).item() == pytest.approx(
        -math.log(1 / 4) / 3 - math.log(3 / 4) * 2 / 3
    )


@pytest.mark.slow
def test_foster_lowers_beta_and_stores_one_backbone(tmp_path, monkeypatch):
    betas = set()
    original = Foster.compute_boosting_loss
    monkeypatch.setattr(
        Foster, "compute_boosting_loss", lambda self, batch: betas.add(self.beta) or original(self, batch)
    )
    result, _, _ = run_method("foster", tmp_path)
    assert sorted(betas) == pytest.approx([0.94, 0.98])
    assert result["parameters"] == sum(parameter.numel() for parameter in build_method("foster", 10).parameters())


def test_memo_copies_only_the_last_stage_of_resnet32():
    memo = build_method("memo", 2, 4, 6, shape=(8, 8, 3), network="resnet32")
    sizes = [sum(parameter.numel() for parameter in part.parameters()) for part in (memo.body, *memo.last_stages)]
    assert sizes == [112_016, 351_488, 351_488, 351_488]
    images = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    whole = build_method("memo", 2, class_count=6, shape=(8, 8, 3), network="resnet32")
    torch.testing.assert_close(memo(images).features, whole(images).features.repeat(1, 3))


@pytest.mark.slow
def test_memo_trains_the_shared_stages_and_freezes_old_copies(tmp_path):
    _, second, last = run_method("memo", tmp_path)
    unchanged = {name: torch.equal(second[name], last[name]) for name in second}
    assert {value for name, value in unchanged.items() if ".last_stages." in name} == {True}
    assert {value for name, value in unchanged.items() if ".body." in name} == {False}


def test_fetril_translates_the_new_class_that_is_nearest_by_cosine():
    fetril = build_method("fetril", 1, 3, shape=(1, 1, 2), network=None)
    fetril.means[0] = to_float_tensor([1, 0])
    outputs = make_outputs([1, 2, 2], [[1, 1], [9, 2], [11, 0]])  # Class 1 is nearer by Euclidean distance.
    task = SimpleNamespace(old=range(1), new=range(1, 3), get_new_outputs=lambda augmented: outputs)
    features, labels = fetril.build_training_features(task)
    assert features[labels == 0].tolist() == [[0, 1], [2, -1]]
    assert fetril.means.tolist() == [[1, 0], [1, 1], [10, 1]]


@pytest.mark.parametrize("cost", [0.01, 1, 100])
def test_svm_matches_scikit_learn(cost):
    features = torch.randn(200, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    signs = (features[:, 0] + 0.2 * features[:, 5] - 1).sign()
    oracle = LinearSVC(C=cost, tol=1e-10).fit(features[:, :5], signs)
    solution = fit_svm(F.pad(features[:, :5], (0, 1), value=1), signs, cost)
    assert solution.tolist() == pytest.approx([*oracle.coef_[0], *oracle.intercept_], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("classifier", ["svm", "linear"])
def test_fetril_changes_only_the_head_and_the_means(tmp_path, classifier):
    _, second, last = run_method({"kind": "fetril", "classifier": classifier}, tmp_path, selector="none")
    changed = {name for name in second if name.startswith("network.") and not torch.equal(second[name], last[name])}
    assert changed == {"network.head.weight", "network.head.bias", "network.means"}


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("podnet", "rebalance", "weight_align"),
        ("podnet", "head", "cosine"),
        ("podnet", "network", {"kind": "timm", "name": "pit_ti_224"}),
        ("memo", "network", {"kind": "timm", "name": "pvt_v2_b0"}),
        ("foster", "head", "cosine"),
        ("fetril", "rebalance", "weight_align"),
    ],
)
def test_incompatible_field_is_refused_at_submission(kind, field, value):
    with pytest.raises(InvalidInput) as error:
        run_on_small_dataset(make_tiny_spec(method=kind, **{field: value}))
    assert error.value.field == field


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["test_resnet", "pvt_v2_b0", "pit_ti_224"])
def test_stored_timm_limitations_match_a_measurement(architecture):
    network = ComponentConfig(kind="timm", name=architecture)
    assert find_limitations(architecture, 224) == [name for name in LIMITATIONS if has_limitation(network, name)]
