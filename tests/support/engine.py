"""Functions that run specs and call components in the test's process."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from cilcore.learn.parts import Outputs, Review, Step
from cilcore.learn.plugins import registry
from cilcore.runner.study import run_study
from cilcore.spec.recipe import ComponentConfig
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.specs import make_tiny_spec

SELECTOR_CORRECTOR_GRID = {"selector": ["random", "herding", "core_high"], "corrector": ["none", "il2m", "bic_an"]}
NOISY_SPEC = make_tiny_spec(
    noise={"variance": 0.01}, training={"augment": "crop_flip", "base": {"epochs": 2}, "incremental": {"epochs": 2}}
)


def run_spec(spec, **options):
    return [run.model_dump(mode="json") for run in run_study(spec, **{"lanes": 1} | options).runs]


def run_on_small_dataset(spec, **options):
    """Run `spec` on a synthetic dataset with the class count and image shape of digits, but 170 images."""
    with tempfile.TemporaryDirectory() as directory:
        file = write_synthetic_dataset(Path(directory) / "small.npz", range(10), size=17, shape=(8, 8, 1))
        return run_spec(spec | {"dataset": "small"}, data={"small": file}, **options)


def load_stage_losses(directory):
    """Return the epoch losses of each task, by stage key, from a `cil run` directory."""
    return {key: [record.details.loss for record in stage] for key, stage in gather_bundle([directory]).stages.items()}


def load_task_records(directory, kind="trajectory"):
    """Return the task records of the first run in a `cil run` directory."""
    bundle = gather_bundle([directory])
    return bundle.stages[getattr(bundle.runs[0], kind)]


def write_synthetic_dataset(file, labels, size=20, shape=(8, 8, 3), **extra_arrays):
    """Write a dataset in which each class is one random image plus noise. `size` is a count, or one per class."""
    rng = np.random.default_rng(0)
    templates = rng.integers(30, 226, (len(labels), *shape))

    def make_split(count):
        class_indices = np.arange(len(labels)).repeat(count)
        images = templates[class_indices] + rng.integers(-30, 30, (len(class_indices), *shape))
        return images.astype(np.uint8), np.array(labels)[class_indices]

    x_train, y_train = make_split(size)
    x_test, y_test = make_split(4)
    np.savez(file, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, **extra_arrays)
    return file


def bind_component(role, kind, **options):
    return registry.bind_options(role, ComponentConfig(kind=kind, **options))


def to_float_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def make_outputs(labels, features=None, logits=None):
    zeros = [[0.0] * (max(labels) + 1)] * len(labels)
    return Outputs(to_float_tensor(features or zeros), to_float_tensor(logits or zeros), torch.tensor(labels))


def make_review(old, new, new_images=None, exemplars=None, classes=None, **overrides):
    classes = classes or new.stop
    head = {
        "head_weight": torch.zeros(classes, 1),
        "head_bias": torch.zeros(classes),
        "class_counts": torch.ones(classes),
    }
    generator = torch.Generator().manual_seed(0)
    return Review(
        old=old,
        new=new,
        new_images=lambda: new_images,
        exemplars=lambda: exemplars,
        generator=generator,
        **head | overrides,
    )


def make_step(logits, labels, old, class_counts, **overrides):
    fields = {
        "logits": to_float_tensor(logits),
        "labels": torch.tensor(labels),
        "old": torch.tensor(old),
        "class_counts": to_float_tensor(class_counts),
    }
    return Step(
        **dict.fromkeys(Step._fields) | fields | {name: to_float_tensor(value) for name, value in overrides.items()}
    )
