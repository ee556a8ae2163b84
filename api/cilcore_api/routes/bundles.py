"""Routes that export and import an experiment as a bundle."""

import tempfile

from fastapi import APIRouter, BackgroundTasks, Request, Response
from starlette.concurrency import run_in_threadpool

from cilcore.results.bundle_file import MAX_EXPANDED_BYTES
from cilcore.stats.queries import StatisticsQuery
from cilcore.storage.sql.experiments.overview import ExperimentState
from cilcore_api import deletion, submissions
from cilcore_api.authorization import CallerDep
from cilcore_api.requests import BINARY_CONTENT, FILE_REQUEST_BODY, save_body
from cilcore_api.routes.experiments import IdempotencyKey, get_experiment
from cilcore_api.routes.exports import export_experiment
from cilcore_api.service import ServiceDep

router = APIRouter(tags=["bundles"])


@router.get(
    "/experiments/{experiment_id}/bundle",
    response_class=Response,
    responses={200: {"content": {"application/zip": BINARY_CONTENT}}},
)
def get_bundle(service: ServiceDep, experiment_id: str) -> Response:
    """Download the resolved spec, dataset hashes, versions and results as one zip file."""
    return export_experiment(service, experiment_id, StatisticsQuery(), "bundle")


@router.post("/bundles", status_code=201, openapi_extra=FILE_REQUEST_BODY)
async def import_bundle(
    service: ServiceDep,
    caller: CallerDep,
    request: Request,
    background_tasks: BackgroundTasks,
    idempotency_key: IdempotencyKey = None,
) -> ExperimentState:
    """Create an experiment from a bundle. Runs without results are marked as cancelled, so `retry` trains them."""
    with tempfile.TemporaryFile(dir=service.settings.home) as upload:  # Unlinked, so a crash leaves no file.
        await save_body(request, MAX_EXPANDED_BYTES, upload)
        try:
            experiment_id = await run_in_threadpool(
                submissions.import_bundle, service, upload, idempotency_key, caller.name
            )
        except Exception:
            await deletion.delete_orphaned_stages(service)
            raise
    # If a concurrent request with the same idempotency key committed first, this request's stages are orphaned.
    background_tasks.add_task(deletion.delete_orphaned_stages, service)
    return await run_in_threadpool(get_experiment, service, experiment_id)
