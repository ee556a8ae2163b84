"""The base class of methods. Without overrides it is the plain method, which every composed method configures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.errors import CilError
from cilcore.learn.data.task_sequence import Task
from cilcore.learn.kernels.cpu_layers import convert_convolutions
from cilcore.learn.method.backbone import Backbone, Pattern
from cilcore.learn.method.cosine_head import CosineHead, build_head
from cilcore.learn.method.outputs import ModelOutput
from cilcore.learn.method.phase import Batch, Phase
from cilcore.learn.method.task import TaskContext
from cilcore.learn.method.timm_weights import TimmModel
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.rng_streams import RNG_STREAM_INITIALIZE
from cilcore.learn.runtime.seeds import fork_global_rng
from cilcore.spec.network_sizes import Shape
from cilcore.spec.recipe import ComponentConfig


@dataclass(frozen=True)
class Architecture:
    """The argument of `Method.__init__`. A model file stores it, so it contains no training settings.

    Attributes:
        network: The spec's network. None if it is frozen: the method's inputs are then its precomputed features.
        shape: The height, width and channels of the inputs.
        classes: The number of classes in the dataset, which is the width of the logits in every task.
        head: The spec's `head`: its kind, such as `"linear"` or `"cosine"`, or its kind and options.
        method: The method's kind and options. None for the plain method.
        frozen_weights: The pretrained weights of a frozen network, whose hash a checkpoint records.
    """

    network: ComponentConfig | None
    shape: Shape
    classes: int
    head: str | ComponentConfig = "linear"
    method: ComponentConfig | None = None
    frozen_weights: TimmModel | None = None

    @classmethod
    def from_network(
        cls,
        network: ComponentConfig,
        shape: Shape,
        classes: int,
        head: str | ComponentConfig,
        method: ComponentConfig | None,
    ) -> Self:
        """Describe the trainable part of a model. For a frozen `network`, `shape` is the shape of its features."""
        if network.is_frozen:
            return cls(None, shape, classes, head, method, TimmModel.from_network(network))
        return cls(network, shape, classes, head, method)

    def build_method(self, seed: int) -> Method:
        """Return a new method on the CPU, initialized from `seed`, before any call of `grow`."""
        with fork_global_rng(seed), torch.no_grad():
            method = (registry.bind_options("method", self.method) if self.method else Method)(self)
        return convert_convolutions(method)

    def build_body(self) -> nn.Module:
        """Return a new instance of the spec's network, or `nn.Flatten` if the inputs are precomputed features."""
        body = registry.bind_options("network", self.network)(self.shape) if self.network else nn.Flatten()
        if self.frozen_weights:
            self.frozen_weights.register_hash_hooks(body)
        return body


class _BackboneView:
    """Like a property, except that a subclass may assign its own attribute or submodule of the same name."""

    def __get__(self, method: Any, _owner: type) -> Backbone:
        if method is None:
            return self  # type: ignore[return-value]
        if "backbone" in method._modules:
            return method._modules["backbone"]
        return Backbone(method.body, method.architecture.shape)


