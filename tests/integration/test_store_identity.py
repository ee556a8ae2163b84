"""An artifact store belongs to exactly one database."""

from dataclasses import replace

import pytest

from cilcore.errors import InvalidInput
from cilcore.storage.sql import identity
from cilcore_api.app import create_app


def test_artifact_store_rejects_a_second_database(api, tmp_path):
    other = replace(api.settings, database_url=f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(InvalidInput) as error:
        create_app(other)
    assert error.value.field == "CIL_ARTIFACTS_URL"
    create_app(api.settings)
    (api.artifacts.directory / identity.DEPLOYMENT_ID_FILE).unlink()
    create_app(other)


def test_a_worker_without_the_apis_store_does_not_start(embedded, tmp_path):
    embedded.start_server("api")
    worker = embedded.start("worker", CIL_ARTIFACTS_URL=str(tmp_path / "elsewhere"))
    assert worker.wait(60) == 1
    assert "error: CIL_ARTIFACTS_URL: " in embedded.log_file.read_text()
