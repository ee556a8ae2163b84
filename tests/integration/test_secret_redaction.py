"""No token or password reaches a log or an error."""

import json

import httpx
import psycopg
import pytest

from cilcore.artifacts import ArtifactStore
from cilcore.errors import CilError
from cilcore.service import broker
from cilcore.service.tokens import derive_read_only_token
from cilcore.settings import Settings
from cilcore.storage.sql.schema import migrate_database
from tests.support.deployments import SECRET
from tests.support.servers import wait_until
from tests.support.specs import make_tiny_spec


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("CIL_DATABASE_URL", "postgresql://cil:{secret}@{address}/cil"),
        ("CIL_DATABASE_URL", "postgresql://cil:a@{secret}@{address}/cil"),
        ("CIL_DATABASE_URL", "postgresql://cil:{secret}/cil"),
        ("CIL_DATABASE_URL", "postgresql:/cil:{secret}@{address}/cil"),
        ("CIL_DATABASE_URL", "postgresql://{address}/cil?password={secret}&colour=red"),
        ("CIL_DATABASE_URL", "mysql://cil:{secret}@{address}/cil"),
        ("CIL_DATABASE_URL", "user=cil password={secret}"),
        ("CIL_BROKER_URL", "redis://:{secret}/more@{address}/0"),
        ("CIL_BROKER_URL", "redis://:{secret}#more@{address}/0"),
        ("CIL_BROKER_URL", "redis://:[{secret}]@{address}/0"),
        ("CIL_BROKER_URL", "reddis://:{secret}@{address}/0"),
        ("CIL_BROKER_URL", ":{secret}@{address}"),
        ("CIL_ARTIFACTS_URL", "nonsense://key:{secret}@{address}/cil"),
    ],
)
def test_a_bad_url_is_one_line_without_its_password(name, url, closed_port, monkeypatch):
    monkeypatch.setenv(name, url.format(secret=SECRET, address=f"127.0.0.1:{closed_port}"))
    with pytest.raises(CilError, match=f"{name}|cannot use the database") as error:
        settings = Settings.from_environment()
        assert SECRET not in repr(settings)
        ArtifactStore(settings.artifacts_url)
        broker.make_app(settings)
        migrate_database(settings)
    assert SECRET not in str(error.value)
    assert "\n" not in str(error.value)


def test_wrong_database_password_is_not_printed(postgres, embedded):
    hba_file = postgres.directory / "data" / "pg_hba.conf"
    url = postgres.create_database()
    hba_file.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + hba_file.read_text())
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE ROLE guarded LOGIN PASSWORD 'right'")
        connection.execute("SELECT pg_reload_conf()")
    embedded.environment["CIL_DATABASE_URL"] = url.replace("//cil:", "//guarded:")
    result = embedded.run_cil("up", "--port", 0, check=False)
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    assert "password authentication failed" in line
    assert SECRET not in line


def test_log_is_json_without_secrets_while_the_broker_is_unavailable(embedded, closed_port):
    embedded.environment |= {"CIL_BROKER_URL": f"redis://:{SECRET}@127.0.0.1:{closed_port}/0", "CIL_TOKEN": ""}
    embedded.start_server("up", "--lanes", 1)
    token = (embedded.directory / "home" / "token").read_text().strip()
    embedded.http.headers["Authorization"] = f"Bearer {token}"
    experiment = embedded.submit(make_tiny_spec())
    httpx.get(f"{embedded.url}/v1/experiments?token={token}", headers={"Authorization": f"Bearer {token}x"})
    for news in ("Cannot connect to redis", "Could not notify workers"):
        wait_until(lambda news=news: news in embedded.log_file.read_text(), description=news)

    log = embedded.log_file.read_text()
    assert not [secret for secret in (SECRET, token, derive_read_only_token(token)) if secret in log]
    entries = [json.loads(line) for line in log.splitlines() if not line.startswith(("Dashboard:", "API reference:"))]
    assert [entry["experiment"] for entry in entries if entry["event"] == "Submitted"] == [experiment]
