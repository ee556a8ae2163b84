"""Indexes the torch and timm versions that trained each stage, from the task records."""

import orjson
import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")


def upgrade() -> None:
    table = op.create_table(
        "stage_versions",
        sa.Column("stage_key", Key, sa.ForeignKey("stages.key", ondelete="CASCADE"), primary_key=True),
        sa.Column("torch", sa.String(64), primary_key=True),
        sa.Column("timm", sa.String(64), primary_key=True),
    )
    records = sa.table("task_records", sa.column("stage_key"), sa.column("details"))
    query = sa.select(records.c.stage_key, sa.cast(records.c.details, sa.Text)).execution_options(yield_per=1000)
    versions = {(key, _read_torch_version(details)) for key, details in op.get_bind().execute(query)}
    # No earlier release recorded timm's version.
    op.bulk_insert(table, [{"stage_key": key, "torch": torch, "timm": ""} for key, torch in versions])


def _read_torch_version(details: str) -> str:
    """An imported record's `machine` can hold any JSON."""
    try:
        version = orjson.loads(details)["machine"]["versions"]["torch"]
    except LookupError, TypeError, ValueError:
        return ""
    return version[:64] if isinstance(version, str) and version.isprintable() else ""
