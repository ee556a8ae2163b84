"""Routes that plan, submit, monitor, modify and delete experiments."""

import asyncio
import time
from collections.abc import AsyncIterable
from typing import Annotated, Any

from fastapi import APIRouter, BackgroundTasks, Depends, Header, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from cilcore.errors import InvalidInput, NotFound
from cilcore.jsontypes import Json
from cilcore.results.bundle import Provenance
from cilcore.scheduling.cost_bounds import CostBounds
from cilcore.spec import files, limits
from cilcore.spec.resolution.editable_spec import ArmDifferences, build_editable_spec, list_arm_differences
from cilcore.spec.resolution.overrides import OverriddenField
from cilcore.spec.study import Extension, Spec, Study
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS
from cilcore.storage.sql.experiments import lifecycle, overview
from cilcore.storage.sql.experiments.costs import Cost
from cilcore.storage.sql.experiments.lifecycle import Submission
from cilcore.storage.sql.experiments.overview import ExperimentState
from cilcore.storage.sql.tables import ACTIVE_RUN_STATUSES
from cilcore_api import deletion, submissions
from cilcore_api.authorization import CallerDep
from cilcore_api.requests import (
    Page,
    PaginationDep,
    build_json_body_dependency,
    describe_request_body,
    iter_body_chunks,
)
from cilcore_api.routes.datasets import ChangedDataset, find_changed_datasets
from cilcore_api.service import Service, ServiceDep

router = APIRouter(tags=["experiments"])
EVENT_INTERVAL_SECONDS = 0.5


async def _read_spec_document(request: Request) -> Any:
    if "yaml" not in request.headers.get("content-type", ""):
        return await build_json_body_dependency().dependency(request)
    content = b"".join([chunk async for chunk in iter_body_chunks(request, limits.MAX_YAML_BYTES)])
    return await run_in_threadpool(files.parse_document, content, "body")


SpecDocument = Annotated[Any, Depends(_read_spec_document)]
Fresh = Annotated[bool, Query(description="Train all stages, without reusing those of other experiments.")]
IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="A request with the same key returns the same experiment."),
]
SPEC_REQUEST_BODY = describe_request_body(
    Spec,
    small_study={
        "dataset": "digits",
        "arms": [
            {"name": "baseline", "selector": "none"},
            {"name": "replay", "selector": "random"},
            {"name": "BiC-AN", "selector": "random", "corrector": "bic_an"},
        ],
        "class_orders": 3,
    },
    the_thesis_under_noise={
        "preset": "thesis-cifar100",
        "noise": {"kind": "gaussian", "variance": 0.5, "redraw": True},
        "grid": {"selector": ["random", "herding", "core_high"], "corrector": ["none", "il2m", "bic_an"]},
        "class_orders": 30,
        "seeds": 3,
    },
)


EXTENSION_REQUEST_BODY = describe_request_body(
    Extension,
    ten_class_orders_in_all={"class_orders": 10},
    another_arm={"arms": [{"name": "IL2M", "selector": "random", "corrector": "il2m"}]},
)


class PlanResponse(Cost):
    """The arms and estimated cost of a spec or an extension."""

    notes: list[str]
    overridden: list[OverriddenField]
    """Fields of the submitted spec that a grid axis overrides. Each also has an entry in `notes`."""
    arms: list[ArmDifferences]
    outlook: CostBounds | None
    """Cost bounds of a study with tuning. The other cost fields then assume all class orders and exclude trials."""
    spec: Json


class ExtensionPlanResponse(PlanResponse):
    added: list[ArmDifferences]


class RawSpecResponse(BaseModel):
    spec: Json
    is_exact: bool
    """False if `spec` was reconstructed from the resolved arms."""
    arms: list[ArmDifferences]
    changed_datasets: list[ChangedDataset]
    """Datasets whose names no longer refer to the content that the experiment used."""


def _build_plan_response(service: Service, submission: Submission) -> PlanResponse:
    study = submission.study
    cost, disk_error = submissions.estimate_cost(service, submission)
    notes = submission.notes + ([f"It would be refused: {disk_error}."] if disk_error else [])
    if cost.stages_retrained:
        notes.append(f"{cost.stages_retrained:,} stages will be trained again, since their weights were not kept.")
    spec = study.model_dump(mode="json")
    return PlanResponse(
        **dict(cost),
        notes=notes,
        overridden=list(submission.overridden),
        arms=list_arm_differences(study, submission.provenance.steering.has_winner),
        outlook=submission.cost_bounds,
        spec=spec,
    )


class SpecText(BaseModel):
    spec: Json
    yaml: str


@router.post("/spec", openapi_extra=SPEC_REQUEST_BODY)
def convert_spec(document: SpecDocument) -> SpecText:
    """Return a document as both JSON and YAML, for editors. It is neither validated as a spec nor stored."""
    limits.check_document(document)
    return SpecText(spec=document, yaml=files.dump_yaml(document))


@router.post("/plan", name="plan", openapi_extra=SPEC_REQUEST_BODY)
def plan_experiment(service: ServiceDep, document: SpecDocument, fresh: Fresh = False) -> PlanResponse:
    """Resolve a spec and estimate its cost, without storing it."""
    return _build_plan_response(service, submissions.prepare_submission(service, document, fresh))


