"""The records that training stores, and the run model that the API returns."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from cilcore.jsontypes import Json
from cilcore.results.metrics import compute_run_metrics, summarize_added_metrics
from cilcore.spec.dataset_info import Label

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
RunStatus = Literal[Status, "skipped"]
SKIPPED_PREFIX = "its pairs cannot be settled, since "
"""Prefix of the error of a run that a stopping rule never starts. Such a run is stored as failed."""
Fraction = Annotated[float, Field(ge=0, le=1)]


COSTS = ("memory_bytes", "parameters", "train_seconds", "trainable_parameters", "total_bytes", "inference_flops")
"""The resource costs of a finished run, which are reported with its metrics."""


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)


class TaskSummary(Record):
    """The training results of one task, which are the same for every corrector of a trajectory."""

    task: int
    """Index of the task. Task 0 is the base."""
    classes: list[Label]
    class_names: list[str] | None = None
    domain: str | None = Field(None, exclude_if=lambda domain: domain is None)
    """The task's domain, in a domain study. There `classes` is empty after task 0, since no class is new."""
    exemplars: int = 0
    """Number of stored exemplars after the task."""
    memory_bytes: int = 0
    """Size of the state between tasks, excluding the network: exemplars, their logits, generators and other state."""
    parameters: int | None = None
    """Number of network parameters after the task. Null for a task that was stored without the count."""
    trainable_parameters: int | None = None
    """Number of those parameters that the task's training updated. Null for a task that was stored without it."""
    pool_images: int
    """The size of the task's training set, exemplars included."""
    train_images: int
    """Number of images in all training steps of all epochs."""
    train_seconds: float


class TaskDetails(Record):
    loss: list[float]
    """Mean loss of each epoch. `lr` also has one value per epoch."""
    lr: list[float]
    epoch_scalars: dict[str, list[float | None]] = Field(default_factory=dict, exclude_if=lambda values: not values)
    """The means from `batch.log_scalar`, with one per entry of `loss`. Null if not logged or not finite."""
    task_scalars: dict[str, float | None] = Field(default_factory=dict, exclude_if=lambda values: not values)
    """The values from `task.log_scalar`. Null if not finite."""
    selection_seconds: float = 0.0
    chosen: list[list[int]] = []
    """For each new class and then each of `recurring_classes`, the exemplars that this task added to the memory.

    They are indices among the dataset's training images, best first.
    """
    recurring_classes: list[Label] = Field(default_factory=list, exclude_if=lambda classes: not classes)
    """The old classes that got exemplars from this task, as in a domain study."""
    mean_margin: float | None = None
    """Mean margin of the selected exemplars."""
    head_norms: list[float] | None = None
    """After the last task: the head's weight norm for each class seen, in the run's class order."""
    generated_accuracy: float | None = None
    """The network's accuracy on images generated for the task's classes."""
    samples: str | None = Field(None, exclude_if=lambda samples: samples is None)
    """For a generator stage: sample images, as base64 of their uint8 pixels."""
    machine: dict[str, Any]
    """The device and the library versions that trained the task."""


class ScoreSummary(Record):
    accuracy: Fraction
    """Accuracy over all scored classes so far."""
    accuracy_per_task: list[Fraction]
    top5_accuracy: Fraction | None = None
    """Null for a task that was stored without it."""
    corrector_bytes: int = 0
    """Size of the corrector's state between tasks. A run's `memory_bytes` includes it."""
    total_bytes: int | None = None
    """Size of the weights and of everything in `memory_bytes`. Null for a task that was stored without it."""
    inference_flops: int | None = None
    """FLOPs of classifying one image, including the corrector. Null for a task that was stored without them."""
    added_metrics: dict[str, float] = Field(default_factory=dict, exclude_if=lambda values: not values)
    """The spec's `metrics` that are defined after this task. A stored score also has the other `TASK_METRICS`."""


class ScoreDetails(Record):
    correction_seconds: float
    newest_task_share: Fraction
    """Fraction of the predictions that are classes of the newest task."""
    confusion: list[tuple[Label, Label, int]] | None = None
    """After the last task: (true class, predicted class, images) where the count is not 0."""


class TaskRecord(Record):
    facts: TaskSummary
    details: TaskDetails


class StageVersions(NamedTuple):
    """The library versions that trained a task of a stage. A version that was not recorded is the empty string."""

    kind: str
    torch: str
    timm: str

    @classmethod
    def from_record(cls, kind: str, record: TaskRecord) -> Self:
        """Extract the versions from `record`, which may come from a bundle and hold any JSON in `machine`."""
        recorded = record.details.machine.get("versions")
        versions = [recorded.get(library) if isinstance(recorded, dict) else None for library in cls._fields[1:]]
        return cls(
            kind, *(version[:64] if isinstance(version, str) and version.isprintable() else "" for version in versions)
        )