class Method(nn.Module):
    """A network and its training procedure. Subclass it, and override what differs from plain training.

    For each task the engine calls `grow`, `begin_task`, `phases` and `end_task`, in that order. An instance is used by
    one stage, on one thread. An exception in a hook fails the stage.

    A run resumes, and a model loads, by constructing the method, calling `grow` for each finished task and loading the
    checkpoint. State that persists across tasks must therefore be in parameters or buffers. Changing any other
    attribute or the set of modules outside `__init__` and `grow` fails the run.

    Args:
        architecture: The network, input shape, class count and head to build.

    Attributes:
        architecture: The constructor's argument.
        body: The spec's network, from images to features.
        backbone: A `Backbone` view of the current `body`, which edits and reads its layers by name.
        feature_count: The width of the features of the spec's network.
        head: The classifier. Correctors read its `weight` and `bias`, so it must have a row for each class even if the
            method does not use it.
    """

    backbone = _BackboneView()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "start_rows") and cls.initialize_class_weights is Method.initialize_class_weights:
            raise CilError(f"{cls.__name__}.start_rows is never called; rename it to initialize_class_weights")

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.frozen_modules = set[nn.Module]()
        self.body = architecture.build_body()
        height, width, channels = architecture.shape
        self.feature_count: int = self.body.eval()(torch.zeros(1, channels, height, width)).shape[1]
        self.head = self.new_head(self.feature_count)

    def grow(self, task: Task) -> None:
        """Add or freeze modules for a task, and set plain attributes.

        It runs without gradients and with the global RNGs seeded. Added modules are moved to the device afterwards. It
        also runs on an untrained copy of the method, so only the values of tensors and numbers may depend on trained
        weights or random numbers.

        Args:
            task: The task's index and classes. It has no data, because resuming calls this hook again.
        """

    def begin_task(self, task: TaskContext) -> None:
        """Prepare for a task, after `grow` and before `phases`.

        Args:
            task: The task's data and settings.
        """

    def phases(self, task: TaskContext) -> Iterable[Phase]:
        """Yield the task's training phases. Each one is trained before the code after its `yield` runs.

        Args:
            task: The task's data and settings.

        Yields:
            Zero or more phases from `task.phase`. The default is one phase with the spec's settings.
        """
        yield task.phase()

    def end_task(self, task: TaskContext) -> None:
        """Update the method's state after training, selection and rebalancing, and before the checkpoint and scoring.

        The method is in eval mode. Gradients are not disabled.

        Args:
            task: The task's data and settings. `task.exemplars` includes the new classes.
        """

    def loss(self, batch: Batch) -> Tensor:
        """Compute the training loss. On a GPU it is captured in a CUDA graph unless it synchronizes or uses host state.

        Args:
            batch: The training batch. `batch.loss(features, logits)` applies the spec's `loss`.

        Returns:
            The scalar to minimize.
        """
        return batch.loss(*self(batch.images))

    def before_optimizer_step(self, batch: Batch) -> None:
        """Read or modify the parameters' `grad`, between the backward pass and the update of every training step.

        It runs without gradients, and before gradient clipping.

        Args:
            batch: The step's batch.
        """

    def after_optimizer_step(self, batch: Batch) -> None:
        """Modify parameters or buffers in place, after the update of every training step. It runs without gradients.

        Args:
            batch: The step's batch.
        """

    def embed(self, images: Tensor) -> Tensor:
        """Compute the features for `classify`, selectors and correctors. `forward` calls it under `autocast`.

        Args:
            images: Network input, of shape (N, channels, height, width).

        Returns:
            Features of shape (N, D). The default is `join` of the `branches` if there are any, and else `body(images)`.
        """
        branches = [branch(images).float() for branch in self.branches()]
        return self.join(images, branches) if branches else self.body(images)

    def branches(self) -> Sequence[Callable[[Tensor], Tensor]]:
        """List the parts of `embed` that no later task changes, so that evaluation can cache their outputs.

        A branch's output for an image must not depend on the other images of the batch. A branch whose output changes
        in a later task fails the run.

        Returns:
            Functions from images to tensors with one row per image, oldest first. The default is none.
        """
        return ()

    def join(self, images: Tensor, branches: Sequence[Tensor]) -> Tensor:
        """Combine the outputs of `branches` into features.

        Args:
            images: Network input, of shape (N, channels, height, width).
            branches: The float32 output of each branch on `images`.

        Returns:
            Features of shape (N, D). The default concatenates the outputs along dimension 1.
        """
        return torch.cat(list(branches), dim=1)

    def classify(self, features: Tensor) -> Tensor:
        """Compute logits from features.

        Args:
            features: The result of `embed`, in float32.

        Returns:
            Logits of shape (N, `architecture.classes`). The engine applies the class mask.
        """
        return self.head(features)

    def forward(self, images: Tensor, feature_maps: Pattern = ()) -> ModelOutput:
        """Run `embed` and `classify`.

        Args:
            images: Network input, of shape (N, channels, height, width).
            feature_maps: The modules of `backbone` whose outputs to return, such as `backbone.stage_names`.

        Returns:
            The features, the unmasked logits and the feature maps.

        Raises:
            CilError: If `feature_maps` matches no module, or one that `embed` does not call.
        """
        if feature_maps:
            with self.backbone.capture(outputs=feature_maps) as activations:
                output = Method.forward(self, images)
            output.feature_maps = {name: tensor.float() for name, tensor in activations.outputs.items()}
            return output
        with autocast(images):
            features = self.embed(images).float()
        return ModelOutput(features, self.classify(features))

    def freeze(self, module: nn.Module) -> None:
        """Disable the gradients of a module, and keep it in eval mode.

        A checkpoint omits the tensors that `__init__` froze, unless they have changed since.

        Args:
            module: The module to freeze, with its current submodules. Submodules added later are not frozen.
        """
        self.frozen_modules.update(module.requires_grad_(False).eval().modules())

    def unfreeze(self, module: nn.Module) -> None:
        """Enable the gradients of a module, and let it follow `train` and `eval` again.

        Args:
            module: The module to unfreeze, with its submodules.
        """
        self.frozen_modules.difference_update(module.requires_grad_(True).modules())

    def train(self, mode: bool = True) -> Self:
        """Set training mode as `nn.Module.train` does, except that frozen modules stay in eval mode."""
        super().train(mode)
        for module in self.frozen_modules:
            module.training = False
        return self

    def new_head(self, features: int) -> nn.Linear | CosineHead:
        """Build a head of the spec's kind.

        Args:
            features: The width of its input.

        Returns:
            A linear or cosine head with `architecture.classes` outputs.
        """
        if self.architecture.head == "linear":
            return self.new_linear(features, self.architecture.classes)
        return build_head(self.architecture.head, features, self.architecture.classes)

    def new_linear(self, features: int, classes: int) -> nn.Linear:
        """Build a linear head, or the rows of newly added classes. Override it to change their initialization.

        Args:
            features: The width of its input.
            classes: The number of rows.

        Returns:
            The initialized layer.
        """
        head = nn.Linear(features, classes)
        if getattr(self.body, "kaiming_head", False):
            nn.init.kaiming_normal_(head.weight)
        return head

    @torch.no_grad()
    def initialize_class_weights(self, task: TaskContext, classes: range) -> None:
        """Initialize the head's rows for added classes, which weight decay has shrunk while they were masked.

        Args:
            task: The task that is about to train.
            classes: The indices of the added classes.
        """
        rows = slice(classes.start, classes.stop)
        if isinstance(self.head, CosineHead):
            if classes.start and classes == task.new and not task.recipe.training.incremental.restart:
                outputs = task.get_new_outputs(augmented=False)
                self.head.initialize_from_means(classes, outputs.class_means(F.normalize(outputs.features))[rows])
        elif task.recipe.training.mask_unseen and self.head.weight.requires_grad:
            with fork_global_rng(task.seeds.derive_seed(RNG_STREAM_INITIALIZE)):
                initial_head = self.new_linear(self.head.in_features, len(classes))
            self.head.weight[rows] = initial_head.weight
            self.head.bias[rows] = initial_head.bias


def autocast(images: Tensor) -> torch.autocast:
    """Return a context in which modules compute in the study's precision.

    Args:
        images: Network input. Autocast to bfloat16 is enabled on its device if its dtype is bfloat16.
    """
    return torch.autocast(images.device.type, torch.bfloat16, images.dtype == torch.bfloat16, cache_enabled=False)
