"""One training step. It reads static tensors, so it can be compiled once and replayed as a CUDA graph."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.method.base import Method
from cilcore.learn.method.block_runner import BlockRunner
from cilcore.learn.method.phase import Batch, Phase
from cilcore.learn.method.scalars import ScalarMeans
from cilcore.learn.method.vit import Vit
from cilcore.learn.plugins import registry
from cilcore.learn.runtime import graphs
from cilcore.learn.runtime.compilation import compile_function, find_compilation_error
from cilcore.learn.runtime.host_state import trace_constant_operations
from cilcore.learn.runtime.lock import DeviceLock
from cilcore.learn.runtime.seeds import fork_global_rng, get_global_rng_state

log = logging.getLogger(__name__)


def _compute_batch_loss(loss: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    return loss(batch)


def overrides_hook(method: Method, name: str) -> bool:
    return getattr(getattr(method, name), "__func__", None) is not getattr(Method, name)


class TrainingStep:
    """Must not be part of a reference cycle, which would keep its graph and optimizers alive after their phase."""

    def __init__(self, method: Method, phase: Phase, parameters: list[Tensor], momentum: float, batch: Batch) -> None:
        """Take `batch` as the static input of every step. Call `warm_up` before the first step."""
        self._method = method
        self.scalars = ScalarMeans(batch.mask.device)
        self.batch = batch._replace(scalars=self.scalars)
        self._max_grad_norm = phase.max_grad_norm
        self._loss = phase.loss or method.loss
        self._parameters = parameters
        names = {id(parameter): name for name, parameter in method.named_parameters()}
        if not self._parameters or any(id(parameter) not in names for parameter in self._parameters):
            raise CilError("Phase.parameters must include a trainable parameter, and only parameters of the method")
        self.optimized_parameters = {names[id(parameter)] for parameter in self._parameters}
        self.parameters_with_gradients = set[str]()
        """The names of the parameters that receive a gradient, whether or not they are in an optimizer."""

        self._parameters_by_lr_factor = defaultdict[float, list[Tensor]](list)
        for parameter in self._parameters:
            modules = [module for module in phase.lr_factors if f"{names[id(parameter)]}.".startswith(f"{module}.")]
            self._parameters_by_lr_factor[phase.lr_factors[max(modules, key=len)] if modules else 1.0].append(parameter)
        self._make_optimizer = registry.bind_options("optimizer", phase.optimizer)
        self._optimizer_settings = (momentum, phase.weight_decay)
        self._optimizers = self._create_optimizers()
        self._is_fused = not isinstance(self._optimizers[0], torch.optim.Optimizer)

        self.loss_sum = torch.zeros_like(batch.mask[0])
        self._rng = torch.Generator(batch.mask.device)
        # A hook may also update frozen parameters or the teacher, as a moving average does.
        self._has_hooks = any(overrides_hook(method, f"{prefix}_optimizer_step") for prefix in ("before", "after"))
        self._has_blocks = any(isinstance(module, Vit) for module in method.modules())
        self._blocks = BlockRunner(copies_weights=not self._has_hooks)
        self._replay: Callable[[], None] | None = None
        self._captured_operations: list[str] | None = None
        self._backward_inputs: list[Tensor] | None = None
        self._uses_global_rng = False
        self.compiled = False

    def _create_optimizers(self) -> list[Any]:
        return [
            self._make_optimizer(group, *self._optimizer_settings) for group in self._parameters_by_lr_factor.values()
        ]

    def warm_up(self, compile: bool, lock: DeviceLock) -> None:
        """Run a trial step, compile it if `compile` is true, and capture a CUDA graph if the step permits it.

        An earlier call's graph is retained if the step still runs the same operations on the same memory. The
        parameters and buffers are restored afterwards.
        """
        device = self.loss_sum.device
        has_graphs = graphs.supports_graphs(device)
        method = self._method
        run_eagerly = functools.partial(self._run_step, is_eager=True)
        with lock.acquire_exclusive() if compile or has_graphs else nullcontext(), self._restore_on_exit():
            with fork_global_rng(0), graphs.override_cuda_rng(self._rng):
                host_rng_state = get_global_rng_state()
                device_rng_state = self._rng.get_state()
                buffer_addresses = [buffer.data_ptr() for buffer in method.buffers()]
                method.zero_grad()
                self._backward_inputs = None
                run_eagerly()
                uses_cpu_rng = host_rng_state != get_global_rng_state()
                uses_gpu_rng = not torch.equal(device_rng_state, self._rng.get_state())
                has_static_buffers = buffer_addresses == [buffer.data_ptr() for buffer in method.buffers()]
                self.parameters_with_gradients = {
                    name for name, parameter in method.named_parameters() if parameter.grad is not None
                }
                self._backward_inputs = (
                    self._parameters if self.parameters_with_gradients - self.optimized_parameters else None
                )
                method.zero_grad()
                if compile:
                    self._compile_loss()
                # A graph replays kernels but no Python code, so it would skip the side effects of a closure.
                is_pure = getattr(self._loss, "__self__", None) is method and has_static_buffers and not uses_cpu_rng
                is_eligible = has_graphs and is_pure and self._is_fused
                operations = trace_constant_operations(run_eagerly, device) if is_eligible else None
                is_captured = operations is not None and graphs.is_sync_free(self._run_step)
            if not is_captured or operations != self._captured_operations:
                self._replay = None  # Free the previous graph first.
                self._replay = graphs.capture_graph(self._run_step, self._rng) if is_captured else None
                self._captured_operations = operations if is_captured else None
            self._uses_global_rng = not is_captured and (uses_cpu_rng or uses_gpu_rng)

    def _compile_loss(self) -> None:
        """Compile one transformer block for all of its uses, which is quick, or else the whole loss."""
        self.compiled = True
        if error := find_compilation_error(self._run_step):
            log.warning("Training without compilation: %s", error)
            self.compiled = False

    def _run_step(self, is_eager: bool = False) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        compiles = self.compiled and not is_eager
        self._blocks.compiles = compiles and self._has_blocks
        forward = compile_function(_compute_batch_loss) if compiles and not self._has_blocks else _compute_batch_loss
        with self._blocks.activate():
            loss = forward(self._loss, self.batch)
        loss.backward(inputs=self._backward_inputs)
        with torch.no_grad():
            self.loss_sum += loss
            self._method.before_optimizer_step(self.batch)
            if self._max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
            for optimizer in self._optimizers:
                optimizer.step()
            self._method.after_optimizer_step(self.batch)

    def begin_phase(self, seed: int) -> None:
        """Reset the optimizers, and seed the RNG that dropout and other random operations in the step use."""
        if self._is_fused:
            for optimizer in self._optimizers:
                optimizer.reset()
        else:
            self._optimizers = self._create_optimizers()
        self._rng.manual_seed(seed)
        self._blocks.refresh_copies()

    def begin_epoch(self, lr: float) -> None:
        self.loss_sum.zero_()
        self.scalars.reset_means()
        for factor, optimizer in zip(self._parameters_by_lr_factor, self._optimizers, strict=True):
            if self._is_fused:
                optimizer.lr.fill_(factor * lr)
            else:
                for group in optimizer.param_groups:
                    group["lr"] = factor * lr

    def __call__(self) -> None:
        if not self._uses_global_rng:
            return (self._replay or self._run_step)()
        seed = int(torch.randint(2**62, (), generator=self._rng, device=self._rng.device))
        with fork_global_rng(seed), graphs.override_cuda_rng(self._rng):
            return self._run_step()

    @contextmanager
    def _restore_on_exit(self) -> Iterator[None]:
        """On exit, restore the identity and the values of the tensors that trial steps may modify."""
        teachers = [self.batch.teacher] if self._has_hooks and self.batch.teacher is not None else []
        models = nn.ModuleList([self._method, *teachers])
        buffers = [
            (module, name, buffer)
            for module in models.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        parameters = list(models.parameters()) if self._has_hooks else self._parameters
        tensors = [*parameters, *(buffer for *_, buffer in buffers)]
        copies = [tensor.detach().clone() for tensor in tensors]
        yield
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies, strict=True):
                is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
                if not (is_frozen and torch.equal(tensor, copy)):  # Writing would duplicate copy-on-write memory.
                    tensor.copy_(copy)
