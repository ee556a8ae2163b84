from itertools import pairwise

from pydantic import NonNegativeInt
from torch import Tensor, nn

from cilcore.learn.components.options import LearningRate
from cilcore.learn.generative import gan
from cilcore.learn.parts import Shape, generator


class DeconvolutionGenerator(gan.ImageGenerator):
    def __init__(self, shape: Shape, widths: list[int]) -> None:
        super().__init__(shape)
        height, width = gan.compute_initial_size(shape)
        feature_count = widths[0] * height * width
        layers = [
            nn.Linear(gan.LATENT_SIZE, feature_count),
            nn.BatchNorm1d(feature_count),
            nn.ReLU(),
            nn.Unflatten(1, (-1, height, width)),
        ]
        for in_channels, out_channels in pairwise([*widths, shape[2]]):
            layers += [
                nn.ConvTranspose2d(in_channels, out_channels, 5, 2, 2, output_padding=1),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(),
            ]
        self.layers = nn.Sequential(*layers[:-2])

    def draw(self, noise: Tensor, classes: Tensor) -> Tensor:
        return self.layers(noise)


@generator("wgan_gp")
def build_wgan_gp(
    shape: Shape,
    class_count: int,
    *,
    width: gan.Width = 128,
    iterations: gan.Iterations = 10_000,
    batch_size: gan.BatchSize = 64,
    critic_steps: gan.CriticSteps = 5,
    lr: LearningRate = 1e-3,
    seed: NonNegativeInt = 0,
) -> gan.Gan:
    """ESGR's WGAN-GP, one per class: a generator of 5x5 transposed convolutions and a critic of 5x5 convolutions."""
    widths = [width * 2**level for level in range(gan.count_upsamplings(shape))]
    critic: list[nn.Module] = []
    for in_channels, out_channels in pairwise([shape[2], *widths]):
        critic += [nn.Conv2d(in_channels, out_channels, 5, 2, 2), nn.LeakyReLU(0.2)]
    rows, columns = gan.compute_initial_size(shape)
    critic += [nn.Flatten(), nn.Linear(widths[-1] * rows * columns, 1)]
    return gan.Gan(
        DeconvolutionGenerator(shape, widths[::-1]), nn.Sequential(*critic), gan.GanSettings(lr, betas=(0.5, 0.9))
    )
