"""The baseline of `cil bench methods`: `cil run`, with every phase trained by a plain loop as in PyCIL and LAMDA-PILOT.

The loop uses a DataLoader with PIL transforms, a torch optimizer and eager execution. The method's layers, its
evaluation and its exemplar selection are cilcore's. The measured time includes the start of the loader's workers.

usage: python -m cilcore.learn.baselines.plain_loop LOADER_WORKERS ARGUMENTS_OF_CIL...
"""

import runpy
import sys
import time
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader
from torchvision import transforms

from cilcore.learn.baselines.replay import PilImages
from cilcore.learn.method.phase import Phase
from cilcore.learn.method.task import TaskContext
from cilcore.learn.plugins import registry
from cilcore.learn.training.loop import TrainingHistory
from cilcore.learn.training.model_state import ModelState


def build_loader(task: TaskContext, phase: Phase, worker_count: int) -> DataLoader[Any]:
    source = phase.images.source
    assert source.scale is not None
    sd = 1 / (255 * source.scale[0].cpu())
    mean = -torch.as_tensor(source.shift)[0].cpu() * sd
    size = task.recipe.network.options.get("size")
    crop = transforms.RandomResizedCrop(size) if size else transforms.RandomCrop(source.shape[0], padding=4)
    steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(mean, sd)]
    pixels = source.gather_pixels(phase.images.samples.indices).cpu().numpy()
    images = PilImages(pixels, phase.images.labels.cpu().numpy(), steps)
    return DataLoader(
        images,
        min(phase.batch_size, len(images)),
        shuffle=True,
        drop_last=True,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        pin_memory=task.mask.is_cuda,
    )


def train_phase(
    worker_count: int, state: ModelState, task: TaskContext, phase: Phase, history: TrainingHistory, _on_step: Any
) -> None:
    task.invalidate_output_cache()
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default, which the engine disables.
    parameters = state.prepare_phase(phase)
    optimizer: torch.optim.Optimizer = (
        torch.optim.Adam(parameters)
        if phase.optimizer.kind == "adam"
        else torch.optim.SGD(parameters, momentum=0.9, weight_decay=phase.weight_decay)
    )
    start_time = time.perf_counter()
    loader = build_loader(task, phase, worker_count)
    device = task.mask.device
    template = state.make_batch(phase, dict.fromkeys(("images", "labels", "indices", "sample_ids"), task.mask))
    losses = list[float]()
    for _ in range(phase.epochs):
        optimizer.param_groups[0]["lr"] = phase.lr * registry.bind_options("schedule", phase.schedule)(
            losses, phase.epochs
        )
        for images, labels in loader:
            batch = template._replace(images=images.to(device).to(phase.images.source.dtype), labels=labels.to(device))
            loss = (phase.loss or state.method.loss)(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.image_count += len(labels)
        losses.append(loss.item())
    history.seconds += time.perf_counter() - start_time


if __name__ == "__main__":
    with (
        mock.patch("cilcore.learn.training.trainer.train_phase", partial(train_phase, int(sys.argv.pop(1)))),
        mock.patch("cilcore.learn.method.base.convert_convolutions", lambda method: method),
    ):
        runpy.run_module("cilcore", run_name="__main__")
