"""The GAN architectures, their losses and their optimizer."""

import copy

import pytest
import torch
from torch import nn

from cilcore.learn.generative.adam import BufferedAdam
from cilcore.learn.generative.gan import Gan, GanSettings
from cilcore.learn.generative.input_gradient import compute_input_gradient
from cilcore.learn.method.base import Architecture
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import to_float_tensor


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_parameter_counts_match_esgr_paper():
    gan = Gan.from_config(ComponentConfig(kind="wgan_gp"), (32, 32, 3), 1, seed=0)
    assert (count_parameters(gan.generator), count_parameters(gan.critic)) == (5_179_907, 4_114_689)
    assert (
        count_parameters(Architecture(ComponentConfig(kind="lenet"), (32, 32, 3), 100).build_method(seed=0))
        == 4_351_524
    )


@pytest.mark.parametrize("kind", ["wgan_gp", "acgan"])
@pytest.mark.parametrize("shape", [(8, 8, 1), (28, 28, 1), (21, 64, 3)])
def test_generator_samples_any_image_shape(kind, shape):
    gan = Gan.from_config(ComponentConfig(kind=kind, width=4), shape, 3, seed=0)
    pixels = gan.generator.sample_images(2, 5, torch.Generator())
    assert (pixels.shape, pixels.dtype) == ((5, *shape), torch.uint8)
    assert gan.critic(pixels.permute(0, 3, 1, 2).float()).shape == (5, 4 if kind == "acgan" else 1)


def test_critic_loss_matches_worked_example():
    # A linear critic with weights (3, 4) has gradient 5 everywhere: a penalty of 10 x 16, minus a distance of 7 - 3.
    critic = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2, 1, bias=False))
    critic[1].weight.data = to_float_tensor([[3, 4]])
    real = to_float_tensor([[[[1, 1]]]])
    fake = to_float_tensor([[[[1, 0]]]])
    loss, distance = Gan(None, critic, GanSettings(1, (0, 0))).compute_critic_loss(
        real, fake, None, to_float_tensor(0.3)
    )
    assert (loss.item(), distance.item()) == pytest.approx((156, 4))


def test_buffered_adam_matches_torch():
    actual = torch.nn.Linear(3, 2)
    expected = copy.deepcopy(actual)
    adam = BufferedAdam(actual, (0.5, 0.9))
    oracle = torch.optim.Adam(expected.parameters(), 0.1, (0.5, 0.9))
    for _ in range(4):
        adam.apply_gradient_step(actual(torch.ones(3)).square().sum(), torch.tensor(0.1))
        oracle.zero_grad()
        expected(torch.ones(3)).square().sum().backward()
        oracle.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", ["wgan_gp", "acgan", "smooth"])
def test_gradient_penalty_gradient_matches_autograd(kind):
    torch.manual_seed(0)
    smooth = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(1)
    )
    critic = (
        smooth
        if kind == "smooth"
        else Gan.from_config(ComponentConfig(kind=kind, width=4), (13, 10, 3), 2, seed=0).critic
    )
    images = torch.randn(5, 3, 13, 10, dtype=torch.float64, requires_grad=True)
    (plain,) = torch.autograd.grad(critic.double()(images)[:, 0].sum(), images, create_graph=True)
    actual, expected = (
        torch.autograd.grad(gradients.square().sum(), list(critic.parameters()), materialize_grads=True)
        for gradients in (compute_input_gradient(critic, images), plain)
    )
    assert actual[0].abs().sum() > 0
    torch.testing.assert_close(actual, expected, atol=1e-14, rtol=1e-9)
