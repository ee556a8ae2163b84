"""Every arm gets its condition and its dataset, and the provenance says what a later arm starts from."""

import sqlalchemy as sa
from alembic import op

from cilcore.upgrades.study_conditions import upgrade_study

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    connection = op.get_bind()
    table = sa.table("experiments", sa.column("id"), sa.column("spec", sa.JSON), sa.column("provenance", sa.JSON))
    for experiment in connection.scalars(sa.select(table.c.id)).all():
        stored = connection.execute(sa.select(table).where(table.c.id == experiment)).mappings().one()
        connection.execute(table.update().where(table.c.id == experiment).values(upgrade_study(dict(stored))))
