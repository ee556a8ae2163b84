"""The network `resnet18_cifar`."""

import torch

from cilcore.learn.method.base import Architecture
from cilcore.spec.recipe import ComponentConfig


def test_resnet18_cifar_has_the_published_size_and_a_full_resolution_first_stage():
    method = Architecture(ComponentConfig(kind="resnet18_cifar", last_relu=False), (32, 32, 3), 10).build_method(0)
    assert sum(parameter.numel() for parameter in method.parameters()) == 11_173_962
    output = method(torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)), method.backbone.stage_names)
    assert [feature_map.shape[2] for feature_map in output.feature_maps.values()] == [32, 16, 8, 4]
    assert output.features.min() < 0
