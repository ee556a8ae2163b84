"""Bind a database to one artifact store, so that no service or worker uses another deployment's checkpoints."""

import secrets

from sqlalchemy import insert, select

from cilcore.artifacts import ArtifactStore
from cilcore.errors import InvalidInput
from cilcore.storage.sql.database import Database
from cilcore.storage.sql.tables import deployment

DEPLOYMENT_ID_FILE = "service-id"


def bind_artifact_store(database: Database, artifacts: ArtifactStore) -> None:
    """Write the deployment id to a store that has none. Raise `InvalidInput` if it has another database's id."""
    if (stored_id := artifacts.read(DEPLOYMENT_ID_FILE)) is not None and stored_id == read_deployment_id(database):
        return
    with database.write() as connection:
        if (deployment_id := connection.scalar(select(deployment.c.id))) is None:
            connection.execute(insert(deployment).values(id=(deployment_id := secrets.token_hex(16))))
        if (stored_id := artifacts.read(DEPLOYMENT_ID_FILE)) is None:
            artifacts.write(DEPLOYMENT_ID_FILE, deployment_id.encode())
        elif stored_id != deployment_id.encode():
            hint = f"use a separate store or, if that service is gone, delete the store's file {DEPLOYMENT_ID_FILE}"
            raise InvalidInput("CIL_ARTIFACTS_URL", f"the store belongs to a service with another database; {hint}")


def validate_artifact_store(database: Database, artifacts: ArtifactStore) -> None:
    """Raise `InvalidInput` unless `artifacts` is the store that the API bound to `database`."""
    if artifacts.read(DEPLOYMENT_ID_FILE) != read_deployment_id(database):
        raise InvalidInput("CIL_ARTIFACTS_URL", "is not the store that the API uses; give every worker the API's value")


def read_deployment_id(database: Database) -> bytes | None:
    """Return the deployment id, or None until an API has started on `database`."""
    with database.read() as connection:
        deployment_id = connection.scalar(select(deployment.c.id))
    return deployment_id.encode() if deployment_id else None
