"""`Backbone` and `ModelOutput`, compared with direct computations on the networks' modules."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from cilcore.learn.kernels.cpu_layers import convert_convolutions
from cilcore.learn.parts import Architecture, CilError, Method, VitMethod, copy_module
from cilcore.spec.recipe import ComponentConfig

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
BUILTIN_NETWORKS = ["convnet", "lenet", "small_resnet", "resnet32", "resnet18"]
LAYER_PATTERNS = {
    "test_vit": "blocks.*.attn.qkv",
    "test_swin": "**.attn.qkv",
    "test_convnext": "stages.*.blocks.*.mlp.fc1",
    "test_resnet": "layer[12].*.conv1",
    "resnet32": "blocks.*.first.0",
}


@pytest.fixture(scope="module", autouse=True)
def register_tiny_swin():
    from timm.models import _registry, swin_transformer

    @_registry.register_model
    def test_swin(**_options):
        return swin_transformer.SwinTransformer(
            32, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4, num_classes=0
        )

    yield
    del _registry._model_entrypoints["test_swin"]


def build_method(name, method_class=Method):
    torch.manual_seed(0)
    options = (
        {"kind": name} if name in BUILTIN_NETWORKS else {"kind": "timm", "name": name, "pretrained": False, "size": 32}
    )
    with torch.no_grad():
        method = method_class(Architecture(ComponentConfig(**options), (16, 16, 3), 4))
        for parameter in method.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))  # Initial layer scales and norms disable blocks.
    return convert_convolutions(method).eval()


class Delta(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.delta = nn.Parameter(0.1 * torch.randn_like(weight))

    def forward(self, weight):
        return weight + self.delta


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("name", "pattern"), LAYER_PATTERNS.items())
def test_parametrized_and_merged_weights_equal_directly_edited_weights(name, pattern):
    method = build_method(name)
    method.freeze(method.body)
    reference = copy.deepcopy(method)
    part = "k" if pattern.endswith("qkv") else None
    deltas = method.backbone.parametrize_weights(pattern, Delta, part)
    for layer_name, module in deltas.items():
        weight = reference.backbone.model.get_submodule(layer_name).weight
        (weight.chunk(3)[1] if part else weight).add_(module.delta.detach())
    expected = reference(IMAGES).features

    assert method.backbone.get_parametrizations(pattern, part) == {key: [module] for key, module in deltas.items()}
    assert_close(method(IMAGES).features, expected)
    method(IMAGES).features.square().sum().backward()
    assert {p for p in method.body.parameters() if p.grad is not None} == {module.delta for module in deltas.values()}
    teacher = copy_module(method)
    method.backbone.merge_weights(pattern)
    assert method.state_dict().keys() == reference.state_dict().keys()
    assert not any(parameter.requires_grad for parameter in method.body.parameters())
    assert_close(method(IMAGES).features, expected)
    assert_close(teacher(IMAGES).features, expected)


@pytest.mark.parametrize(("name", "method_class"), [("test_vit", VitMethod), ("test_swin", Method)])
def test_parallel_module_equals_a_weight_update(name, method_class):
    method = build_method(name, method_class)
    original = method(IMAGES).features
    reference = copy.deepcopy(method).requires_grad_(False)
    added = method.backbone.add_parallel("**.qkv", lambda layer: nn.Linear(*[layer.in_features] * 2, bias=False), "v")
    for layer_name, module in added.items():
        reference.backbone.model.get_submodule(layer_name).weight.chunk(3)[2].add_(module.weight.detach())
    assert_close(method(IMAGES).features, reference(IMAGES).features)
    assert method.backbone.get_parallel("**.qkv", "v") == {key: [module] for key, module in added.items()}
    method.backbone.remove_parallel("**.qkv")
    assert torch.equal(method(IMAGES).features, original)


@pytest.mark.parametrize("name", [*BUILTIN_NETWORKS, "test_vit", "test_swin", "test_convnext", "test_resnet"])
def test_split_at_a_stage_gives_its_feature_map_and_the_features(name):
    method = build_method(name)
    stages = method.backbone.stage_names
    output = method(IMAGES, feature_maps=stages)
    features, _ = output
    assert list(output.feature_maps) == stages
    lower, upper = method.backbone.split(stages[-2])
    assert_close(lower(IMAGES), output.feature_maps[stages[-2]])
    assert_close(upper(lower(IMAGES)), features)
    assert sorted(map(id, (*lower.parameters(), *upper.parameters()))) == sorted(map(id, method.body.parameters()))


@pytest.mark.parametrize("name", ["test_vit", "test_swin", "test_convnext", "test_resnet"])
def test_feature_maps_match_timm_intermediates(name):
    method = build_method(name)
    options = {"output_fmt": "NLC"} if name == "test_vit" else {}
    _, expected = method.backbone.model.forward_intermediates(method.body.prepare(IMAGES), **options)
    actual = method(IMAGES, feature_maps=method.backbone.stage_names).feature_maps.values()
    convert_layout = {"test_vit": lambda x: x[:, 1:], "test_swin": lambda x: x.permute(0, 3, 1, 2)}.get(
        name, lambda x: x
    )
    assert_close([convert_layout(tensor) for tensor in actual], expected)


def test_captured_output_is_not_overwritten_by_an_in_place_relu():
    assert build_method("resnet32")(IMAGES, feature_maps="stem").feature_maps["stem"].min() < 0


def test_every_vit_module_reports_the_output_that_it_has_in_timm():
    reference = build_method("test_vit")
    method = build_method("test_vit", VitMethod)
    expected = reference(IMAGES, feature_maps="**").feature_maps
    assert expected["blocks.0.attn.attn_drop"].sum(3).allclose(torch.tensor(1.0))
    for name in (name for name in expected if not name.startswith("blocks.") or name.startswith("blocks.5")):
        assert_close(method(IMAGES, feature_maps=name).feature_maps[name], expected[name])


def test_replaced_vit_block_and_attention_are_called():
    method = build_method("test_vit", VitMethod)
    method.backbone.replace_modules(["blocks.0", "blocks.5.attn"], lambda module: nn.Sequential(module, nn.Tanh()))
    model = method.backbone.model
    model.blocks[5].attn.register_forward_pre_hook(lambda _, arguments, _options: (arguments, {}), with_kwargs=True)
    assert_close(method(IMAGES).features, method.body.network(IMAGES))
    with pytest.raises(CilError, match=r"blocks\.0"):
        method.body(IMAGES, [nn.Identity()] * 6)


def test_teacher_shares_frozen_weights_until_they_change():
    method = build_method("test_vit", VitMethod)
    teacher = copy_module(method)
    expected = teacher(IMAGES).features
    method(IMAGES).logits.sum().backward()
    pairs = list(zip(method.body.parameters(), teacher.body.parameters(), strict=True))
    assert all(torch._C._data_address(first) == torch._C._data_address(second) for first, second in pairs)
    method.backbone.get_weights("blocks.0.attn.qkv", "v")["blocks.0.attn.qkv"].add_(1)
    assert not torch.equal(method(IMAGES).features, expected)
    assert torch.equal(teacher(IMAGES).features, expected)


def test_frozen_parameter_in_numpy_memory_is_copied():
    array = np.ones(3)
    duplicate = copy_module(nn.ParameterList([torch.from_numpy(array)]).requires_grad_(False))
    array += 1
    assert duplicate[0].tolist() == [1, 1, 1]


def test_teacher_hook_writes_to_the_teacher():
    method = build_method("convnet")
    method.recorded = []
    method.body[0].register_forward_hook(lambda _module, _inputs, output: method.recorded.append(output))
    teacher = copy_module(method)
    teacher(IMAGES)
    assert (len(method.recorded), len(teacher.recorded)) == (0, 1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda method: method.body.blocks[3].register_forward_hook(lambda *_: None),
        lambda method: method.backbone.parametrize_weights("stem.0", Delta),
        lambda method: method.backbone.replace_modules("stem.0", lambda _: nn.Conv2d(3, 16, 1)),
        lambda method: method.freeze(method.body.stem),
        lambda method: setattr(method.body.blocks[-1], "ends_in_relu", False),
    ],
)
def test_edited_resnet32_does_not_use_triton_kernels(edit):
    method = build_method("resnet32").train()
    assert method.body.can_use_triton_kernels()
    edit(method)
    assert not method.body.can_use_triton_kernels()


def test_triton_kernels_support_stage_outputs_and_frozen_networks():
    method = build_method("resnet32").train()
    for names, is_supported in [(method.backbone.stage_names, True), ("blocks.4.first", False)]:
        with method.backbone.capture(outputs=names):
            assert method.body.can_use_triton_kernels() == is_supported
            method(IMAGES)
    assert not method.eval().body.can_use_triton_kernels()  # The kernels have no gradients in eval mode.
    method.freeze(method.body)
    assert method.train().body.can_use_triton_kernels()


@pytest.mark.parametrize(
    ("call", "subject"),
    [
        (lambda backbone: backbone.find_modules("blocks.*.attention"), "attention"),
        (lambda backbone: backbone.get_weights("blocks.0.mlp.fc1", "q"), "fc1"),
        (lambda backbone: backbone.get_weights("blocks.0.attn.qkv", "key"), "key"),
        (lambda backbone: backbone.get_weights("blocks.0.attn"), "weight"),
        (lambda backbone: backbone.add_parallel("blocks", nn.Identity), "container"),
        (lambda backbone: backbone.split("blocks.0.attn"), "split"),
        (lambda backbone: backbone.add_parallel("**.qkv", copy.deepcopy, "q") and backbone.model(IMAGES), "part='q'"),
    ],
)
def test_invalid_request_names_its_cause(call, subject):
    with pytest.raises(CilError, match=subject):
        call(build_method("test_vit").backbone)


def test_subclass_may_define_its_own_backbone_attribute():
    method = build_method("convnet")
    method.backbone = method.body
    assert method.backbone is method.body


def test_override_of_start_rows_is_rejected():
    with pytest.raises(CilError, match="initialize_class_weights"):
        type("Outdated", (Method,), {"start_rows": lambda *_: None})
