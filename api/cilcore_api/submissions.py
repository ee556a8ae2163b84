"""Submission, extension and import of experiments. Planning runs before the write transaction, to keep that short."""

import hashlib
import math
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from io import BufferedRandom
from typing import Any

import structlog
from rich.filesize import decimal as human_bytes
from sqlalchemy import Connection, Row

from cilcore.artifacts import StorageError
from cilcore.data.shot_list_checks import check_shot_lists
from cilcore.errors import Conflict, InvalidInput
from cilcore.results.bundle import Provenance
from cilcore.results.bundle_file import BundleFile
from cilcore.results.stored_runs import iter_bundle_runs
from cilcore.scheduling.cost_bounds import estimate_cost_bounds
from cilcore.spec import limits
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.stages import build_trajectory_recipe
from cilcore.spec.resolution import resolve as resolver
from cilcore.spec.resolution import study_checks
from cilcore.spec.study import ResolvedArm, Study
from cilcore.storage.sql.experiments import costs, lifecycle
from cilcore.storage.sql.experiments.lifecycle import Submission, SubmitRequest
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.results.imports import BundleImport
from cilcore_api.service import Service

log = structlog.get_logger(__name__)


def prepare_submission(service: Service, document: Any, fresh: bool) -> Submission:
    """Resolve and plan the spec `document`. If `fresh` is true, salt the stage keys so that no stage is reused."""
    environment = service.get_environment()
    resolved = resolver.resolve_spec(document, environment)
    check_shot_lists(resolved.study, resolved.datasets, service.datasets.find_train_indices)
    provenance = Provenance.from_resolved(resolved, environment.catalog)
    return _plan_submission(resolved, provenance, resolved.notes, secrets.token_hex(8) if fresh else "")


def _plan_submission(
    resolved: resolver.ResolvedStudy, provenance: Provenance, notes: list[str], salt: str
) -> Submission:
    """Plan a resolved study, with cost bounds if it has tuning. Imports skip this: their searches may exceed limits."""
    submission = Submission.from_study(resolved.study, provenance, notes, salt)
    if resolved.study.is_adaptive:
        cost_bounds = estimate_cost_bounds(resolved.study, provenance, submission.plan, resolved.merger)
        submission = replace(submission, cost_bounds=cost_bounds)
    return replace(submission, overridden=resolved.overridden)


def estimate_cost(service: Service, submission: Submission) -> tuple[costs.Cost, str | None]:
    """Return the cost, and an error message if the required disk space exceeds the free space."""
    with service.database.read() as connection:
        cost = costs.estimate_cost(connection, submission.study, submission.plan, service.estimate_derived_bytes)
    free_bytes = service.artifacts.get_free_bytes()
    if free_bytes is None or cost.disk_bytes <= free_bytes:
        return cost, None
    feasible_options = [
        f"`keep: {keep}` needs {human_bytes(size)}"
        for keep, size in cost.disk_bytes_by_keep.items()
        if size <= free_bytes
    ]
    hint = feasible_options[0] if feasible_options else "no value of `keep` fits, so free disk space with `cil prune`"
    return (
        cost,
        f"the checkpoints and caches need {human_bytes(cost.disk_bytes)} and {human_bytes(free_bytes)} is free; {hint}",
    )


def _validate_disk_space(service: Service, submission: Submission) -> None:
    if disk_error := estimate_cost(service, submission)[1]:
        raise InvalidInput("keep", disk_error)


def _find_duplicate_submission(service: Service, request: SubmitRequest) -> str | None:
    with service.database.read() as connection:
        return lifecycle.find_idempotent_experiment(connection, request)


def _create_experiment(
    service: Service, submission: Submission, request: SubmitRequest, start: Callable[[Connection, str], None]
) -> str:
    """Store the experiment, call `start` and return the id. If `request` is a duplicate, return the existing id."""
    with service.database.write() as connection:
        if existing_id := lifecycle.find_idempotent_experiment(connection, request):
            return existing_id
        lifecycle.create_experiment(connection, experiment_id := secrets.token_hex(6), submission, request)
        start(connection, experiment_id)
    return experiment_id


def submit_experiment(
    service: Service, document: Any, fresh: bool, idempotency_key: str | None, owner: str | None
) -> str:
    """Store the spec `document`, queue its runs and return the experiment id.

    `idempotency_key` is checked before the spec is resolved, since datasets or plug-ins may have changed since the
    first request.
    """
    limits.check_document(document)
    request = SubmitRequest.from_key(idempotency_key, compute_digest(document, fresh), owner)
    if existing_id := _find_duplicate_submission(service, request):
        return existing_id
    submission = prepare_submission(service, document, fresh)
    _validate_disk_space(service, submission)
    experiment_id = _create_experiment(service, submission, request, reconciliation.enqueue_stages)
    log.info("Submitted", experiment=experiment_id, runs=len(submission.plan.runs))
    service.notify_workers()
    return experiment_id


def _read_experiment(service: Service, experiment_id: str) -> tuple[Row[Any], Study, Provenance]:
    with service.database.read() as connection:
        row = lifecycle.get_experiment(connection, experiment_id)
    return row, Study.model_validate(row.spec | {"keep": row.keep}), Provenance.model_validate(row.provenance)


def _require_weights(service: Service, arms: list[ResolvedArm], action: str) -> None:
    for reference in {arm.network.options.get("weights") for arm in arms if arm.network.kind == "timm"} - {None}:
        try:
            service.weights.pin_name(str(reference))
        except InvalidInput:
            message = f"the experiment cannot be {action}, since the weights {reference} are not stored"
            raise Conflict(f"{message}; add the same file with `cil weights add`") from None


