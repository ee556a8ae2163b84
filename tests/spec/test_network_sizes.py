"""Validation of timm model names."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.network_sizes import resolve_timm_name


def test_a_resolved_spec_has_the_full_name_and_the_models_resizing(resolve_study):
    networks = [{"kind": "timm", "name": name} for name in ("vit_base_patch16_224", "timm/resnet18")]
    arms = resolve_study(dataset="digits", grid={"network": [*networks, networks[1] | {"crop": None}]}).study.arms
    assert [(arm.network.options["name"], arm.network.options["crop"]) for arm in arms] == [
        ("vit_base_patch16_224.augreg2_in21k_ft_in1k", "model"),
        ("resnet18.a1_in1k", "model"),
        ("resnet18.a1_in1k", None),
    ]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("google/vit-base-patch16-224-in21k", r"Hugging Face.*did you mean 'vit_base_patch16_224'.*_in21k"),
        ("microsoft/resnet-50", "did you mean 'resnet50'"),
        ("facebook/dinov2-small", "did you mean 'vit_small_patch14_dinov2'"),
        ("resnet18.a1_in1", r"did you mean 'resnet18\.a1_in1k'"),
        ("hf-hub:timm/resnet18.a1_in1k", "did you mean 'resnet18'"),
        ("local-dir:/models", "timm has no model"),
        ("../x", "timm has no model"),
    ],
)
def test_a_name_that_is_not_timms_gets_a_hint(resolve_study, name, hint):
    with pytest.raises(InvalidInput, match=rf"network\.name.*{hint}"):
        resolve_study(dataset="digits", network={"kind": "timm", "name": name})


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("vit_small_patch16_dinov3", "VisionTransformer"),
        ("mobilevit_s", "VisionTransformer"),
        ("vit_base_patch16_siglip_224", "class token"),
        ("deit_tiny_distilled_patch16_224", "distillation token"),
        ("vit_base_patch16_xp_224", "blocks"),
    ],
)
def test_a_vit_method_rejects_an_unsupported_architecture(resolve_study, name, reason):
    network = {"kind": "timm", "name": name, "pretrained": False}
    assert resolve_study(dataset="digits", network=network, method="finetune")
    with pytest.raises(InvalidInput, match=reason) as error:
        resolve_study(dataset="digits", network=network, method="l2p")
    assert error.value.field.endswith("network")


@pytest.mark.parametrize("name", ["deit_tiny_patch16_224", "timm/vit_small_patch14_reg4_dinov2.lvd142m"])
def test_a_vit_method_accepts_a_plain_vision_transformer(resolve_study, name):
    assert resolve_study(dataset="digits", network={"kind": "timm", "name": name}, method="l2p")


def test_an_encoder_without_pooling_is_rejected_under_any_method(resolve_study):
    with pytest.raises(InvalidInput) as error:
        resolve_study(dataset="digits", network={"kind": "timm", "name": "qwen3_vit_88m_enc"})
    assert error.value.field.endswith("network.name")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timm/vit_base_patch16_clip_224.openai", "vit_base_patch16_clip_quickgelu_224.openai"),
        ("vit_large_patch14_clip_224.dfn2b", "vit_large_patch14_clip_quickgelu_224.dfn2b"),
        ("vit_base_patch16_clip_224.openai_ft_in1k", "vit_base_patch16_clip_224.openai_ft_in1k"),
        ("vit_base_patch16_clip_224.laion2b", "vit_base_patch16_clip_224.laion2b"),
    ],
)
def test_only_weights_trained_with_quick_gelu_resolve_to_its_architecture(name, expected):
    assert resolve_timm_name(name) == expected
