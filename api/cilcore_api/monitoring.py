"""The health check, and Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cilcore.results.records import RunStatus
from cilcore.storage.sql.experiments import overview
from cilcore.storage.sql.queue import worker_registry
from cilcore.storage.sql.tables import write_lock
from cilcore_api.service import Service, ServiceDep

health_router = APIRouter(tags=["service"])
router = APIRouter(tags=["service"])
# Each status is exported even if its count is zero, since alert rules cannot match an absent series.
STATUSES = {"runs": get_args(RunStatus), "stages": ("idle", "pending", "running", "done", "failed")}
# The `route` label is the route's `name`, which defaults to the name of its function.
REQUEST_SECONDS = Histogram("cil_request_seconds", "Time until the response starts.", ["route", "status"])


@health_router.get("/healthz", name="healthz")
def check_health(service: ServiceDep) -> dict[str, str]:
    """Return `{"status": "ok"}` if the database is reachable. Requires no token."""
    with service.database.read() as connection:
        connection.execute(select(write_lock))
    return {"status": "ok"}


@router.get("/metrics", name="metrics", response_class=Response)
def get_metrics(service: ServiceDep) -> Response:
    """Return the service's metrics in the Prometheus text format."""
    return Response(
        generate_latest(_DatabaseCollector(service)) + generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST
    )


class _DatabaseCollector(Collector):
    """Gauges that are read from the database, so that any API process reports the state of all workers."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._service.database.read() as connection:
            totals = overview.count_by_status(connection)
            workers = worker_registry.list_workers(connection, only_alive=True)
        for table, counts in totals.items():
            family = GaugeMetricFamily(f"cil_{table}", f"Stored {table}.", labels=["status"])
            for status, count in (dict.fromkeys(STATUSES[table], 0) | counts).items():
                family.add_metric([status], count)
            yield family
        yield GaugeMetricFamily("cil_workers", "Workers with a recent heartbeat.", len(workers))
        yield GaugeMetricFamily(
            "cil_lanes", "Execution slots of those workers.", sum(worker.lanes for worker in workers)
        )
        if (free_bytes := self._service.artifacts.get_free_bytes()) is not None:
            yield GaugeMetricFamily("cil_disk_free_bytes", "Free disk space for checkpoints.", free_bytes)


class RequestTimingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        def record_latency(status: int) -> None:
            route = getattr(scope.get("route"), "name", None) or "other"
            REQUEST_SECONDS.labels(route, status).observe(time.perf_counter() - start_time)

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                record_latency(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except Exception:
            record_latency(500)  # An outer middleware sends this response.
            raise
