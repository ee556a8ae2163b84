"""Per-class Gaussians of features, and the alignment of a head on their samples."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from cilcore.learn.data.images import ImageSet
from cilcore.learn.method.phase import Phase
from cilcore.learn.method.task import TaskContext

RNG_STREAM_FEATURES = "features"  # Stored: it determines the seed.


def fit_class_gaussians(features: Tensor, labels: Tensor, classes: range, ridge: float = 1e-4) -> tuple[Tensor, Tensor]:
    """Fit a Gaussian to the features of each of K classes.

    Args:
        features: The features, of shape (N, D).
        labels: The class index of each row, of shape (N,).
        classes: The classes to fit. Each must have at least one row.
        ridge: The constant added to the diagonal of each covariance matrix.

    Returns:
        The means, of shape (K, D), and the Cholesky factors of the covariance matrices, of shape (K, D, D).
    """
    means = []
    roots = []
    for label in classes:
        rows = features[labels == label].double()
        covariance = rows.T.cov(correction=min(1, len(rows) - 1))
        covariance.diagonal().add_(ridge)
        means.append(rows.mean(0).float())
        roots.append(torch.linalg.cholesky(covariance).float())
    return torch.stack(means), torch.stack(roots)


def sample_class_gaussians(means: Tensor, roots: Tensor, count: int, generator: Generator) -> Tensor:
    """Sample the Gaussians of `fit_class_gaussians`.

    Args:
        means: The means, of shape (K, D).
        roots: The Cholesky factors, of shape (K, D, D).
        count: The number of samples of each class.
        generator: A generator on the device of `means`.

    Returns:
        The samples, class by class, of shape (K * `count`, D).
    """
    samples = means.new_empty(len(means), count, means.shape[1])
    for rows, mean, root in zip(samples, means, roots, strict=True):
        rows.copy_(mean + torch.randn(rows.shape, generator=generator, device=generator.device) @ root.T)
    return samples.flatten(0, 1)


def scale_means_by_age(means: Tensor, task_classes: Sequence[range]) -> Tensor:
    """Scale class means down by up to 10%, in proportion to the age of their task.

    Args:
        means: The means, with one row for each class index.
        task_classes: The classes of each task, oldest first.

    Returns:
        The scaled rows of `task_classes`.
    """
    tasks = enumerate(task_classes, start=1)
    return torch.cat([(0.9 + 0.1 * number / len(task_classes)) * means[classes] for number, classes in tasks])


def make_alignment_phase(
    task: TaskContext,
    means: Tensor,
    roots: Tensor,
    *,
    epochs: int,
    samples_per_class: int = 256,
    pool_epochs: int | None = None,
    **changes: Any,
) -> Phase:
    """Create a phase whose `batch.images` are features sampled from the Gaussians of the old and new classes.

    Args:
        task: The current task.
        means: The means of the K classes from `task.old.start` to `task.new.stop`, of shape (K, D).
        roots: Their Cholesky factors, of shape (K, D, D).
        epochs: The number of epochs.
        samples_per_class: The mean number of samples of each class in an epoch, and the default batch size.
        pool_epochs: Each epoch is a random subset of a pool of this many epochs of samples. The default is `epochs`.
        **changes: As for `TaskContext.phase`, usually `parameters` and `loss`. The default schedule is `cosine`,
            without warm-up.

    Returns:
        The phase, for `Method.phases` to yield.
    """
    pool_epochs = max(1, min(epochs, pool_epochs or epochs))
    count = samples_per_class * pool_epochs
    samples = sample_class_gaussians(means, roots, count, task.rng(RNG_STREAM_FEATURES))
    labels = torch.arange(task.new.stop - len(means), task.new.stop, device=means.device).repeat_interleave(count)
    defaults = {"schedule": "cosine", "batch_size": samples_per_class, "sampler": partial(_sample_subset, pool_epochs)}
    return task.phase(ImageSet.of(samples, labels), epochs=epochs, **defaults | {"warmup_epochs": 0} | changes)


def _sample_subset(divisor: int, labels: Tensor, generator: Generator) -> Tensor:
    return torch.randperm(len(labels), generator=generator, device=labels.device)[: len(labels) // divisor]
