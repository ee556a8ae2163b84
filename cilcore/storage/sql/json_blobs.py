"""Content-addressed JSON: a value that many rows share is stored once, under its hash."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Select, select

from cilcore.spec.planning.keys import compute_digest
from cilcore.storage.sql.database import insert_missing, iter_batches
from cilcore.storage.sql.tables import blobs


class BlobCollector:
    """Collects the blobs of one plan, and hashes each object only once."""

    def __init__(self) -> None:
        self._rows_by_object_id: dict[int, tuple[Any, dict[str, Any]]] = {}

    def add_blob(self, kind: str, value: Any) -> str:
        """Collect `value` for `store_blobs`, and return its id."""
        if id(value) not in self._rows_by_object_id:
            body = value.model_dump(mode="json") if hasattr(value, "model_dump") else value
            self._rows_by_object_id[id(value)] = value, {"id": compute_digest(kind, body), "kind": kind, "body": body}
        return self._rows_by_object_id[id(value)][1]["id"]

    def store_blobs(self, connection: Connection) -> None:
        insert_missing(connection, blobs, (row for _, row in self._rows_by_object_id.values()))


def load_blobs(connection: Connection, ids: Iterable[str]) -> dict[str, Any]:
    queries = (select(blobs.c.id, blobs.c.body).where(blobs.c.id.in_(batch)) for batch in iter_batches(ids))
    return {row.id: row.body for query in queries for row in connection.execute(query)}


def list_met_requirements(connection: Connection, capabilities: Iterable[str]) -> list[str]:
    """Return the ids of the requirement lists that `capabilities` satisfies."""
    available = set(capabilities)
    rows = connection.execute(select(blobs.c.id, blobs.c.body).where(blobs.c.kind == "requires"))
    return [row.id for row in rows if available.issuperset(row.body)]


def select_config_ids(dataset_hashes: Iterable[str]) -> Select[Any]:
    """Select the ids of the stage configurations that train on one of `dataset_hashes`."""
    dataset_filter = blobs.c.body["dataset_hash"].as_string().in_(list(dataset_hashes))
    return select(blobs.c.id).where(blobs.c.kind == "setup", dataset_filter)
