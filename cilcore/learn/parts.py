"""The plug-in API: the decorators that register components, and the types of their arguments and results.

A class index is the position of a class in the run's class order, so the classes of a task are a `range`. In tensor
shapes, N is the number of images, D the feature width and C the number of classes in the dataset.

Jobs run concurrently on threads of one process. A component must therefore keep no state in global variables, and must
sample only from the generator that it receives. An exception fails only the runs that use the component. A long loop
should call `stop_if_cancelled`.

Every decorator is called as `@role(kind, *, version=1, **traits)`, and returns the decorated function or class
unchanged. The keyword-only parameters of that function, or of the class's `__init__`, are the component's options in a
spec. The engine attaches no meaning to their names.

Args:
    kind: The name by which a spec selects the component.
    version: Part of the stage keys. Increase it after a change that the hash of the plug-in's source does not cover.
    requires: Conditions on the arm's fields that submission checks, each with its reason.
    **traits: Properties that the planner needs. Each decorator lists the ones that apply to it.

Raises:
    CilError: On registration, if `kind` names a built-in component, a trait is unknown or an option is invalid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilcore.errors import CilError, UntrainableValues
from cilcore.learn.data.images import ImageSet, Mixed
from cilcore.learn.data.task_sequence import Candidates, Task
from cilcore.learn.method.adapters import Adapter, AdapterMethod, Bottleneck
from cilcore.learn.method.aligned_adapters import AlignedAdapterMethod
from cilcore.learn.method.backbone import Activations, Backbone, copy_module
from cilcore.learn.method.base import Architecture, Method, autocast
from cilcore.learn.method.clip import ClipMethod, PromptTemplate
from cilcore.learn.method.cosine_head import CosineHead
from cilcore.learn.method.expanding import ExpandingMethod
from cilcore.learn.method.gaussians import (
    fit_class_gaussians,
    make_alignment_phase,
    sample_class_gaussians,
    scale_means_by_age,
)
from cilcore.learn.method.memory import Augmented
from cilcore.learn.method.outputs import MASKED, ModelOutput, Outputs
from cilcore.learn.method.phase import Batch, Phase, Step
from cilcore.learn.method.task import TaskContext
from cilcore.learn.method.vit import VitMethod
from cilcore.learn.plugins.registry import register_component
from cilcore.learn.runtime.cancellation import stop_if_cancelled
from cilcore.spec.constraints import CLASS_COVARIANCES, DISJOINT_CLASSES, NEW_CLASSES
from cilcore.spec.network_sizes import Shape

__all__ = [
    "CLASS_COVARIANCES", "DISJOINT_CLASSES", "MASKED", "NEW_CLASSES", "Activations", "Adapter", "AdapterMethod",
    "AlignedAdapterMethod", "Architecture", "Augmented", "Backbone", "Batch", "Bottleneck", "Candidates", "CilError",
    "ClipMethod", "CosineHead", "ExpandingMethod", "ImageSet", "Method", "Mixed", "ModelOutput", "Outputs", "Phase",
    "Predictor", "PromptTemplate", "Review", "Shape", "Step", "Task", "TaskContext", "Temperature", "UntrainableValues",
    "VitMethod", "Weight", "augmentation", "autocast", "copy_module", "corrector", "fit_class_gaussians", "generator",
    "head", "linear", "loss", "make_alignment_phase", "method", "metric", "network", "optimizer", "rebalance", "replay",
    "sample_class_gaussians", "scale_means_by_age", "scenario", "schedule", "selector", "stop_if_cancelled", "store_as",
    "uncorrected", "widened",
]  # fmt: skip

Weight = Annotated[float, Field(ge=0, le=1e9)]
"""The option type of a loss term's weight."""

Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]
"""The option type of a softmax temperature."""

