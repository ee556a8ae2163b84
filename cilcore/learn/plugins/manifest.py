"""Describe the registered components to the planner. `python -m` prints the manifest of the built-in components."""

import functools
import json
import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch.utils.flop_counter import FlopCounterMode

from cilcore.errors import CilError
from cilcore.jsontypes import Json
from cilcore.learn.generative.gan import LATENT_SIZE, Gan
from cilcore.learn.method.base import Architecture
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.device_errors import describe_error
from cilcore.spec.catalog import Catalog, CatalogEntry, Role
from cilcore.spec.network_sizes import PROBE_SHAPE, TRAINING_PASSES, NetworkSize, Shape
from cilcore.spec.recipe import ComponentConfig


def _measure_network(network: ComponentConfig, shape: Shape) -> NetworkSize:
    method = Architecture(network, shape, classes=1).build_method(seed=0).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        method(torch.zeros(1, shape[2], *shape[:2]))
    values = sum(tensor.numel() for tensor in method.body.state_dict().values())
    flops = TRAINING_PASSES * counter.get_total_flops()
    return NetworkSize(values=values, features=method.feature_count, flops_per_pixel=flops // (shape[0] * shape[1]))


def _count_stages(network: ComponentConfig) -> int:
    method = Architecture(network, PROBE_SHAPE, classes=1).build_method(seed=0)
    with suppress(CilError):
        return len(method.backbone.stage_names)
    return 0


def _measure_generator(config: ComponentConfig, shape: Shape) -> NetworkSize:
    gan = Gan.from_config(config, shape, class_count=1, seed=0).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        gan.critic(gan.generator(torch.zeros(1, LATENT_SIZE), torch.zeros(1, dtype=torch.long)))
    values = sum(tensor.numel() for tensor in gan.generator.state_dict().values())
    flops = 6 * counter.get_total_flops()  # With the gradient penalty, a real image costs about six passes.
    return NetworkSize(values=values, features=0, flops_per_pixel=flops // (shape[0] * shape[1]))


def _measure_with_growth(measure: Callable[[Shape], NetworkSize]) -> NetworkSize:
    """Measure at two image sizes to estimate the growth exponents. A network with a fixed input size has none."""
    size = measure(PROBE_SHAPE)
    with suppress(RuntimeError, AssertionError, ValueError):
        larger = measure((2 * PROBE_SHAPE[0], 2 * PROBE_SHAPE[1], PROBE_SHAPE[2]))
        ratios = {field: getattr(larger, field) / small for field, small in size if small}
        size.growth = {field: round(math.log(ratio, 4), 3) for field, ratio in ratios.items() if ratio > 1.01}
    return size


@functools.cache
def _measure_component(role: Role, kind: str, version: str) -> Json:
    """Return the measured fields of the component's entry."""
    component = registry.REGISTERED[role, kind]
    if (measure := {"network": _measure_network, "generator": _measure_generator}.get(role)) is None:
        return {}
    try:
        config = ComponentConfig(kind=kind, **component.probe)
        size = _measure_with_growth(functools.partial(measure, config))
        return {"size": size, "stage_count": _count_stages(config) if role == "network" else 0}
    except Exception as error:
        raise CilError(f"{role} {kind} fails on a 32x32 colour image: {describe_error(error)}") from error


def list_entries(built_in: bool) -> list[CatalogEntry]:
    registry.load_builtins()
    components = sorted(registry.REGISTERED.items())
    return [
        component.entry.model_copy(update=_measure_component(*key, component.entry.version))
        for key, component in components
        if component.built_in == built_in
    ]


def build_catalog() -> Catalog:
    """Return the catalog of the built-in components and the plug-ins that this process has loaded.

    Raises:
        CilError: A plug-in's network or generator fails on the probe image.
    """
    return Catalog.with_plugins(list_entries(built_in=False))


if __name__ == "__main__":
    print(json.dumps([entry.model_dump(exclude_defaults=True) for entry in list_entries(built_in=True)], indent=1))
