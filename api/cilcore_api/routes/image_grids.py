"""Routes that render image grids of a run's exemplars and generated images."""

import base64
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection

from cilcore.data.dataset_store import BUILTIN_NAMES
from cilcore.errors import InvalidInput, NotFound
from cilcore.export import image_grids
from cilcore.results.records import ScoredTask
from cilcore.spec.dataset_info import DatasetInfo, Label
from cilcore.spec.study import ResolvedArm
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.results import reading
from cilcore_api.service import Service, ServiceDep

router = APIRouter(tags=["runs"])
PNG: dict[int | str, Any] = {200: {"content": {"image/png": {}}}}
Task = Annotated[int | None, Query(ge=0, description="Task index. Defaults to the last one that stored exemplars.")]
ClassOffset = Annotated[int, Query(ge=0, description="Number of the task's classes to skip.")]


@router.get("/runs/{run_id}/exemplars.png", response_class=Response, responses=PNG)
def get_exemplars(
    service: ServiceDep,
    run_id: str,
    task: Task = None,
    view: Annotated[Literal["clean", "trained"], Query(description="`trained` adds the arm's noise.")] = "clean",
    offset: ClassOffset = 0,
) -> Response:
    """Render up to 20 exemplars, in selection order, for each of up to 20 classes of a task, one row per class.

    The headers `Sheet-Rows` and `Sheet-Columns` give the grid size. Mislabeled exemplars have a red border, and
    `Sheet-Mislabelled` gives their number in the task.
    """
    with service.database.read() as connection:
        run = reading.get_run_details(connection, run_id)
        arm, dataset = _read_arm_and_dataset(connection, run)
    if task is None:
        task = max((details.task for details in run.details if any(details.chosen)), default=None)
    scored = _find_scored_task(run, task)
    details = next(details for details in run.details if details.task == scored.task)
    classes, exemplar_indices = scored.classes + details.recurring_classes, details.chosen
    _check_class_offset(offset, scored.task, classes)
    if not any(exemplar_indices[offset:]):
        raise NotFound(f"run {run.id} stored no exemplars in task {scored.task}")
    directory = _get_dataset_directory(service, arm, dataset, exemplar_indices)
    mislabeled = image_grids.find_mislabeled_exemplars(
        directory, exemplar_indices, [dataset.labels.index(label) for label in classes]
    )
    noise = image_grids.get_training_noise(arm, scored.task) if view == "trained" else None
    grid = image_grids.render_exemplar_grid(directory, exemplar_indices[offset:], noise, mislabeled)
    return Response(
        grid.png, media_type="image/png", headers=grid.headers | {"Sheet-Mislabelled": str(len(mislabeled))}
    )


@router.get("/runs/{run_id}/generated.png", response_class=Response, responses=PNG)
def get_generated(
    service: ServiceDep, run_id: str, task: Annotated[int, Query(ge=0)], offset: ClassOffset = 0
) -> Response:
    """Render generator samples for up to 20 classes of a task, one row per class, in the task's class order."""
    with service.database.read() as connection:
        run = reading.get_run_details(connection, run_id)
        classes = _find_scored_task(run, task).classes
        _check_class_offset(offset, task, classes)
        classes = classes[offset : offset + image_grids.MAX_ROWS]
        records = reading.list_generator_records(connection, run_id, classes)
        _, dataset = _read_arm_and_dataset(connection, run)
    by_class: dict[int | str, Any] = {}
    for record in records:
        pixels = np.frombuffer(base64.b64decode(record.details.samples or ""), np.uint8)
        groups = pixels.reshape(len(record.facts.classes), -1, *dataset.shape)
        by_class |= dict(zip(record.facts.classes, groups, strict=True))
    # With a class missing, the rows would no longer match the task's classes.
    if not classes or not by_class.keys() >= set(classes):
        raise NotFound(f"this service has no generated images for task {task} of run {run_id}")
    grid = image_grids.render_sample_grid([by_class[label] for label in classes])
    return Response(grid.png, media_type="image/png", headers=grid.headers)


def _read_arm_and_dataset(connection: Connection, run: reading.RunInDetail) -> tuple[ResolvedArm, DatasetInfo]:
    experiment = lifecycle.get_experiment(connection, run.experiment_id)
    arm = next(arm for arm in experiment.spec["arms"] if (arm["condition"], arm["name"]) == (run.condition, run.arm))
    return ResolvedArm(**arm), DatasetInfo(**experiment.provenance["datasets"][arm["dataset_hash"]])


def _find_scored_task(run: reading.RunInDetail, task: int | None) -> ScoredTask:
    scored = next((scored for scored in reversed(run.tasks) if task in (None, scored.task)), None)
    if scored is None:
        raise NotFound(f"run {run.id} has not scored {'any task' if task is None else f'task {task}'}")
    return scored


def _check_class_offset(offset: int, task: int, classes: list[Label]) -> None:
    if offset and offset >= len(classes):
        raise InvalidInput("offset", f"task {task} has only {len(classes)} classes")


def _get_dataset_directory(
    service: Service, arm: ResolvedArm, dataset: DatasetInfo, exemplar_indices: list[list[int]]
) -> Path:
    """Return the dataset's directory and validate `exemplar_indices`. For an imported run, either can be invalid."""
    directory = service.datasets.get_local_directory(arm.dataset_hash)
    stored = service.datasets.read_info(arm.dataset_hash)
    if directory is None or stored is None:
        height, width, _ = dataset.shape
        command = f"cil dataset add {arm.dataset} PATH" + (f" --size {height}" if height == width else "")
        hint = "its first study downloads them" if arm.dataset_hash in BUILTIN_NAMES else f"`{command}` adds them"
        raise NotFound(f"this service does not have the images of {arm.dataset}; {hint}")
    image_count = sum(stored.train_counts)
    if not all(0 <= index < image_count for indices in exemplar_indices for index in indices):
        raise NotFound(f"the run has exemplar indices outside the {image_count:,} training images of {arm.dataset}")
    return directory
