"""Deletion of experiments and unreferenced files. Stages are deleted in batches, so that no writer blocks for long."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import structlog
from starlette.concurrency import run_in_threadpool

from cilcore.artifacts import StorageError, StoragePermissionError
from cilcore.data.derived import DerivedCache
from cilcore.results.model_export import BACKBONES_DIRECTORY, get_backbone_prefix
from cilcore.spec.study import Keep
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS, iter_batches
from cilcore.storage.sql.experiments import lifecycle, orphaned_stages, retention
from cilcore_api.service import Service

log = structlog.get_logger(__name__)
STAGE_BATCH_SIZE = 200
BATCH_INTERVAL_SECONDS = 0.1  # The retry interval of writers that wait for SQLite's lock.


def delete_experiment(service: Service, experiment_id: str) -> None:
    """Delete the experiment and one batch of its unshared stages. Call `delete_orphaned_stages` to delete the rest."""
    with service.database.write() as connection:
        stage_keys = lifecycle.list_exclusive_stages(connection, experiment_id, STAGE_BATCH_SIZE)
        files = lifecycle.delete_experiment(connection, experiment_id) + orphaned_stages.delete_orphaned_stages(
            connection, stage_keys
        )
        _ensure_space_for_commit(service, files)
    with suppress(StorageError):  # The workers' cache cleanup deletes the data later.
        _delete_unused_derived_data(service)
    try:
        _delete_files(service, files)
    except StoragePermissionError as error:
        raise StoragePermissionError(
            f"experiment {experiment_id} is deleted, but its checkpoints remain until `cil prune`: {error}"
        ) from None


def prune_checkpoints(service: Service, experiment_id: str, keep: Keep) -> list[int]:
    """Lower the experiment's retention to `keep` and delete all unreferenced files. Return their sizes in bytes."""
    file_sizes = service.artifacts.list_file_sizes("stages")
    with service.database.write() as connection:
        retention.reduce_retention(connection, lifecycle.get_experiment(connection, experiment_id).id, keep)
        retained_paths = retention.list_checkpoint_files(connection)
        running_attempts = retention.list_running_attempts(connection)
        unreferenced_paths = [
            path
            for path in file_sizes.keys() - retained_paths
            if not any(attempt in path for attempt in running_attempts)
        ]
        _ensure_space_for_commit(service, unreferenced_paths)
    service.artifacts.remove_files(unreferenced_paths)
    return [*map(file_sizes.__getitem__, unreferenced_paths), *_delete_unused_derived_data(service)]


def _ensure_space_for_commit(service: Service, files: list[str]) -> None:
    """Delete `files` before the commit if the disk is nearly full. If the commit fails, their stages are retrained."""
    if service.database.is_low_on_disk():
        service.artifacts.remove_files(files)
        DerivedCache(service.datasets.directory).remove_unused([])  # Only the local copies use this disk.


def _delete_unused_derived_data(service: Service) -> list[int]:
    if not service.derived.list_file_sizes():
        return []
    with service.database.read() as connection:
        in_use = retention.list_configs_in_use(connection)
    return list(service.derived.remove_unused(in_use).values())


async def delete_orphaned_stages(service: Service) -> None:
    """Delete the stages and backbones that no experiment references. If interrupted, the next call deletes the rest."""
    with suppress(asyncio.CancelledError, StoragePermissionError, *UNAVAILABLE_ERRORS):
        for keys in iter_batches(await run_in_threadpool(_find_orphaned_stages, service), STAGE_BATCH_SIZE):
            await asyncio.sleep(BATCH_INTERVAL_SECONDS)
            await run_in_threadpool(_delete_stages, service, keys)
    with suppress(StorageError, *UNAVAILABLE_ERRORS):
        await run_in_threadpool(_delete_unused_backbones, service)


def _delete_unused_backbones(service: Service) -> None:
    if stored := service.artifacts.list_file_sizes(BACKBONES_DIRECTORY):
        with service.database.read() as connection:
            networks = [setup.recipe.network for setup in retention.list_configs_in_use(connection)]
        in_use = tuple(get_backbone_prefix(network) for network in networks if network.kind in ("timm", "clip"))
        service.artifacts.remove_files(path for path in stored if not path.startswith(in_use))


def _find_orphaned_stages(service: Service) -> list[str]:
    with service.database.read() as connection:
        return orphaned_stages.find_orphaned_stages(connection)


def _delete_stages(service: Service, keys: Sequence[str]) -> None:
    with service.database.write() as connection:
        files = orphaned_stages.delete_orphaned_stages(connection, keys)
        _ensure_space_for_commit(service, files)
    _delete_files(service, files)


def _delete_files(service: Service, files: list[str]) -> None:
    try:
        service.artifacts.remove_files(files)
    except StorageError as error:  # The records are already deleted, and the next prune deletes the files.
        log.warning("Checkpoints could not be removed", files=len(files), cause=str(error))
        if isinstance(error, StoragePermissionError):
            raise
