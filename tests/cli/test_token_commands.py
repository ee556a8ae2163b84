"""`cil token` and `cil link`."""

import json

from tests.support.specs import make_tiny_spec


def test_token_and_link_commands(cil, running_service, tmp_path, monkeypatch):
    monkeypatch.setenv("CIL_TOKEN", cil("token", "add", "ada").strip())
    monkeypatch.setenv("CIL_PUBLIC_URL", "https://lab.example/cil/")
    (tmp_path / "spec.json").write_text(json.dumps(make_tiny_spec()))
    experiment = cil.run_json("submit", "spec.json")["id"]
    link = cil.run_json("link", experiment, "--read-only")
    assert link["url"] == f"https://lab.example/cil/#/experiments/{experiment}?token={link['token']}"
    assert experiment in cil("token", "list")
    cil("token", "revoke", "ada")
    assert "token" in cil.run_failing("list")
    assert [token["kind"] for token in running_service.get("/tokens")["items"]] == ["share"]
