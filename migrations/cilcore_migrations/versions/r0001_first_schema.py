"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

KEY = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "documents",
        sa.Column("id", KEY, nullable=False),
        sa.Column("kind", sa.String(length=16), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_documents")),
    )
    op.create_index(op.f("ix_documents_kind"), "documents", ["kind"], unique=False)
    op.create_table(
        "experiments",
        sa.Column("id", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("salt", KEY, nullable=False),
        sa.Column("keep", sa.String(length=8), nullable=False),
        sa.Column("started", sa.Boolean(), nullable=False),
        sa.Column("extended", sa.Boolean(), nullable=False),
        sa.Column("idempotency_key", sa.String(length=255), nullable=True),
        sa.Column("request_hash", KEY, nullable=True),
        sa.Column("requires", sa.JSON(), nullable=False),
        sa.Column("notes", sa.JSON(), nullable=False),
        sa.Column("provenance", sa.JSON(), nullable=False),
        sa.Column("spec", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_experiments")),
        sa.UniqueConstraint("idempotency_key", name=op.f("uq_experiments_idempotency_key")),
    )
    op.create_index(op.f("ix_experiments_created_at"), "experiments", ["created_at"], unique=False)
    op.create_table(
        "rates",
        sa.Column("workload", KEY, nullable=False),
        sa.Column("per_stage", sa.Double(), nullable=False),
        sa.Column("per_device", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("workload", name=op.f("pk_rates")),
    )
    op.create_table(
        "stages",
        sa.Column("key", KEY, nullable=False),
        sa.Column("kind", sa.String(length=16), nullable=False),
        sa.Column("device", sa.String(length=8), nullable=False),
        sa.Column("setup", KEY, nullable=False),
        sa.Column("class_order", KEY, nullable=False),
        sa.Column("seed", sa.Integer(), nullable=False),
        sa.Column("requires", KEY, nullable=False),
        sa.Column("workload", KEY, nullable=False),
        sa.Column("tasks", sa.Integer(), nullable=False),
        sa.Column("images", sa.BigInteger(), nullable=False),
        sa.Column("images_done", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("status", sa.String(length=16), server_default="idle", nullable=False),
        sa.Column("priority", sa.Double(), server_default="0", nullable=False),
        sa.Column("not_before", sa.Double(), server_default="0", nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("attempt", KEY, nullable=True),
        sa.Column("worker", KEY, nullable=True),
        sa.Column("lease_until", sa.Double(), nullable=True),
        sa.Column("trained_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_stages")),
    )
    op.create_index(op.f("ix_stages_status_priority"), "stages", ["status", "priority"], unique=False)
    op.create_table("turnstile", sa.Column("turn", sa.BigInteger(), nullable=False))
    op.create_table(
        "workers",
        sa.Column("id", KEY, nullable=False),
        sa.Column("host", sa.String(length=255), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("device", sa.String(length=8), nullable=False),
        sa.Column("device_name", sa.String(length=255), nullable=False),
        sa.Column("lanes", sa.Integer(), nullable=False),
        sa.Column("has_bf16", sa.Boolean(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("alive_until", sa.Double(), nullable=False),
        sa.Column("capabilities", sa.JSON(), nullable=False),
        sa.Column("plugins", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_workers")),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("experiment_id", KEY, nullable=True),
        sa.Column("stage_key", KEY, nullable=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("level", sa.String(length=8), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiments.id"], name=op.f("fk_events_experiment_id"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["stage_key"], ["stages.key"], name=op.f("fk_events_stage_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_events")),
    )
    op.create_index(op.f("ix_events_experiment_id"), "events", ["experiment_id"], unique=False)
    op.create_index(op.f("ix_events_stage_key"), "events", ["stage_key"], unique=False)
    op.create_table(
        "needs",
        sa.Column("experiment_id", KEY, nullable=False),
        sa.Column("stage_key", KEY, nullable=False),
        sa.Column("position", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiments.id"], name=op.f("fk_needs_experiment_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("experiment_id", "stage_key", name=op.f("pk_needs")),
    )
    op.create_index(op.f("ix_needs_stage_key"), "needs", ["stage_key"], unique=False)
    op.create_table(
        "parents",
        sa.Column("stage_key", KEY, nullable=False),
        sa.Column("parent_key", KEY, nullable=False),
        sa.Column("kind", sa.String(length=16), nullable=False),
        sa.ForeignKeyConstraint(["stage_key"], ["stages.key"], name=op.f("fk_parents_stage_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("stage_key", "parent_key", name=op.f("pk_parents")),
    )
    op.create_index(op.f("ix_parents_parent_key"), "parents", ["parent_key"], unique=False)
    op.create_table(
        "runs",
        sa.Column("experiment_id", KEY, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("arm", sa.Integer(), nullable=False),
        sa.Column("class_order", sa.Integer(), nullable=False),
        sa.Column("seed", sa.Integer(), nullable=False),
        sa.Column("stage_key", KEY, nullable=False),
        sa.Column("score_key", KEY, nullable=False),
        sa.Column("corrector", KEY, nullable=False),
        sa.Column("requires", KEY, nullable=False),
        sa.Column("status", sa.String(length=16), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiments.id"], name=op.f("fk_runs_experiment_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("experiment_id", "number", name=op.f("pk_runs")),
    )
    op.create_index(op.f("ix_runs_experiment_id_status"), "runs", ["experiment_id", "status"], unique=False)
    op.create_index(op.f("ix_runs_stage_key"), "runs", ["stage_key"], unique=False)
    op.create_table(
        "scores",
        sa.Column("key", KEY, nullable=False),
        sa.Column("stage_key", KEY, nullable=False),
        sa.Column("finished", sa.Boolean(), nullable=False),
        sa.Column("average_incremental_accuracy", sa.Double(), nullable=True),
        sa.Column("final_accuracy", sa.Double(), nullable=True),
        sa.Column("forgetting", sa.Double(), nullable=True),
        sa.Column("adaptation", sa.Double(), nullable=True),
        sa.Column("forget_rate", sa.Double(), nullable=True),
        sa.Column("curve", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["stage_key"], ["stages.key"], name=op.f("fk_scores_stage_key"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_scores")),
    )
    op.create_index(op.f("ix_scores_stage_key"), "scores", ["stage_key"], unique=False)
    op.create_table(
        "task_records",
        sa.Column("stage_key", KEY, nullable=False),
        sa.Column("task", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("checkpoint", sa.String(length=255), nullable=True),
        sa.Column("checkpoint_bytes", sa.BigInteger(), nullable=False),
        sa.Column("images", sa.BigInteger(), nullable=False),
        sa.Column("facts", sa.JSON(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["stage_key"], ["stages.key"], name=op.f("fk_task_records_stage_key"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("stage_key", "task", name=op.f("pk_task_records")),
    )
    op.create_table(
        "task_scores",
        sa.Column("score_key", KEY, nullable=False),
        sa.Column("task", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("facts", sa.JSON(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["score_key"], ["scores.key"], name=op.f("fk_task_scores_score_key"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("score_key", "task", name=op.f("pk_task_scores")),
    )
    op.execute("INSERT INTO turnstile (turn) VALUES (0)")