def prepare_extension(service: Service, experiment_id: str, document: Any) -> tuple[Row[Any], Submission]:
    """Return the experiment's stored row and the submission that results from applying the extension `document`.

    Raises:
        Conflict: The engine, a component or an arm's training recipe has changed since the experiment was submitted.
    """
    stored_row, study, stored_provenance = _read_experiment(service, experiment_id)
    environment = service.get_environment()
    current_catalog = environment.catalog
    current_tags = {current_catalog.engine, *(entry.tag for entry in current_catalog.entries.values())}
    current_tags |= {
        current_catalog.get_precision_tag(study.compute.device, precision) for precision in ("fp32", "bf16")
    }
    if outdated_tags := stored_provenance.get_version_tags(study) - current_tags:
        names = ", ".join(sorted(tag.partition("@")[0].replace(":", " ") for tag in outdated_tags))
        raise Conflict(f"the code of {names} has changed since the experiment ran; submit a new experiment")
    stored_catalog = stored_provenance.build_catalog()
    for arm in study.arms:
        if build_trajectory_recipe(arm, stored_catalog) != build_trajectory_recipe(arm, current_catalog):
            raise Conflict(f"this version resolves arm {arm.name} to a different recipe; submit a new experiment")
    _require_weights(service, study.arms, "extended")
    resolved = resolver.extend_study(study, stored_provenance.origin, document, environment)
    check_shot_lists(resolved.study, resolved.datasets, service.datasets.find_train_indices)
    provenance = Provenance.from_resolved(resolved, current_catalog).model_copy(
        update={"repeats_added": stored_provenance.repeats_added, "steering": stored_provenance.steering}
    )
    notes = list(dict.fromkeys(stored_row.notes + resolved.notes))
    return stored_row, _plan_submission(resolved, provenance, notes, stored_row.salt)


def extend_experiment(service: Service, experiment_id: str, document: Any) -> None:
    """Apply the extension `document`. An extension that adds nothing has no effect, so requests are idempotent."""
    stored_row, submission = prepare_extension(service, experiment_id, document)
    _validate_disk_space(service, submission)
    with service.database.write() as connection:
        lifecycle.extend_experiment(connection, stored_row, submission)
    log.info("Extended", experiment=experiment_id, runs=len(submission.plan.runs))
    service.notify_workers()


def _require_datasets(service: Service, study: Study, arms: list[ResolvedArm]) -> None:
    names_by_hash = {arm.dataset_hash: arm.dataset for arm in arms}
    if (tuning := study.tuning) and tuning.dataset and tuning.dataset_hash and any(arm.search for arm in arms):
        names_by_hash[tuning.dataset_hash] = tuning.dataset
    for content_hash, name in names_by_hash.items():
        try:
            service.datasets.find_dataset(name, content_hash)
        except InvalidInput:
            hint = "add the same images again, or clone the experiment with another dataset"
            raise Conflict(f"the runs cannot be retried, since their images of {name} are not stored; {hint}") from None


def retry_experiment(service: Service, experiment_id: str) -> None:
    """Requeue the failed and cancelled runs. Raise `Conflict` if a dataset or weights that they need were deleted."""
    _, study, _ = _read_experiment(service, experiment_id)
    with service.database.read() as connection:
        arms = [study.arms[index] for index in lifecycle.list_retryable_arms(connection, experiment_id)]
    # If the API cannot read the store, requeue anyway: a worker waits for the store, and reports a missing file itself.
    with suppress(StorageError):
        _require_datasets(service, study, arms)
        _require_weights(service, arms, "retried")
    with service.database.write() as connection:
        lifecycle.retry_experiment(connection, experiment_id)
    service.notify_workers()


def remove_arm(service: Service, experiment_id: str, name: str) -> None:
    stored_row, study, provenance = _read_experiment(service, experiment_id)
    remaining_study, provenance.origin, removed_indices = resolver.remove_arm(study, provenance.origin, name)
    provenance.steering.searches = [
        search for index, search in enumerate(provenance.steering.searches) if index not in removed_indices
    ]
    submission = Submission.from_study(
        remaining_study, provenance, [*stored_row.notes, f"Arm {name} was removed."], stored_row.salt, math.inf
    )
    with service.database.write() as connection:
        lifecycle.remove_arms(connection, stored_row, submission, removed_indices)


def import_bundle(service: Service, upload: BufferedRandom, idempotency_key: str | None, owner: str | None) -> str:
    """Import `upload` and return the experiment id. Its stage keys are salted, so no other experiment reuses them."""
    request = SubmitRequest.from_key(idempotency_key, hashlib.file_digest(upload, "sha256").hexdigest(), owner)
    if existing_id := _find_duplicate_submission(service, request):
        return existing_id
    bundle = BundleFile(upload)
    study = bundle.study.spec
    provenance = bundle.study.provenance
    study_checks.check_resolved_study(study, provenance.datasets)
    if bundle.byte_count < 10 * len(study.arms) * len(study.class_orders) * len(study.seeds):
        deque(iter_bundle_runs(bundle), maxlen=0)  # Validating so small a file costs less than planning its runs.
    salt = secrets.token_hex(8)
    submission = Submission.from_study(study, provenance, [lifecycle.IMPORTED_NOTE], salt, bundle.plan_limit_factor)
    with BundleImport(service.database, bundle, submission.plan) as results:
        results.store_results()
        experiment_id = _create_experiment(service, submission, request, results.complete_import)
    log.info("Imported", experiment=experiment_id, runs=len(submission.plan.runs))
    return experiment_id
