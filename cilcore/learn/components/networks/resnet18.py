from functools import partial
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from cilcore.learn.components.options import LastRelu
from cilcore.learn.parts import Shape, network
from cilcore.spec.fields import omit_from_key_if
from cilcore.spec.network_sizes import get_input_size
from cilcore.spec.recipe import ComponentConfig

CropFraction = Annotated[float, Field(ge=0.25, le=1), omit_from_key_if(1)]
"""The fraction of each side that the network reads: the centre, unless the augmentation crops to that size."""


@network("resnet18")
def build_resnet18(shape: Shape, *, last_relu: LastRelu = True, crop: CropFraction = 1) -> nn.Module:
    """torchvision's ResNet-18, with its 7x7 stem."""
    from torchvision import models  # Imported lazily, because it takes a second.

    backbone = models.resnet18()
    backbone.fc = nn.Identity()
    backbone.stage_names = "layer1", "layer2", "layer3", "layer4"
    if shape[2] != 3:
        backbone.conv1 = nn.Conv2d(shape[2], 64, 7, 2, 3, bias=False)
        nn.init.kaiming_normal_(backbone.conv1.weight, mode="fan_out")
    if not last_relu:
        # The block calls `relu` twice. Move the first call into `bn1`, so that only the second is removed.
        last_block = backbone.layer4[-1]
        last_block.bn1 = nn.Sequential(last_block.bn1, last_block.relu)
        last_block.relu = nn.Identity()
    if crop < 1:
        size = get_input_size(ComponentConfig(kind="resnet18", crop=crop), shape)
        backbone.conv1.register_forward_pre_hook(partial(_crop_center, size))
    return backbone


def _crop_center(size: tuple[int, int], _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (images,) = inputs
    top, left = (round((length - side) / 2) for length, side in zip(images.shape[2:], size, strict=True))
    return images[:, :, top : top + size[0], left : left + size[1]]
