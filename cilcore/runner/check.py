"""Check on a tiny dataset that a plug-in's components run, export, resume, share no state and suit a GPU."""

import operator
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from cilcore.errors import CilError, InvalidInput
from cilcore.jsontypes import Json
from cilcore.learn.model import Model
from cilcore.learn.plugins import manifest
from cilcore.learn.plugins.loading import load_plugins
from cilcore.learn.runtime.gpu_simulation import simulate_device_placement, simulate_graphs
from cilcore.runner.study import run_study
from cilcore.scheduling.jobs import get_stage_directory
from cilcore.spec.catalog import CatalogEntry, get_components
from cilcore.spec.recipe import Recipe
from cilcore.spec.resolution.layers import merge_layers, to_nested_layers
from cilcore.storage.files.run_directory import export_model, format_run_id, gather_bundle, read_tasks

CLASS_NAMES = ["apple", "bear", "cloud", "dolphin", "forest", "house"]
CLASS_COUNT = len(CLASS_NAMES)
IMAGES_PER_CLASS = 12
IMAGE_SHAPE = (32, 32, 3)
BASE_SPEC = {"dataset": "check", "network": "convnet", "selector": "random", "memory": {"per_class": 4}}
SHORT_TRAINING = {
    "scenario": {"increment": 2},
    "training": {"batch_size": 8, "base": {"epochs": 2}, "incremental": {"epochs": 2}},
    "generator": {"width": 4, "iterations": 2, "batch_size": 4},
}
TINY_VIT = {"kind": "timm", "name": "test_vit", "pretrained": False, "size": 32}
TINY_CLIP = {"kind": "clip", "name": "test_clip"}
LOW_LEARNING_RATE = {"training": {"base": {"lr": 0.01}, "incremental": {"lr": 0.01}}}
GRAPH_TOLERANCE = 1e-4  # Recording a step may select other kernels, which round differently.


class _TaskResults(NamedTuple):
    training_values: list[float | None]
    """The losses and the logged values."""
    other_values: tuple[Any, ...]


class CheckResult(BaseModel):
    component: str
    check: str
    problem: str | None
    """Description of the failure. Null if the check passed."""


def check_plugin(file: Path, fields: Json) -> list[CheckResult]:
    """Run every check on every component that a plug-in registers.

    Args:
        file: Path of the plug-in.
        fields: Arm fields to set, for a component that requires a particular network or option.

    Returns:
        One result for each component and check.

    Raises:
        InvalidInput: The file cannot be loaded or registers no component.
    """
    load_plugins([])
    installed = manifest.list_entries(built_in=False)
    load_plugins([file])
    entries = [
        entry
        for entry in manifest.list_entries(built_in=False)
        if not any(entry is installed_entry for installed_entry in installed)
    ]
    if not entries:
        raise InvalidInput(str(file), "registers no component; see docs/own-methods.md")
    results: list[CheckResult] = []
    for entry in entries:
        with tempfile.TemporaryDirectory() as temp_directory:
            problems = _ComponentChecker(file, _build_arm(entry, fields), Path(temp_directory)).run_checks()
            results += (
                CheckResult(component=f"{entry.role} {entry.kind}", check=check_name, problem=problem)
                for check_name, problem in problems
            )
    return results


def _build_arm(entry: CatalogEntry, fields: Json) -> Json:
    field_paths = [field for field, (role, _) in get_components(Recipe()).items() if role == entry.role] or [entry.role]
    required_fields = {"replay": "gens"} if entry.role == "generator" else {}
    network = {"network": TINY_CLIP if entry.needs_text_encoder else TINY_VIT}
    network = network if entry.needs_vit or entry.needs_text_encoder else {}
    name = {"name": "check"}  # A generated name lists every field, so it may exceed the length limit.
    return merge_layers(
        name,
        *to_nested_layers(dict.fromkeys(field_paths, entry.kind)),
        SHORT_TRAINING,
        required_fields,
        network,
        fields,
    )


