"""`Vit` compared with timm's forward pass."""

import copy

import pytest
import torch
from torch import nn

from cilcore.errors import CilError
from cilcore.learn.method.vit import Vit
from tests.support.engine import bind_component


def build_network(name="test_vit"):
    torch.manual_seed(0)
    model = bind_component("network", "timm", name=name, pretrained=False)((8, 8, 3)).eval()
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))  # The initial layer scales disable the blocks.
    return model


@pytest.fixture
def models_and_images():
    reference = build_network()
    return reference, Vit(copy.deepcopy(reference)), torch.rand(2, 3, 8, 8)


def test_vit_features_match_timm(models_and_images):
    reference, vit, images = models_and_images
    torch.testing.assert_close(vit(images), reference(images), atol=1e-4, rtol=1e-4)


def test_bf16_gives_nearly_the_same_features(models_and_images):
    reference, vit, images = models_and_images
    with torch.autocast("cpu", torch.bfloat16):
        actual = vit(images)
    assert torch.cosine_similarity(actual.float(), reference(images)).min() > 0.99


def test_adapter_runs_parallel_to_block_mlp(models_and_images):
    reference, vit, images = models_and_images
    adapters = [nn.Linear(vit.width, vit.width) for _ in range(vit.depth)]
    for block, adapter in zip(reference.backbone.blocks, adapters, strict=True):
        block_inputs = []
        block.norm2.register_forward_pre_hook(lambda _, inputs, block_inputs=block_inputs: block_inputs.extend(inputs))
        block.register_forward_hook(
            lambda _, __, out, block_inputs=block_inputs, adapter=adapter: out + adapter(block_inputs.pop())
        )
    torch.testing.assert_close(vit(images, adapters), reference(images), atol=1e-4, rtol=1e-4)


def test_prefix_of_token_keys_and_values_is_equivalent_to_those_tokens(models_and_images):
    _, vit, images = models_and_images
    tokens = vit.tokens(images)
    prefixes = {}
    hidden_tokens = tokens
    for block_index, block in enumerate(vit.blocks):
        prefixes[block_index] = torch.stack(
            block.attn.qkv(block.norm1(hidden_tokens[:, 3:])).chunk(3, dim=2)[1:], dim=1
        )
        hidden_tokens = block(hidden_tokens)
    actual = vit.encode(tokens[:, :3], prefixes=prefixes, keep=3)
    torch.testing.assert_close(actual, vit.network.backbone.norm(hidden_tokens)[:, :3], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit3", "test_vit_relpos"])
def test_unsupported_networks_are_rejected(name):
    with pytest.raises(CilError, match="vision transformer"):
        Vit(build_network(name))
