"""User tokens and share links. Only their hashes are stored, so a token is shown once."""

import hashlib
import secrets
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from sqlalchemy import ColumnElement, Connection, Row, delete, insert, or_, select

from cilcore.errors import NotFound
from cilcore.storage.sql.database import CurrentTime
from cilcore.storage.sql.tables import experiments, tokens

PREFIXES = ("cil-", "share-")


class Token(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    kind: Literal["person", "share"]
    name: str | None
    """The user's name. For a share link, the name of the user who created it."""
    experiment: str | None
    """The only experiment that a share link can read."""
    created_at: datetime


class NewToken(Token):
    token: str
    """The secret. The service cannot show it again."""


def create_token(connection: Connection, name: str | None, experiment: str | None = None) -> NewToken:
    """Create a share link's token if `experiment` is set, and otherwise a token for the user `name`."""
    token_id = secrets.token_hex(6)
    # The token starts with its id, so that its holder can find it in a list.
    secret = f"{PREFIXES[bool(experiment)]}{token_id}{secrets.token_hex(24)}"
    values = {"id": token_id, "hash": _hash_secret(secret), "name": name, "experiment_id": experiment}
    connection.execute(insert(tokens).values(created_at=CurrentTime(), **values))
    (added,) = _select_tokens(connection, tokens.c.id == token_id)
    return NewToken(**dict(added), token=secret)


def find_token(connection: Connection, secret: str) -> Token | None:
    return next(iter(_select_tokens(connection, tokens.c.hash == _hash_secret(secret))), None)


def list_managed_tokens(connection: Connection, user: str | None) -> list[Token]:
    """Return the tokens of `user` and the share links of their experiments, or all tokens if `user` is None."""
    if user is None:
        return _select_tokens(connection)
    user_experiments = select(experiments.c.id).where(experiments.c.owner == user)
    return _select_tokens(connection, or_(tokens.c.name == user, tokens.c.experiment_id.in_(user_experiments)))


def revoke_token(connection: Connection, user: str | None, token_id: str) -> None:
    """Delete a token. Raise `NotFound` unless `user` manages it; None, the service token, manages all."""
    if token_id not in {token.id for token in list_managed_tokens(connection, user)}:
        raise NotFound(f"there is no token {token_id!r}; see `cil token list`")
    connection.execute(delete(tokens).where(tokens.c.id == token_id))


def _hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret`, whose 192 random bits need neither a salt nor a slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _select_tokens(connection: Connection, *conditions: ColumnElement[bool]) -> list[Token]:
    query = select(tokens).where(*conditions).order_by(tokens.c.created_at, tokens.c.id)
    return [_to_token(row) for row in connection.execute(query)]


def _to_token(row: Row[Any]) -> Token:
    kind: Literal["person", "share"] = "share" if row.experiment_id else "person"
    return Token(id=row.id, kind=kind, name=row.name, experiment=row.experiment_id, created_at=row.created_at)