class _ComponentChecker:
    """Runs the checks of one component. Each study reloads the plug-in, as another process would."""

    def __init__(self, file: Path, arm: Json, temp_directory: Path) -> None:
        self._plugin_file = file
        self._arm = arm
        self._temp_directory = temp_directory
        rng = np.random.default_rng(0)
        self._labels = np.arange(CLASS_COUNT).repeat(IMAGES_PER_CLASS)
        prototypes = (
            rng.integers(60, 196, (CLASS_COUNT, 4, 4, 3)).repeat(IMAGE_SHAPE[0] // 4, 1).repeat(IMAGE_SHAPE[1] // 4, 2)
        )
        noisy = prototypes[self._labels] + rng.integers(-60, 60, (2, len(self._labels), *IMAGE_SHAPE))
        train, self._test_images = noisy.astype(np.uint8)
        np.savez(
            temp_directory / "data.npz",
            x_train=train,
            y_train=self._labels,
            x_test=self._test_images,
            y_test=self._labels,
            class_names=CLASS_NAMES,
        )

    def run_checks(self) -> Iterator[tuple[str, str | None]]:
        try:
            expected = self._run_study("alone", [1])
        except CilError as error:
            yield "runs", str(error)
            return
        yield "runs", None
        checks = {
            "exports": self._check_export,
            "resumes exactly": self._check_resume,
            "is the same after another run": self._check_isolation,
            "runs on a simulated GPU": self._check_device_placement,
            "is the same in a simulated CUDA graph": self._check_graphs,
        }
        for name, check in checks.items():
            try:
                yield name, check(expected)
            except Exception as error:
                yield name, str(error) if isinstance(error, CilError) else f"{type(error).__name__}: {error}"

    def _check_export(self, expected: list[_TaskResults]) -> str | None:
        (file := self._temp_directory / "model").write_bytes(
            export_model(self._temp_directory / "alone", format_run_id(0))
        )
        # Shuffle the images, as evaluation did during the run.
        model = Model(file, [self._plugin_file])
        rows = np.random.default_rng(0).permutation(len(self._labels))
        accuracy = np.mean(model.predict(self._test_images[rows]) == self._labels[rows])
        if accuracy != model.card.accuracy:
            return f"the model's accuracy is {accuracy:.3f}, and the run's was {model.card.accuracy:.3f}"
        return None

    def _check_resume(self, expected: list[_TaskResults]) -> str | None:
        output_directory = self._temp_directory / "alone"
        trajectory = gather_bundle([output_directory]).runs[0].trajectory
        stage_directory = output_directory / get_stage_directory(trajectory)
        tasks = list(read_tasks(output_directory, trajectory))
        for index, first_task in reversed(list(enumerate(tasks))):
            for file in [file for task in tasks[index:] for file in stage_directory.glob(f"{task}[-.]*")]:
                file.unlink()
            likely_reason = "it keeps state outside its parameters, buffers or notes"
            if difference := _describe_difference(expected, self._run_study("alone", [1]), likely_reason):
                return f"resumed before task {first_task}, {difference}"
        return None

    def _check_device_placement(self, expected: list[_TaskResults]) -> None:
        with simulate_device_placement():
            self._run_study("placement", [1], precision="bf16")

    def _check_graphs(self, expected: list[_TaskResults]) -> str | None:
        with simulate_graphs():
            actual = self._run_study("graphs", [1])
        likely_reason = "a training step reads or changes Python state, which a graph does not repeat; use a buffer"
        return _describe_difference(expected, actual, likely_reason, _has_close_training_values)

    def _check_isolation(self, expected: list[_TaskResults]) -> str | None:
        likely_reason = "it keeps state in a global or a class, or draws from a global generator"
        return _describe_difference(expected, self._run_study("after", [2, 1]), likely_reason)

    def _run_study(self, directory_name: str, class_orders: list[int], precision: str = "fp32") -> list[_TaskResults]:
        """Return the per-task results of the run on the last of `class_orders`."""
        compute = {"device": "cpu", "precision": precision, "threads": 1}
        spec = (
            BASE_SPEC
            | LOW_LEARNING_RATE
            | {"arms": [self._arm], "class_orders": class_orders, "keep": "all", "compute": compute}
        )
        data = {"check": self._temp_directory / "data.npz"}
        output_directory = self._temp_directory / directory_name
        for run in run_study(spec, data=data, lanes=1, out=output_directory, plugins=[self._plugin_file]).runs:
            if run.error:
                raise CilError(run.error)
        bundle = gather_bundle([output_directory])
        tasks = zip(bundle.stages[bundle.runs[-1].trajectory], bundle.runs[-1].scores, strict=True)
        return [
            _TaskResults(
                [*details.loss, *details.task_scalars.values(), *chain(*details.epoch_scalars.values())],
                (details.chosen, score.facts, score.details.confusion),
            )
            for details, score in ((task.details, score) for task, score in tasks)
        ]


def _has_close_training_values(first: _TaskResults, second: _TaskResults) -> bool:
    first_values, second_values = (np.array(task.training_values, dtype=float) for task in (first, second))
    return first_values.shape == second_values.shape and np.allclose(
        first_values, second_values, rtol=GRAPH_TOLERANCE, atol=GRAPH_TOLERANCE, equal_nan=True
    )


def _describe_difference(
    expected: list[_TaskResults],
    actual: list[_TaskResults],
    likely_reason: str,
    is_equal: Callable[[_TaskResults, _TaskResults], bool] = operator.eq,
) -> str | None:
    tasks = [task for task, pair in enumerate(zip(expected, actual, strict=True)) if not is_equal(*pair)]
    return f"task {tasks[0]} gave different results; most likely {likely_reason}" if tasks else None
