"""The Adam optimizer for GAN training."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class BufferedAdam(nn.Module):
    """Fused Adam with its state in buffers, so that `state_dict()` includes it and a CUDA graph can capture it."""

    def __init__(self, network: nn.Module, betas: tuple[float, float]) -> None:
        super().__init__()
        self._trained_parameters = list[Tensor](network.parameters())
        self._betas = betas
        for index, parameter in enumerate(self._trained_parameters):
            self.register_buffer(f"mean{index}", torch.zeros_like(parameter))
            self.register_buffer(f"square{index}", torch.zeros_like(parameter))
            self.register_buffer(f"steps{index}", parameter.new_zeros(()))

    def apply_gradient_step(self, loss: Tensor, lr: Tensor) -> None:
        """Backpropagate `loss` to this optimizer's parameters only, and update them at the learning rate `lr`."""
        parameters = self._trained_parameters
        state = list(self.buffers())
        for parameter in parameters:
            parameter.grad = None
        loss.backward(inputs=parameters)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        options: dict[str, Any] = {"beta1": self._betas[0], "beta2": self._betas[1], "weight_decay": 0.0, "eps": 1e-8}
        with torch.no_grad():
            adam(
                parameters,
                gradients,
                state[0::3],
                state[1::3],
                [],
                state[2::3],
                fused=True,
                amsgrad=False,
                maximize=False,
                lr=lr,
                **options,
            )
