"""More metrics, parameters and training time. Earlier runs have only the time."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for name in ("final_top5_accuracy", "backward_transfer", "train_seconds"):
        op.add_column("scores", sa.Column(name, sa.Double()))
    op.add_column("scores", sa.Column("parameters", sa.BigInteger()))
    op.add_column("scores", sa.Column("added_metrics", sa.JSON()))
    scores = sa.table("scores", sa.column("stage_key"), sa.column("finished", sa.Boolean), sa.column("train_seconds"))
    records = sa.table("task_records", sa.column("stage_key"), sa.column("facts", sa.JSON))
    seconds = sa.select(sa.func.sum(records.c.facts["train_seconds"].as_float()))
    total = seconds.where(records.c.stage_key == scores.c.stage_key).scalar_subquery()
    op.execute(scores.update().where(scores.c.finished).values(train_seconds=total))
