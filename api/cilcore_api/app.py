"""The FastAPI application factory and the server entry point."""

import gc
import socket
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI
from pydantic.json_schema import models_json_schema

from cilcore import __version__
from cilcore.service.logs import configure_logging as configure_logs
from cilcore.settings import Settings
from cilcore_api import dashboard, error_handlers, monitoring
from cilcore_api.authorization import authorize_request
from cilcore_api.requests import BODY_MODELS, reject_nul_bytes
from cilcore_api.routes import (
    bundles,
    datasets,
    disk,
    experiments,
    exports,
    image_grids,
    inventory,
    logs,
    models,
    runs,
    statistics,
    users,
    weights,
)
from cilcore_api.service import Service

ROUTERS = [
    module.router
    for module in (
        experiments,
        logs,
        runs,
        models,
        image_grids,
        statistics,
        exports,
        bundles,
        datasets,
        weights,
        inventory,
        disk,
        users,
        monitoring,
    )
]

SUMMARY = "Class-incremental studies, from spec to verdict."


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI document, including the schemas of the bodies that routes parse themselves."""
        if self.openapi_schema is None:
            models = [(model, "validation") for model in dict.fromkeys(BODY_MODELS)]
            _, bodies = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
            components = super().openapi()["components"]
            super().openapi()["servers"] = [{"url": "."}]  # A relative URL works under a proxy's path prefix.
            components["schemas"] |= bodies["$defs"]
            events = super().openapi()["paths"]["/v1/experiments/{experiment_id}/events"]["get"]["responses"]["200"]
            for content in events["content"].values():
                content["schema"] = content.pop("itemSchema", {})  # OpenAPI 3.1 has no `itemSchema`.
        return super().openapi()


def create_app(settings: Settings) -> FastAPI:
    """Build the application with its routes, dashboard and error handlers, and open the database and artifact store."""
    app = _App(title="cilcore", version=__version__, summary=SUMMARY, docs_url=None, redoc_url=None)
    app.state.service = Service(settings)
    versioned = APIRouter(prefix="/v1", dependencies=[Depends(authorize_request), Depends(reject_nul_bytes)])
    for router in ROUTERS:
        versioned.include_router(router)
    app.include_router(versioned)
    app.include_router(monitoring.health_router)
    dashboard.mount_dashboard(app)
    app.add_middleware(monitoring.RequestTimingMiddleware)
    error_handlers.register_error_handlers(app)
    return app


def serve_api(settings: Settings, listener: socket.socket) -> None:
    """Serve the application on the bound socket `listener`, and block until shutdown."""
    configure_logs()
    config = uvicorn.Config(create_app(settings), log_config=None, access_log=False, timeout_graceful_shutdown=2)
    # With the default thresholds, garbage collection takes half the time of a request that reads many rows.
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)
    uvicorn.Server(config).run([listener])
