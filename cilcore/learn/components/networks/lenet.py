from torch import nn

from cilcore.learn.components.options import LastRelu
from cilcore.learn.parts import Shape, network


@network("lenet")
def build_lenet(shape: Shape, *, last_relu: LastRelu = True) -> nn.Module:
    """ESGR's LeNet: two 5x5 convolutions with pooling, and 1,024 features with dropout."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((shape[2], 32), (32, 64)):
        # Max pooling and ReLU commute. Pooling first leaves the ReLU a quarter of the values.
        layers += [nn.Conv2d(in_channels, out_channels, 5, padding=2), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    pooled_area = -(-shape[0] // 4) * -(-shape[1] // 4)
    activation = nn.ReLU() if last_relu else nn.Identity()
    backbone = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * pooled_area, 1024), activation, nn.Dropout(0.5))
    vars(backbone)["stage_names"] = "2", "5"
    return backbone
