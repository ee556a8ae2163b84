"""The retry policy of `Connection`, against a mock transport."""

import io
import time

import httpx
import pytest

from cilcore import Client
from cilcore.client.connection import Connection
from cilcore.errors import CilError, Conflict, NotFound
from tests.support.servers import find_free_port

URL = "http://testserver"


@pytest.fixture(autouse=True)
def short_retry_interval(monkeypatch):
    monkeypatch.setattr("cilcore.client.connection.RETRY_INTERVAL_SECONDS", 0.001)


def make_connection(outcomes, retry_timeout=60, first_delay=0):
    """Return a connection whose attempts end in `outcomes` (status codes or exceptions), and its list of requests."""
    requests = []

    def handle_request(request):
        time.sleep(0 if requests else first_delay)
        requests.append(request)
        outcome = outcomes[len(requests) - 1]
        if isinstance(outcome, BaseException):
            raise outcome
        return httpx.Response(outcome, json={"detail": f"status {outcome}"})

    connection = Connection(URL, "token", retry_timeout)
    connection._http = httpx.Client(base_url=URL, transport=httpx.MockTransport(handle_request))
    return connection, requests


def test_retries_resend_the_body_with_one_idempotency_key_and_warn_once(caplog):
    connection, requests = make_connection([httpx.ConnectError("refused"), 502, 503, 504, 200])
    assert connection.send_request("PUT", "/", lambda: io.BytesIO(b"body")).status_code == 200
    assert [request.content for request in requests] == [b"body"] * 5
    assert len({request.headers["Idempotency-Key"] for request in requests}) == 1
    assert [record.levelname for record in caplog.records if record.name == "cilcore"] == ["WARNING"]


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [(404, NotFound), (409, Conflict), (500, CilError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_other_errors_are_not_retried(outcome, expected):
    connection, requests = make_connection([outcome])
    with pytest.raises(expected):
        connection.delete_resource("/")
    assert len(requests) == 1


def test_not_found_is_accepted_only_for_a_retried_delete():
    make_connection([503, 404])[0].delete_resource("/")
    with pytest.raises(NotFound):
        make_connection([503, 404])[0].get_json("/")


def test_zero_timeout_makes_one_attempt_without_a_warning(caplog):
    connection, requests = make_connection([503], retry_timeout=0)
    with pytest.raises(CilError, match="503"):
        connection.get_json("/")
    assert len(requests) == 1
    assert not [record for record in caplog.records if record.name == "cilcore"]


def test_timeout_starts_at_the_first_failure():
    connection, _ = make_connection([503, 200], retry_timeout=0.1, first_delay=0.15)
    assert connection.send_request("GET", "/").status_code == 200


def test_client_raises_after_its_retry_timeout(caplog):
    url = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(CilError, match=url):
        Client(url, "token", patience=0.1).experiments()
    assert caplog.text.count("0.1 s") == 1
