"""Every /v1 route requires a token, and the read-only token cannot write."""

from cilcore.service.tokens import derive_read_only_token
from tests.support.deployments import request_every_route, snapshot_storage
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec

READ_ONLY_POST_PATHS = ("plan", "spec", "compare", "experiments/{experiment_id}/plan")
READ_ONLY_TOKEN = derive_read_only_token(TOKEN)


def test_every_route_rejects_a_missing_or_wrong_token(api):
    experiment = api.submit(make_tiny_spec())
    initial_storage = snapshot_storage(api)
    invalid_headers = [
        "Bearer wrong",
        f"Bearer {TOKEN[:-1]}",
        f"Bearer {TOKEN}x",
        f"Bearer {READ_ONLY_TOKEN[:-1]}",
        b"Bearer \xe9",
    ]
    for authorization in (None, "", "Bearer ", TOKEN, f"Basic {TOKEN}", *invalid_headers):
        responses = request_every_route(api, authorization, experiment)
        assert len(responses) > 25
        assert {route: response.status_code for route, response in responses.items()} == dict.fromkeys(responses, 401)
        assert {response.headers["WWW-Authenticate"] for response in responses.values()} == {"Bearer"}
    assert api.http.get("/v1/experiments", params={"token": TOKEN}).status_code == 401
    assert snapshot_storage(api) == initial_storage


def test_the_read_only_token_reads_everything_and_changes_nothing(api):
    experiment = api.run_experiment(make_tiny_spec(grid={"selector": ["none", "random"]}, seeds=2))
    initial_storage = snapshot_storage(api)
    runs = api.runs(experiment)
    responses = request_every_route(api, f"Bearer {READ_ONLY_TOKEN}", experiment)
    rejected_routes = {route for route, response in responses.items() if response.status_code in (401, 403)}
    write_routes = {route for route in responses if route[0] != "GET"} - {
        ("POST", f"/v1/{path}") for path in READ_ONLY_POST_PATHS
    }
    assert rejected_routes == write_routes
    assert {responses[route].status_code for route in rejected_routes} == {403}
    assert responses["GET", "/v1/experiments/{experiment_id}/runs"].json()["items"] == runs
    assert responses["GET", "/v1/access"].json()["can_write"] is False
    assert not [route for route, response in responses.items() if TOKEN.encode() in response.content]
    assert snapshot_storage(api) == initial_storage


def test_only_the_health_check_is_documented_outside_v1(api):
    assert [path for path in api.app.openapi()["paths"] if not path.startswith("/v1/")] == ["/healthz"]
    assert api.http.get("/healthz", headers={"Authorization": ""}).json() == {"status": "ok"}
