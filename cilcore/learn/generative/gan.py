"""A Wasserstein GAN with gradient penalty. A `generator` component supplies its two networks and their settings."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Generator, Tensor, nn

from cilcore.learn.generative.input_gradient import compute_input_gradient
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.seeds import fork_global_rng
from cilcore.spec.network_sizes import Shape
from cilcore.spec.recipe import ComponentConfig

LATENT_SIZE = 128
GRADIENT_PENALTY_WEIGHT = 10.0
SAMPLE_BATCH_SIZE = 256

# Types of the options that every generator component must have.
Iterations = Annotated[int, Field(ge=1, le=1_000_000)]
BatchSize = Annotated[int, Field(ge=2, le=1024)]
CriticSteps = Annotated[int, Field(ge=1, le=20)]
Width = Annotated[int, Field(ge=4, le=512)]


def count_upsamplings(shape: Shape) -> int:
    """Return the number of 2x upsampling layers of a generator for images of `shape`: 3 for 32 pixels."""
    return max(2, ((max(shape[:2]) - 1) // 4).bit_length())


def compute_initial_size(shape: Shape) -> tuple[int, int]:
    """Return the height and width of the generator's first feature map."""
    return -(-shape[0] // 2 ** count_upsamplings(shape)), -(-shape[1] // 2 ** count_upsamplings(shape))


class ImageGenerator(nn.Module):
    """Maps noise and class indices to images in [-1, 1]. Subclasses implement `draw`."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def draw(self, noise: Tensor, classes: Tensor) -> Tensor:
        """Return N x channels x height x width values, which `forward` crops to `shape` and passes through tanh."""
        raise NotImplementedError

    def forward(self, noise: Tensor, classes: Tensor) -> Tensor:
        return self.draw(noise, classes)[:, :, : self.shape[0], : self.shape[1]].tanh()

    @torch.no_grad()
    def sample_images(self, class_index: int, count: int, rng: Generator) -> Tensor:
        """Generate images of one class in eval mode.

        Args:
            class_index: Index among the classes that this generator was trained on.
            count: Number of images.
            rng: Source of the noise, on the generator's device.

        Returns:
            uint8 pixels of shape `count` x height x width x channels.
        """
        self.eval()
        noise = torch.randn(count, LATENT_SIZE, generator=rng, device=rng.device)
        classes = torch.full([count], class_index, device=rng.device)
        images = [
            self(*batch) for batch in zip(noise.split(SAMPLE_BATCH_SIZE), classes.split(SAMPLE_BATCH_SIZE), strict=True)
        ]
        return torch.cat(images).add(1).mul(127.5).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    @property
    def parameter_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())


@dataclass(frozen=True)
class GanSettings:
    lr: float
    betas: tuple[float, float]
    decays: bool = False
    """Whether the learning rate decays linearly to 0."""
    generator_batch_factor: int = 1
    class_weights: tuple[float, float] = (0.0, 0.0)
    """Weights of the classification loss for the critic and for the generator."""


class Gan(nn.Module):
    """A generator and a critic. The critic outputs a score in column 0, followed by class logits if conditional."""

    def __init__(self, generator: ImageGenerator, critic: nn.Module, settings: GanSettings) -> None:
        super().__init__()
        self.generator = generator
        self.critic = critic
        self.settings = settings

    @classmethod
    def from_config(cls, config: ComponentConfig, shape: Shape, class_count: int, seed: int) -> Gan:
        """Build the `generator` component that `config` names, in channels-last format.

        Args:
            config: The component's kind and options.
            shape: Image height, width and channels.
            class_count: Number of classes to generate.
            seed: Seed of the weight initialization.
        """
        with fork_global_rng(seed):
            return registry.bind_options("generator", config)(shape, class_count).to(memory_format=torch.channels_last)

    def compute_critic_loss(
        self, real: Tensor, fake: Tensor, classes: Tensor, interpolation_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the critic's loss and its estimate of the Wasserstein distance."""
        real_scores, fake_scores = self.critic(torch.cat([real, fake])).chunk(2)
        gradients = compute_input_gradient(self.critic, torch.lerp(real, fake, interpolation_weights))
        penalty = (torch.linalg.vector_norm(gradients.float(), dim=(1, 2, 3)) - 1).square().mean()
        distance = real_scores[:, 0].float().mean() - fake_scores[:, 0].float().mean()
        return GRADIENT_PENALTY_WEIGHT * penalty - distance + self._compute_class_loss(
            real_scores, classes, 0
        ), distance

    def compute_generator_loss(self, noise: Tensor, classes: Tensor) -> Tensor:
        fake_scores = self.critic(self.generator(noise, classes))
        return self._compute_class_loss(fake_scores, classes, 1) - fake_scores[:, 0].float().mean()

    def _compute_class_loss(self, scores: Tensor, classes: Tensor, weight_index: int) -> Tensor | float:
        weight = self.settings.class_weights[weight_index]
        return weight * F.cross_entropy(scores[:, 1:].float(), classes) if weight else 0.0
