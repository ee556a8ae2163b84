"""A cache of the outputs of a method's frozen branches on the evaluation images."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from cilcore.errors import CilError
from cilcore.learn.data.images import ImageSet
from cilcore.learn.method.base import Method, autocast
from cilcore.learn.method.outputs import Outputs
from cilcore.learn.method.task import TaskContext
from cilcore.learn.runtime.rng_streams import RNG_STREAM_EVALUATE


class BranchCache:
    """Batches each task's images separately, so that a resumed run computes bitwise identical features."""

    def __init__(self) -> None:
        self._features_by_task = defaultdict[int, list[Tensor]](list)
        self._probes: dict[int, Tensor] = {}

    def compute_outputs(
        self, method: Method, task: TaskContext, images: ImageSet, rows_by_task: list[Tensor]
    ) -> Outputs:
        """Return the result of `task.outputs(images)`, running each branch only on images that are not cached."""
        branches = method.eval().branches()
        rows_by_task = [rows[images.samples.indices[rows].argsort()] for rows in rows_by_task]
        for branch_index, branch in enumerate(branches):
            probe = _compute_branch_features(branch, task, images.take(rows_by_task[0][:1]))
            if not self._probes.setdefault(branch_index, probe).allclose(probe, atol=1e-5, equal_nan=True):
                raise CilError(f"branch {branch_index} changed in task {task.number}; freeze it, or move it to `join`")
        for task_index, rows in enumerate(rows_by_task):
            cached = self._features_by_task[task_index]
            cached += [_compute_branch_features(branch, task, images.take(rows)) for branch in branches[len(cached) :]]

        sorted_rows, order = torch.cat(rows_by_task).sort(stable=True)  # An image may belong to several tasks.
        inverse_order = order[torch.searchsorted(sorted_rows, torch.arange(len(images), device=order.device))]
        branch_features = [
            torch.cat(chunks)[inverse_order] for chunks in zip(*self._features_by_task.values(), strict=True)
        ]
        batches = zip(*(tensor.split(task.recipe.training.batch_size) for tensor in branch_features), strict=True)

        def forward(batch: Tensor) -> tuple[Tensor, Tensor]:
            with autocast(batch):
                features = method.join(batch, next(batches)).float()
            return features, method.classify(features)

        return task.outputs(images, forward, purpose=RNG_STREAM_EVALUATE)


def _compute_branch_features(branch: Callable[[Tensor], Tensor], task: TaskContext, images: ImageSet) -> Tensor:
    features = []
    for batch, _ in task.batches(images, task.recipe.training.batch_size):
        with autocast(batch):
            features.append(branch(batch).float())
    return torch.cat(features)
