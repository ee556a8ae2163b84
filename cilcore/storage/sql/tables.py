"""The schema. A change here needs a migration in `cilcore_migrations/versions`."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    case,
    false,
    text,
)

from cilcore.results.metrics import METRICS
from cilcore.results.records import COSTS, SKIPPED_PREFIX

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
    }
)
# Keys are hex digits, so bytewise collation is correct, and much faster than a locale's.
Key = String(64).with_variant(String(64, collation="C"), "postgresql")
ACTIVE_RUN_STATUSES = ("queued", "running")
_HAS_CHECKPOINT = text("checkpoint IS NOT NULL")


def _build_experiment_column(**options: bool) -> Column[str]:
    return Column("experiment_id", Key, ForeignKey("experiments.id", ondelete="CASCADE"), **options)  # type: ignore[arg-type]


def _build_stage_column(**options: bool) -> Column[str]:
    return Column("stage_key", Key, ForeignKey("stages.key", ondelete="CASCADE"), **options)  # type: ignore[arg-type]


# The global write lock: every write transaction first updates this one row, which serializes writes on both databases.
write_lock = Table("turnstile", metadata, Column("turn", BigInteger, nullable=False))

# The deployment id: one row, inserted when the API first starts. The artifact store holds the same id.
deployment = Table("identity", metadata, Column("id", Key, primary_key=True))

# Content-addressed JSON: stage configurations, class orders, scoring configurations and requirement lists.
blobs = Table(
    "documents",
    metadata,
    Column("id", Key, primary_key=True),
    Column("kind", String(16), nullable=False, index=True),
    Column("body", JSON, nullable=False),
)

experiments = Table(
    "experiments",
    metadata,
    Column("id", Key, primary_key=True),
    Column("created_at", Double, nullable=False, index=True),
    Column("salt", Key, nullable=False),
    Column("keep", String(8), nullable=False),
    Column("started", Boolean, nullable=False),
    Column("extended", Boolean, nullable=False),
    # The optimistic-lock version while the controller has decisions left to make. Otherwise null.
    Column("turn", Integer, index=True),
    Column("idempotency_key", String(255), unique=True),
    Column("request_hash", Key),
    Column("requires", JSON, nullable=False),
    Column("notes", JSON, nullable=False),
    Column("provenance", JSON, nullable=False),
    Column("spec", JSON, nullable=False),
    Column("owner", String(100)),
)

# A user's token has a name. A share link has an experiment, and the name of the user who created it.
tokens = Table(
    "tokens",
    metadata,
    Column("id", Key, primary_key=True),
    Column("hash", Key, nullable=False, unique=True),
    Column("name", String(100)),
    _build_experiment_column(index=True),
    Column("created_at", Double, nullable=False),
)

# The device time charged to each user. The user with the least is served next.
device_time = Table(
    "device_time",
    metadata,
    Column("owner", String(100), primary_key=True),
    Column("device", String(8), primary_key=True),
    Column("seconds", Double, nullable=False),
)

# status: a `StageStatus`.
stages = Table(
    "stages",
    metadata,
    Column("key", Key, primary_key=True),
    Column("kind", String(16), nullable=False),
    Column("device", String(8), nullable=False),
    Column("setup", Key, nullable=False),
    Column("class_order", Key, nullable=False),
    Column("seed", Integer, nullable=False),
    Column("requires", Key, nullable=False),
    Column("workload", Key, nullable=False),
    Column("tasks", Integer, nullable=False),
    Column("images", BigInteger, nullable=False),
    Column("images_done", BigInteger, nullable=False, server_default="0"),
    Column("status", String(16), nullable=False, server_default="idle"),
    Column("priority", Double, nullable=False, server_default="0"),
    Column("not_before", Double, nullable=False, server_default="0"),
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("attempt", Key),
    Column("worker", Key),
    Column("lease_until", Double),
    Column("trained_at", Double),
    Index(None, "status", "priority"),
)

parents = Table(
    "parents",
    metadata,
    _build_stage_column(primary_key=True),
    Column("parent_key", Key, primary_key=True, index=True),
    Column("kind", String(16), nullable=False),
)

# position: the priority offset, which is the cumulative GFLOP of the experiment's earlier stages.
experiment_stages = Table(
    "needs",
    metadata,
    _build_experiment_column(primary_key=True),
    Column("stage_key", Key, primary_key=True, index=True),
    Column("position", Double, nullable=False),
)

# arm and class_order are indices into the experiment's spec.
runs = Table(
    "runs",
    metadata,
    _build_experiment_column(primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("arm", Integer, nullable=False),
    Column("class_order", Integer, nullable=False),
    Column("seed", Integer, nullable=False),
    Column("stage_key", Key, nullable=False, index=True),
    Column("score_key", Key, nullable=False),
    Column("corrector", Key, nullable=False),
    Column("requires", Key, nullable=False),
    Column("status", String(16), nullable=False),
    Column("error", Text),
    Index(None, "experiment_id", "status"),
)
UNSCHEDULED = ""
"""The `stage_key` of a run that the controller has not scheduled."""
IS_TRIAL = runs.c.number < 0
REPORTED_STATUS = case(
    ((runs.c.status == "failed") & runs.c.error.startswith(SKIPPED_PREFIX), "skipped"), else_=runs.c.status
)
"""A run's status as the API reports it: "skipped" replaces "failed" where the error has `SKIPPED_PREFIX`."""

