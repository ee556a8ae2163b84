from torch import nn

from cilcore.learn.components.networks.resnet18 import build_resnet18
from cilcore.learn.components.options import LastRelu
from cilcore.learn.parts import Shape, network


@network("resnet18_cifar")
def build_resnet18_cifar(shape: Shape, *, last_relu: LastRelu = True) -> nn.Module:
    """ResNet-18 for small images: a 3x3 stem with stride 1, and no max pooling."""
    backbone = build_resnet18(shape, last_relu=last_relu)
    stem = nn.Conv2d(shape[2], 64, 3, 1, 1, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out")
    backbone.conv1 = stem
    backbone.maxpool = nn.Identity()
    return backbone
