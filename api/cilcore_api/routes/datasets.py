"""Routes that list, preview, upload and delete datasets."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from cilcore.data import limits
from cilcore.data.dataset_store import BUILTIN_NAMES, DatasetStore, validate_dataset_name
from cilcore.data.options import ReadOptions
from cilcore.data.samples import Preview, ProgressCallback, format_truncated_list
from cilcore.errors import CilError, Conflict, InvalidInput, NotFound
from cilcore.export import image_grids
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import normalize_name
from cilcore.spec.study import Study
from cilcore.storage.sql.experiments.datasets import find_experiments_using
from cilcore_api.authorization import Caller, CallerDep
from cilcore_api.requests import FILE_REQUEST_BODY, Offset, Page, PaginationDep, receive_upload
from cilcore_api.service import Service, ServiceDep

SAMPLES_PER_CLASS = 8

router = APIRouter(tags=["datasets"])


class UploadOptions(ReadOptions):
    replace: bool = Field(True, description="If false, respond with 409 if the name refers to different content.")


class PreviewOptions(ReadOptions):
    name: str | None = Field(None, description="Name to validate. Its progress route then reports this preview.")


class NamedDataset(DatasetInfo):
    name: str
    """Dataset name, or the content hash if no name refers to the content."""
    built_in: bool
    former_names: list[str] = []
    """Names that referred to this unnamed content before they were reassigned."""


class ChangedDataset(BaseModel):
    name: str
    hash: str
    """Hash of the content that the experiment used."""
    current_hash: str | None
    is_stored: bool
    """If true, a spec can still select the experiment's content with `dataset_hash`."""


class DeletedDataset(BaseModel):
    name: str
    freed_bytes: int
    experiments: list[str]
    """Ids of the finished experiments that used the deleted images."""
    note: str


def _build_named_dataset(name: str, info: DatasetInfo) -> NamedDataset:
    return NamedDataset(**dict(info), name=name, built_in=BUILTIN_NAMES.get(info.hash) == name)


@router.get("/datasets")
def list_datasets(service: ServiceDep, pagination: PaginationDep, include_unnamed: bool = False) -> Page[NamedDataset]:
    """List the datasets. `include_unnamed` appends stored content that no name refers to, such as replaced versions."""
    items = []
    for name in service.datasets.list_names():
        with suppress(InvalidInput):  # Skip a dataset whose record is corrupt.
            items.append(_build_named_dataset(name, service.datasets.find_dataset(name)))
    if include_unnamed:
        former_names = service.datasets.list_former_names()
        for content_hash in service.datasets.list_unnamed_hashes():
            if info := service.datasets.read_info(content_hash):
                dataset = _build_named_dataset(content_hash, info)
                items.append(dataset.model_copy(update={"former_names": former_names[content_hash]}))
    return Page(**pagination.build_page(items))


@router.post("/datasets/preview", openapi_extra=FILE_REQUEST_BODY)
async def preview_dataset(
    service: ServiceDep, request: Request, options: Annotated[PreviewOptions, Query()]
) -> Preview:
    """Return the classes, image counts, and sources of the labels and the split of an upload, without storing it."""
    from cilcore.data.decode import preview_source  # Imported lazily, since Pillow slows startup.

    if options.name is not None:
        validate_dataset_name(options.name)
    async with receive_upload(request, limits.MAX_BYTES, service.settings.home) as upload:
        with _track_progress(service, options.name or "") as progress:
            return await run_in_threadpool(preview_source, upload, options, upload.parent, progress=progress)


# The first route matches a name with a slash, which is then rejected with the rule and not with 404.
@router.put("/datasets/{name:path}", include_in_schema=False)
@router.put("/datasets/{name}", status_code=201, openapi_extra=FILE_REQUEST_BODY)
async def add_dataset(
    service: ServiceDep, caller: CallerDep, request: Request, name: str, options: Annotated[UploadOptions, Query()]
) -> NamedDataset:
    """Store a zip, tar, `.npz` or Parquet file as `name`. Existing experiments keep the content that they used."""
    stored_name = validate_dataset_name(name)
    async with receive_upload(request, limits.MAX_BYTES, service.settings.home) as upload:
        return await run_in_threadpool(_store_upload, service, caller, name, stored_name, upload, options)


