"""Fixtures with a running service. They import it lazily, since some test machines lack its libraries."""

import shutil

import pytest


@pytest.fixture(scope="session")
def finished_study_template(tmp_path_factory):
    """A home in which `STUDY` has finished, and the experiment's ID. It is built once per process, and only copied."""
    from structlog.testing import capture_logs

    from tests.support.running_service import STUDY, create_service

    home = tmp_path_factory.mktemp("finished-study")
    service = create_service(home)
    with capture_logs():
        experiment_id = service.run_experiment(STUDY)
    service.database.engine.dispose()
    return home, experiment_id


@pytest.fixture(scope="module")
def running_service(request, tmp_path_factory):
    """The module's own service. It starts with the finished study if a test uses `finished_experiment_id`."""
    from tests.support.running_service import serve_in_thread

    home = tmp_path_factory.mktemp("service")
    module_tests = (item for item in request.session.items if item.path == request.path)
    if any("finished_experiment_id" in item.fixturenames for item in module_tests):
        template_home, _ = request.getfixturevalue("finished_study_template")
        shutil.copytree(template_home, home, dirs_exist_ok=True)
    with serve_in_thread(home) as service:
        yield service


@pytest.fixture(scope="module")
def finished_experiment_id(running_service, finished_study_template):
    """The ID of `STUDY` in `running_service`. Changes to it are visible to the other tests of the module only."""
    return finished_study_template[1]


@pytest.fixture
def cil(running_service, home, tmp_path, monkeypatch, capsys):
    from tests.support.running_service import CilRunner

    monkeypatch.chdir(tmp_path)
    return CilRunner(monkeypatch, capsys, running_service.url)
