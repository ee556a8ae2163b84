"""Three more costs of a run. They are null for earlier runs."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for name in ("trainable_parameters", "total_bytes", "inference_flops"):
        op.add_column("scores", sa.Column(name, sa.BigInteger()))
