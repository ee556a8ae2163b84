"""Routes that list methods, presets and workers, and return the spec schema."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.resolution import layers
from cilcore.spec.schema import build_json_schema
from cilcore.storage.sql.queue import worker_registry
from cilcore_api.requests import MAX_PAGE_SIZE, Limit, Offset, Page, Pagination, PaginationDep
from cilcore_api.service import ServiceDep

router = APIRouter(tags=["service"])


class CatalogItem(BaseModel):
    name: str
    role: str
    """Spec field that accepts the item: method, network, schedule, selector, generator, loss or corrector."""
    summary: str
    version: str | None = None
    options: dict[str, Any] | None = None
    needs_exemplars: bool = False
    overrides: dict[str, Any] | None = None


class Preset(BaseModel):
    name: str
    description: str
    spec: dict[str, Any]


@router.get("/methods", response_model=Page[CatalogItem])
def list_methods(service: ServiceDep, limit: Limit = MAX_PAGE_SIZE, offset: Offset = 0) -> Any:
    """List the methods and components, each component with the JSON Schema of its options."""
    methods = [
        CatalogItem(name=name, role="method", **dict(method)) for name, method in load_composed_methods().items()
    ]
    entries = sorted(service.get_environment().catalog.entries.items())
    components = [CatalogItem(name=entry.kind, **dict(entry)) for _, entry in entries]
    return Pagination(limit, offset).build_page(methods + components)


@router.get("/presets", response_model=Page[Preset])
async def list_presets(pagination: PaginationDep) -> Any:
    """List the presets with their specs."""
    presets = layers.load_presets().items()
    return pagination.build_page(
        [Preset(name=name, description=spec["description"], spec=spec) for name, spec in presets]
    )


@router.get("/spec.schema.json")
async def get_spec_schema() -> dict[str, Any]:
    """Return the JSON Schema of a spec, for validation in editors."""
    return build_json_schema()


@router.get("/workers", response_model=Page[worker_registry.Worker])
def list_workers(service: ServiceDep, pagination: PaginationDep, include_stopped: bool = False) -> Any:
    """List the running workers, and with `include_stopped` also the stopped ones."""
    with service.database.read() as connection:
        return pagination.build_page(worker_registry.list_workers(connection, only_alive=not include_stopped))
