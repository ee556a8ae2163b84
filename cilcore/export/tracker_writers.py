"""The child process of `trackers`, which writes the runs on stdin into the working directory and prints their count.

Each writer skips the runs that are already there, and makes a run visible as finished only when it is complete.
"""

import hashlib
import json
import posixpath
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict

ERROR_PREFIX = "cilcore tracker error: "
STAGING_DIRECTORY = Path(".cilcore-partial")
MLFLOW_URI = "sqlite:///mlflow.db"
MLFLOW_ID_TAG = "cilcore.id"
MAX_SEGMENT_LENGTH = 60  # In UTF-8, with a hash, it is within the 255 bytes of a file name.
MAX_MLFLOW_KEY_LENGTH = 240
MAX_WANDB_NAME_LENGTH = 120
Point = tuple[Literal["task", "epoch"], int, dict[str, float]]
"""An axis, a step on it, and the values at that step."""


class TrackedRun(TypedDict):
    id: str
    study: str
    group: list[str]
    """The condition, if it has a name, and the arm."""
    repeat: str
    config: dict[str, str | float]
    summary: dict[str, float]
    points: list[Point]


def sanitize_name(name: str, invalid_pattern: str, max_length: int) -> str:
    """Replace what matches `invalid_pattern`. A changed name gets a hash, so that distinct names stay distinct."""
    sanitized = re.sub(invalid_pattern, "_", name)[:max_length]
    return name if sanitized == name else f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def format_run_name(run: TrackedRun) -> str:
    return "/".join([*run["group"], run["repeat"]])


@contextmanager
def open_staging_directory() -> Iterator[Path]:
    """Yield an empty directory for incomplete runs, replacing that of a killed export."""
    shutil.rmtree(STAGING_DIRECTORY, ignore_errors=True)
    STAGING_DIRECTORY.mkdir()
    try:
        yield STAGING_DIRECTORY
    finally:
        shutil.rmtree(STAGING_DIRECTORY)


def write_tensorboard(runs: Iterable[TrackedRun]) -> Iterator[TrackedRun]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with open_staging_directory() as staging:
        for run in runs:
            segments = (
                sanitize_name(name, r"^\.|[^\w+=,. -]", MAX_SEGMENT_LENGTH) for name in (run["study"], *run["group"])
            )
            if (directory := Path(*segments, f"{run['repeat']}-{run['id'][:8]}")).exists():
                continue
            writer = EventFileWriter(str(staging / run["id"]), max_queue_size=len(run["points"]) + 3)
            writer.add_event(Event(wall_time=time.time(), summary=hparams_pb(run["config"], trial_id=str(directory))))
            for _, step, values in (*run["points"], ("run", 0, run["summary"])):
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
                writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
            writer.close()
            directory.parent.mkdir(parents=True, exist_ok=True)
            (staging / run["id"]).rename(directory)
            yield run


def write_mlflow(runs: Iterable[TrackedRun]) -> Iterator[TrackedRun]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, ViewType

    def sanitize_key(key: str) -> str:
        is_normalized_path = posixpath.normpath(key) == key
        return sanitize_name(key, r"[^\w/.: -]" if is_normalized_path else r"[^\w: -]", MAX_MLFLOW_KEY_LENGTH)

    def open_experiment(name: str) -> tuple[str, set[str]]:
        """Return the experiment's ID and the IDs of its finished runs. Delete the runs that a killed export left."""
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        finished_ids = set()
        page: Any = None
        while page is None or page.token:
            token = None if page is None else page.token
            page = client.search_runs(
                [experiment_id], f"tags.`{MLFLOW_ID_TAG}` LIKE '%'", ViewType.ALL, page_token=token
            )
            for existing in page:
                if existing.info.status == "FINISHED":
                    finished_ids.add(existing.data.tags[MLFLOW_ID_TAG])
                elif existing.info.lifecycle_stage == "active":
                    client.delete_run(existing.info.run_id)
        return experiment_id, finished_ids

    client = MlflowClient(MLFLOW_URI, MLFLOW_URI)
    experiment_id = None
    for run in runs:
        if experiment_id is None:
            experiment_id, finished_ids = open_experiment(run["study"])
        if run["id"] in finished_ids:
            continue
        info = client.create_run(experiment_id, tags={MLFLOW_ID_TAG: run["id"]}, run_name=format_run_name(run)).info
        metrics = [
            Metric(sanitize_key(key), value, info.start_time, step)
            for _, step, values in (*run["points"], ("run", 0, run["summary"]))
            for key, value in values.items()
        ]
        client.log_batch(
            info.run_id, metrics, [Param(sanitize_key(key), str(value)) for key, value in run["config"].items()]
        )
        client.set_terminated(info.run_id)
        yield run


def write_wandb(runs: Iterable[TrackedRun]) -> Iterator[TrackedRun]:
    import wandb

    settings = wandb.Settings(
        mode="offline",
        console="off",
        silent=True,
        symlink=False,
        sagemaker_disable=True,
        # These would describe the machine that exports, not the one that trained.
        disable_git=True,
        save_code=False,
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    existing_ids = {path.name.rpartition("-")[2] for path in Path("wandb").glob("offline-run-*")}
    Path("wandb").mkdir(exist_ok=True)
    with open_staging_directory() as staging:
        for run in (run for run in runs if run["id"] not in existing_ids):
            with wandb.init(
                id=run["id"],
                project=sanitize_name(run["study"], r"[/\\#?%:]", MAX_WANDB_NAME_LENGTH),
                group=sanitize_name("/".join(run["group"]), r"[\n]", MAX_WANDB_NAME_LENGTH),
                name=format_run_name(run),
                config=run["config"],
                dir=staging,
                settings=settings,
            ) as output:
                for prefix in ("task", "task_scalars", "accuracy_on_task", "epoch", "epoch_scalars"):
                    output.define_metric(f"{prefix}/*", step_metric="epoch" if "epoch" in prefix else "task")
                for axis, step, values in run["points"]:
                    output.log({axis: step, **values})
                output.summary.update(run["summary"])
                directory = Path(output.dir).parent
            directory.rename(Path("wandb") / directory.name)
            yield run


if __name__ == "__main__":
    write_runs = {"tensorboard": write_tensorboard, "mlflow": write_mlflow, "wandb": write_wandb}[sys.argv[1]]
    try:
        print(sum(1 for _ in write_runs(map(json.loads, sys.stdin))))
    except Exception as error:
        sys.exit(f"{ERROR_PREFIX}{error}")
