"""Owners, their tokens and device time, the service's identity, and more about each worker."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"
Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table("identity", sa.Column("id", Key), sa.PrimaryKeyConstraint("id", name="pk_identity"))
    op.add_column("experiments", sa.Column("owner", sa.String(100)))
    op.create_table(
        "tokens",
        sa.Column("id", Key),
        sa.Column("hash", Key, nullable=False),
        sa.Column("name", sa.String(100)),
        sa.Column("experiment_id", Key),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("hash", name="uq_tokens_hash"),
        sa.ForeignKeyConstraint(["experiment_id"], ["experiments.id"], "fk_tokens_experiment_id", ondelete="CASCADE"),
    )
    op.create_index("ix_tokens_experiment_id", "tokens", ["experiment_id"])
    op.create_table(
        "device_time",
        sa.Column("owner", sa.String(100)),
        sa.Column("device", sa.String(8)),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("owner", "device", name="pk_device_time"),
    )
    op.add_column("workers", sa.Column("cores", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("workers", sa.Column("checked_at", sa.Double()))
    op.add_column("workers", sa.Column("reloading", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("workers", sa.Column("plugin_error", sa.Text()))
    # A CPU worker had one lane for each core.
    op.execute("UPDATE workers SET cores = lanes WHERE device = 'cpu'")