@router.post("/experiments/{experiment_id}/plan", openapi_extra=EXTENSION_REQUEST_BODY)
def plan_extension(service: ServiceDep, experiment_id: str, document: SpecDocument) -> ExtensionPlanResponse:
    """Return the experiment that `extend` would produce and the remaining training cost, without storing it."""
    stored_row, submission = submissions.prepare_extension(service, experiment_id, document)
    preview = _build_plan_response(service, submission)
    preview.notes = [note for note in preview.notes if note not in stored_row.notes]
    if all(len(preview.spec[field]) == len(stored_row.spec[field]) for field in ("arms", "class_orders", "seeds")):
        raise InvalidInput("body", " ".join(["adds no arm, class order or seed that is new.", *preview.notes]))
    return ExtensionPlanResponse(**dict(preview), added=preview.arms[len(stored_row.spec["arms"]) :])


@router.get("/experiments/{experiment_id}/written", name="get_written")
def get_raw_spec(service: ServiceDep, experiment_id: str) -> RawSpecResponse:
    """Return the unresolved spec as submitted, with its extensions applied, as a template for a similar study."""
    with service.database.read() as connection:
        row = lifecycle.get_experiment(connection, experiment_id)
    study = Study.model_validate(row.spec)
    provenance = Provenance.model_validate(row.provenance)
    return RawSpecResponse(
        spec=build_editable_spec(study, provenance.origin),
        is_exact=provenance.origin.document is not None,
        arms=list_arm_differences(study, provenance.steering.has_winner),
        changed_datasets=find_changed_datasets(service, study),
    )


@router.post("/experiments", name="submit", status_code=201, openapi_extra=SPEC_REQUEST_BODY)
def submit_experiment(
    service: ServiceDep,
    caller: CallerDep,
    document: SpecDocument,
    fresh: Fresh = False,
    idempotency_key: IdempotencyKey = None,
) -> ExperimentState:
    """Create an experiment from a JSON or YAML spec, and queue its runs."""
    return get_experiment(
        service, submissions.submit_experiment(service, document, fresh, idempotency_key, caller.name)
    )


@router.get("/experiments")
def list_experiments(service: ServiceDep, pagination: PaginationDep) -> Page[ExperimentState]:
    """List the experiments, newest first."""
    with service.database.read() as connection:
        items, total = overview.list_experiment_states(connection, *pagination)
    return Page(items=items, total=total)


@router.get("/experiments/{experiment_id}")
def get_experiment(service: ServiceDep, experiment_id: str) -> ExperimentState:
    """Return the experiment's status, progress and resolved spec."""
    with service.database.read() as connection:
        return overview.get_experiment_state(connection, experiment_id)


@router.get("/experiments/{experiment_id}/events", response_class=EventSourceResponse)
async def stream_events(
    service: ServiceDep, experiment: Annotated[ExperimentState, Depends(get_experiment)]
) -> AsyncIterable[ServerSentEvent]:
    """Send a `progress` event, with the experiment's state except its spec, on every change until it finishes."""
    last_sent = None
    query_seconds = 0.0
    while True:
        if experiment != last_sent:
            yield ServerSentEvent(event="progress", data=experiment.model_dump(mode="json", exclude={"spec"}))
        if (last_sent := experiment).status not in ACTIVE_RUN_STATUSES:
            return
        # Poll less often if the query is slow, to limit the load of a large study.
        await asyncio.sleep(min(max(EVENT_INTERVAL_SECONDS, 10 * query_seconds), 2))
        try:
            start_time = time.monotonic()
            experiment = await run_in_threadpool(get_experiment, service, experiment.id)
            query_seconds = time.monotonic() - start_time
        except NotFound:
            return
        except UNAVAILABLE_ERRORS:
            continue


@router.post("/experiments/{experiment_id}/cancel", name="cancel")
def cancel_experiment(service: ServiceDep, experiment_id: str) -> ExperimentState:
    """Cancel the unfinished runs. Finished runs are retained, and stages that other experiments need continue."""
    with service.database.write() as connection:
        lifecycle.cancel_experiment(connection, experiment_id)
    return get_experiment(service, experiment_id)


@router.post("/experiments/{experiment_id}/retry", name="retry")
def retry_experiment(service: ServiceDep, experiment_id: str) -> ExperimentState:
    """Requeue the failed and cancelled runs, which resume from their last checkpoints."""
    submissions.retry_experiment(service, experiment_id)
    return get_experiment(service, experiment_id)


@router.post("/experiments/{experiment_id}/extend", name="extend", openapi_extra=EXTENSION_REQUEST_BODY)
def extend_experiment(service: ServiceDep, experiment_id: str, document: SpecDocument) -> ExperimentState:
    """Add arms, class orders or seeds. Only new stages are trained."""
    submissions.extend_experiment(service, experiment_id, document)
    return get_experiment(service, experiment_id)


@router.delete("/experiments/{experiment_id}/arms")
def remove_arm(
    service: ServiceDep, experiment_id: str, name: str, background_tasks: BackgroundTasks
) -> ExperimentState:
    """Remove the arm `name` and its runs from every condition. The ids of other runs do not change."""
    submissions.remove_arm(service, experiment_id, name)
    background_tasks.add_task(deletion.delete_orphaned_stages, service)
    return get_experiment(service, experiment_id)


@router.delete("/experiments/{experiment_id}", name="delete", status_code=204)
def delete_experiment(service: ServiceDep, experiment_id: str, background_tasks: BackgroundTasks) -> None:
    """Delete the experiment and its unshared stages. For a large experiment, this continues after the response."""
    deletion.delete_experiment(service, experiment_id)
    background_tasks.add_task(deletion.delete_orphaned_stages, service)
