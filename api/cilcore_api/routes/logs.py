"""The route that lists an experiment's log events."""

from typing import Annotated

from fastapi import APIRouter, Query

from cilcore.storage.sql import events
from cilcore.storage.sql.experiments import lifecycle
from cilcore_api.requests import Page, PaginationDep
from cilcore_api.service import ServiceDep

router = APIRouter(tags=["experiments"])
LogLevel = Annotated[events.Level, Query(description="Minimum severity of the events.")]


@router.get("/experiments/{experiment_id}/logs")
def list_log(
    service: ServiceDep, experiment_id: str, pagination: PaginationDep, level: LogLevel = "info"
) -> Page[events.Event]:
    """List the log events, oldest first. The events of a shared stage appear in every experiment that uses it."""
    with service.database.read() as connection:
        lifecycle.get_experiment(connection, experiment_id)
        items = list(events.read_events(connection, experiment_id, *pagination, level, service.find_dataset_info))
        return Page(items=items, total=events.count_events(connection, experiment_id, level))
