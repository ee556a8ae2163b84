"""The files of a `cil run` directory: the study, and a JSON file and a checkpoint for each task of each stage."""

from collections.abc import Container, Iterator, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from cilcore.artifacts import ArtifactStore, WriteFile
from cilcore.data.dataset_store import DatasetStore
from cilcore.errors import InvalidInput, NotFound
from cilcore.results import model_export
from cilcore.results.bundle import Bundle, BundledStudy
from cilcore.results.records import StageVersions, TaskRecord, TaskScore
from cilcore.results.stored_runs import StoredRun, build_bundle, format_run_id, stream_bundle
from cilcore.scheduling.jobs import get_stage_directory
from cilcore.scheduling.run_changes import RunIndex
from cilcore.settings import Settings
from cilcore.spec.planning.planner import Plan, PlannedRun
from cilcore.upgrades.run_directories import upgrade_study_file

STUDY_FILE = "study.json"
CACHED_STAGE_COUNT = 256


class StoredTask(BaseModel):
    record: TaskRecord
    checkpoint: str | None = None
    scores: dict[str, TaskScore] = {}


StoredTasks = dict[int, StoredTask]
"""The tasks of one stage, by task index."""


class RunKeys(NamedTuple):
    """The keys of a run's results. They are stored, because a later version's planner may compute different keys."""

    arm: int
    class_order: int
    seed: int
    base: str
    trajectory: str
    score: str
    tasks: int

    @classmethod
    def from_planned_run(cls, run: PlannedRun, plan: Plan) -> RunKeys:
        stage = plan.stages[run.stage]
        return cls(run.arm, run.class_order, run.seed, stage.parents[0], stage.key, run.score, stage.checkpoints)


class StoredStudy(BundledStudy):
    keys: list[RunKeys] = []
    generators: dict[int, list[str]] = Field(default_factory=dict, exclude_if=lambda generators: not generators)
    """The keys of the generator stages, by arm index."""

    def set_runs(self, plan: Plan) -> None:
        """Store the keys of the runs of `plan`. Runs of an arm whose search has no winner get an empty score key."""
        has_winner = self.provenance.steering.has_winner
        searching_arms = {index for index, arm in enumerate(self.spec.arms) if arm.search and not has_winner(index)}
        self.keys = [
            RunKeys.from_planned_run(run._replace(score="") if run.arm in searching_arms else run, plan)
            for run in plan.runs
        ]
        generators: dict[int, set[str]] = {}
        for run in plan.runs:
            generators.setdefault(run.arm, set()).update(plan.stages[run.stage].parents[1:])
        self.generators = {arm: sorted(keys) for arm, keys in generators.items() if keys}


def read_study(directory: Path) -> StoredStudy | None:
    """Return the study in `directory`, or None if it has none. Raise `InvalidInput` if the study file is unreadable."""
    if not (file := directory / STUDY_FILE).exists():
        return None
    try:
        return StoredStudy.model_validate(upgrade_study_file(from_json(file.read_bytes())))
    except ValueError, KeyError, TypeError, InvalidInput:
        raise InvalidInput(str(file), "is damaged, or is from a later version of `cil run`") from None


def write_study(directory: Path, study: StoredStudy, write_file: WriteFile) -> None:
    write_file(directory / STUDY_FILE, study.model_dump_json().encode())


def read_tasks(directory: Path, stage: str) -> StoredTasks:
    """Return the recorded tasks of `stage`. A corrupt file is skipped, so its task is trained again."""
    tasks = {}
    for file in (directory / get_stage_directory(stage)).glob("[0-9]*.json"):
        try:
            stored = StoredTask.model_validate_json(file.read_bytes())
        except ValidationError:
            continue
        tasks[stored.record.facts.task] = stored
    return dict(sorted(tasks.items()))


def write_task(directory: Path, stage: str, stored: StoredTask, write_file: WriteFile) -> None:
    write_file(
        directory / get_stage_directory(stage) / f"{stored.record.facts.task}.json", stored.model_dump_json().encode()
    )


def get_run_scores(run: PlannedRun | RunKeys, tasks: StoredTasks) -> list[TaskScore]:
    """Return the scores of `run` up to the first task that has none."""
    scores: list[TaskScore] = []
    for stored in tasks.values():
        score = stored.scores.get(run.score)
        if score is None or len(score.facts.accuracy_per_task) != len(scores) + 1:
            break
        scores.append(score)
    return scores


