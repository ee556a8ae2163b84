"""Fused SGD, Adam and AdamW. Their state has fixed addresses, so a CUDA graph can capture the update.

They call torch's functional optimizers, because its optimizer classes import the compiler, which takes a second.
"""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.optim.adam import adam as adam_step
from torch.optim.sgd import sgd as sgd_step

from cilcore.learn.parts import optimizer

Beta = Annotated[float, Field(ge=0, lt=1)]
Epsilon = Annotated[float, Field(gt=0, le=1)]


class _FusedOptimizer:
    def __init__(self, parameters: list[Tensor], state: list[list[Tensor]], **options: Any) -> None:
        """`state` has one list for each state variable, with one tensor for each of `parameters`."""
        self._rows = list(zip(parameters, *state, strict=True))
        self._options: dict[str, Any] = options | {"maximize": False}
        self._state = [tensor for kind in state for tensor in kind]
        self.lr = torch.zeros((), device=parameters[0].device)

    def reset(self) -> None:
        torch._foreach_zero_(self._state)

    def step(self) -> None:
        if rows := [
            (parameter, parameter.grad, *state) for parameter, *state in self._rows if parameter.grad is not None
        ]:
            self._update_parameters(*map(list, zip(*rows, strict=True)))

    def _update_parameters(self, *columns: list[Any]) -> None:
        raise NotImplementedError


@optimizer("sgd", part_of_engine=True)
class Sgd(_FusedOptimizer):
    """Stochastic gradient descent with `training.momentum`."""

    def __init__(self, parameters: list[Tensor], momentum: float, weight_decay: float) -> None:
        state = [[torch.zeros_like(parameter) for parameter in parameters]]
        super().__init__(parameters, state, momentum=momentum, weight_decay=weight_decay, dampening=0.0, nesterov=False)

    def _update_parameters(self, *columns: list[Any]) -> None:
        parameters, gradients, momenta = columns
        momenta = momenta if self._options["momentum"] else [None] * len(momenta)
        sgd_step(parameters, gradients, momenta, fused=True, lr=self.lr, **self._options)


@optimizer("nesterov")
class Nesterov(Sgd):
    """Stochastic gradient descent with Nesterov momentum."""

    def __init__(self, parameters: list[Tensor], momentum: float, weight_decay: float) -> None:
        super().__init__(parameters, momentum, weight_decay)
        self._options["nesterov"] = momentum > 0


@optimizer("adam")
class Adam(_FusedOptimizer):
    """Adam, with `training.momentum` as its first beta. Weight decay is added to the gradient."""

    decouples_decay = False

    def __init__(
        self,
        parameters: list[Tensor],
        momentum: float,
        weight_decay: float,
        *,
        beta2: Beta = 0.999,
        eps: Epsilon = 1e-8,
    ) -> None:
        state = [[torch.zeros_like(parameter) for parameter in parameters] for _ in range(2)]
        state.append([torch.zeros((), device=parameter.device) for parameter in parameters])
        super().__init__(
            parameters, state, beta1=momentum, beta2=beta2, eps=eps, weight_decay=weight_decay, amsgrad=False
        )

    def _update_parameters(self, *columns: list[Any]) -> None:
        parameters, gradients, exp_avgs, exp_avg_sqs, steps = columns
        options: dict[str, Any] = self._options | {"decoupled_weight_decay": self.decouples_decay}
        adam_step(parameters, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, lr=self.lr, **options)


@optimizer("adamw")
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    decouples_decay = True
