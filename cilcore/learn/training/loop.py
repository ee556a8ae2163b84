"""The training loop, which runs every phase of every method."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Generator, Tensor

from cilcore.learn.method.phase import Phase
from cilcore.learn.method.task import TaskContext
from cilcore.learn.method.training_logits import TrainingLogits
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.rng_streams import (
    RNG_STREAM_AUGMENT,
    RNG_STREAM_DROPOUT,
    RNG_STREAM_SHUFFLE,
    RNG_STREAM_TRAINING_LOGITS,
)
from cilcore.learn.training.model_state import ModelState
from cilcore.scheduling.jobs import StepCallback
from cilcore.spec.protocol import count_steps_per_epoch


@dataclass
class TrainingHistory:
    """Statistics accumulated over a task's phases."""

    loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    image_count: int = 0
    seconds: float = 0.0
    scalars: list[dict[str, float | None]] = field(default_factory=list)
    """The means of `Batch.log_scalar` in each epoch."""
    phase_count: int = 0
    optimized_parameters: set[str] = field(default_factory=set)
    """The names of the parameters that were in an optimizer."""
    parameters_with_gradients: set[str] = field(default_factory=set)
    """The names of the parameters that received a gradient."""
    trainable_count: int | None = None
    """The number of values in those parameters, excluding modules that existed only during the task."""

    def get_epoch_scalars(self) -> dict[str, list[float | None]]:
        names = sorted({name for means in self.scalars for name in means})
        return {name: [means.get(name) for means in self.scalars] for name in names}


def train_phase(
    model_state: ModelState, task: TaskContext, phase: Phase, history: TrainingHistory, on_step: StepCallback
) -> None:
    """Train one phase, and add its statistics to `history`."""
    seed_suffix = str(history.phase_count or "") if phase.seed_name is None else phase.seed_name
    history.phase_count += 1
    if not (phase.epochs and len(phase.images)):
        return
    task.invalidate_output_cache()

    def make_rngs() -> tuple[Generator, Generator]:
        return task.rng(RNG_STREAM_SHUFFLE + seed_suffix), task.rng(RNG_STREAM_AUGMENT + seed_suffix)

    first_batch = next(_iterate_batches(task, phase, *make_rngs()))
    step = model_state.begin_phase(phase, first_batch, task.seeds.derive_seed(RNG_STREAM_DROPOUT + seed_suffix))
    inputs = {field_name: getattr(step.batch, field_name) for field_name in first_batch}
    schedule = registry.bind_options("schedule", phase.schedule)
    losses = list[float]()
    epoch_rngs = make_rngs()
    start_time = time.perf_counter()
    recorder = None
    latest_logits = step.batch.latest_logits
    if latest_logits is not None and task.training_logits is None:
        recorder = TrainingLogits(
            task.new_images.samples.indices, len(task.mask), phase.epochs, task.rng(RNG_STREAM_TRAINING_LOGITS)
        )
        task.training_logits = recorder.logits
    for epoch in range(1, phase.epochs + 1):
        history.lr.append(phase.lr * schedule(losses, phase.epochs) * min(1, epoch / (phase.warmup_epochs + 1)))
        step.begin_epoch(history.lr[-1])
        step_count = 0
        for batch in _iterate_batches(task, phase, *epoch_rngs):
            for field_name, tensor in inputs.items():
                tensor.copy_(batch[field_name])
            step()
            if recorder and latest_logits is not None:
                recorder.record_batch(epoch, batch["indices"], latest_logits)
            step_count += 1
            on_step(phase.batch_size)
        losses.append(step.loss_sum.item() / step_count)
        history.scalars.append(step.scalars.compute_means())
        history.image_count += step_count * phase.batch_size
        if not math.isfinite(losses[-1]):
            raise task.make_divergence_error("the loss is", epoch)

    history.loss += losses
    history.seconds += time.perf_counter() - start_time
    history.optimized_parameters |= step.optimized_parameters
    history.parameters_with_gradients |= step.parameters_with_gradients
    weights = [
        tensor
        for tensor in model_state.get_checkpoint_tensors().values()
        if tensor.is_floating_point() and tensor.itemsize > 1
    ]
    if not torch.stack(torch._foreach_norm(weights)).isfinite().all():
        raise task.make_divergence_error("the weights are")


def _iterate_batches(
    task: TaskContext, phase: Phase, shuffle_rng: Generator, augment_rng: Generator
) -> Iterator[dict[str, Tensor]]:
    """Yield one epoch's batches, all of the same size, as dicts of `Batch` fields."""
    source = phase.images.source
    samples = phase.images.samples
    batch_size = phase.batch_size
    device = shuffle_rng.device
    if phase.sampler:
        order = phase.sampler(samples.labels, shuffle_rng)
    else:
        order = torch.randperm(samples.size, generator=shuffle_rng, device=device)
    step_count = count_steps_per_epoch(task.recipe.training.model_copy(update={"batch_size": batch_size}), len(order))
    order = order[torch.arange(step_count * batch_size, device=device) % len(order)]
    chunk_size = batch_size if source.mixes else source.get_chunk_size(device, batch_size)
    chunk_images = source.read_chunks(samples.indices[order], chunk_size, augment_rng)
    for chunk, (images, mixing_mask) in zip(order.split(chunk_size), chunk_images, strict=True):
        indices, labels, logits = samples.take(chunk)
        fields = {"images": images, "labels": labels, "indices": indices, "sample_ids": source.get_sample_ids(indices)}
        if logits is not None:
            fields["stored_logits"] = logits
        for start in range(0, len(chunk), batch_size):
            batch = {name: tensor[start : start + batch_size] for name, tensor in fields.items()}
            if mixing_mask is not None:
                batch |= {
                    "images": images.roll(1, 0).lerp(images, mixing_mask.to(images.dtype)),
                    "mixup_lambda": mixing_mask.mean(),
                }
            if phase.transform:
                batch["images"], batch["labels"] = phase.transform(batch["images"], batch["labels"], augment_rng)
            yield batch
