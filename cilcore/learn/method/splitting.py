"""Division of a network into two consecutive parts that share its layers."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.spec.network_sizes import Shape

Layers = dict[str, nn.Module]


def split_network(network: nn.Module, model_path: str, name: str, shape: Shape) -> tuple[nn.Module, nn.Sequential]:
    """Split `network` after the module `name` of its submodule `model_path`, and validate the result numerically."""
    model = network.get_submodule(model_path)
    lower_layers, upper = _split_layers(_list_layers(model), name)
    vars(lower_layers)["kaiming_head"] = getattr(model, "kaiming_head", False)
    lower: nn.Module = lower_layers
    if model_path:  # The model's parent resizes the images, and records the hash of the pretrained weights.
        lower = copy.deepcopy(network.get_submodule(model_path.rpartition(".")[0]), {id(model): lower_layers})
    if not _has_equal_outputs(network, nn.Sequential(lower, upper), shape):
        raise CilError(f"cannot split at {name!r}: {type(model).__name__} does not apply its layers in sequence")
    return lower, upper


def _split_layers(layers: Layers, name: str) -> tuple[nn.Sequential, nn.Sequential]:
    child_name, _, nested_name = name.partition(".")
    if child_name not in layers:
        raise CilError(f"cannot split at {child_name!r}, which is not one of the layers {', '.join(layers)}")
    items = list(layers.items())
    index = list(layers).index(child_name)
    lower = OrderedDict(items[: index + 1])
    upper = OrderedDict(items[index + 1 :])
    if nested_name:
        lower[child_name], nested_upper = _split_layers(_list_layers(layers[child_name]), nested_name)
        upper = OrderedDict({child_name: nested_upper} | upper)
    return nn.Sequential(lower), nn.Sequential(upper)


def _list_layers(model: Any) -> Layers:
    """Return named modules whose composition should equal `model`."""
    if hasattr(model, "list_layers"):
        return model.list_layers()
    if type(model).__name__ == "VisionTransformer":
        return _list_vit_layers(model)
    layers = {name: child for name, child in model._modules.items() if child is not None}
    # torchvision's ResNet flattens its features with a function.
    return layers | {"flatten": nn.Flatten()} if "avgpool" in layers else layers


def _list_vit_layers(model: Any) -> Layers:
    later_names = "blocks", "norm", "fc_norm"
    memo: dict[int, Any] = {id(item): item for item in (*model.children(), *model.parameters())}
    embedding = copy.deepcopy(model, memo | {id(getattr(model, name)): nn.Identity() for name in later_names})
    embedding.global_pool = ""
    pool = _TokenPool(model.global_pool, model.num_prefix_tokens)
    return {"embedding": embedding, "blocks": model.blocks, "norm": model.norm, "pool": pool, "fc_norm": model.fc_norm}


class _TokenPool(nn.Module):
    def __init__(self, kind: str, prefix_count: int) -> None:
        super().__init__()
        self.kind = kind
        self.prefix_count = prefix_count

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0] if self.kind == "token" else tokens[:, self.prefix_count :].mean(1)


@torch.no_grad()
def _has_equal_outputs(network: nn.Module, composition: nn.Module, shape: Shape) -> bool:
    height, width, channels = shape
    images = torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    images = images.to(next(network.parameters()).device)
    modes = {module: module.training for module in (*network.modules(), *composition.modules())}
    expected = network.eval()(images)
    try:
        actual = composition.eval()(images)
        return actual.shape == expected.shape and bool((actual - expected).norm() <= 0.01 * expected.norm())
    except RuntimeError, TypeError, ValueError:
        return False
    finally:
        for module, mode in modes.items():
            module.training = mode
