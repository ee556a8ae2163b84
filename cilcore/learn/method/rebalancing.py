"""Corrections of class imbalance that modify the network, so that they also apply to the next task's teacher.

Each is a generator function whose `yield` runs a task's training and exemplar selection, and works with any method.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.learn.data.images import SampleIndex
from cilcore.learn.method.memory import compute_class_ranks, shuffle_within_classes
from cilcore.learn.method.phase import Phase
from cilcore.learn.method.task import TaskContext
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.rng_streams import RNG_STREAM_VALIDATION_OUTPUTS, RNG_STREAM_VALIDATION_SPLIT
from cilcore.spec.constraints import NEW_CLASSES

NEWTON_STEPS = 30
L2_PENALTY = 1e-3  # A small validation set is often separable, and would have no finite optimum without it.

TrainPhase = Callable[[Phase], None]
register_rebalancing = partial(registry.register_component, "rebalance", part_of_engine=True)


def apply_rebalancing(task: TaskContext, train_phase: TrainPhase) -> AbstractContextManager[None]:
    if not (task.recipe.rebalance and task.old and len(task.new_images)):
        return nullcontext()
    return contextmanager(registry.bind_options("rebalance", task.recipe.rebalance.component))(task, train_phase)


@register_rebalancing("finetune", needs_exemplars=True)
def apply_balanced_finetuning(task: TaskContext, train_phase: TrainPhase) -> Iterator[None]:
    """Fine-tunes on the exemplars of all classes."""
    options = task.recipe.rebalance
    assert options
    yield
    train_phase(task.phase(task.exemplars, epochs=options.epochs, lr=task.phase().lr * options.lr_factor, seed_name=""))


@register_rebalancing("weight_align", needs_linear_head=True, requires=NEW_CLASSES)
def apply_weight_alignment(task: TaskContext, train_phase: TrainPhase) -> Iterator[None]:
    """Scales the head's new rows to the mean norm of the old ones."""
    yield
    _scale_new_rows(
        task, compute_alignment_factor(task.method.get_parameter("head.weight").detach(), task.old, task.new)
    )


@register_rebalancing("bic", needs_exemplars=True, needs_linear_head=True, requires=NEW_CLASSES)
def apply_bias_correction(task: TaskContext, train_phase: TrainPhase) -> Iterator[None]:
    """Fits a scale and an offset for the new logits on held-out images."""
    options = task.recipe.rebalance
    assert options
    train_samples, validation_samples = split_validation_set(task, options.hold_out)
    task.training_images = task.make_image_set(train_samples)
    yield
    if validation_samples.size:
        outputs = task.outputs(task.make_image_set(validation_samples), purpose=RNG_STREAM_VALIDATION_OUTPUTS)
        _scale_new_rows(task, *fit_bias(outputs.logits, outputs.labels, task.new))


def compute_alignment_factor(weight: Tensor, old: range, new: range) -> Tensor:
    """Return the factor of weight aligning: the mean norm of the `old` rows divided by that of the `new` rows."""
    norms = weight.norm(dim=1)
    return norms[old.start : old.stop].mean() / norms[new.start : new.stop].mean()


@torch.no_grad()
def _scale_new_rows(task: TaskContext, factor: Tensor, offset: Tensor | float = 0.0) -> None:
    weight = task.method.get_parameter("head.weight")
    bias = task.method.get_parameter("head.bias")
    new = slice(task.new.start, task.new.stop)
    weight[new] *= factor
    bias[new] = factor * bias[new] + offset
    task.invalidate_output_cache()


def split_validation_set(task: TaskContext, fraction: float) -> tuple[SampleIndex, SampleIndex]:
    """Return the training samples and BiC's validation samples, which are balanced over old and new classes."""
    samples = shuffle_within_classes(task.training_images.samples, task.rng(RNG_STREAM_VALIDATION_SPLIT))
    class_sizes = torch.bincount(samples.labels)
    validation_count = max(1, round(fraction * int(class_sizes[task.old.start : task.old.stop].max())))
    is_validation = compute_class_ranks(samples.labels) < (class_sizes[samples.labels] - 1).clamp(max=validation_count)
    return samples.take(~is_validation), samples.take(is_validation)


def fit_bias(logits: Tensor, labels: Tensor, new: range) -> tuple[Tensor, Tensor]:
    """Fit BiC's alpha and beta for the logits of the `new` classes by Newton's method. The loss is convex."""
    is_new = torch.zeros(logits.shape[1], dtype=torch.float64, device=logits.device)
    is_new[new.start : new.stop] = 1
    logits = logits.double()

    def compute_loss(delta: Tensor) -> Tensor:
        corrected = logits + is_new * (delta[0] * logits + delta[1])
        return F.cross_entropy(corrected, labels) + L2_PENALTY * delta.square().sum()

    delta = is_new.new_zeros(2)
    for _ in range(NEWTON_STEPS):
        step = torch.linalg.solve(
            torch.autograd.functional.hessian(compute_loss, delta),
            torch.autograd.functional.jacobian(compute_loss, delta),
        )
        delta = min(
            (delta - step / 2**halvings for halvings in range(12)), key=lambda candidate: float(compute_loss(candidate))
        )
    return 1 + delta[0].float(), delta[1].float()
