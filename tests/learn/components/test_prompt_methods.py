"""L2P, DualPrompt and CODA-Prompt, on a small transformer with random weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from cilcore.errors import InvalidInput
from cilcore.learn.components.methods.coda_prompt import GrowingRows
from cilcore.learn.components.methods.prompting import find_nearest_keys
from cilcore.learn.model import Model
from cilcore.learn.parts import MASKED, Architecture, Batch, Task
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import export_model, format_run_id
from tests.support.engine import bind_component, load_task_records, run_spec, to_float_tensor, write_synthetic_dataset

METHODS = ["l2p", "dualprompt", "coda_prompt"]
NETWORK = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}
IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", METHODS)
def test_method_trains_resumes_exactly_and_exports(kind, tmp_path):
    phase = {"epochs": 6, "lr": 0.003}
    out = tmp_path / "out"
    arm = {"method": kind, "training": {"batch_size": 8, "base": phase, "incremental": phase}}
    spec = {"dataset": "own", "network": NETWORK, "scenario": {"increment": 2}, "arms": [arm], "keep": "all"}
    spec["compute"] = {"device": "cpu", "precision": "fp32", "threads": 1}
    data = {"own": write_synthetic_dataset(tmp_path / "own.npz", range(6), size=12, shape=(2, 2, 3))}
    (result,) = run_spec(spec, data=data, out=out)
    assert result["error"] is None
    assert all(record.details.loss[-1] < record.details.loss[0] for record in load_task_records(out))

    def load_last_weights():
        (file,) = out.rglob("2-*.safetensors")
        return {name: t.tolist() for name, t in load_file(file).items() if name.startswith("network.")}

    (tmp_path / "model").write_bytes(export_model(out, format_run_id(0)))
    model = Model(tmp_path / "model")
    images = np.load(data["own"])
    predicted = model.predict(images["x_test"])
    assert np.mean(predicted == images["y_test"]) == result["tasks"][-1]["accuracy"]
    assert [model.predict(image[None])[0] for image in images["x_test"]] == predicted

    weights = load_last_weights()
    assert not any("blocks" in name or "patch_embed" in name for name in weights)
    for file in out.rglob("2[-.]*"):
        file.unlink()
    run_spec(spec, data=data, out=out)
    assert load_last_weights() == weights


def build_method(kind, tasks=2, **options):
    method = Architecture(
        ComponentConfig(**NETWORK), (32, 32, 3), 6, method=ComponentConfig(kind=kind, **options)
    ).build_method(seed=0)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        for index in range(tasks):
            method.grow(Task(index, range(2 * index), range(2 * index, 2 * index + 2)))
    return method.eval()


def compute_gradients(method, class_counts):
    """Return the parameters' gradients for one batch of the second task."""
    classes = torch.arange(6)
    task = {
        "mask": torch.where(classes < 4, 0, MASKED),
        "old": classes < 2,
        "class_counts": to_float_tensor(class_counts),
    }
    inputs = {
        "images": IMAGES,
        "labels": torch.tensor([2, 3, 2, 3]),
        "criterion": bind_component("loss", "cross_entropy"),
    }
    method.train().loss(Batch(**dict.fromkeys(Batch._fields) | task | inputs)).backward()
    return {name: p.grad for name, p in method.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("kind", "trained"),
    [
        ("l2p", {"keys", "prompts"}),
        ("dualprompt", {"general", "keys.1", "experts.1"}),
        ("coda_prompt", {"attention.newest", "keys.newest", "prompts.newest"}),
    ],
)
def test_later_task_trains_only_its_prompts_and_classes(kind, trained):
    actual = compute_gradients(build_method(kind), class_counts=[0, 0, 9, 9, 0, 0])
    assert {name for name, gradient in actual.items() if gradient.any()} == trained | {"head.weight", "head.bias"}
    assert actual["head.weight"].any(1).tolist() == [False, False, True, True, False, False]


def test_old_class_with_exemplars_is_not_masked():
    actual = compute_gradients(build_method("l2p"), class_counts=[2, 0, 9, 9, 0, 0])
    assert actual["head.weight"].any(1).tolist() == [True, False, True, True, False, False]


