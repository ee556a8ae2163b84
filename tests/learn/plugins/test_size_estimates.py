"""The planner's estimates of size and cost, compared with measurements."""

import pytest

from cilcore.learn.plugins import manifest
from cilcore.spec.catalog import Catalog
from cilcore.spec.recipe import ComponentConfig
from tests.support.specs import make_tiny_spec


@pytest.mark.parametrize(
    ("role", "raw_config", "side"),
    [
        ("network", {"kind": "timm", "name": "vit_tiny_patch16_224", "pretrained": False}, 32),
        ("network", {"kind": "timm", "name": "resnet10t", "pretrained": False, "size": 64}, 128),
        *(("network", {"kind": kind}, side) for kind in ("lenet", "convnet") for side in (8, 128)),
        *(("generator", {"kind": "wgan_gp", "width": 16}, side) for side in (64, 128)),
    ],
)
def test_planned_size_and_cost_are_within_a_factor_of_two(role, raw_config, side):
    catalog = Catalog.with_plugins()
    config = ComponentConfig(**raw_config)
    shape = (side, side, 3)
    planned = (
        catalog.get_network_size(config, shape) if role == "network" else catalog.estimate_generator_size(config, shape)
    )
    measured = (manifest._measure_network if role == "network" else manifest._measure_generator)(config, shape)
    assert 0.5 < planned.values / measured.values < 2
    assert 0.5 < planned.flops_per_pixel / measured.flops_per_pixel < 2


@pytest.mark.parametrize(
    ("method", "network"), [("der", "convnet"), ("ewc", "convnet"), ("slca", "convnet"), ("memo", "resnet32")]
)
def test_planned_disk_use_includes_what_a_method_stores(api, method, network):
    phase = {"epochs": 1, "lr": 0.01}
    spec = make_tiny_spec(method=method, network=network, training={"base": phase, "incremental": phase})
    spec["scenario"] = {"base_classes": 2, "increment": 2, "tasks": 3, "shots": 5}
    planned_bytes = api.post("/plan", spec)["disk_bytes"]
    api.run_experiment(spec)
    assert planned_bytes == pytest.approx(api.get("/disk")["checkpoint_bytes"], rel=0.1)
