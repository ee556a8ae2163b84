import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn

from cilcore.learn.components.options import LearningRate
from cilcore.learn.generative import gan
from cilcore.learn.parts import Shape, generator


class ConditionalBatchNorm(nn.Module):
    """Batch norm with a per-class scale and shift, followed by a ReLU."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width, affine=False)
        self.change = nn.Embedding(class_count, 2 * width)
        nn.init.zeros_(self.change.weight)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        scale, shift = self.change(classes)[:, :, None, None].chunk(2, dim=1)
        return F.relu(self.norm(x) * (1 + scale) + shift)


class GeneratorBlock(nn.Module):
    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(ConditionalBatchNorm(width, class_count) for _ in range(2))
        self.first, self.second, self.shortcut = (nn.Conv2d(width, width, k, padding="same") for k in (3, 3, 1))

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        residual = self.first(F.interpolate(self.norms[0](x, classes), scale_factor=2))
        return self.second(self.norms[1](residual, classes)) + F.interpolate(self.shortcut(x), scale_factor=2)


class CriticBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, downsample: bool) -> None:
        super().__init__()
        activation = [nn.ReLU()] if in_channels == width else []  # No ReLU on the input pixels, which can be negative.
        self.residual = nn.Sequential(
            *activation, nn.Conv2d(in_channels, width, 3, 1, 1), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1)
        )
        self.shortcut = nn.Conv2d(in_channels, width, 1) if downsample else nn.Identity()
        self.pool = nn.AvgPool2d(2, ceil_mode=True) if downsample else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.residual(x) + self.shortcut(x))


class ResNetGenerator(gan.ImageGenerator):
    def __init__(self, shape: Shape, width: int, class_count: int) -> None:
        super().__init__(shape)
        rows, columns = gan.compute_initial_size(shape)
        self.seed = nn.Sequential(
            nn.Linear(gan.LATENT_SIZE, width * rows * columns), nn.Unflatten(1, (width, rows, columns))
        )
        self.blocks = nn.ModuleList(GeneratorBlock(width, class_count) for _ in range(gan.count_upsamplings(shape)))
        self.colour = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, shape[2], 3, 1, 1))

    def draw(self, noise: Tensor, classes: Tensor) -> Tensor:
        x = self.seed(noise)
        for block in self.blocks:
            x = block(x, classes)
        return self.colour(x)


@generator("acgan", per_task=True)
def build_acgan(
    shape: Shape,
    class_count: int,
    *,
    width: gan.Width = 128,
    iterations: gan.Iterations = 20_000,
    batch_size: gan.BatchSize = 32,
    critic_steps: gan.CriticSteps = 5,
    lr: LearningRate = 2e-4,
    seed: NonNegativeInt = 0,
) -> gan.Gan:
    """One conditional generator per task: a ResNet WGAN-GP whose critic also predicts the class."""
    downsampling_count = gan.count_upsamplings(shape) - 1
    blocks = [
        CriticBlock(width if level else shape[2], width, downsample=level < downsampling_count)
        for level in range(downsampling_count + 2)
    ]
    critic = nn.Sequential(*blocks, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1 + class_count))
    settings = gan.GanSettings(lr, betas=(0.0, 0.9), decays=True, generator_batch_factor=2, class_weights=(1.0, 0.1))
    return gan.Gan(ResNetGenerator(shape, width, class_count), critic, settings)
