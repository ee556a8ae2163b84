"""Personal tokens, share links, ownership and fair scheduling between users."""

from collections import Counter

import pytest
from sqlalchemy import select, update

from cilcore.storage.sql.tables import stages, tokens
from tests.support.deployments import make_npz_bytes, request_every_route, snapshot_storage, upload_dataset
from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec


def set_token(api, token):
    api.http.headers["Authorization"] = f"Bearer {token}"


def create_user_tokens(api, *names):
    return [api.post("/tokens", {"name": name})["token"] for name in names]


@pytest.mark.slow
def test_a_share_link_reads_one_experiment_and_nothing_else(api):
    shared = api.run_experiment(make_tiny_spec(seeds=2))
    private = api.run_experiment(make_tiny_spec(name="private", seeds=3))
    link = api.post(f"/experiments/{shared}/share")["token"]
    initial_storage = snapshot_storage(api)
    shared_responses, private_responses = (
        request_every_route(api, f"Bearer {link}", experiment) for experiment in (shared, private)
    )
    general_routes = {
        ("GET", f"/v1/{name}") for name in ("access", "methods", "presets", "spec.schema.json", "compare")
    }
    experiment_routes = {
        route
        for route in shared_responses
        if route[0] == "GET" and ("{experiment_id}" in route[1] or "{run_id}" in route[1])
    }
    assert {
        route for route, response in shared_responses.items() if response.status_code != 403
    } == general_routes | experiment_routes
    assert {route for route, response in private_responses.items() if response.status_code != 403} == general_routes
    assert not [route for route, response in shared_responses.items() if private.encode() in response.content]
    assert shared_responses["GET", "/v1/access"].json()["read_only_token"] is None
    set_token(api, link)
    api.get("/compare", experiments=[shared, private], expect=[403])
    assert api.get("/access")["experiment"] == shared
    assert snapshot_storage(api) == initial_storage


def test_a_link_ends_when_it_is_revoked_or_its_experiment_is_deleted(service):
    experiment = service.submit(make_tiny_spec())
    first, second = (service.post(f"/experiments/{experiment}/share") for _ in range(2))

    def get_access_status(link):
        return service.http.get("/v1/access", headers={"Authorization": f"Bearer {link['token']}"}).status_code

    service.request_json("DELETE", f"/tokens/{first['id']}", expect=[204])
    assert (get_access_status(first), get_access_status(second)) == (401, 200)
    service.request_json("DELETE", f"/experiments/{experiment}", expect=[204])
    assert (get_access_status(second), service.get("/tokens")["total"]) == (401, 0)


def test_only_the_owner_and_the_service_change_an_experiment(service):
    ada, bob = create_user_tokens(service, "ada", "bob")
    service_experiment = service.submit(make_tiny_spec())
    set_token(service, ada)
    ada_experiment = service.submit(make_tiny_spec(seeds=2))
    assert [item["owner"] for item in service.get("/experiments")["items"]] == ["ada", None]
    link = service.post(f"/experiments/{ada_experiment}/share")
    for token, experiment in ((ada, service_experiment), (bob, ada_experiment)):
        set_token(service, token)
        assert service.runs(experiment)
        for action in ("cancel", "retry", "extend", "prune", "share"):
            service.post(f"/experiments/{experiment}/{action}", {}, expect=[403])
        service.request_json("DELETE", f"/experiments/{experiment}", expect=[403])
    assert [token["name"] for token in service.get("/tokens")["items"]] == ["bob"]
    service.request_json("DELETE", f"/tokens/{link['id']}", expect=[404])
    service.post("/tokens", {"name": "ada"}, expect=[403])
    service.request_json("DELETE", "/datasets/digits", expect=[403])
    assert service.get("/access")["read_only_token"] is None
    set_token(service, ada)
    assert service.post(f"/experiments/{ada_experiment}/cancel")["status"] == "cancelled"
    set_token(service, TOKEN)
    service.request_json("DELETE", f"/experiments/{ada_experiment}", expect=[204])


def test_a_token_is_stored_only_as_its_hash(api):
    (token,) = create_user_tokens(api, "Ada Lovelace")
    with api.database.read() as connection:
        assert token[4:20] not in str(connection.execute(select(tokens)).all()) + str(api.get("/tokens"))
    for name in ("", " ada", "a\nb", "a\0", "x" * 101, 3):
        api.post("/tokens", {"name": name}, expect=[422])


@pytest.mark.parametrize("head_start", [0, 30])
def test_users_get_equal_device_time_regardless_of_study_count(service, head_start):
    """Ada has ten studies whose stages take 10 s, and Bob has one whose stages take 2 s."""
    ada, bob = create_user_tokens(service, "ada", "bob")
    _, job_store = service.create_worker()

    def run_jobs(count):
        seconds = Counter()
        for _ in range(count):
            job = job_store.claim_job()
            seconds[job.owner] += (duration := {"ada": 10, "bob": 2}[job.owner])
            job.charged_until -= duration
            job_store.release_job(job)
            with service.database.write() as connection:
                connection.execute(update(stages).where(stages.c.key == job.stage.key).values(status="done"))
        return seconds

    set_token(service, ada)
    for order in range(10):
        service.submit(make_tiny_spec(class_orders=[order], seeds=3))
    run_jobs(head_start)
    set_token(service, bob)
    service.submit(make_tiny_spec(class_orders=[99], seeds=20))
    seconds = run_jobs(30)
    assert seconds["ada"] > 0 and abs(seconds["ada"] - seconds["bob"]) <= 12


def test_idempotency_keys_are_scoped_by_user(api):
    def submit(token, spec):
        headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "first-study"}
        return api.http.post("/v1/experiments", json=spec, headers=headers).json()

    ada, bob = create_user_tokens(api, "ada", "bob")
    experiments = [submit(ada, make_tiny_spec()), submit(bob, make_tiny_spec()), submit(TOKEN, make_tiny_spec(seeds=2))]
    assert [item.get("owner", item) for item in experiments] == ["ada", "bob", None]
    assert submit(bob, make_tiny_spec())["id"] == experiments[1]["id"]


def test_user_cannot_replace_a_dataset(api):
    ada, bob = create_user_tokens(api, "ada", "bob")
    set_token(api, ada)
    original_hash = upload_dataset(api, "birds", make_npz_bytes())["hash"]
    initial_storage = snapshot_storage(api)
    set_token(api, bob)
    for name in ("birds", "Birds", "digits"):
        response = api.http.put(f"/v1/datasets/{name}", content=make_npz_bytes(seed=1))
        assert response.status_code == 403, name
    assert snapshot_storage(api) == initial_storage
    assert upload_dataset(api, "birds", make_npz_bytes())["hash"] == original_hash
    set_token(api, TOKEN)
    assert upload_dataset(api, "birds", make_npz_bytes(seed=1))["hash"] != original_hash
