"""Find the timm architectures whose stages a method cannot use. `python -m` prints timm_limitations.txt.

The cheapest architecture of each of timm's modules represents the others, because running all of them is slow.
"""

import timm
import torch

from cilcore.errors import CilError
from cilcore.learn.method.backbone import Backbone
from cilcore.spec.network_sizes import _load_timm_architectures

MAX_MEGAFLOPS = 20_000  # A module without a cheaper architecture is not measured.


@torch.no_grad()
def find_limitations(architecture: str, size: int) -> list[str]:
    model = timm.create_model(architecture, num_classes=0).eval()
    backbone = Backbone(model, (size, size, 3))
    limitations = []
    try:
        with backbone.capture(outputs=backbone.stage_names) as activations:
            model(torch.zeros(1, 3, size, size))
        if not all(isinstance(output, torch.Tensor) for output in activations.outputs.values()):
            limitations.append("lacks_feature_maps")
    except CilError:
        limitations.append("lacks_feature_maps")
    try:
        backbone.split(backbone.stage_names[-2])
    except CilError, IndexError:
        limitations.append("lacks_split")
    return limitations


def print_limitations() -> None:
    pooled = {name: row for name, row in _load_timm_architectures().items() if row.family != "unpooled"}
    for module in sorted(timm.list_modules()):
        if names := [name for name in timm.list_models(module=module) if name in pooled]:
            cheapest = min(names, key=lambda name: pooled[name].megaflops)
            row = pooled[cheapest]
            if row.megaflops <= MAX_MEGAFLOPS and (limitations := find_limitations(cheapest, row.input_size)):
                print("\n".join(" ".join([name, *limitations]) for name in names), flush=True)


if __name__ == "__main__":
    print_limitations()
