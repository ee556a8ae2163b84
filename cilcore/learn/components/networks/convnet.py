from torch import nn

from cilcore.learn.components.options import LastRelu
from cilcore.learn.parts import Shape, network

WIDTHS_AND_STRIDES = ((16, 2), (32, 2), (64, 1), (64, 2))


@network("convnet")
def build_convnet(shape: Shape, *, last_relu: LastRelu = True) -> nn.Module:
    """A small network of four 3x3 convolutions with batch norm, for any image size."""
    layers: list[nn.Module] = []
    channels = shape[2]
    for width, stride in WIDTHS_AND_STRIDES:
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels = width
    backbone = nn.Sequential(*layers[: None if last_relu else -1], nn.AdaptiveAvgPool2d(1), nn.Flatten())
    vars(backbone)["stage_names"] = "2", "5", "8", "11" if last_relu else "10"
    return backbone
