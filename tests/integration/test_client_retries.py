"""The client's retries against real API and worker processes."""

from concurrent.futures import ThreadPoolExecutor

import httpx

from cilcore import Client
from tests.support.running_service import CilRunner
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec


def drop_first_response(client, method, on_drop=lambda: None):
    """Raise a read error for the first response to `method`, after the service has handled the request."""
    dropped_statuses = []

    def drop_response(response):
        if response.request.method == method and not dropped_statuses:
            dropped_statuses.append(response.status_code)
            on_drop()
            raise httpx.ReadError("connection reset")

    client._connection._http.event_hooks["response"] = [drop_response]
    return dropped_statuses


def test_client_survives_api_restarts_and_submits_once(embedded, monkeypatch, capsys):
    monkeypatch.setenv("CIL_HOME", embedded.environment["CIL_HOME"])
    cil = CilRunner(monkeypatch, capsys, embedded.url)
    cil("migrate")
    apis = [embedded.start_server("api")]

    def restart_api():
        apis[-1].kill()
        apis[-1].wait()
        apis.append(embedded.start("api", "--port", embedded.port))

    client = Client(embedded.url, TOKEN, patience=120)
    dropped_statuses = drop_first_response(client, "POST", on_drop=restart_api)
    experiment = client.submit(make_tiny_spec(class_orders=2))
    assert (dropped_statuses, client.experiments().id.tolist()) == ([201], [experiment.id])

    with ThreadPoolExecutor() as executor:
        wait_future = executor.submit(experiment.wait, 200, progress=False)
        embedded.start("worker", "--device", "cpu", "--lanes", 1)
        restart_api()
        assert wait_future.result().runs().status.tolist() == ["succeeded"] * 2

    (worker,) = cil.run_json("workers")["items"]
    assert worker["id"] in cil("workers")
    assert client.workers().lanes.tolist() == [1]

    dropped_statuses = drop_first_response(client, "DELETE")
    experiment.delete()
    assert (dropped_statuses, len(client.experiments())) == ([204], 0)
