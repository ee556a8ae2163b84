"""The built-in convolutional networks."""

import pytest
import torch

from cilcore.learn.method.base import Architecture
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import bind_component


@pytest.mark.parametrize(
    ("kind", "classes", "parameters"), [("resnet32", 100, 470_004), ("resnet18", 1000, 11_689_512)]
)
def test_parameter_count_matches_publication(kind, classes, parameters):
    network = Architecture(ComponentConfig(kind=kind), (32, 32, 3), classes).build_method(0)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters


@pytest.mark.parametrize("kind", ["convnet", "resnet32", "resnet18"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 14, 3)])
def test_network_accepts_any_image_shape(kind, shape):
    network = Architecture(ComponentConfig(kind=kind), shape, 3).build_method(0).train()
    assert network(torch.zeros(2, shape[2], *shape[:2]))[1].shape == (2, 3)


@pytest.mark.parametrize("kind", ["convnet", "lenet", "small_resnet", "resnet18", "resnet32"])
def test_last_relu_false_removes_only_final_relu(kind):
    def compute_features(last_relu):
        torch.manual_seed(0)
        # On one pixel, the final average pooling is the identity.
        return bind_component("network", kind, last_relu=last_relu)((1, 1, 3)).eval()(torch.randn(4, 3, 1, 1))

    assert compute_features(False).min() < 0
    torch.testing.assert_close(compute_features(False).relu(), compute_features(True))