task_records = Table(
    "task_records",
    metadata,
    _build_stage_column(primary_key=True),
    Column("task", Integer, primary_key=True, autoincrement=False),
    Column("checkpoint", String(255)),
    Column("checkpoint_bytes", BigInteger, nullable=False),
    Column("images", BigInteger, nullable=False),
    Column("facts", JSON, nullable=False),
    Column("details", JSON, nullable=False),
    # A covering index for checkpoint queries, because the rows are wide.
    Index(
        "ix_task_records_held",
        "stage_key",
        "checkpoint",
        "checkpoint_bytes",
        "images",
        sqlite_where=_HAS_CHECKPOINT,
        postgresql_where=_HAS_CHECKPOINT,
    ),
)

# The versions that trained a stage's tasks. task_records has them too, but is too wide to read for each verdict.
stage_versions = Table(
    "stage_versions",
    metadata,
    _build_stage_column(primary_key=True),
    Column("torch", String(64), primary_key=True),
    Column("timm", String(64), primary_key=True),
)

# curve: the accuracy after each task so far, as little-endian doubles. memory_bytes: after the last task.
scores = Table(
    "scores",
    metadata,
    Column("key", Key, primary_key=True),
    _build_stage_column(nullable=False, index=True),
    Column("finished", Boolean, nullable=False),
    *(Column(metric, Double) for metric in METRICS),
    Column("curve", LargeBinary, nullable=False),
    Column("memory_bytes", BigInteger),
    Column("parameters", BigInteger),
    Column("train_seconds", Double),
    Column("added_metrics", JSON),
    Column("trainable_parameters", BigInteger),
    Column("total_bytes", BigInteger),
    Column("inference_flops", BigInteger),
)


def get_score_column(field: str) -> ColumnElement[Any]:
    """Return the column of a standard metric, a cost or `curve`, or else the expression for an added metric."""
    return scores.c[field] if field in (*METRICS, *COSTS, "curve") else scores.c.added_metrics[field].as_float()


task_scores = Table(
    "task_scores",
    metadata,
    Column("score_key", Key, ForeignKey("scores.key", ondelete="CASCADE"), primary_key=True),
    Column("task", Integer, primary_key=True, autoincrement=False),
    Column("facts", JSON, nullable=False),
    Column("details", JSON, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _build_experiment_column(index=True),
    _build_stage_column(index=True),
    Column("at", Double, nullable=False),
    Column("level", String(8), nullable=False),
    Column("message", Text, nullable=False),
)

# checked_at: when the worker last verified that its plug-in files, if any, are unchanged. reloading: they changed.
workers = Table(
    "workers",
    metadata,
    Column("id", Key, primary_key=True),
    Column("host", String(255), nullable=False),
    Column("pid", Integer, nullable=False),
    Column("device", String(8), nullable=False),
    Column("device_name", String(255), nullable=False),
    Column("lanes", Integer, nullable=False),
    Column("has_bf16", Boolean, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("alive_until", Double, nullable=False),
    Column("capabilities", JSON, nullable=False),
    Column("plugins", JSON, nullable=False),
    Column("cores", Integer, nullable=False, server_default="1"),
    Column("checked_at", Double),
    Column("reloading", Boolean, nullable=False, server_default=false()),
    Column("plugin_error", Text),
)

# Images per second, including overhead, of one stage and of a fully occupied device.
throughput = Table(
    "rates",
    metadata,
    Column("workload", Key, primary_key=True),
    Column("per_stage", Double, nullable=False),
    Column("per_device", Double, nullable=False),
)
