"""Routes that return runs and their tasks."""

from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Response

from cilcore.garbage_collection import disable_garbage_collection
from cilcore.results.records import Run, RunStatus
from cilcore.spec import limits
from cilcore.storage.sql.results import reading
from cilcore_api.requests import Page, PaginationDep
from cilcore_api.routes.statistics import ArmQueryDep
from cilcore_api.service import ServiceDep

router = APIRouter(tags=["runs"])


@router.get("/experiments/{experiment_id}/runs", response_model=Page[Run])
def list_runs(
    service: ServiceDep,
    experiment_id: str,
    pagination: PaginationDep,
    arm_query: ArmQueryDep,
    arm: str | None = None,
    class_order: str | None = None,
    seed: Annotated[int | None, Query(ge=0, le=limits.MAX_INTEGER)] = None,
    status: RunStatus | None = None,
    tasks: Annotated[bool, Query(description="If false, `tasks` is empty in each run, which is much faster.")] = True,
    scalars: Annotated[bool, Query(description="If true, a run has the `scalars` that its method logged.")] = False,
) -> Response:
    """List the runs, each with the tasks that have been scored."""
    with service.database.read() as connection, disable_garbage_collection():
        items, total = reading.list_runs(
            connection,
            experiment_id,
            *pagination,
            arm=arm,
            scope=arm_query,
            class_order=class_order,
            seed=seed,
            status=status,
            tasks=tasks,
            scalars=scalars,
        )
    # Skip response validation: the runs were validated on write, and repeating it doubles the time of a large page.
    return Response(orjson.dumps({"items": items, "total": total}), media_type="application/json")


@router.get("/runs/{run_id}")
def get_run(service: ServiceDep, run_id: str) -> reading.RunInDetail:
    """Return a run with its losses, timings, device, library versions and reused stages."""
    with service.database.read() as connection:
        return reading.get_run_details(connection, run_id)
