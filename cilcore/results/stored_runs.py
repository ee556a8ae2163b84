"""Runs as a run directory or a bundle stores them, and their conversion to the API's runs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product, zip_longest
from typing import NamedTuple

from pydantic_core import to_json

from cilcore.errors import InvalidInput
from cilcore.results.bundle import (
    Bundle,
    BundledRun,
    BundledStage,
    BundledStudy,
    FailedRun,
    RunCoordinates,
    SucceededRun,
)
from cilcore.results.bundle_file import BundleFile, stream_zip
from cilcore.results.metrics import list_unrequested_metrics, omit_metrics
from cilcore.results.records import (
    COSTS,
    LocalRun,
    ScoredTask,
    StageVersions,
    Status,
    TaskRecord,
    TaskScalars,
    TaskScore,
    compute_metrics,
    compute_run_costs,
    compute_trajectory_costs,
    extract_scalars,
    merge_task_and_score,
    report_status,
)
from cilcore.results.spooled_mapping import SpooledMapping
from cilcore.spec.resolution.study_checks import check_resolved_study

CACHED_STAGE_COUNT = 64


class StoredRun(NamedTuple):
    """One run of any status. `number` is its index in the planned order, and `arm` and `class_order` are indices."""

    number: int
    arm: int
    class_order: int
    seed: int
    status: Status
    error: str | None = None
    base: str = ""
    trajectory: str = ""
    base_records: Sequence[TaskRecord] = ()
    records: Sequence[TaskRecord] = ()
    """The trajectory's records of the scored tasks, with one for each of `scores`."""
    scores: Sequence[TaskScore] = ()
    generator_versions: Iterable[StageVersions] = ()


def format_run_id(run_number: int) -> str:
    return f"local-{run_number}"


def describe_run(study: BundledStudy, run: StoredRun) -> LocalRun:
    unrequested = list_unrequested_metrics(metric.kind for metric in study.spec.arms[run.arm].metrics)
    summaries = [
        score.facts.model_copy(update={"added_metrics": omit_metrics(score.facts.added_metrics, unrequested)})
        for score in run.scores
    ]
    status, error = report_status(run.status, run.error)
    versions = {
        *run.generator_versions,
        *(StageVersions.from_record("base", record) for record in run.base_records),
        *(StageVersions.from_record("trajectory", record) for record in run.records),
    }
    details = ((record.facts.task, vars(record.details)) for record in run.records)
    costs = dict.fromkeys(COSTS)
    if status == "succeeded":
        costs = compute_run_costs(compute_trajectory_costs([record.facts for record in run.records]), summaries[-1])
    return LocalRun(
        id=format_run_id(run.number),
        arm=study.spec.arms[run.arm].name,
        condition=study.spec.arms[run.arm].condition,
        class_order=study.spec.class_orders[run.class_order],
        seed=run.seed,
        status=status,
        error=error,
        versions=sorted(versions),
        tasks_scored=len(summaries),
        **costs,
        scalars=[TaskScalars(**fields) for fields in extract_scalars(details)],
        metrics=compute_metrics(summaries if status == "succeeded" else []),
        tasks=[
            ScoredTask(**merge_task_and_score(vars(record.facts), vars(summary)))
            for record, summary in zip(run.records, summaries, strict=True)
        ],
    )


def build_bundle(study: BundledStudy, runs: Iterable[StoredRun]) -> Bundle:
    """Return a bundle of the succeeded and the failed `runs`."""
    bundle = Bundle(spec=study.spec, provenance=study.provenance, extended=study.extended)
    for run in runs:
        if run.status == "succeeded":
            bundle.runs.append(BundledRun(**run._asdict()))
            bundle.stages |= {run.base: list(run.base_records), run.trajectory: list(run.records)}
        elif run.status == "failed":
            bundle.failed.append(FailedRun(**run._asdict()))
    return bundle


def stream_bundle(study: BundledStudy, runs: Iterable[StoredRun]) -> Iterator[bytes]:
    """Read `runs` into temporary files, and return the chunks of a bundle file of the succeeded and the failed ones."""
    header = BundledStudy(spec=study.spec, provenance=study.provenance, extended=study.extended)
    succeeded = []
    stages = SpooledMapping[str, bytes]()
    scores = SpooledMapping[int, bytes]()
    for run in runs:
        if run.status == "succeeded":
            succeeded.append(to_json(SucceededRun(**run._asdict())))
            scores[run.number] = to_json({"tasks": run.scores})
            for key, records in ((run.base, run.base_records), (run.trajectory, run.records)):
                if key not in stages:
                    stages[key] = to_json({"key": key, "tasks": records})
        elif run.status == "failed":
            header.failed.append(FailedRun(**run._asdict()))
    return stream_zip(header.model_dump(mode="json"), succeeded, stages.values(), scores.values())


def iter_bundle_runs(bundle: BundleFile) -> Iterator[StoredRun]:
    """Yield every run of the bundle's study, the succeeded ones first. A run that the bundle lacks is cancelled.

    Raises:
        InvalidInput: The bundle is damaged, or its runs do not match its spec.
    """
    spec = bundle.study.spec
    provenance = bundle.study.provenance
    check_resolved_study(spec, provenance.datasets)
    planned = (
        (arm, class_order, seed)
        for class_order, seed, arm in product(range(len(spec.class_orders)), spec.seeds, range(len(spec.arms)))
        if provenance.steering.has_run(arm, class_order)
    )
    unmatched_runs = {indices: number for number, indices in enumerate(planned)}

    def match_run(run: RunCoordinates, field: str) -> StoredRun:
        if (number := unmatched_runs.pop((run.arm, run.class_order, run.seed), None)) is None:
            raise InvalidInput(field, "is repeated, or is not a run of the spec")
        return StoredRun(number, run.arm, run.class_order, run.seed, "cancelled")

    stages = SpooledMapping[str, bytes]()
    for stage in bundle.iter_stages():
        stages[stage.key] = to_json(stage)

    @lru_cache(CACHED_STAGE_COUNT)
    def read_records(key: str) -> list[TaskRecord]:
        return BundledStage.model_validate_json(stages[key]).tasks if key in stages else []

    for number, (run, scored) in enumerate(zip_longest(bundle.iter_runs(), bundle.iter_scores())):
        if run is None or scored is None:
            raise InvalidInput("scores", "should have one line for each run")
        if not (read_records(run.base) and (records := read_records(run.trajectory))):
            raise InvalidInput(f"runs.{number}", "has a base or a trajectory that is not among the stages")
        if [len(score.facts.accuracy_per_task) for score in scored.tasks] != list(range(1, len(records) + 1)):
            raise InvalidInput(f"scores.{number}", f"should have a matrix row for each of {len(records)} tasks")
        yield match_run(run, f"runs.{number}")._replace(
            status="succeeded",
            base=run.base,
            trajectory=run.trajectory,
            base_records=read_records(run.base),
            records=records,
            scores=scored.tasks,
        )
    for number, failed in enumerate(bundle.study.failed):
        yield match_run(failed, f"failed.{number}")._replace(status="failed", error=failed.error)
    yield from (StoredRun(number, *indices, "cancelled") for indices, number in unmatched_runs.items())
