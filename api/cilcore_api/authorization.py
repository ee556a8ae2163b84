"""Authentication and authorization. Every route under /v1 depends on `authorize_request`."""

import hmac
import re
from typing import Annotated, Literal, NamedTuple

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.concurrency import run_in_threadpool

from cilcore.service.tokens import derive_read_only_token
from cilcore.storage.sql import tokens
from cilcore.storage.sql.experiments import lifecycle
from cilcore_api.service import Service, ServiceDep

Role = Literal["service", "person", "reader", "share"]
READ_ONLY_POST_PATHS = re.compile(r"/v1/(plan|spec|compare|experiments/[^/]+/plan)")
SHARE_LINK_PATHS = ("/v1/access", "/v1/methods", "/v1/presets", "/v1/spec.schema.json", "/v1/compare")
_bearer = HTTPBearer(auto_error=False, description="`CIL_TOKEN`, the file `token` in `CIL_HOME`, or a personal token.")


class Caller(NamedTuple):
    role: Role
    name: str | None = None
    """User name of a personal token, which is recorded as the owner of its submissions. None for other roles."""
    experiment: str | None = None
    """Id of the only experiment that a share link can read. None for other roles."""

    @property
    def can_write(self) -> bool:
        return self.role in ("service", "person")


async def authorize_request(
    request: Request, service: ServiceDep, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    """Return the caller that the bearer token identifies.

    Raises:
        HTTPException: 401 if the token is missing or invalid; 403 if its role does not permit the request.
    """
    bearer_token = credentials.credentials if credentials else ""
    if hmac.compare_digest(bearer_token.encode(), service.token.encode()):
        return Caller("service")
    return await run_in_threadpool(_authorize_restricted_token, request, service, bearer_token)


CallerDep = Annotated[Caller, Depends(authorize_request)]


def _authorize_restricted_token(request: Request, service: Service, bearer_token: str) -> Caller:
    caller = _authenticate_token(service, bearer_token)
    path = request.scope["path"]
    experiment = request.path_params.get("experiment_id") or request.path_params.get("run_id", "").rpartition("-")[0]
    if caller.role == "share":
        other_experiments = {experiment, *request.query_params.getlist("experiments")} - {"", caller.experiment}
        if request.method != "GET":
            raise HTTPException(403, "this token is read-only")
        if other_experiments or not (experiment or path in SHARE_LINK_PATHS):
            raise HTTPException(403, f"this share link can read only experiment {caller.experiment}")
    elif request.method != "GET" and not (request.method == "POST" and READ_ONLY_POST_PATHS.fullmatch(path)):
        if not caller.can_write:
            raise HTTPException(403, "this token is read-only")
        if experiment:
            _require_owner(service, caller, experiment)
        elif request.method == "DELETE" and path.startswith("/v1/datasets/"):
            raise HTTPException(403, "only the service's token can delete a dataset, since all users share datasets")
    return caller


def _authenticate_token(service: Service, bearer_token: str) -> Caller:
    if hmac.compare_digest(bearer_token.encode(), derive_read_only_token(service.token).encode()):
        return Caller("reader")
    if bearer_token.startswith(tokens.PREFIXES):
        with service.database.read() as connection:
            if token := tokens.find_token(connection, bearer_token):
                return (
                    Caller("share", experiment=token.experiment) if token.experiment else Caller("person", token.name)
                )
    raise HTTPException(401, "the bearer token is missing or wrong", headers={"WWW-Authenticate": "Bearer"})


def _require_owner(service: Service, caller: Caller, experiment: str) -> None:
    with service.database.read() as connection:
        owner = lifecycle.get_experiment(connection, experiment.replace("\0", "")).owner
    if owner != caller.name:
        authorized_callers = (
            f"its owner, {owner}, or the service's token" if owner else "the service's token, which submitted it,"
        )
        raise HTTPException(403, f"only {authorized_callers} can change or share this experiment")
