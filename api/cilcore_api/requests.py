"""Request parsing and pagination. Bodies are read only after authorization, and only up to a size limit."""

import json
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

from fastapi import Depends, HTTPException, Query, Request
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from cilcore.errors import InvalidInput
from cilcore.spec import limits

BODY_MODELS: list[type[BaseModel]] = []
"""Models registered by `describe_request_body`, whose schemas are added to the OpenAPI document."""
BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
FILE_REQUEST_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": BINARY_CONTENT}}}


class Page[Item](BaseModel):
    items: list[Item]
    total: int


class Pagination(NamedTuple):
    limit: int
    offset: int

    def build_page(self, items: list[Any]) -> dict[str, Any]:
        return {"items": items[self.offset : self.offset + self.limit], "total": len(items)}


MAX_PAGE_SIZE = 1000
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
Offset = Annotated[int, Query(ge=0, le=limits.MAX_INTEGER)]


async def _parse_pagination(limit: Limit = 100, offset: Offset = 0) -> Pagination:
    return Pagination(limit, offset)


PaginationDep = Annotated[Pagination, Depends(_parse_pagination)]


async def reject_nul_bytes(request: Request) -> None:
    if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
        raise InvalidInput("url", "contains a NUL character")


async def iter_body_chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"the body is larger than {max_bytes:,} bytes")
    if int(request.headers.get("content-length") or 0) > max_bytes:
        raise too_large
    received_bytes = 0
    async for chunk in request.stream():
        if (received_bytes := received_bytes + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


async def save_body(request: Request, max_bytes: int, file: IO[bytes]) -> None:
    """Write the request body to `file` and rewind it. Respond with 413 if the body exceeds `max_bytes`."""
    async for chunk in iter_body_chunks(request, max_bytes):
        file.write(chunk)
    file.seek(0)


@asynccontextmanager
async def receive_upload(request: Request, max_bytes: int, parent_directory: Path) -> AsyncIterator[Path]:
    """Yield a file with the request body, in a temporary directory below `parent_directory`."""
    with tempfile.TemporaryDirectory(dir=parent_directory, prefix=".upload-") as temporary_directory:
        with (upload := Path(temporary_directory) / "upload").open("wb") as file:
            await save_body(request, max_bytes, file)
        yield upload


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InvalidInput("body", f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!a:.100} is a duplicate key")
    return fields


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except RecursionError:
        raise InvalidInput("body", f"is nested more than {limits.MAX_NESTING_DEPTH} levels deep") from None
    except ValueError as error:
        raise InvalidInput("body", f"is not JSON: {error}") from None


def build_json_body_dependency(max_bytes: int = limits.MAX_BODY_BYTES) -> Any:
    async def read_json_body(request: Request) -> Any:
        return await run_in_threadpool(
            _parse_json, b"".join([chunk async for chunk in iter_body_chunks(request, max_bytes)])
        )

    return Depends(read_json_body)


Document = Annotated[Any, build_json_body_dependency()]


def describe_request_body(model: type[BaseModel], **examples: Any) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that parses its own JSON body as `model`."""
    BODY_MODELS.append(model)
    content = {
        "schema": {"$ref": f"#/components/schemas/{model.__name__}"},
        "examples": {name: {"summary": name.replace("_", " "), "value": value} for name, value in examples.items()},
    }
    return {"requestBody": {"required": True, "content": {"application/json": content}}}
