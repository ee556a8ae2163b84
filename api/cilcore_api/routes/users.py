"""Routes for the caller's permissions, personal tokens and share links."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, StringConstraints

from cilcore import __version__
from cilcore.service.tokens import derive_read_only_token
from cilcore.spec.fields import parse_model
from cilcore.storage.sql import tokens
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.tokens import NewToken, Token
from cilcore_api.authorization import CallerDep, Role
from cilcore_api.requests import Document, Page, PaginationDep, describe_request_body
from cilcore_api.service import ServiceDep

router = APIRouter(tags=["people"])


class Access(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    version: str
    can_write: bool
    role: Role
    name: str | None
    """User name of a personal token."""
    experiment: str | None
    """Id of the only experiment that a share link can read."""
    read_only_token: str | None
    """Token that can read all experiments. Null if the caller's token is revocable."""


class TokenRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, StringConstraints(min_length=1, max_length=100, pattern=r"^\w([\w .@'-]*[\w.])?$")]


@router.get("/access")
async def get_access(service: ServiceDep, caller: CallerDep) -> Access:
    """Return the role and permissions of the caller's token."""
    reader = derive_read_only_token(service.token) if caller.role in ("service", "reader") else None
    return Access(version=__version__, can_write=caller.can_write, read_only_token=reader, **caller._asdict())


@router.post("/tokens", status_code=201, openapi_extra=describe_request_body(TokenRequest, a_colleague={"name": "ada"}))
def add_token(service: ServiceDep, caller: CallerDep, document: Document) -> NewToken:
    """Create a personal token. Tokens with the same `name` belong to the same user."""
    if caller.role != "service":
        raise HTTPException(403, "only the service's own token can create a personal token")
    name = parse_model(TokenRequest, document).name
    with service.database.write() as connection:
        return tokens.create_token(connection, name)


@router.post("/experiments/{experiment_id}/share", name="share", status_code=201)
def create_share_link(service: ServiceDep, caller: CallerDep, experiment_id: str) -> NewToken:
    """Create a read-only token for this experiment. It is valid until it is revoked or the experiment is deleted."""
    with service.database.write() as connection:
        return tokens.create_token(connection, caller.name, lifecycle.get_experiment(connection, experiment_id).id)


@router.get("/tokens", response_model=Page[Token])
def list_tokens(
    service: ServiceDep, caller: CallerDep, pagination: PaginationDep, experiment: str | None = None
) -> Any:
    """List the tokens that the caller may revoke, without their secrets."""
    with service.database.read() as connection:
        managed = tokens.list_managed_tokens(connection, caller.name) if caller.can_write else []
    return pagination.build_page([token for token in managed if experiment in (None, token.experiment)])


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(service: ServiceDep, caller: CallerDep, token_id: str) -> None:
    """Revoke a token, so that its requests get status 401. The user's experiments and share links are retained."""
    with service.database.write() as connection:
        tokens.revoke_token(connection, caller.name, token_id)
