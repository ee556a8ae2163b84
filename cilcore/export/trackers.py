"""Export succeeded runs to TensorBoard, MLflow or W&B. docs/exports.md lists the names of the values."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from cilcore.errors import CilError, InvalidInput
from cilcore.export import tracker_writers
from cilcore.export.formats import Tracker
from cilcore.export.tracker_writers import Point, TrackedRun
from cilcore.extras import format_install_hint
from cilcore.results.bundle import BundledStudy
from cilcore.results.records import COSTS, Run, format_class_order
from cilcore.results.stored_runs import StoredRun, describe_run
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.resolution.layers import flatten_layer

REQUIRED_MODULES = {"tensorboard": ["tensorboard"], "mlflow": ["mlflow", "sqlalchemy", "alembic"], "wandb": ["wandb"]}
OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
LOCK_FILE = ".cilcore.lock"


def export_runs(tracker: Tracker, study: BundledStudy, runs: Iterable[StoredRun], directory: Path) -> dict[str, int]:
    """Add those of the succeeded `runs` that `directory` lacks, and return `added_runs` and `existing_runs`.

    The tracker's library runs in a child process, without the user's variables for it. It has global state, so it could
    otherwise reach the user's server, or end a run that the calling program has started.

    Raises:
        InvalidInput: `directory` is a file.
        CilError: The tracker's extra is not installed, or its library fails.
    """
    for module in REQUIRED_MODULES[tracker]:
        if importlib.util.find_spec(module) is None:
            raise CilError(f"{module} is not installed; {format_install_hint(tracker)}")
    if directory.is_file():
        raise InvalidInput(str(directory), f"is a file, but the format {tracker} writes a directory")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    with tempfile.TemporaryFile("w+") as lines:
        run_count = sum(bool(lines.write(json.dumps(_build_tracked_run(study, run)) + "\n")) for run in runs)
        lines.seek(0)
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / LOCK_FILE):
            result = subprocess.run(
                [sys.executable, "-P", tracker_writers.__file__, tracker],
                cwd=directory,
                env=environment | OFFLINE_ENVIRONMENT,
                stdin=lines,
                capture_output=True,
                text=True,
                check=False,
            )
    if result.returncode:
        reason = result.stderr.rpartition(tracker_writers.ERROR_PREFIX)[2].strip()
        raise CilError(f"{tracker} could not write to {directory}: {reason or f'exit code {result.returncode}'}")
    added_count = int(result.stdout.split()[-1])
    return {"added_runs": added_count, "existing_runs": run_count - added_count}


def _build_tracked_run(study: BundledStudy, stored: StoredRun) -> TrackedRun:
    run = describe_run(study, stored)
    arm = study.spec.arms[stored.arm]
    class_order = format_class_order(run.class_order)
    config: dict[str, Any] = {"study": study.spec.name, "arm": run.arm, "class_order": class_order, "seed": run.seed}
    config |= arm.model_dump(mode="json", exclude={"name", "search"})
    config |= {"evaluate_on": study.spec.evaluate_on, "cilcore": study.provenance.cilcore}
    config |= {"compute": study.spec.get_arm_compute(arm).model_dump(mode="json")}
    # Stage keys change on import, so only names and results give a run the same ID in a directory and in a service.
    results = [(task.accuracy, task.added_metrics, task.train_seconds) for task in run.tasks]
    order_name = class_order if isinstance(class_order, int) else f"list{stored.class_order + 1}"
    return TrackedRun(
        id=compute_digest(study.spec.name, run.condition, run.arm, class_order, run.seed, results),
        study=study.spec.name,
        group=list(filter(None, [run.condition, run.arm])),
        repeat=f"order-{order_name}-seed-{run.seed}",
        config={
            field: json.dumps(value) if isinstance(value, list | dict) else value
            for field, value in flatten_layer(config).items()
            if value is not None
        },
        summary=_select_numbers(run.metrics | {cost: getattr(run, cost) for cost in COSTS}),
        points=list(_iter_points(run, stored)),
    )


def _iter_points(run: Run, stored: StoredRun) -> Iterator[Point]:
    """Yield the values of each epoch, counted from 1 over all tasks, and of each task, including an unscored base."""
    scored_tasks = {task.task: task for task in run.tasks}
    epoch = 0
    for index, record in {record.facts.task: record for record in (*stored.base_records, *stored.records)}.items():
        details = record.details
        curves: dict[str, Sequence[float | None]] = {
            "epoch/loss": details.loss,
            "epoch/lr": details.lr,
            "epoch/task": [index] * len(details.loss),
        }
        curves |= {f"epoch_scalars/{name}": means for name, means in details.epoch_scalars.items()}
        for means in zip(*curves.values(), strict=False):
            yield "epoch", (epoch := epoch + 1), _select_numbers(dict(zip(curves, means, strict=True)))
        values = _select_numbers(details.task_scalars, "task_scalars/")
        if task := scored_tasks.get(index):
            values |= _select_numbers(task.model_dump(exclude={"task"}) | task.added_metrics, "task/")
            values |= _select_numbers(
                dict(zip(scored_tasks, task.accuracy_per_task, strict=False)), "accuracy_on_task/"
            )
        yield "task", index, values


def _select_numbers(values: Mapping[Any, object], prefix: str = "") -> dict[str, float]:
    return {f"{prefix}{name}": value for name, value in values.items() if isinstance(value, int | float)}