class TaskScore(Record):
    facts: ScoreSummary
    details: ScoreDetails


class ScoredTask(ScoreSummary, TaskSummary):
    """One task of one run. Its `memory_bytes` includes the corrector's."""


def merge_task_and_score(task_summary: Json, score_summary: Json) -> Json:
    """Merge a task's summary and one corrector's score into the fields of `ScoredTask`."""
    task = {**_OPTIONAL_FIELD_DEFAULTS, **task_summary, **score_summary}
    task["memory_bytes"] += task["corrector_bytes"]
    return task


_OPTIONAL_FIELD_DEFAULTS: Json = {
    "corrector_bytes": 0,
    **dict.fromkeys(("parameters", "trainable_parameters", "top5_accuracy", "total_bytes", "inference_flops")),
}


def compute_trajectory_costs(tasks: Sequence[TaskSummary]) -> Json:
    """Return the costs that do not depend on the corrector."""
    counts = [task.trainable_parameters for task in tasks if task.trainable_parameters is not None]
    return {
        "memory_bytes": tasks[-1].memory_bytes,
        "parameters": tasks[-1].parameters,
        "train_seconds": sum(task.train_seconds for task in tasks),
        "trainable_parameters": max(counts) if len(counts) == len(tasks) else None,
    }


def compute_run_costs(trajectory_costs: Json, last_score: ScoreSummary) -> Json:
    """Return the `COSTS` of a succeeded run."""
    return trajectory_costs | {
        "memory_bytes": trajectory_costs["memory_bytes"] + last_score.corrector_bytes,
        "total_bytes": last_score.total_bytes,
        "inference_flops": last_score.inference_flops,
    }


class TaskScalars(Record):
    """The values that the method logged in one task. See `TaskDetails`."""

    task: int
    epoch_scalars: dict[str, list[float | None]]
    task_scalars: dict[str, float | None]


def extract_scalars(details_by_task: Iterable[tuple[int, Json]]) -> list[Json]:
    """Return the fields of `TaskScalars` for each task whose `TaskDetails` fields include a logged value."""
    tasks = (
        {"task": task} | {field: details.get(field, {}) for field in ("epoch_scalars", "task_scalars")}
        for task, details in details_by_task
    )
    return [task for task in tasks if task["epoch_scalars"] or task["task_scalars"]]


class Run(Record):
    id: str
    arm: str
    condition: str | None = None
    """Null if the study has a single condition."""
    class_order: int | list[Label]
    seed: int
    status: RunStatus
    error: str | None
    metrics: dict[str, float | None]
    """Null until the run has succeeded."""
    tasks: list[ScoredTask]
    scalars: list[TaskScalars] = Field(default_factory=list, exclude_if=lambda scalars: not scalars)
    """The logged values of the scored tasks, if they were requested."""
    memory_bytes: int | None
    """`memory_bytes` of the last task. Like the other costs, it is null until the run has succeeded."""
    parameters: int | None
    """`parameters` of the last task."""
    train_seconds: float | None
    """Training time of the scored tasks, including shared ones."""
    trainable_parameters: int | None
    """The largest `trainable_parameters` of any task."""
    total_bytes: int | None
    """`total_bytes` of the last task."""
    inference_flops: int | None
    """`inference_flops` of the last task."""
    tasks_scored: int
    """Number of scored tasks. It is present even in responses that omit `tasks`."""


class LocalRun(Run):
    versions: list[StageVersions]
    """Library versions of the run's trajectory, base and generators."""


def report_status(status: Status, error: str | None) -> tuple[RunStatus, str | None]:
    """Map a run's stored `status` and `error` to those that users see."""
    return ("skipped", None) if status == "failed" and (error or "").startswith(SKIPPED_PREFIX) else (status, error)


def compute_metrics(scores: Iterable[ScoreSummary]) -> dict[str, float | None]:
    rows = list(scores)
    top5 = rows[-1].top5_accuracy if rows else None
    standard = compute_run_metrics([row.accuracy for row in rows], [row.accuracy_per_task for row in rows], top5)
    return standard | summarize_added_metrics([row.added_metrics for row in rows])


def format_class_order(class_order: int | list[Label]) -> int | str:
    """Return the label of a class order in tables and queries: its seed, or its classes joined by commas."""
    return class_order if isinstance(class_order, int) else ",".join(map(str, class_order))
