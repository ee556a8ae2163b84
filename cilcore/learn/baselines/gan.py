"""The baseline of `cil bench generators`: ESGR's WGAN-GP in an eager fp32 loop, with the images on the device.

usage: python -m cilcore.learn.baselines.gan DATA.npz SPEC.json DEVICE
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cilcore.learn.components.generators.wgan_gp import build_wgan_gp
from cilcore.learn.generative.gan import GRADIENT_PENALTY_WEIGHT, LATENT_SIZE
from cilcore.learn.runtime.allocator import enable_memory_retention

BATCH_SIZE = 64
CRITIC_STEPS = 5
WARM_UP_ITERATIONS = 2


def run_baseline(data_file: Path, width: int, iterations: int, device: str) -> dict[str, Any]:
    if device == "cpu":
        enable_memory_retention()
    arrays = np.load(data_file)
    images = torch.from_numpy(arrays["x_train"][arrays["y_train"] == 0]).permute(0, 3, 1, 2).contiguous()
    images = images.to(device) / 127.5 - 1
    gan = build_wgan_gp((32, 32, 3), 1, width=width).to(device)
    critic_optimizer, generator_optimizer = (
        torch.optim.Adam(network.parameters(), 1e-3, (0.5, 0.9)) for network in (gan.critic, gan.generator)
    )
    torch.backends.cudnn.benchmark = True

    def generate_batch() -> torch.Tensor:
        return gan.generator(torch.randn(BATCH_SIZE, LATENT_SIZE, device=device), None)

    def train_iterations(count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(count):
            for _ in range(CRITIC_STEPS):
                with torch.no_grad():
                    real = images[torch.randint(len(images), (BATCH_SIZE,), device=device)]
                    fake = generate_batch()
                interpolated = torch.lerp(real, fake, torch.rand(BATCH_SIZE, 1, 1, 1, device=device)).requires_grad_()
                (gradient,) = torch.autograd.grad(gan.critic(interpolated).sum(), interpolated, create_graph=True)
                penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
                critic_optimizer.zero_grad()
                (gan.critic(fake).mean() - gan.critic(real).mean() + GRADIENT_PENALTY_WEIGHT * penalty).backward()
                critic_optimizer.step()
            generator_optimizer.zero_grad()
            loss = -gan.critic(generate_batch()).mean()
            loss.backward(inputs=list(gan.generator.parameters()))
            generator_optimizer.step()
        loss.item()
        return time.perf_counter() - start_time

    train_iterations(WARM_UP_ITERATIONS)
    return {"train_images": iterations * CRITIC_STEPS * BATCH_SIZE, "train_seconds": train_iterations(iterations)}


if __name__ == "__main__":
    options = json.loads(Path(sys.argv[2]).read_bytes())["generator"]
    result = run_baseline(Path(sys.argv[1]), options["width"], options["iterations"], sys.argv[3])
    print(json.dumps({"items": [{"tasks": [result]}]}))
