"""Conversion of exceptions to HTTP responses. `detail` is a message or, for status 422, a list of field errors."""

import structlog
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from cilcore.artifacts import DISK_FULL_ERRNOS, StorageError
from cilcore.errors import CilError, Conflict, InvalidInput, NotFound
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS
from cilcore.storage.sql.events import sanitize_message

log = structlog.get_logger(__name__)


def _build_validation_response(*field_errors: tuple[str, str]) -> JSONResponse:
    detail = [
        {"loc": sanitize_message(field).split("."), "msg": sanitize_message(message), "type": "invalid"}
        for field, message in field_errors
    ]
    return JSONResponse({"detail": detail}, 422)


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    match error:
        case InvalidInput():
            return _build_validation_response(
                *((field_error.field, field_error.cause) for field_error in (error, *error.others))
            )
        case RequestValidationError():
            return _build_validation_response(
                *((".".join(map(str, item["loc"][1:])), item["msg"]) for item in error.errors())
            )
        case NotFound() | Conflict():
            return JSONResponse({"detail": sanitize_message(str(error))}, 404 if isinstance(error, NotFound) else 409)
        case CilError() | ClientDisconnect():
            return _build_validation_response(("body", str(error)))
    database = request.app.state.service.database
    if getattr(error, "errno", None) in DISK_FULL_ERRNOS or database.is_disk_full_error(error):
        hint = "`cil disk` shows the usage, and `cil prune` or `cil delete` frees space"
        return JSONResponse({"detail": f"the service's disk is full; {hint}"}, 507)
    log.warning("Storage is not answering", path=request.url.path, cause=str(error).partition("\n")[0])
    return JSONResponse({"detail": _describe_outage(error)}, 503, {"Retry-After": "1"})


def _describe_outage(error: Exception) -> str:
    match error:
        case StorageError():
            return sanitize_message(str(error))
        case OSError():
            return f"the service cannot access its disk ({error.strerror}); see its log"
    return "the database is not answering; try again shortly"


def register_error_handlers(app: FastAPI) -> None:
    for error_type in (CilError, RequestValidationError, ClientDisconnect, OSError, *UNAVAILABLE_ERRORS):
        app.add_exception_handler(error_type, _handle_error)
