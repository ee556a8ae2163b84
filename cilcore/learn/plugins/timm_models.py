"""Measure timm's architectures for the planner, which cannot import torch.

`python -m` prints timm_models.txt or, with `--depths`, vit_depths.txt.
"""

import sys
from typing import Any

import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from cilcore.learn.method.vit import classify_backbone


def measure_architecture(architecture: str, device: str = "meta") -> list[int | str]:
    """Return the state_dict's element count, the feature count, the input size, the forward MFLOP and the family."""
    with torch.device(device):
        model = timm.create_model(architecture, num_classes=0).eval().requires_grad_(False)
    size = timm.data.resolve_model_data_config(model)["input_size"]
    with FlopCounterMode(display=False) as counter:
        output = model.to(device)(torch.zeros(1, *size, device=device))
    values = sum(tensor.numel() for tensor in model.state_dict().values())
    family = classify_backbone(model) if output.ndim == 2 else "unpooled"
    return [values, output.shape[1], size[1], max(1, counter.get_total_flops() // 10**6), family]


def format_line(architecture: str) -> str:
    """Return the architecture's name, its measurements and its pretrained tags, the default tag first."""
    try:
        measurements = measure_architecture(architecture)
    except RuntimeError, NotImplementedError:  # Some models read tensor values, which meta tensors lack.
        measurements = measure_architecture(architecture, "cpu")
    default = getattr(timm.models.get_pretrained_cfg(architecture), "tag", None)
    tags = [name.partition(".")[2] for name in timm.list_pretrained(f"{architecture}.*")]
    return " ".join(
        [architecture, *map(str, measurements), *sorted(filter(None, tags), key=lambda tag: tag != default)]
    )


def print_vit_depths() -> None:
    for architecture in timm.list_models():
        with torch.device("meta"):
            model: Any = timm.create_model(architecture, num_classes=0)
        if classify_backbone(model) == "vit":
            print(architecture, len(model.blocks))


if __name__ == "__main__":
    if "--depths" in sys.argv:
        print_vit_depths()
    else:
        for name in timm.list_models():
            print(format_line(name), flush=True)
