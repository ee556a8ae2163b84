"""Marks the experiments whose controller has decisions left to make."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("turn", sa.Integer()))
    op.create_index("ix_experiments_turn", "experiments", ["turn"])
