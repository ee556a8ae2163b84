"""Run a spec to completion in this process."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from cilcore.data.dataset_store import DatasetStore
from cilcore.data.derived import DerivedCache
from cilcore.data.options import ReadOptions
from cilcore.data.sample_names import find_train_indices
from cilcore.data.samples import format_truncated_list, report_progress
from cilcore.data.shot_list_checks import check_shot_lists
from cilcore.data.weights_store import WeightsStore
from cilcore.errors import InvalidInput
from cilcore.file_lease import FileLease
from cilcore.hardware import count_cpu_cores
from cilcore.jsontypes import Json
from cilcore.learn.data.dataset import ensure_dataset_directory
from cilcore.learn.plugins import manifest
from cilcore.learn.plugins.loading import load_plugins
from cilcore.learn.plugins.paper_metadata import PAPER_FIELDS
from cilcore.learn.runtime.device import Device
from cilcore.results.bundle import FailedRun, Provenance
from cilcore.results.records import LocalRun
from cilcore.results.stored_runs import StoredRun, describe_run
from cilcore.scheduling.controller import ControllerDecision
from cilcore.scheduling.cost_bounds import estimate_cost_bounds
from cilcore.scheduling.run_changes import RunIndex
from cilcore.settings import Settings
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import normalize_name, parse_model
from cilcore.spec.planning.planner import Plan, make_plan
from cilcore.spec.resolution.layers import merge_layers
from cilcore.spec.resolution.resolve import Environment, ResolvedStudy, is_bf16_faster, normalize_spec, resolve_spec
from cilcore.spec.study import Spec, Study
from cilcore.storage.files.job_store import FileJobStore
from cilcore.storage.files.leases import DirectoryLeases
from cilcore.storage.files.run_directory import (
    STUDY_FILE,
    StoredStudy,
    iter_runs,
    read_study,
    write_study,
)
from cilcore.storage.files.tuning_job_store import TuningFileJobStore

STUDY_LEASE = ".study.lease"
ProgressCallback = Callable[[str, int, int], None]
"""Receives the name of the activity, the completed count and the total count."""


@dataclass(frozen=True)
class StudyResult:
    stored: StoredStudy
    stored_runs: list[StoredRun]
    notes: list[str]

    @property
    def study(self) -> Study:
        return self.stored.spec

    @property
    def provenance(self) -> Provenance:
        return self.stored.provenance

    @cached_property
    def runs(self) -> list[LocalRun]:
        return [describe_run(self.stored, run) for run in self.stored_runs]


def run_study(
    document: Json,
    *,
    data: Mapping[str, Path] | None = None,
    device: str = "auto",
    lanes: int | None = None,
    out: Path | None = None,
    replace: bool = False,
    shard: tuple[int, int] = (0, 1),
    plugins: Iterable[Path] = (),
    progress: ProgressCallback = lambda *_: None,
    **read_options: Any,
) -> StudyResult:
    """Resolve, plan and run a spec.

    Args:
        document: The unresolved spec.
        data: Dataset sources by name. They take precedence over stored datasets.
        device: Device to train on. "auto" uses the spec's `compute.device`.
        lanes: Number of execution slots. None chooses it for the device.
        out: Run directory to write to and resume from. None uses a temporary directory and retains no checkpoint.
        replace: Whether to replace a study in `out` that has runs which this spec lacks.
        shard: (i, n) selects every n-th pair of class order and seed, starting at the i-th. A tuned study ignores it.
        plugins: Plug-in files to load.
        progress: Called while datasets are decoded and during training.
        **read_options: Fields of `ReadOptions`, applied to the sources in `data`.

    Returns:
        The resolved study and the runs of this shard. A failed run is returned with its error.

    Raises:
        InvalidInput: The spec or an argument is invalid, or `out` has an incompatible study and `replace` is false.
    """
    settings = Settings.from_environment()
    load_plugins(plugins)
    catalog = manifest.build_catalog()
    spec = parse_model(Spec, merge_layers(*normalize_spec(document, catalog)))
    local_device = Device(settings, spec.compute.device if device == "auto" else device, lanes)
    if spec.compute.device not in ("auto", local_device.kind):
        raise InvalidInput("--device", f"the spec's compute.device is {spec.compute.device}")
    dataset_store = DatasetStore(settings)
    resumed = read_study(out) if out and data and not replace else None
    used_datasets = resumed.provenance.datasets if resumed else {}
    datasets = _DatasetResolver(
        dataset_store, data or {}, parse_model(ReadOptions, read_options), progress, used_datasets
    )
    with tempfile.TemporaryDirectory(dir=settings.make_home(), prefix=".run-") as temp_directory:
        directory = (out or Path(temp_directory)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        with FileLease(directory / STUDY_LEASE) as lease:
            previous = read_study(directory)
            resolved = _resolve_spec(
                document,
                Environment(
                    catalog,
                    datasets.find_dataset,
                    {local_device.kind: local_device.has_bf16},
                    count_cpu_cores(),
                    resolve_weights=cache(WeightsStore(dataset_store.artifacts).pin_path),
                ),
                previous,
            )
            datasets.validate_sources_used()
            check_shot_lists(resolved.study, resolved.datasets, datasets.find_train_indices)
            resolved = _restore_tuning_defaults(resolved, previous)
            study = resolved.study
            plan = make_plan(resolved.study, resolved.datasets, catalog)
            stored = StoredStudy(spec=study, provenance=Provenance.from_resolved(resolved, catalog))
            stored.set_runs(plan)
            shard_runs = [
                run
                for run_index, run in enumerate(plan.runs)
                if study.is_adaptive or run_index // len(study.arms) % shard[1] == shard[0]
            ]
            shard_indices = {run[:3] for run in shard_runs}
            if previous and previous.keys == stored.keys:
                stored.failed = _list_other_failures(previous, shard_indices)
            if study.is_adaptive:
                estimate_cost_bounds(study, stored.provenance, plan)  # Validates the stopping rule.
            if previous and study.is_adaptive and _has_same_tuning_settings(previous, stored):
                stored.provenance.steering = previous.provenance.steering
                notes = []
                _mark_added_repeats(previous, stored, directory)
            else:
                notes = _validate_study_replacement(previous, stored, directory, replace) if previous else []
                write_study(directory, stored, lease.write_file)
            decision_writer = _DecisionWriter(directory, stored)
        keep = study.keep if out else "none"
        job_store = (
            TuningFileJobStore(
                directory,
                study,
                stored.provenance,
                keep,
                local_device.slot_count,
                decision_writer.save_decision,
            )
            if study.is_adaptive
            else FileJobStore(directory, study, plan, shard_runs, keep)
        )
        try:
            with _clean_noisy_copies_on_exit(settings) if any(arm.noise for arm in study.arms) else nullcontext():
                _run_jobs(local_device, job_store, progress)
        finally:
            stored.failed = job_store.list_failures()
            _save_failures(directory, stored, shard_indices)
        stored_runs = list(iter_runs(stored, [directory], shard_indices))
        return StudyResult(stored, stored_runs, [*datasets.notes, *resolved.notes, *notes])


def _list_other_failures(study: StoredStudy, shard_indices: set[RunIndex]) -> list[FailedRun]:
    return [run for run in study.failed if (run.arm, run.class_order, run.seed) not in shard_indices]


def _save_failures(directory: Path, study: StoredStudy, shard_indices: set[RunIndex]) -> None:
    """Add the failed runs of this shard to the study file, unless another process has replaced the study."""
    if study.failed:
        # A full disk may have caused the failures, which must still be reported.
        with suppress(OSError), FileLease(directory / STUDY_LEASE) as lease:
            if (current := read_study(directory)) and current.keys == study.keys:
                current.failed = _list_other_failures(current, shard_indices) + study.failed
                write_study(directory, current, lease.write_file)


def _has_same_tuning_settings(previous: StoredStudy, study: StoredStudy) -> bool:
    """Return whether tuned `study` equals `previous` except for added class orders.

    The arms of `previous` hold their winning values, so a searching arm is compared by its search space.
    """

    def get_tuning_settings(stored_study: StoredStudy) -> object:
        origin = stored_study.provenance.origin.model_dump(exclude={"document"})
        spec = stored_study.spec.model_dump(
            include={"tuning": True, "seeds": True, "evaluate_on": True, "compute": True}
        )
        rule = stored_study.spec.stopping and stored_study.spec.stopping.model_dump(exclude={"max"})
        arm_settings = [(arm.name, arm.bound, arm.search or arm) for arm in stored_study.spec.arms]
        return (
            origin,
            spec,
            rule,
            arm_settings,
            stored_study.provenance.get_version_tags(stored_study.spec),
            [entry.model_dump(exclude=PAPER_FIELDS) for entry in stored_study.provenance.components],
        )

    orders = previous.spec.class_orders
    return (
        get_tuning_settings(previous) == get_tuning_settings(study) and study.spec.class_orders[: len(orders)] == orders
    )


class _DecisionWriter:
    """Writes decisions to `stored` and to the study file, which other processes share. Create it under the lease."""

    def __init__(self, directory: Path, stored: StoredStudy) -> None:
        self._directory = directory
        self._stored = stored
        self._known_content = (directory / STUDY_FILE).read_bytes()

    def save_decision(self, decision: ControllerDecision, plan: Plan) -> None:
        self._stored.spec = decision.study
        self._stored.provenance.steering = decision.tuning_state
        self._stored.set_runs(plan)
        study_file = self._directory / STUDY_FILE
        with FileLease(self._directory / STUDY_LEASE) as lease:
            if (study_file.exists() and study_file.read_bytes() == self._known_content) or not self._is_outdated():
                write_study(self._directory, self._stored, lease.write_file)
                self._known_content = study_file.read_bytes()

    def _is_outdated(self) -> bool:
        """Return whether another process has replaced or extended the study, or has stored later decisions."""
        current = read_study(self._directory)
        return current is not None and (
            not _has_same_tuning_settings(current, self._stored)
            or _measure_progress(current) > _measure_progress(self._stored)
        )


def _measure_progress(study: StoredStudy) -> tuple[int, int]:
    """Return the numbers of class orders and of decisions. A search that a retry resets does not count."""
    return len(study.spec.class_orders), study.provenance.steering.reset_failed_searches().count_decisions()


class _DatasetResolver:
    """Looks up a dataset in the `--data` sources first, then in the dataset store."""

    def __init__(
        self,
        stored: DatasetStore,
        sources: Mapping[str, Path],
        options: ReadOptions,
        progress: ProgressCallback,
        used_datasets: Mapping[str, DatasetInfo],
    ) -> None:
        if (option_names := list(options.model_dump(exclude_defaults=True))) and not sources:
            raise InvalidInput(f"--{option_names[0].replace('_', '-')}", "applies only to a dataset that --data gives")
        self._stored = stored
        self._sources = sources
        self._used = set[str]()
        on_decode_progress = partial(report_progress, progress, "Decoding")
        self._decoded = {
            name: stored.decode_for_study(source, options, on_decode_progress, used_datasets)
            for name, source in sources.items()
        }
        self.notes = [note for info in self._decoded.values() for note in info.notes]

    def find_dataset(self, name: str, pinned_hash: str | None) -> DatasetInfo:
        self._used.add(source_name := normalize_name(name, self._sources))
        if (info := self._decoded.get(source_name)) is None:
            try:
                return self._stored.find_dataset(name, pinned_hash)
            except InvalidInput:
                self.validate_sources_used()
                raise
        if pinned_hash not in (None, info.hash):
            raise InvalidInput("dataset_hash", f"{self._sources[source_name]} has other content, with hash {info.hash}")
        return info

    def find_train_indices(self, content_hash: str, entries: Sequence[int | str]) -> list[int]:
        return find_train_indices(ensure_dataset_directory(self._stored, content_hash), entries)

    def validate_sources_used(self) -> None:
        if unused := sorted(self._sources.keys() - self._used):
            used_names = " and ".join(map(repr, sorted(self._used)))
            raise InvalidInput("--data", f"the spec's dataset is {used_names}, not {' or '.join(map(repr, unused))}")


def _resolve_spec(document: Json, environment: Environment, previous: StoredStudy | None) -> ResolvedStudy:
    """Resolve `document` with the precision and threads of `previous`, so that different machines get equal keys."""
    if previous is None or (previous_compute := previous.spec.compute).device not in environment.has_bf16:
        return resolve_spec(document, environment)
    if any(is_bf16_faster(previous_compute.device, dataset) for dataset in previous.provenance.datasets.values()):
        environment = dataclasses.replace(
            environment, has_bf16={previous_compute.device: previous_compute.precision == "bf16"}
        )
    resolved = resolve_spec(document, environment)
    if document.get("compute", {}).get("threads", "auto") != "auto":
        return resolved
    compute = resolved.study.compute.model_copy(update={"threads": previous_compute.threads})
    return dataclasses.replace(resolved, study=resolved.study.model_copy(update={"compute": compute}))


def _restore_tuning_defaults(resolved: ResolvedStudy, previous: StoredStudy | None) -> ResolvedStudy:
    """Use the budget of `previous` if both documents have the same `tuning`, whose defaults may have changed."""
    if previous is None or previous.spec.tuning is None or (tuning := resolved.study.tuning) is None:
        return resolved
    previous_fields, current_fields = (
        {field: value for field, value in (origin.document or {}).items() if field.startswith("tuning")}
        for origin in (previous.provenance.origin, resolved.origin)
    )
    if previous_fields != current_fields:
        return resolved
    tuning = previous.spec.tuning.model_copy(update={"dataset_hash": tuning.dataset_hash})
    return dataclasses.replace(resolved, study=resolved.study.model_copy(update={"tuning": tuning}))


def _mark_added_repeats(previous: StoredStudy, study: StoredStudy, directory: Path) -> None:
    """Record whether class orders or seeds were added after results existed, which requires an anytime-valid test."""
    previous_count, current_count = (
        len(stored_study.spec.class_orders) * len(stored_study.spec.seeds) for stored_study in (previous, study)
    )
    finished = (run.status == "succeeded" for run in iter_runs(previous, [directory]))
    study.provenance.repeats_added = previous.provenance.repeats_added or (
        current_count > previous_count and any(finished)
    )
    study.extended = previous.extended or study.provenance.repeats_added


def _validate_study_replacement(previous: StoredStudy, study: StoredStudy, directory: Path, replace: bool) -> list[str]:
    """Return notes on replacing `previous` by `study`. Raise `InvalidInput` if runs are lost and `replace` is false."""
    scores = {run.score for run in study.keys if run.score}
    if lost_arm_names := [previous.spec.arms[run.arm].name for run in previous.keys if run.score not in scores]:
        if replace:
            return [f"Replaced the study in {directory}."]
        lost_count = len(lost_arm_names)
        mismatch = f"{directory} has a study of another spec, dataset or version"
        message = f"{mismatch}, and {lost_count:,} of its runs would be lost"
        hint = "use another directory, or --replace, which keeps the runs that both have"
        raise InvalidInput(
            "--out", f"{message}, of {format_truncated_list(list(dict.fromkeys(lost_arm_names)))}; {hint}"
        )
    _mark_added_repeats(previous, study, directory)
    if len(study.keys) > len(previous.keys):
        return [f"Extended the study in {directory} by {len(study.keys) - len(previous.keys):,} runs."]
    names = [[(arm.name, arm.condition) for arm in stored_study.spec.arms] for stored_study in (previous, study)]
    return [] if names[0] == names[1] else [f"The study in {directory} has the same runs, under this spec's names."]


@contextmanager
def _clean_noisy_copies_on_exit(settings: Settings) -> Iterator[None]:
    """Delete the cached noisy images when the last process exits. Backbone features cost more, and are retained."""
    leases = DirectoryLeases(directory := DatasetStore(settings).directory)
    try:
        yield
    finally:
        leases.release_process_lease()
        if not leases.has_other_processes():
            DerivedCache(directory).remove_noisy_copies()


def _run_jobs(local_device: Device, job_store: FileJobStore, progress: ProgressCallback) -> None:
    with ThreadPoolExecutor(local_device.slot_count, "slot") as pool:
        try:
            running = {pool.submit(local_device.drain_queue, job_store) for _ in range(local_device.slot_count)}
            while running:
                completed, running = wait(running, timeout=0.25, return_when=FIRST_EXCEPTION)
                for future in completed:
                    future.result()
                if preparation := local_device.get_preparation_progress():
                    progress(*preparation)
                elif job_store.total_images:
                    progress("Training", job_store.images_done, job_store.total_images)
        finally:
            job_store.stop_jobs()
