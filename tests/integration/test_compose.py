"""Security and health-check properties of docker-compose.yml and the Dockerfiles. No image is built."""

import re

import pytest
from ruamel.yaml import YAML

from tests.support.deployments import REPOSITORY

COMPOSE_TEXT = (REPOSITORY / "docker-compose.yml").read_text()
SERVICES = YAML(typ="safe").load(COMPOSE_TEXT)["services"]


def find_services_with(field):
    return {name for name, service in SERVICES.items() if field in service}


def test_only_the_api_publishes_ports_and_has_the_token():
    assert (
        find_services_with("ports")
        == {name for name in SERVICES if "CIL_TOKEN" in SERVICES[name]["environment"]}
        == {"api"}
    )


def test_long_running_services_have_a_health_check():
    assert find_services_with("healthcheck") == SERVICES.keys() - {"migrate"}


def test_no_secret_has_a_default():
    assert set(re.findall(r"\$\{\w*(?:PASSWORD|TOKEN)(..)", COMPOSE_TEXT)) == {":?"}
    example = (REPOSITORY / ".env.example").read_text()
    assert re.findall(r"^\w+=.*", example, re.M) == ["POSTGRES_PASSWORD=", "REDIS_PASSWORD=", "CIL_TOKEN="]
    assert set(re.findall(r"\$\{(\w+)", COMPOSE_TEXT)) <= set(re.findall(r"(\w+)=", example))


def test_nothing_runs_as_root():
    assert find_services_with("user") == find_services_with("image")
    for name in ("Dockerfile", "Dockerfile.gpu"):
        images = [stage for stage in (REPOSITORY / name).read_text().split("\nFROM ") if "\nCMD " in stage]
        assert images and all("\nUSER cil\n" in image for image in images)


def test_the_workers_health_check_runs(api, monkeypatch):
    monkeypatch.setenv("CIL_DATABASE_URL", api.settings.database_url)
    with pytest.raises(SystemExit, match="True"):  # No worker has reported.
        exec(SERVICES["worker"]["healthcheck"]["test"][-1], {})


def test_every_bind_mount_source_exists():
    sources = {volume.partition(":")[0] for service in SERVICES.values() for volume in service.get("volumes", [])}
    assert [source for source in sources if source.startswith(".") and not (REPOSITORY / source).is_dir()] == []