method = partial(register_component, "method")
"""Register a subclass of `Method`, which is constructed as `cls(architecture, **options)`.

Args:
    overrides: Spec fields for which the method supplies defaults, such as `{"selector": "none"}`.
    search: Default search ranges by dotted field: `{"low": ..., "high": ..., "log": True}` or a list of choices.
    skips_first_task: Task 0 is plain training, so the base stage is shared. `grow` and `end_task` still run.
    needs_images: The method runs the network itself, so a preset's `network.frozen` is disabled.
    needs_vit: As `needs_images`, and submission rejects a network that `VitMethod` does not support.
    needs_text_encoder: Submission rejects a network without `has_text_encoder`, which `ClipMethod` needs.
    needs_class_names: Submission rejects a dataset without class names, and the stage keys include the names.
    needs_task_count: `task.task_count` is available, and the stage keys include it.
    grows_features: The feature width increases with each task, so submission rejects correctors that need a fixed one.
    network_defaults: Defaults for network options, which apply to any network that has the option.
    passes: An expression for the cost of one training image in a task, in forward passes of the network.
    extra_values: An expression for the least number of values that the method stores besides one network.
    extra_epochs: An expression for the epochs that the method trains in addition to the spec's.
    masks_absent: `"old"` or `"all"`: the classes that the loss masks if they have no training images. Submission
        rejects a task that would have only one unmasked class.
    refuses_restart: Submission rejects `training.incremental.restart`.
    needs_training: The method learns only in the spec's epochs, so submission rejects a task with 0 epochs.
    needs_exemplars: Submission rejects `selector: none`.
    needs_teacher: `Batch.teacher` is a frozen copy of the method from the end of the previous task.
"""

scenario = partial(register_component, "scenario")
"""Register `(candidates: Candidates) -> np.ndarray`, which selects the images of one task.

The spec's `base_classes` and `increment` give each task its new classes. The function returns a boolean mask of the
training candidates, or that mask and one of the evaluation candidates. By default a task is evaluated on the images of
its new classes or, if it has none, of the classes that it trains on. The spec's `shots` applies to the result.

Args:
    repeats_classes: A task may have training images of old classes. Submission rejects components that cannot use them.
    task_images: An expression for a task's number of training images, for the cost estimate. Besides the arm's fields,
        it may use `task`, and `new_images` and `old_images`, the candidates of the new and the old classes.
    needs_task_count: `task.task_count` is available, and the stage keys include it.
"""

head = partial(register_component, "head")
"""Register `(feature_count: int, class_count: int) -> nn.Module`, which builds a classifier head.

The module must be an instance of `nn.Linear` or `CosineHead`.

Args:
    normalizes_rows: The logits do not depend on the norms of the weight's rows, so `needs_linear_head` rejects it.
"""

replay = partial(register_component, "replay")
"""Register `(task: TaskContext) -> ImageSet`, which builds the training set of each task after the first.

Args:
    needs_exemplars: Submission rejects `selector: none`.
"""

rebalance = partial(register_component, "rebalance")
"""Register a generator function `(task: TaskContext, train_phase: Callable[[Phase], None])` that yields once.

In each task with old classes, the task's training and exemplar selection run at the `yield`.

Args:
    needs_exemplars: Submission rejects `selector: none`.
    needs_linear_head: Submission rejects a head with `normalizes_rows`.
"""

metric = partial(register_component, "metric")
"""Register `(outputs: Outputs) -> float | None`, a metric that is computed after every scored task.

`outputs` covers the evaluation images, and its `logits` are the corrector's scores. A result that is not finite fails
the run. None means that the metric is undefined after this task.

Args:
    needs_tasks: A second argument lists the `range` of the classes that each scored task so far introduced.
    lower_is_better: Rankings put the lowest value first.
"""

network = partial(register_component, "network")
"""Register `(shape: Shape) -> nn.Module`, which builds a backbone for images of `shape` (height, width, channels).

The module maps images of shape (N, channels, height, width) to features of shape (N, D). If it has a true
`kaiming_head` attribute, the linear head gets Kaiming normal initialization. `Backbone` reads its optional
`stage_names` attribute, and splits it by its optional `list_layers()`, a dict of modules to apply in order.

Args:
    normalizes_itself: The network receives pixels in [0, 1] instead of normalized ones.
    probe: Options with which the network's size and cost are measured, if its defaults are not suitable.
"""

