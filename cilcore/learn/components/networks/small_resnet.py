from torch import nn

from cilcore.learn.components.networks.resnet32 import build_blocks
from cilcore.learn.components.options import LastRelu
from cilcore.learn.parts import Shape, network


@network("small_resnet")
def build_small_resnet(shape: Shape, *, last_relu: LastRelu = True) -> nn.Module:
    """ESGR's ResNet for ImageNet-Dogs: a 7x7 stem and four blocks."""
    stem = nn.Conv2d(shape[2], 32, 7, 2, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = build_blocks([32, 32, 32, 64, 64], last_relu)
    backbone = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    vars(backbone)["stage_names"] = "5", "7"
    return backbone
