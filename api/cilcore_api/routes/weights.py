"""Routes that list, upload and delete backbone weights."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from cilcore.data import weights_store
from cilcore.data.samples import format_truncated_list
from cilcore.data.weights_store import StoredWeights
from cilcore.errors import Conflict, NotFound
from cilcore.storage.sql.experiments.datasets import find_experiments_using
from cilcore_api.authorization import Caller, CallerDep
from cilcore_api.requests import FILE_REQUEST_BODY, Page, PaginationDep, receive_upload
from cilcore_api.service import Service, ServiceDep

router = APIRouter(tags=["weights"])


@router.get("/weights")
def list_weights(service: ServiceDep, pagination: PaginationDep) -> Page[StoredWeights]:
    """List the backbone weights. Content that no name refers to has its hash as its name."""
    return Page(**pagination.build_page(service.weights.list_weights()))


@router.put("/weights/{name}", status_code=201, openapi_extra=FILE_REQUEST_BODY)
async def add_weights(service: ServiceDep, caller: CallerDep, request: Request, name: str) -> StoredWeights:
    """Store a safetensors file as `name`. Existing experiments keep the content that they used."""
    name = weights_store.validate_weights_name(name)
    async with receive_upload(request, weights_store.MAX_WEIGHTS_BYTES, service.settings.home) as upload:
        return await run_in_threadpool(_store_upload, service, caller, name, upload)


@router.delete("/weights/{name}")
def delete_weights(service: ServiceDep, caller: CallerDep, name: str) -> StoredWeights:
    """Delete the name, and its content unless another name refers to it. Exported models do not depend on it."""
    if caller.role != "service":
        raise HTTPException(403, "only the service's token can delete weights, since all users share them")
    with service.database.write() as connection:
        stored = service.weights.list_weights()
        if (target := next((weights for weights in stored if weights.name == name.lower()), None)) is None:
            raise NotFound(f"there are no weights {name!r:.120}")
        if sum(weights.hash == target.hash for weights in stored) == 1:
            activity = find_experiments_using(connection, target.hash)
            if unfinished := [experiment for experiment, is_active in activity.items() if is_active]:
                message = f"unfinished experiments need {name}: {format_truncated_list(unfinished)}"
                raise Conflict(f"{message}; wait for them or cancel them")
            service.weights.remove_content(target.hash)
        service.weights.remove_name(target.name)
    return target


def _store_upload(service: Service, caller: Caller, name: str, upload: Path) -> StoredWeights:
    def check_replacement() -> None:
        if caller.role != "service" and service.weights.get_hash(name) not in (None, content_hash):
            message = f"{name} has other weights, and only the service's token can replace them; choose another name"
            raise HTTPException(403, message)

    weights_store.validate_weights_file(upload, "body")
    content_hash = weights_store.hash_weights_file(upload)
    check_replacement()
    service.weights.add_file(upload, content_hash)
    # The write lock makes the check and the assignment of the name atomic across all API processes.
    with service.database.write():
        check_replacement()
        service.weights.assign_name(name, content_hash)
    return StoredWeights(name=name, hash=content_hash, size_bytes=upload.stat().st_size)
