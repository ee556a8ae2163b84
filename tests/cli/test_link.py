"""`cil link`: a link to one experiment never carries a token with wider access."""

import pytest

from tests.support.services import TOKEN
from tests.support.specs import make_tiny_spec


def get_access(served, token):
    return served.http.get("/v1/access", headers={"Authorization": f"Bearer {token}"}).json()


@pytest.mark.parametrize("role", ["service", "owner", "share"])
def test_experiment_link_grants_read_access_to_that_experiment_only(cil, running_service, monkeypatch, role):
    token = TOKEN if role == "service" else running_service.post("/tokens", {"name": "ada"})["token"]
    headers = {"Authorization": f"Bearer {token}"}
    experiment = running_service.http.post("/v1/experiments", json=make_tiny_spec(), headers=headers).json()["id"]
    if role == "share":
        token = running_service.post(f"/experiments/{experiment}/share")["token"]
    monkeypatch.setenv("CIL_TOKEN", token)

    link = cil.run_json("link", experiment)
    access = get_access(running_service, link["token"])
    assert (access["role"], access["experiment"], access["can_write"]) == ("share", experiment, False)
    assert link["url"] == f"{running_service.url}/#/experiments/{experiment}?token={link['token']}"
    assert cil("link") == f"{running_service.url}/#/?token={token}\n"


@pytest.mark.parametrize("role", ["reader", "person"])
def test_a_caller_who_cannot_share_gets_a_link_without_a_token(cil, running_service, monkeypatch, role):
    experiment = running_service.submit(make_tiny_spec())
    tokens = {
        "reader": running_service.get("/access")["read_only_token"],
        "person": running_service.post("/tokens", {"name": "bob"})["token"],
    }
    monkeypatch.setenv("CIL_TOKEN", tokens[role])
    assert cil.run_json("link", experiment) == {
        "url": f"{running_service.url}/#/experiments/{experiment}",
        "token": None,
    }
    assert cil.run_failing("link", experiment, "--read-only")