augmentation = partial(register_component, "augmentation")
"""Register `(images: Tensor, generator: torch.Generator) -> Tensor`, a training augmentation.

The input and the result have shape (N, height, width, channels) and values from 0 to 255. One call may cover several
batches.

Args:
    mixes: The function receives exactly one batch and returns `Mixed`.
"""

optimizer = partial(register_component, "optimizer")
"""Register `(parameters, momentum, weight_decay) -> torch.optim.Optimizer`.

It is called in every phase, once for each group of parameters with the same `lr_factors` value. `momentum` and
`weight_decay` come from the spec. The engine sets the learning rate before each epoch.
"""

schedule = partial(register_component, "schedule")
"""Register `(losses: list[float], epochs: int) -> float`, a learning rate schedule.

It is called before each epoch with the mean loss of each finished epoch of the phase, and the phase's epoch count. It
returns the factor by which the phase's learning rate is multiplied.
"""

selector = partial(register_component, "selector")
"""Register `(images: Outputs, count: int, generator: torch.Generator) -> Tensor`, an exemplar selector.

It is called once for each new class, with the outputs on that class's training images. It returns at least `count`
distinct row indices of `images`, best first. Any other result fails the run. An option of type `Augmented` determines
whether the images are augmented.
"""

loss = partial(register_component, "loss")
"""Register `(step: Step) -> Tensor`, which returns the scalar to minimize.

A CUDA graph may replay it, so the result must depend only on the tensors of `step`.

Args:
    needs_teacher: `Step.teacher_features` and `Step.teacher_logits` are set.
    needs_exemplars: Submission rejects `selector: none`.
    needs_logits: `Step.stored_logits` holds the logits that were stored with each exemplar.
    records_logits: Those logits come from a training step instead of a pass after the task.
    skips_first_task: Task 0 uses plain cross-entropy, so the base stage is shared.
    masks_unseen: Classes that are not scored are masked, whatever `training.mask_unseen` is.
    masks_absent: As for `method`.
"""

corrector = partial(register_component, "corrector")
"""Register `(review: Review) -> Predictor`, which corrects predictions without changing the network.

It is called after every scored task, in order, and again for each of them when a run resumes. An option of type
`Augmented` determines whether the images of `review` are augmented.

Args:
    needs_exemplars: It calls `Review.exemplars`, so submission rejects `selector: none`.
    needs_training: It only adjusts logits, so it cannot compensate for a network with 0 training epochs.
    needs_linear_head: Submission rejects `head: cosine`.
    kept_values: The dimensions of each large tensor in `Review.notes`, as option names, `"features"` or `"classes"`.
        A byte budget reserves 4 bytes for each of these values.
"""

generator = partial(register_component, "generator")
"""Register `(shape: Shape, classes: int) -> Gan`, which builds a GAN for generative replay of `classes` classes.

It must have the options `width`, `iterations`, `batch_size`, `critic_steps` and `seed`.

Args:
    per_task: One generator covers all classes of a task, instead of one class.
"""

Predictor = Callable[[Tensor, Tensor], Tensor]
"""A function from features (N, D) and masked logits (N, C) to scores (N, C). The highest score is the prediction.

To be exportable it must be a top-level function, or a `functools.partial` of one with tensors as keyword arguments.
"""