def iter_runs(
    study: StoredStudy, directories: Sequence[Path], run_indices: Container[RunIndex] | None = None
) -> Iterator[StoredRun]:
    """Yield the runs of `study` in planned order, from the `directories` of its shards. Nothing is written or locked.

    A run that has neither all its scores nor an error is queued, whether or not a process is training it. If
    `run_indices` is given, other runs are omitted.
    """
    errors = {(run.arm, run.class_order, run.seed): run.error for run in study.failed}

    @lru_cache(CACHED_STAGE_COUNT)
    def read_copies(stage: str) -> list[StoredTasks]:
        return [read_tasks(directory, stage) for directory in directories]

    def read_records(stage: str) -> list[TaskRecord]:
        return [stored.record for stored in max(read_copies(stage), key=len).values()]

    @cache
    def read_generator_versions(arm: int) -> set[StageVersions]:
        records = (record for stage in study.generators.get(arm, ()) for record in read_records(stage))
        return {StageVersions.from_record("generator", record) for record in records}

    repeat = None
    for number, run in enumerate(study.keys):
        if run_indices is not None and run[:3] not in run_indices:
            continue
        if repeat != (run.class_order, run.seed):  # Only the adjacent runs of one class order and seed share stages.
            repeat = run.class_order, run.seed
            read_copies.cache_clear()
        copies = ((tasks, get_run_scores(run, tasks)) for tasks in read_copies(run.trajectory))
        tasks, scores = max(copies, key=lambda copy: len(copy[1]))
        is_complete = len(scores) == run.tasks
        error = None if is_complete else errors.get(run[:3])
        yield StoredRun(
            number,
            run.arm,
            run.class_order,
            run.seed,
            status="succeeded" if is_complete else "failed" if error else "queued",
            error=error,
            base=run.base,
            trajectory=run.trajectory,
            base_records=read_records(run.base),
            records=[stored.record for stored in tasks.values()][: len(scores)],
            scores=scores,
            generator_versions=read_generator_versions(run.arm),
        )


def merge_shard_studies(directories: Sequence[Path]) -> StoredStudy:
    """Return the study of `directories`, with the failed runs of all of them.

    Raises:
        InvalidInput: A directory has no readable study, or a different one than the first.
    """
    study = require_study(directories[0])
    for directory in directories[1:]:
        if (shard_study := require_study(directory)).keys != study.keys:
            raise InvalidInput(str(directory), f"has another spec, dataset, device or version than {directories[0]}")
        study.failed += shard_study.failed
    return study


def gather_bundle(directories: Sequence[Path]) -> Bundle:
    """Return the succeeded and failed runs of one study's `directories`. Raises as `merge_shard_studies` does."""
    study = merge_shard_studies(directories)
    return build_bundle(study, iter_runs(study, directories))


def stream_directories(directories: Sequence[Path]) -> Iterator[bytes]:
    """Return the chunks of the bundle file of one study's `directories`. Raises as `merge_shard_studies` does."""
    study = merge_shard_studies(directories)
    return stream_bundle(study, iter_runs(study, directories))


def find_run_directory(directories: Sequence[Path], run_id: str) -> Path:
    """Return the first of one study's `directories` in which `run_id` has all its scores, or else the first of all."""
    runs = [run for number, run in enumerate(require_study(directories[0]).keys) if format_run_id(number) == run_id]
    matches = (
        directory
        for directory in directories
        for run in runs
        if len(get_run_scores(run, read_tasks(directory, run.trajectory))) == run.tasks
    )
    return next(matches, directories[0])


def export_model(directory: Path, run_id: str, resumable: bool = False) -> bytes:
    """Package a run's final model. Exemplars and pretrained weights come from CIL_HOME, which must be the run's.

    Args:
        directory: The run directory.
        run_id: The run's id, such as "local-0".
        resumable: Whether to include what continued training requires.

    Returns:
        The content of the model file.

    Raises:
        InvalidInput: `directory` has no readable study.
        NotFound: `run_id` is not a completed run.
    """
    study = require_study(directory)
    run = {format_run_id(run_index): run for run_index, run in enumerate(study.keys)}.get(run_id)
    tasks = read_tasks(directory, run.trajectory) if run else {}
    if run is None or len(scores := get_run_scores(run, tasks)) < run.tasks:
        raise NotFound(f"{directory} has no finished run {run_id!r}; its runs are {format_run_id(0)} and up")
    accuracy = scores[-1].facts.accuracy
    path = tasks[max(tasks)].checkpoint
    card = model_export.build_model_card(study.spec, study.provenance, run.arm, run.class_order, run.seed, accuracy)
    checkpoint = ArtifactStore(str(directory)).read(path) if path else None
    datasets = DatasetStore(Settings.from_environment())
    images = partial(datasets.get_local_directory, study.spec.arms[run.arm].dataset_hash) if resumable else None
    return model_export.build_model_file(card, checkpoint, run.score, datasets.artifacts, images).to_bytes()


def require_study(directory: Path) -> StoredStudy:
    if (study := read_study(directory)) is None:
        raise InvalidInput(str(directory), f"has no {STUDY_FILE}; pass the --out directory of `cil run`")
    return study