@router.get("/datasets/{name}/progress")
async def get_decoding_progress(service: ServiceDep, name: str) -> dict[str, int]:
    """Return the decoded (`done`) and `total` image counts of an upload. Both are 0 unless it is being decoded."""
    done, total = service.decoding_progress.get(name, (0, 0))
    return {"done": done, "total": total}


@router.get("/datasets/{name}/samples.png", response_class=Response, responses={200: {"content": {"image/png": {}}}})
def get_samples(service: ServiceDep, name: str, offset: Offset = 0) -> Response:
    """Render up to 8 training images for each of up to 20 classes, one row per class, from class index `offset`."""
    name, content_hash = _resolve_dataset(service, name)
    directory = service.datasets.get_local_directory(content_hash)
    info = service.datasets.read_info(content_hash)
    if directory is None or info is None:
        raise NotFound(f"this service does not have the images of {name} yet; its first study downloads them")
    if offset >= len(info.labels):
        raise InvalidInput("offset", f"{name} has only {len(info.labels):,} classes")
    starts = zip(accumulate(info.train_counts, initial=0), info.train_counts, strict=False)
    # A class's images are sorted by domain, so evenly spaced indices cover its domains.
    sample_indices = [
        sorted({start + count * column // SAMPLES_PER_CLASS for column in range(SAMPLES_PER_CLASS)})
        for start, count in starts
    ]
    grid = image_grids.render_exemplar_grid(directory, sample_indices[offset:], None)
    return Response(grid.png, media_type="image/png", headers=grid.headers)


@router.delete("/datasets/{name}")
def delete_dataset(
    service: ServiceDep, name: str, dry_run: Annotated[bool, Query(description="Report without deleting.")] = False
) -> DeletedDataset:
    """Delete the current and former content of the dataset `name`, or the content whose hash is `name`.

    Content that another name refers to, or formerly referred to, is retained.
    """
    datasets = service.datasets
    name, target_hash = _resolve_dataset(service, name)
    former_names = datasets.list_former_names()
    referenced_hashes = {target_hash} | {content_hash for content_hash, names in former_names.items() if name in names}
    current_hashes = {
        other_name: datasets.get_hash(other_name) for other_name in datasets.list_names() if other_name != name
    }
    other_names = [other_name for other_name, content_hash in current_hashes.items() if content_hash == target_hash]
    if other_names and name == target_hash:
        raise Conflict(f"hash {name} is the content of {format_truncated_list(other_names)}; delete it by name")
    freed_hashes = referenced_hashes.difference(current_hashes.values())
    if name != target_hash:
        freed_hashes -= {content_hash for content_hash, names in former_names.items() if set(names) != {name}}
    experiment_activity: dict[str, bool] = {}
    with service.database.read() as connection:
        for content_hash in sorted(freed_hashes):
            experiment_activity |= find_experiments_using(connection, content_hash)
    if unfinished := [experiment for experiment, is_active in experiment_activity.items() if is_active]:
        raise Conflict(
            f"unfinished experiments need {name}: {format_truncated_list(unfinished)}; wait for them or cancel them"
        )
    freed_bytes = sum(map(datasets.get_size_bytes, freed_hashes))
    if not dry_run:
        for content_hash in freed_hashes:
            datasets.remove_dataset(content_hash)
        datasets.remove_name(name)
    notes = []
    if target_hash not in freed_hashes:
        other_names = other_names or [
            f"the former content of {other_name}" for other_name in former_names[target_hash] if other_name != name
        ]
        notes.append(f"Its images stay, as {format_truncated_list(other_names)}.")
    if former_count := len(freed_hashes - {target_hash}):
        notes.append(f"Former versions that are deleted with it: {former_count:,}.")
    if target_hash in freed_hashes and target_hash in BUILTIN_NAMES:
        notes.append("It is built in, so the next study on it fetches it again.")
    elif experiment_activity:
        notes.append(
            f"These experiments keep their results and models: {format_truncated_list(experiment_activity)}. "
            "Until the same images are added again, they cannot be extended or retried, and show no exemplars."
        )
    elif target_hash in freed_hashes:
        notes.append("No experiment used it.")
    return DeletedDataset(
        name=name, freed_bytes=freed_bytes, experiments=list(experiment_activity), note=" ".join(notes)
    )


def find_changed_datasets(service: Service, study: Study) -> list[ChangedDataset]:
    """Return the datasets of `study` whose names no longer refer to the content that it used."""
    used = {(arm.dataset, arm.dataset_hash) for arm in study.arms}
    if (tuning := study.tuning) and tuning.dataset and tuning.dataset_hash:
        used.add((tuning.dataset, tuning.dataset_hash))
    changed = []
    for name, used_hash in sorted(used):
        if (current_hash := service.datasets.get_hash(service.datasets.resolve_name(name))) != used_hash:
            is_stored = service.find_dataset_info(used_hash) is not None
            changed.append(ChangedDataset(name=name, hash=used_hash, current_hash=current_hash, is_stored=is_stored))
    return changed


def _resolve_dataset(service: Service, name: str) -> tuple[str, str]:
    """Return the canonical name and content hash. `name` may be the hash of unnamed content."""
    name = service.datasets.resolve_name(name)
    if content_hash := service.datasets.get_hash(name):
        return name, content_hash
    if re.fullmatch("[0-9a-f]{32}", name) and service.datasets.get_size_bytes(name):
        return name, name
    raise NotFound(f"there is no dataset {name!r:.120}")


@contextmanager
def _track_progress(service: Service, name: str) -> Iterator[ProgressCallback]:
    try:
        yield lambda done, total: service.decoding_progress.update({name: (done, total)})
    finally:
        service.decoding_progress.pop(name, None)


def _store_upload(
    service: Service, caller: Caller, name: str, stored_name: str, upload: Path, options: UploadOptions
) -> NamedDataset:
    datasets = service.datasets
    was_stored = False

    def resolve_name(info: DatasetInfo) -> str:
        # Prefer an exact match: older releases stored names without normalizing them, and specs resolve to those.
        requested_name = name if name in datasets.list_names() else stored_name
        return _resolve_upload_name(datasets, caller, requested_name, info.hash, options.replace)

    def validate_dataset(info: DatasetInfo) -> DatasetInfo:
        nonlocal was_stored
        resolve_name(info)
        was_stored = datasets.get_size_bytes(info.hash) > 0
        return info

    read_options = ReadOptions(**options.model_dump(exclude={"replace"}))
    with _track_progress(service, name) as progress:
        info = datasets.decode_source(upload, read_options, progress, validate_dataset)
    # The write lock makes the check and the assignment of the name atomic across all API processes.
    with service.database.write():
        try:
            resolved_name = resolve_name(info)
        except CilError, HTTPException:
            if not was_stored and info.hash in datasets.list_unnamed_hashes():
                datasets.remove_dataset(info.hash)
            raise
        if datasets.read_info(info.hash) is None:
            raise HTTPException(503, f"dataset {info.hash} was deleted during the upload; retry the request")
        datasets.assign_name(resolved_name, info)
    return _build_named_dataset(resolved_name, info)


def _resolve_upload_name(datasets: DatasetStore, caller: Caller, name: str, content_hash: str, replace: bool) -> str:
    """Return the name to assign `content_hash` to. Specs match normalized names, so these must remain unique."""
    names = datasets.list_names()
    matches = (
        [name]
        if name in names
        else [other_name for other_name in names if normalize_name(name, [other_name]) == other_name]
    )
    if not (conflicts := [other_name for other_name in matches if datasets.get_hash(other_name) != content_hash]):
        return matches[0] if matches else name
    message = f"{conflicts[0]} has other images"
    if caller.role != "service":
        raise HTTPException(403, f"{message}, and only the service's token can replace them; choose another name")
    if name not in names:
        hint = f"choose another name, or use exactly {conflicts[0]} to replace them"
        raise InvalidInput("name", f"{name} is another spelling of {conflicts[0]}, which has other images; {hint}")
    if not replace:
        raise Conflict(f"{message}; choose another name, or enable the replace option")
    return name
