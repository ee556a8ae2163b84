"""The HTTP connection to a service, shared by the CLI and the Python client."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import IO, Any

import httpx
import orjson
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from cilcore.errors import CilError, Conflict, InvalidInput, NotFound
from cilcore.jsontypes import Json
from cilcore.service.tokens import find_token
from cilcore.settings import Settings

DEFAULT_URL = "http://127.0.0.1:8000"
PAGE_SIZE = 1000
TERMINAL_STATUSES = ("succeeded", "failed", "cancelled")
RETRYABLE_STATUS_CODES = (502, 503, 504)
RETRY_INTERVAL_SECONDS = 0.25
log = logging.getLogger("cilcore")


class ServiceUnavailable(CilError):
    """The connection failed, or the response has one of `RETRYABLE_STATUS_CODES`."""


class Connection:
    """Sends requests, retries them while the service is unavailable, and raises error responses as exceptions."""

    def __init__(self, url: str | None = None, token: str | None = None, retry_timeout: float = 60) -> None:
        """See `Client`, whose `patience` is `retry_timeout`, in seconds."""
        settings = Settings.from_environment()
        stored_url = settings.url_file.read_text(encoding="utf-8") if settings.url_file.exists() else DEFAULT_URL
        self.url = (url or os.environ.get("CIL_URL") or stored_url).rstrip("/")
        self.token = token or find_token(settings)
        self.retry_timeout = retry_timeout
        _check_url(self.url)
        _check_header("token", self.token or "")
        self._http = httpx.Client(
            base_url=f"{self.url}/v1",
            headers={"Authorization": f"Bearer {self.token}"} if self.token else {},
            timeout=httpx.Timeout(600, connect=5),
            verify=self.url.startswith("https://"),  # Loading certificates is slow, and plain HTTP does not use them.
        )

    def close(self) -> None:
        self._http.close()

    def send_request(
        self,
        method: str,
        path: str,
        make_content: Callable[[], Any] | None = None,
        output_file: IO[bytes] | None = None,
        **options: Any,
    ) -> httpx.Response:
        """Send a request, with retries. All attempts carry the same idempotency key.

        Args:
            method: The HTTP method.
            path: The path below /v1.
            make_content: Returns the request body. It is called once per attempt.
            output_file: Receives the response body. Without it, the body must be JSON or empty.
            **options: Passed to `httpx.Client.stream`. Values of `params` that are None are omitted.

        Returns:
            A successful response, or the 404 response to a retried DELETE.

        Raises:
            InvalidInput: The service rejects a field (422).
            NotFound: The status code is 404.
            Conflict: The status code is 409.
            CilError: Any other error response, or the service is unavailable for `retry_timeout` seconds.
        """
        options["params"] = {name: value for name, value in options.get("params", {}).items() if value is not None}
        options["headers"] = {"Idempotency-Key": secrets.token_hex(16), **options.get("headers", {})}
        for attempt in self._build_retry_policy():
            with attempt:
                content = make_content() if make_content else None
                response = self._send_once(method, path, output_file, content=content, **options)
        if response.status_code == 404 and method == "DELETE" and attempt.retry_state.attempt_number > 1:
            return response  # An earlier attempt deleted the resource, and its response was lost.
        return self._validate_response(response, is_file=output_file is not None)

    def _build_retry_policy(self) -> Retrying:
        """Measure `retry_timeout` from the first failure, since one attempt, such as an upload, may take longer."""
        deadline = 0.0

        def should_stop(state: RetryCallState) -> bool:
            nonlocal deadline
            if state.attempt_number == 1:
                deadline = time.monotonic() + self.retry_timeout
                if self.retry_timeout and state.outcome:
                    log.warning("Retrying for up to %g s: %s", self.retry_timeout, state.outcome.exception())
            return time.monotonic() >= deadline

        return Retrying(
            retry=retry_if_exception_type(ServiceUnavailable),
            stop=should_stop,
            wait=wait_fixed(RETRY_INTERVAL_SECONDS),
            reraise=True,
        )

    def _send_once(self, method: str, path: str, output_file: IO[bytes] | None, **options: Any) -> httpx.Response:
        try:
            with self._http.stream(method, path, **options) as response:
                if output_file is None or not response.is_success:
                    response.read()
                else:
                    output_file.seek(0)
                    output_file.truncate()
                    output_file.writelines(response.iter_bytes())
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise CilError(f"this request cannot be sent: {error}") from None
        except httpx.TransportError as error:
            hint = "start the service with `cil up`, or set CIL_URL"
            raise ServiceUnavailable(f"no response from {self.url} ({error}); {hint}") from None
        if response.status_code in RETRYABLE_STATUS_CODES:
            raise ServiceUnavailable(_get_error_detail(response))
        return response

    def _validate_response(self, response: httpx.Response, is_file: bool) -> httpx.Response:
        if response.is_success:
            if not (
                "content-disposition" in response.headers if is_file else _is_json(response) or not response.content
            ):
                raise CilError(f"{self.url} responded, but is not a cilcore service; set CIL_URL")
            return response
        detail = _get_error_detail(response)
        if isinstance(detail, list):
            first, *others = (InvalidInput(".".join(map(str, error["loc"])), error["msg"]) for error in detail)
            raise InvalidInput(first.field, first.cause, others)
        hint = "; set CIL_TOKEN to the service's token" if response.status_code == 401 else ""
        raise {404: NotFound, 409: Conflict}.get(response.status_code, CilError)(f"{detail}{hint}")

    def require_write_access(self) -> None:
        if not self.get_json("/access")["can_write"]:
            raise CilError("this token is read-only")

    def is_healthy(self) -> bool:
        try:
            return self._http.get(f"{self.url}/healthz", timeout=1).is_success
        except httpx.TransportError:
            return False

    def get_json(self, path: str, **params: Any) -> Json:
        return orjson.loads(self.send_request("GET", path, params=params).content)

    def post_json(self, path: str, document: Any = None, idempotency_key: str | None = None, **params: Any) -> Json:
        """Post `document`. Pass `idempotency_key` to deduplicate separate calls as well as retries."""
        body = json.dumps(document)  # Allows NaN, so that the service's error can name the field.
        headers = {"Content-Type": "application/json"}
        if idempotency_key:
            headers["Idempotency-Key"] = _check_header("key", idempotency_key)
        return self.send_request("POST", path, lambda: body, params=params, headers=headers).json()

    def delete_resource(self, path: str) -> None:
        self.send_request("DELETE", path)

    def iter_items(self, path: str, **params: Any) -> Iterator[Json]:
        """Yield every item of a paginated list. The next pages are prefetched, two at a time."""
        page = self.get_json(path, limit=PAGE_SIZE, **params)
        submit = ThreadPoolExecutor(2).submit
        offsets = range(PAGE_SIZE, page["total"], PAGE_SIZE)
        futures = (
            submit(self.send_request, "GET", path, params=params | {"limit": PAGE_SIZE, "offset": offset})
            for offset in offsets
        )
        for next_page, _ in pairwise(chain(futures, [None])):
            yield from page["items"]
            assert next_page
            page = orjson.loads(next_page.result().content)
        yield from page["items"]

    def poll_experiment(self, experiment_id: str, timeout: float | None = None) -> Iterator[Json]:
        """Yield the experiment's state until its status is terminal. Raise `TimeoutError` after `timeout` seconds."""
        start = time.monotonic()
        while True:
            request_start = time.monotonic()
            state = self.get_json(build_experiment_path(experiment_id))
            request_seconds = time.monotonic() - request_start
            yield state
            if state["status"] in TERMINAL_STATUSES:
                return
            if timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"experiment {experiment_id} is still {state['status']} after {timeout:g} s")
            time.sleep(min(max(0.25, 10 * request_seconds), 2))  # Limits the load of polling a large study.


def build_experiment_path(experiment_id: str, action: str = "") -> str:
    if not (experiment_id.isascii() and experiment_id.isalnum()):
        raise NotFound(f"there is no experiment {experiment_id!r}")
    return f"/experiments/{experiment_id}/{action}".removesuffix("/")


def _check_url(url: str) -> None:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or address.fragment or address.query:
        raise InvalidInput("CIL_URL", f"must be an HTTP or HTTPS URL, such as {DEFAULT_URL}")


def _check_header(field: str, value: str) -> str:
    if not (value.isascii() and value.isprintable() and value == value.strip()):
        raise InvalidInput(field, "must be printable ASCII, without leading or trailing whitespace")
    return value


def _is_json(response: httpx.Response) -> bool:
    return response.headers.get("content-type", "").startswith("application/json")


def _get_error_detail(response: httpx.Response) -> Any:
    body = response.json() if _is_json(response) else None
    return (
        isinstance(body, dict) and body.get("detail")
    ) or f"the service responded with status {response.status_code}"
