"""Backup and restore, with the commands that docs/deployment.md gives."""

import os
import re
import shutil
import subprocess

from tests.support.deployments import REPOSITORY, make_npz_bytes, upload_dataset
from tests.support.servers import require_executable
from tests.support.services import InProcessService
from tests.support.specs import extract_results, make_tiny_spec


def run_documented_script(title, directory):
    script = re.search(rf"```sh\n(# {title}\n.*?)```", (REPOSITORY / "docs" / "deployment.md").read_text(), re.S)[1]
    subprocess.run(["bash", "-euc", script], cwd=directory, check=True)


def test_restored_service_has_all_data_and_resumes_the_queue(service, request, tmp_path, monkeypatch):
    kind = "the embedded service" if service.database.is_sqlite else "a cluster"
    require_executable("sqlite3" if service.database.is_sqlite else "pg_dump")
    service.settings.token_file.write_text(os.environ["CIL_TOKEN"])
    upload_dataset(service, "custom", make_npz_bytes())
    finished_id = service.run_experiment(make_tiny_spec(dataset="custom"))
    queued_id = service.submit(make_tiny_spec(dataset="custom", seeds=[0, 1]))
    checkpoint_bytes = service.get("/disk")["checkpoint_bytes"]
    monkeypatch.setenv("ARTIFACTS", str(service.artifacts.directory))
    run_documented_script(f"Back up {kind}", tmp_path)
    service.drain_queue()
    expected = service.runs(finished_id), extract_results(service.runs(queued_id))
    shutil.rmtree(service.settings.home)

    monkeypatch.setenv("CIL_HOME", str(tmp_path / "elsewhere"))
    if service.database.is_sqlite:
        monkeypatch.delenv("CIL_TOKEN")
    else:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.setenv("ARTIFACTS", str(tmp_path / "elsewhere" / "artifacts"))
        monkeypatch.setenv("CIL_DATABASE_URL", request.getfixturevalue("postgres").create_database())
    run_documented_script(f"Restore {kind}", tmp_path)
    restored = InProcessService()
    assert restored.get("/disk")["checkpoint_bytes"] == checkpoint_bytes > 0
    assert [run["status"] for run in restored.runs(queued_id)] == ["succeeded", "queued"]
    restored.drain_queue()
    assert (restored.runs(finished_id), extract_results(restored.runs(queued_id))) == expected
    assert (
        restored.experiment(restored.run_experiment(make_tiny_spec(dataset="custom", seeds=[2])))["status"]
        == "succeeded"
    )
    restored.database.engine.dispose()
