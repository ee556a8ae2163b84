"""Test drivers of the service: in the test's process, or as separate processes."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from fastapi.testclient import TestClient

from cilcore.settings import Settings
from cilcore_api.app import create_app
from tests.support.database_templates import prepare_database
from tests.support.fork_server import can_fork, fork_command
from tests.support.servers import find_free_port, wait_until

TOKEN = "token-of-the-tests"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
CIL_COMMAND = [sys.executable, "-P", "-m", "cilcore"]


class ApiClient:
    """Calls the /v1 API and asserts the status code. Method names follow those of httpx and `cilcore.client`."""

    http: httpx.Client

    def request_json(self, method, path, document=None, expect=(200, 201), **params):
        response = self.http.request(method, f"/v1{path}", json=document, params=params)
        assert response.status_code in expect, response.text
        return response.json() if response.content else None

    def get(self, path, **params):
        return self.request_json("GET", path, **params)

    def post(self, path, document=None, **params):
        return self.request_json("POST", path, document, **params)

    def submit(self, spec, **params):
        return self.post("/experiments", spec, **params)["id"]

    def experiment(self, experiment):
        return self.get(f"/experiments/{experiment}")

    def runs(self, experiment, **params):
        return self.get(f"/experiments/{experiment}/runs", limit=1000, **params)["items"]

    def get_log_messages(self, experiment):
        return [event["message"] for event in self.get(f"/experiments/{experiment}/logs", limit=1000)["items"]]


class InProcessService(ApiClient):
    """The real app, database and engine, with `drain_queue()` in place of Celery."""

    def __init__(self):
        self.settings = Settings.from_environment()
        prepare_database(self.settings.home, self.settings.database_url)
        self.app = create_app(self.settings)
        self.database = self.app.state.service.database
        self.artifacts = self.app.state.service.artifacts
        self.http = TestClient(self.app, headers=AUTH_HEADERS)

    def create_worker(self, name="worker", lease_seconds=60, lanes=1):
        from cilcore.learn.runtime.device import Device
        from cilcore_worker.job_store import SqlJobStore

        device = Device(self.settings, "cpu", lanes)
        return device, SqlJobStore(self.database, self.artifacts, name, device.get_capabilities(), lease_seconds)

    def drain_queue(self):
        device, job_store = self.create_worker()
        device.drain_queue(job_store)

    def run_experiment(self, spec, **params):
        experiment = self.submit(spec, **params)
        self.drain_queue()
        return experiment


class ServiceProcesses(ApiClient):
    """Runs `cil` commands as separate processes that share one environment and one log file."""

    def __init__(self, directory, **environment):
        self.directory = directory
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_file = directory / "service.log"
        service_environment = {"CIL_HOME": str(directory / "home"), "CIL_TOKEN": TOKEN, "CIL_URL": self.url}
        self.environment = (
            {k: v for k, v in os.environ.items() if not k.startswith("CIL_")} | service_environment | environment
        )
        self.http = httpx.Client(base_url=self.url, headers=AUTH_HEADERS, timeout=60)
        self._processes = []

    def migrate_database(self):
        """Do the work of `cil migrate` without starting an interpreter."""
        prepare_database(Path(self.environment["CIL_HOME"]), self.environment.get("CIL_DATABASE_URL", ""))

    def start(self, *arguments, **environment):
        """Start `cil ARGUMENTS` and return its `psutil` process. `api` and `worker` are forked, to skip imports."""
        arguments = list(map(str, arguments))
        environment = self.environment | environment
        with self.log_file.open("ab") as log:
            if can_fork(arguments):
                process = fork_command(arguments, environment, self.log_file)
            else:
                process = psutil.Popen([*CIL_COMMAND, *arguments], env=environment, stdout=log, stderr=log)
        self._processes.append(process)
        return process

    def start_server(self, command="up", *arguments):
        process = self.start(command, "--port", self.port, *arguments)
        wait_until(lambda: process.poll() is not None or self.is_healthy())
        assert process.poll() is None, self.log_file.read_text()
        return process

    def start_api_and_worker(self, *worker_arguments):
        """Start the service without a supervisor, which takes seconds less than `cil up`. Return both processes."""
        self.migrate_database()
        return self.start_server("api"), self.start("worker", "--device=cpu", *worker_arguments)

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success

    def run_cil(self, *arguments, check=True):
        result = subprocess.run(
            [*CIL_COMMAND, *map(str, arguments)], env=self.environment, capture_output=True, text=True
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def run_cil_json(self, *arguments):
        return json.loads(self.run_cil(*arguments, "--json").stdout)

    def write_spec(self, spec, name="spec.json"):
        (self.directory / name).write_text(json.dumps(spec))
        return self.directory / name

    def wait(self, experiment, timeout=120):
        wait_until(lambda: self.experiment(experiment)["status"] not in ("queued", "running"), timeout, "the study")
        return self.experiment(experiment)

    def close(self):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    member.kill()
            process.wait()
        self.http.close()