@dataclass
class Review:
    """The inputs of a corrector, after a task's training and exemplar selection. It contains no evaluation image.

    Its tensors and outputs are copies, which the corrector may modify.

    Attributes:
        old: The class indices of earlier scored tasks.
        new: The class indices that this task adds.
        new_images: Returns the outputs on the task's training images. They may include old classes.
        exemplars: Returns the outputs on the exemplars of old and new classes. Raises `CilError` if there are none.
        head_weight: The weight of the method's head, of shape (C, D).
        head_bias: The bias of the method's head, of shape (C,).
        class_counts: The number of images of each class in the task's training set, of shape (C,).
        generator: A random generator seeded for this task.
        notes: The corrector's state, which persists across tasks and counts towards the run's `memory_bytes`.
        earlier_counts: For each class before `new`, its number of training images in earlier tasks.
    """

    old: range
    new: range
    new_images: Callable[[], Outputs]
    exemplars: Callable[[], Outputs]
    head_weight: Tensor
    head_bias: Tensor
    class_counts: Tensor
    generator: torch.Generator
    notes: dict[str, Tensor] = field(default_factory=dict)
    earlier_counts: Sequence[int] = ()

    def note(self, name: str, blank: Tensor) -> Tensor:
        """Return the state tensor `notes[name]`, creating or resizing it if necessary.

        Args:
            name: The key in `notes`.
            blank: The initial value. A stored tensor of another shape, as after a model gains classes, is resized to
                the shape of `blank`, which supplies the added elements.

        Returns:
            The stored tensor, to be modified in place.
        """
        self.notes[name] = resize_tensor(blank, self.notes.get(name, blank))
        return self.notes[name]

    def shares(self, labels: Tensor) -> Tensor:
        """Return the weight of a set of images in each class's running mean.

        Args:
            labels: The class index of each image, of shape (N,).

        Returns:
            `count / (count + earlier_counts)` for each class, of shape (C, 1), where `count` counts the class in
            `labels`.
        """
        counts = torch.bincount(labels, minlength=len(self.head_bias))
        earlier_counts = resize_tensor(torch.zeros_like(counts), counts.new_tensor(self.earlier_counts))
        return (counts / (counts + earlier_counts).clamp(min=1))[:, None]


def resize_tensor(initial_value: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor` cropped or padded to the shape of `initial_value`, which supplies the padding."""
    if tensor.shape == initial_value.shape:
        return tensor
    overlap = tuple(map(slice, map(min, tensor.shape, initial_value.shape)))
    result = initial_value.clone()
    result[overlap] = tensor[overlap]
    return result


def store_as[Function: Callable[..., Tensor]](name: str) -> Callable[[Function], Function]:
    """Return a decorator that fixes the name under which checkpoints and model files refer to a predictor function.

    The default is the function's `__name__`, so renaming the function would make stored files unreadable. The names of
    the function's keyword parameters are stored too.

    Args:
        name: The stored name, which must not contain a dot.
    """

    def set_stored_name(function: Function) -> Function:
        vars(function)["stored_name"] = name
        return function

    return set_stored_name


@store_as("uncorrected")
def uncorrected(features: Tensor, logits: Tensor) -> Tensor:
    """A `Predictor` that returns `logits` unchanged."""
    return logits


@store_as("linear")
def linear(features: Tensor, logits: Tensor, *, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a linear head to the features. `partial(linear, weight=..., bias=...)` is an exportable `Predictor`.

    Args:
        features: The features, of shape (N, D).
        logits: Ignored.
        weight: The head's weight, of shape (C, D).
        bias: The head's bias, of shape (C,).

    Returns:
        `features @ weight.T + bias`, of shape (N, C).
    """
    return torch.addmm(bias, features, weight.T)


def widened(weight: Tensor, bias: Tensor, first: int, classes: int) -> dict[str, Tensor]:
    """Pad a linear head for K consecutive classes to one for all classes. The added rows score negative infinity.

    Args:
        weight: The head's weight, of shape (K, D).
        bias: The head's bias, of shape (K,).
        first: The class index of the head's first row.
        classes: The total number of classes.

    Returns:
        The keyword arguments `weight` and `bias` of `linear`.
    """
    padding = first, classes - first - len(bias)
    return {"weight": F.pad(weight, (0, 0, *padding)), "bias": F.pad(bias, padding, value=-torch.inf)}
