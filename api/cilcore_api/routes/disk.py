"""Routes that report disk usage and delete checkpoints."""

from fastapi import APIRouter, BackgroundTasks
from pydantic import BaseModel

from cilcore.results.model_export import BACKBONES_DIRECTORY
from cilcore.spec.study import Keep
from cilcore.storage.sql.experiments import retention
from cilcore_api import deletion
from cilcore_api.service import ServiceDep

router = APIRouter(tags=["service"])


class ExperimentDiskUsage(BaseModel):
    id: str
    name: str
    keep: Keep
    checkpoint_bytes: int


class DiskUsage(BaseModel):
    checkpoint_bytes: int
    dataset_bytes: int
    derived_bytes: int
    free_bytes: int | None
    experiments: list[ExperimentDiskUsage]


class PruneResponse(BaseModel):
    files: int
    freed_bytes: int


@router.get("/disk", name="disk_use")
def get_disk_usage(service: ServiceDep) -> DiskUsage:
    """Return disk usage in bytes. A shared checkpoint counts toward each of its experiments, and once in the total."""
    with service.database.read() as connection:
        by_experiment = [ExperimentDiskUsage(**row) for row in retention.sum_bytes_by_experiment(connection)]
    return DiskUsage(
        checkpoint_bytes=sum(
            sum(service.artifacts.list_file_sizes(prefix).values()) for prefix in ("stages", BACKBONES_DIRECTORY)
        ),
        dataset_bytes=sum(
            size for path, size in service.artifacts.list_file_sizes("datasets").items() if "/derived/" not in path
        ),
        derived_bytes=sum(service.derived.list_file_sizes().values()),
        free_bytes=service.artifacts.get_free_bytes(),
        experiments=by_experiment,
    )


@router.post("/experiments/{experiment_id}/prune", name="prune")
def prune_experiment(
    service: ServiceDep, experiment_id: str, background_tasks: BackgroundTasks, keep: Keep = "none"
) -> PruneResponse:
    """Lower the experiment's `keep` setting and delete all unreferenced checkpoints, including those left by crashes.

    Results are retained.
    """
    sizes = deletion.prune_checkpoints(service, experiment_id, keep)
    background_tasks.add_task(deletion.delete_orphaned_stages, service)
    return PruneResponse(files=len(sizes), freed_bytes=sum(sizes))
