"""A method on a device, with its teacher and its training steps.

Compiled code and CUDA graphs refer to objects and addresses. So the method and the teacher are overwritten in place
whenever only their tensors' elements change, and a step is reused, across tasks and stages, until anything else does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cilcore.learn.data.images import ImageSource
from cilcore.learn.data.task_sequence import Task, has_trait
from cilcore.learn.method.backbone import copy_module
from cilcore.learn.method.base import Architecture, Method
from cilcore.learn.method.outputs import MASKED
from cilcore.learn.method.phase import Batch, Phase
from cilcore.learn.method.state import MethodState
from cilcore.learn.plugins import manifest, registry
from cilcore.learn.runtime.execution_slot import ExecutionSlot
from cilcore.learn.runtime.module_snapshot import ModuleSnapshot, reuse_module
from cilcore.learn.training.step import TrainingStep
from cilcore.spec.planning.stages import StageConfig, estimate_image_flops

COMPILE_FLOPS = 1e17  # The stage cost above which about a minute of compilation is amortized on a GPU.
BLOCK_COMPILE_FLOPS = 1e16  # The same for a frozen transformer, of which only one block is compiled.
STEP_ROLES = "network:", "method:", "loss:", "optimizer:"
STEP_CACHE_SIZE = 2  # Each CUDA graph retains the memory of its activations.


def should_compile(config: StageConfig, image_count: int) -> bool:
    """Resolve `compute.compile`. `auto` excludes CPUs, on which it gives no speedup."""
    if config.compute.compile != "auto":
        return config.compute.compile and image_count > 0
    on_gpu = config.compute.device == "cuda"
    min_flops = BLOCK_COMPILE_FLOPS if has_trait(config.recipe, "needs_vit") else COMPILE_FLOPS
    return on_gpu and estimate_image_flops(config, manifest.build_catalog()) * image_count > min_flops


class ModelState(MethodState):
    @classmethod
    def from_stage(
        cls, config: StageConfig, source: ImageSource, class_count: int, image_count: int, slot: ExecutionSlot
    ) -> ModelState:
        """Return a new or cached instance, whose method is as its constructor returns it."""
        recipe = config.recipe
        training = recipe.training
        compile = should_compile(config, image_count)
        architecture = Architecture.from_network(recipe.network, source.shape, class_count, recipe.head, recipe.method)
        tags = [tag for tag in config.requires if tag.startswith(STEP_ROLES)]
        settings = training.momentum, compile, has_trait(recipe, "needs_teacher"), torch.get_num_threads()
        state = slot.get_or_build(
            repr((architecture, recipe.loss, tags, settings)), lambda: cls(architecture, config, compile, slot)
        )
        if state._has_been_used:
            state._build_method()
        state._has_been_used = True
        state.step = None
        return state

    def __init__(self, architecture: Architecture, config: StageConfig, compile: bool, slot: ExecutionSlot) -> None:
        super().__init__(architecture, slot.device)
        recipe = config.recipe
        self._compile = compile
        self._lock = slot.lock
        self._criterion = registry.bind_options("loss", recipe.loss)
        self._momentum = recipe.training.momentum
        self._needs_teacher = has_trait(recipe, "needs_teacher")
        self._loss_entry = registry.get_component("loss", recipe.loss).entry
        self._has_been_used = False
        self._has_plugins = any("+" in tag for tag in config.requires if tag.startswith(STEP_ROLES))
        self._teacher: nn.Module | None = None
        self._steps: list[tuple[Any, ModuleSnapshot, TrainingStep]] = []
        """The latest steps, each with the settings of its phase and the state of the modules at its warm-up."""
        self.step: TrainingStep | None = None
        self.mask = torch.zeros(architecture.classes, device=slot.device)
        self._class_counts = torch.zeros_like(self.mask)
        self._old = torch.zeros_like(self.mask, dtype=torch.bool)

    def set_task(self, task: Task, masks_unseen: bool) -> None:
        self.mask.fill_(MASKED if masks_unseen else 0)[task.old.start : task.new.stop] = 0
        self._old.fill_(False)[task.old.start : task.old.stop] = True

    def _create_method(self) -> Method:
        return reuse_module(getattr(self, "method", None), super()._create_method())

    def update_teacher(self) -> None:
        """Copy the current method into the teacher, if a component needs one."""
        if self._needs_teacher:
            self._teacher = reuse_module(self._teacher, copy_module(self.method).requires_grad_(False).eval())

    def prepare_phase(self, phase: Phase) -> list[Tensor]:
        """Set the class counts and training mode, and return the parameters that `phase` trains."""
        self._class_counts.copy_(torch.bincount(phase.images.labels, minlength=len(self.mask)))
        self.method.train()
        candidates = self.method.parameters() if phase.parameters is None else phase.parameters
        return [parameter for parameter in dict.fromkeys(candidates) if parameter.requires_grad]

    def begin_phase(self, phase: Phase, first_batch: dict[str, Tensor], seed: int) -> TrainingStep:
        """Return the phase's training step. A new step is warmed up on `first_batch`."""
        parameters = self.prepare_phase(phase)
        settings = (
            (phase.loss, phase.optimizer, phase.weight_decay, dict(phase.lr_factors), phase.max_grad_norm),
            list(map(id, parameters)),
            {name: (tensor.shape, tensor.dtype) for name, tensor in first_batch.items()},
        )
        snapshot = ModuleSnapshot((self.method, self._teacher))
        self.step = None
        self._steps = [entry for entry in self._steps if entry[1].is_identical(snapshot)]
        step = next((step for step_settings, _, step in self._steps if step_settings == settings), None)
        # Free the other steps' CUDA graphs before a capture.
        self._steps = [entry for entry in self._steps if entry[2] is not step][1 - STEP_CACHE_SIZE :]
        if step is None or self._has_plugins:  # A plug-in may read state outside its modules, such as a global.
            step = step or TrainingStep(
                self.method, phase, parameters, self._momentum, self.make_batch(phase, first_batch)
            )
            for name, tensor in first_batch.items():
                getattr(step.batch, name).copy_(tensor)
            step.warm_up(self._compile, self._lock)
            snapshot = ModuleSnapshot((self.method, self._teacher))
        self._steps.append((settings, snapshot, step))
        self.step = step
        step.batch.stored_logits.zero_()
        step.begin_phase(seed)
        return step

    def make_batch(self, phase: Phase, first_batch: dict[str, Tensor]) -> Batch:
        logits_shape = phase.batch_size, len(self.mask)
        fields: dict[str, Any] = {"stored_logits": self.mask.new_zeros(logits_shape), "mixup_lambda": None}
        fields |= {name: torch.empty_like(tensor) for name, tensor in first_batch.items()}
        return Batch(
            **fields,
            mask=self.mask,
            old=self._old,
            class_counts=self._class_counts,
            teacher=self._teacher,
            criterion=self._criterion,
            criterion_needs_teacher=self._loss_entry.needs_teacher,
            latest_logits=self.mask.new_full(logits_shape, MASKED) if self._loss_entry.records_logits else None,
            head=self.method.head,
        )
