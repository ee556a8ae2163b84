"""Routes that export the model of a succeeded run."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict
from sqlalchemy import Row

from cilcore.errors import Conflict
from cilcore.results import model_export
from cilcore.results.bundle import Provenance
from cilcore.spec.study import ResolvedArm, Study
from cilcore.storage.sql.experiments import lifecycle, retention
from cilcore.storage.sql.results import reading
from cilcore_api.service import Service, ServiceDep

router = APIRouter(tags=["runs"])


class ModelAvailability(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    obstacle: str | None
    """Why the run has no model, or null if it has one."""
    resume_obstacle: str | None
    """Why the model cannot learn more classes, or null if it can."""
    has_exemplars: bool
    """Whether the resumable file differs from the plain one."""
    file_name: str
    resumable_file_name: str


def _read_run(service: Service, run_id: str) -> tuple[Row[Any], Row[Any], str | None]:
    """Return the run's row, its experiment's row and the path of its last checkpoint."""
    with service.database.read() as connection:
        run = reading.find_run(connection, run_id)
        experiment = lifecycle.get_experiment(connection, run.experiment_id)
        return run, experiment, retention.get_last_checkpoint(connection, run.stage_key)


def _find_model_obstacle(run: Row[Any], experiment: Row[Any], checkpoint_path: str | None) -> str | None:
    if run.status != "succeeded":
        return f"the run's status is {run.status}; only a succeeded run has a model"
    if checkpoint_path:
        return None
    if lifecycle.IMPORTED_NOTE in experiment.notes:
        return "the run was imported from a bundle, which has no weights"
    reason = ", since its study has `keep: none`" if experiment.keep == "none" else ""
    return f"the run's weights were not kept{reason}; {model_export.RETRAIN_HINT}"


def _format_file_name(run: Row[Any], resumable: bool) -> str:
    return f"{run.experiment_id}-{run.number}{'-resumable' if resumable else ''}.safetensors"


@router.get("/runs/{run_id}/model/availability")
def get_model_availability(service: ServiceDep, run_id: str) -> ModelAvailability:
    """Return which of the run's model files can be downloaded, without reading its weights."""
    run, experiment, path = _read_run(service, run_id)
    arm = ResolvedArm.model_validate(experiment.spec["arms"][run.arm])
    has_exemplars = arm.selector.kind != "none"
    lacks_exemplars = has_exemplars and service.find_dataset_info(arm.dataset_hash) is None
    return ModelAvailability(
        obstacle=_find_model_obstacle(run, experiment, path),
        resume_obstacle=model_export.find_learning_obstacle(arm)
        or (model_export.MISSING_DATASET_MESSAGE if lacks_exemplars else None),
        has_exemplars=has_exemplars,
        file_name=_format_file_name(run, False),
        resumable_file_name=_format_file_name(run, True),
    )


@router.get("/runs/{run_id}/model", response_class=Response)
def get_model(service: ServiceDep, run_id: str, resumable: bool = False) -> Response:
    """Download a safetensors file with the weights, corrector, class names and preprocessing settings.

    With `resumable`, the file also contains the exemplars, which are training images, so that training can continue.
    """
    run, experiment, path = _read_run(service, run_id)
    if obstacle := _find_model_obstacle(run, experiment, path):
        raise Conflict(obstacle)
    provenance = Provenance.model_validate(experiment.provenance)
    # Prefer the stored dataset records, which include the class names.
    provenance.datasets = {
        content_hash: service.datasets.read_info(content_hash) or info
        for content_hash, info in provenance.datasets.items()
    }
    study = Study.model_validate(experiment.spec)
    card = model_export.build_model_card(study, provenance, run.arm, run.class_order, run.seed, run.final_accuracy)
    checkpoint = service.artifacts.read(path) if path else None
    get_image_directory = (
        partial(service.datasets.get_local_directory, study.arms[run.arm].dataset_hash) if resumable else None
    )
    content = model_export.build_model_file(
        card, checkpoint, run.score_key, service.artifacts, get_image_directory
    ).to_bytes()
    disposition = f'attachment; filename="{_format_file_name(run, resumable)}"'
    return Response(content, media_type="application/octet-stream", headers={"Content-Disposition": disposition})