def test_nearest_keys_use_cosine_similarity_and_batch_vote():
    keys = to_float_tensor([[9, 0], [1, 1], [0, 1], [-1, 0]])
    queries = to_float_tensor([[1, 0.1], [0.1, 1], [0.2, 1]])
    assert find_nearest_keys(queries, keys, 2, vote=False).tolist() == [[0, 1], [2, 1], [2, 1]]
    assert find_nearest_keys(queries, keys, 2, vote=True).tolist() == [[1, 2]] * 3


@torch.no_grad()
def test_l2p_features_match_timm_blocks_on_selected_prompts():
    method = build_method("l2p", chosen=2, length=3)
    body = method.body
    method.keys[[7, 4]] = body(IMAGES[:1])
    prompts = method.prompts[[7, 4]].view(1, 6, -1) + body.network.backbone.pos_embed[:, :1]
    tokens = body.tokens(IMAGES[:1])
    encoded = body.blocks(torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], dim=1))
    expected = method.backbone.model.norm(encoded)[:, 1:7].mean(1)
    torch.testing.assert_close(method(IMAGES)[0][:1], expected)


@torch.no_grad()
def test_dualprompt_trains_newest_expert_and_predicts_with_nearest():
    method = build_method("dualprompt")
    first, second = method.experts
    assert torch.equal(first, second)
    with_first = method.train()(IMAGES)[0]
    second.neg_()
    with_second = method(IMAGES)[0]
    assert not torch.allclose(with_first, with_second, atol=1e-3)

    method.keys[0][:], method.keys[1][:] = method.body(IMAGES[:2])
    torch.testing.assert_close(method.eval()(IMAGES[:2])[0], torch.stack([with_first[0], with_second[1]]))


@torch.no_grad()
def test_coda_prompt_matches_published_formula():
    method = build_method("coda_prompt", components=2, blocks=2, length=3)
    query = method.body(IMAGES[:1])[0]
    prefixes = {}
    for block in range(2):
        components = zip(method.attention()[block], method.keys()[block], method.prompts()[block], strict=True)
        prompt = sum(F.cosine_similarity(query * a, k, dim=0) * p for a, k, p in components)
        prefixes[block] = prompt.view(1, 2, 3, -1)
    expected = method.body.encode(method.body.tokens(IMAGES[:1]), prefixes=prefixes)[:, 0]
    torch.testing.assert_close(method(IMAGES)[0][:1], expected)


@torch.no_grad()
def test_new_rows_are_orthogonal_to_recent_rows_beyond_width():
    rows = GrowingRows(blocks=2, width=8)
    for _ in range(4):
        before = rows()
        rows.add_rows(3)
        assert torch.equal(rows()[:, :-3], before)
        products = rows.newest @ rows()[:, -8:].mT
        expected = torch.eye(products.shape[2])[-3:].expand(2, -1, -1)
        torch.testing.assert_close(products, expected)
        rows.newest.add_(0.1)  # Simulates training.


def test_orthogonality_error_matches_worked_example():
    rows = GrowingRows(blocks=1, width=2)
    rows.newest.data = to_float_tensor([[[1, 0], [1, 1]]])
    assert rows.compute_orthogonality_error().item() == (0 + 1 + 1 + 1) / 4


@pytest.mark.parametrize(
    ("kind", "options", "field"),
    [
        ("l2p", {"pool": 4}, "method.chosen"),
        ("dualprompt", {"expert_blocks": 5}, "method.expert_blocks"),
        ("coda_prompt", {"blocks": 7}, "method.blocks"),
        ("coda_prompt", {"components": 65}, "method.components"),
    ],
)
def test_out_of_range_option_is_rejected_at_submission(kind, options, field, tmp_path):
    spec = {"dataset": "own", "network": NETWORK, "scenario": {"increment": 2}, "method": {"kind": kind} | options}
    with pytest.raises(InvalidInput) as error:
        run_spec(spec, data={"own": write_synthetic_dataset(tmp_path / "own.npz", range(4))})
    assert error.value.field.endswith(field)
