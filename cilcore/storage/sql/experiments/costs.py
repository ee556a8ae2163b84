"""Estimate the cost of a plan, excluding the results that are already stored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, func, select

from cilcore.spec.planning.costs import FeatureSet, sum_feature_costs
from cilcore.spec.planning.planner import Plan, PlannedStage
from cilcore.spec.planning.retention import RETENTION_RULES, count_retained_checkpoints
from cilcore.spec.planning.stages import StageConfig
from cilcore.spec.study import Keep, Study
from cilcore.storage.sql.database import iter_batches
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.queue.timing import DurationEstimator, RemainingWork
from cilcore.storage.sql.tables import scores, stages, task_records

ASSUMED_CONCURRENT_STAGES = 8


class Cost(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    runs: int
    runs_done: int
    stages: int
    """Number of distinct training stages that the runs require."""
    stages_done: int
    stages_retrained: int
    """Number of completed stages that must be trained again, because their checkpoints were deleted."""
    images: int
    """Number of images still to train on."""
    images_unshared: int
    """Number of images that the runs would train on if they shared no stage."""
    feature_images: int
    """Number of images whose frozen features the remaining stages need. Cached features are not computed again."""
    gigaflops: float
    """Arithmetic of the remaining training, with the methods' extra passes, and of `feature_images`."""
    estimated_seconds: float | None
    """Duration without `feature_images`, if nothing else is queued. Null until a worker has measured such training."""
    feature_seconds: float | None
    """Additional duration of `feature_images` if none is cached. Null until a worker has computed such features."""
    disk_bytes: int
    """Peak size of the new checkpoints, plus `derived_bytes`."""
    derived_bytes: int
    """Size of the noisy copies of the images, on each machine that trains."""
    disk_bytes_by_keep: dict[Keep, int]


def estimate_cost(
    connection: Connection,
    study: Study,
    plan: Plan,
    estimate_derived_bytes: Callable[[Iterable[StageConfig]], int] = lambda _: 0,
) -> Cost:
    """Return the remaining cost of `plan`. `estimate_derived_bytes` sizes the image copies of the stages to train."""
    finished_scores = set[str]()
    done_stages = set[str]()
    saved: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for keys in iter_batches(plan.stages):
        if stored_stages := connection.execute(
            select(stages.c.key, stages.c.status).where(stages.c.key.in_(keys))
        ).all():
            keys = [row.key for row in stored_stages]
            done_stages.update(row.key for row in stored_stages if row.status == "done")
            complete_scores = (
                select(scores.c.key).join(stages).where(scores.c.finished, reconciliation.has_weights(study.keep))
            )
            finished_scores.update(connection.scalars(complete_scores.where(stages.c.key.in_(keys))))
            checkpoint_query = select(task_records.c.stage_key, func.count(), func.sum(task_records.c.images))
            checkpoint_query = checkpoint_query.where(
                task_records.c.stage_key.in_(keys), task_records.c.checkpoint.is_not(None)
            )
            saved |= {
                row[0]: (row[1], int(row[2])) for row in connection.execute(checkpoint_query.group_by("stage_key"))
            }
    # The checkpoints of an unfinished generator are temporary.
    saved |= {
        key: (0, saved[key][1]) for key in saved.keys() - done_stages if plan.stages[key].setup.kind == "generator"
    }

    planned_runs = reconciliation.replace_outdated_score_keys(connection, study.arms, plan.runs)
    open_runs = [run for run in planned_runs if run.score not in finished_scores]
    needed = plan.get_required_stages(open_runs)
    remaining_stages = [
        _exclude_progress(stage, *saved[stage.key]) for stage in needed if saved[stage.key][0] < stage.checkpoints
    ]
    derived_bytes = estimate_derived_bytes({id(stage.setup): stage.setup for stage in remaining_stages}.values())
    corrector_sizes = list({run.score: plan.corrector_bytes[run.arm] for run in open_runs}.values())
    disk = {
        keep: _estimate_checkpoint_bytes(remaining_stages, keep)
        + _estimate_corrector_bytes(corrector_sizes, keep)
        + derived_bytes
        for keep in RETENTION_RULES
    }
    images = {key: stage.images for key, stage in plan.stages.items()}
    run_counts = Counter(run.stage for run in plan.runs)
    features = sum_feature_costs(features for stage in remaining_stages for features in stage.feature_sets)
    estimator = DurationEstimator(connection)
    return Cost(
        runs=len(plan.runs),
        runs_done=len(plan.runs) - len(open_runs),
        stages=len(plan.stages),
        stages_done=len(plan.stages) - len(remaining_stages),
        stages_retrained=sum(stage.key in done_stages for stage in remaining_stages),
        images=sum(stage.images for stage in remaining_stages),
        images_unshared=sum(
            count * sum(map(images.__getitem__, (key, *plan.stages[key].parents))) for key, count in run_counts.items()
        ),
        feature_images=features.images,
        gigaflops=features.gigaflops + sum(stage.gigaflops for stage in remaining_stages),
        estimated_seconds=estimator.estimate_seconds(study.compute.device, map(_to_load, remaining_stages)),
        feature_seconds=estimator.estimate_seconds(study.compute.device, _list_feature_loads(remaining_stages)),
        disk_bytes=disk[study.keep],
        derived_bytes=derived_bytes,
        disk_bytes_by_keep=disk,
    )


def _exclude_progress(stage: PlannedStage, checkpoints: int, images: int) -> PlannedStage:
    remaining_images = max(0, stage.images - images)
    gigaflops = stage.gigaflops * (remaining_images / stage.images if stage.images else 1)
    return stage._replace(checkpoints=stage.checkpoints - checkpoints, images=remaining_images, gigaflops=gigaflops)


def _to_load(stage: PlannedStage) -> RemainingWork:
    return RemainingWork(stage.setup.kind, stage.setup.workload, stage.images, stage.images)


def _list_feature_loads(remaining_stages: list[PlannedStage]) -> list[RemainingWork]:
    sets_by_workload = defaultdict[str, list[FeatureSet]](list)
    for stage in remaining_stages:
        sets_by_workload[stage.setup.feature_workload] += stage.feature_sets
    image_counts = {workload: sum_feature_costs(sets).images for workload, sets in sets_by_workload.items()}
    return [RemainingWork("features", workload, count, count) for workload, count in image_counts.items()]


def _estimate_checkpoint_bytes(remaining_stages: list[PlannedStage], keep: Keep) -> int:
    """Return the peak size of the checkpoints. A running stage holds all of its own, regardless of `keep`."""
    sizes = [_sum_last_checkpoints(stage, stage.checkpoints) for stage in remaining_stages]
    retained_bytes = sum(
        _sum_last_checkpoints(stage, count_retained_checkpoints(keep, stage.setup.kind, stage.checkpoints))
        for stage in remaining_stages
    )
    return min(sum(sizes), retained_bytes + sum(sorted(sizes)[-ASSUMED_CONCURRENT_STAGES:]))


def _sum_last_checkpoints(stage: PlannedStage, count: int) -> int:
    return sum(stage.checkpoint_bytes[-count:]) if count else 0


def _estimate_corrector_bytes(sizes: list[int], keep: Keep) -> int:
    """Return the peak size of the fitted correctors, which are stored in each trajectory's last checkpoint."""
    return sum(
        sizes if count_retained_checkpoints(keep, "trajectory", 1) else sorted(sizes)[-ASSUMED_CONCURRENT_STAGES:]
    )
