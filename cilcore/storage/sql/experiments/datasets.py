"""Find the experiments that use a dataset."""

from sqlalchemy import Connection, Text, cast, exists, select

from cilcore.storage.sql.tables import ACTIVE_RUN_STATUSES, experiments, runs


def find_experiments_using(connection: Connection, content_hash: str) -> dict[str, bool]:
    """Map the id of each experiment that uses `content_hash`, oldest first, to whether it has active runs."""
    is_active = exists().where(runs.c.experiment_id == experiments.c.id, runs.c.status.in_(ACTIVE_RUN_STATUSES))
    # A spec holds the hash at its top level, in a condition or in its tuning.
    uses = cast(experiments.c.spec, Text).contains(content_hash, autoescape=True)
    rows = connection.execute(select(experiments.c.id, is_active).where(uses).order_by(experiments.c.created_at))
    return {experiment: bool(active) for experiment, active in rows}
