"""Measure the latency of an API process through HTTP, the client and `cil`, on databases of several shapes."""

import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from cilcore.benchmarks import synthetic_results
from cilcore.client import transfer
from cilcore.client.connection import Connection, build_experiment_path
from cilcore.client.service import Client
from cilcore.errors import InvalidInput
from cilcore.service import supervisor
from cilcore.service.tokens import ensure_token
from cilcore.settings import Settings
from cilcore.storage.sql.database import Database
from cilcore.storage.sql.schema import migrate_database

GRID = {"selector": ["random", "herding", "core_high"], "corrector": ["none", "il2m", "bic_an"]}
THESIS_SPEC = {"preset": "thesis-cifar100", "grid": GRID, "class_orders": 30, "keep": "none"}
CLASS_COUNT = 1_000
EXPERIMENT_COUNT = 1_000
READ_ENDPOINTS = ("runs", "logs", "summary", "curves", "tukey", "paired")
EXPORT_FORMATS = ("csv", "tasks-csv", "json", "latex", "pdf", "paper")
MAX_REPEATS = 5
TIME_BUDGET_SECONDS = 3


def build_spec(shape: str, seeds: int) -> dict[str, Any]:
    memory_grid = {"memory.per_class": list(range(2, 52, 2)), "corrector": ["none", "il2m"]}
    many_classes_spec = {
        "dataset": "many",
        "scenario": {"increment": 10},
        "grid": GRID,
        "class_orders": 10,
        "keep": "none",
    }
    return {
        "runs": THESIS_SPEC | {"seeds": seeds},
        "arms": THESIS_SPEC | {"selector": "herding", "grid": memory_grid, "seeds": 3},
        "classes": many_classes_spec | {"seeds": 3},
        "experiments": THESIS_SPEC | {"class_orders": 3, "seeds": 1},
    }[shape]


def measure_service(shape: str, seeds: int) -> dict[str, Any]:
    """Start an API process on the configured database, and time each operation on a synthetic study.

    Args:
        shape: The dimension that is large: "runs", "arms", "classes" or "experiments".
        seeds: Number of seeds in the shape "runs".

    Returns:
        The database engine, the run count, the milliseconds of each operation and the API's peak resident memory.

    Raises:
        InvalidInput: The database already contains experiments.
    """
    settings = Settings.from_environment()
    listener = supervisor.create_listener("127.0.0.1", 0)
    database = migrate_database(settings)
    connection = Connection(supervisor.get_listener_url(listener), ensure_token(settings))
    settings.url_file.write_text(connection.url, encoding="utf-8")
    with supervisor.terminate_on_exit([supervisor.SupervisedProcess(["api"], None, listener)]) as (api_process,):
        if connection.get_json("/experiments")["total"]:
            raise InvalidInput(
                "--database-url", "must be an empty database: the benchmark fills it with random results"
            )
        populate_database(shape, connection, database, settings.home)
        benchmark = _StudyBenchmark(connection, settings.home, api_process.process.pid)
        run_count = benchmark.measure_submission(build_spec(shape, seeds))
        synthetic_results.insert_synthetic_results(database, benchmark.experiment_id)
        benchmark.measure_reads()
        benchmark.measure_exports()
        benchmark.measure_client_and_cli()
        benchmark.measure_lifecycle()
    return {
        "database": database.engine.name,
        "runs": run_count,
        "milliseconds": benchmark.milliseconds,
        "api_peak_bytes": benchmark.peak_bytes,
    }


def populate_database(shape: str, connection: Connection, database: Database, temporary_directory: Path) -> None:
    """Insert the dataset or the experiments that `shape` requires before the measured study is submitted."""
    if shape == "classes":
        images = np.random.default_rng(0).integers(256, size=(30 * CLASS_COUNT, 16, 16, 3), dtype=np.uint8)
        np.savez(file := temporary_directory / "many.npz", images=images, labels=np.arange(len(images)) % CLASS_COUNT)
        transfer.upload_dataset(connection, "many", file, None, lambda *_: None)
    if shape == "experiments":
        for index in range(1, EXPERIMENT_COUNT):
            experiment_id = connection.post_json("/experiments", build_spec(shape, 1) | {"seeds": [index + 1]})["id"]
            if index % 2:
                synthetic_results.insert_synthetic_results(database, experiment_id)


class _StudyBenchmark:
    """Times the operations on one study, from planning to deletion."""

    def __init__(self, connection: Connection, temporary_directory: Path, api_pid: int) -> None:
        self._connection = connection
        self._temporary_directory = temporary_directory
        self.experiment_id = ""
        self.milliseconds = dict[str, float]()
        self.peak_bytes = 0
        threading.Thread(target=self._watch_memory, args=(psutil.Process(api_pid),), daemon=True).start()

    def measure_submission(self, spec: dict[str, Any]) -> int:
        get = self._connection.get_json
        post = self._connection.post_json
        self._measure_call("plan", partial(post, "/plan", spec))
        state = self._measure_call("submit", partial(post, "/experiments", spec), repeats=1)
        self.experiment_id = state["id"]
        self._measure_call("status, queued", partial(get, self._build_path()))
        for action in ("cancel", "retry"):
            self._measure_call(action, partial(post, self._build_path(action)), repeats=1)
        return state["runs"]["total"]

    def measure_reads(self) -> None:
        get = self._connection.get_json
        run = f"/runs/{self.experiment_id}-0"
        paths = {"status": self._build_path(), "list": "/experiments", "disk": "/disk", "one run": run}
        for name, path in (paths | {name: self._build_path(name) for name in READ_ENDPOINTS}).items():
            self._measure_call(name, partial(get, path))

    def measure_exports(self) -> None:
        for file_format in EXPORT_FORMATS:
            self._measure_call(f"export {file_format}", partial(self._download_export, file_format))

    def measure_client_and_cli(self) -> None:
        client = Client()
        study = client.experiment(self.experiment_id)
        for get_frame in (client.experiments, study.runs, study.tasks):
            self._measure_call(f"client {get_frame.__name__}()", get_frame)
        for arguments in ("list", "status ID", "results ID", "results ID --runs", "logs ID"):
            command = [sys.executable, "-P", "-m", "cilcore", *arguments.replace("ID", self.experiment_id).split()]
            self._measure_call(
                f"cil {arguments}", partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
            )

    def measure_lifecycle(self) -> None:
        bundle = self._measure_call("export bundle", partial(self._download_export, "bundle"))
        self._measure_call("import", partial(transfer.upload_results, self._connection, [bundle]), repeats=1)
        self._measure_call(
            "extend", partial(self._connection.post_json, self._build_path("extend"), {"seeds": [10**6]}), repeats=1
        )
        self._measure_call("delete", partial(self._connection.delete_resource, self._build_path()), repeats=1)

    def _watch_memory(self, api_process: psutil.Process) -> None:
        with suppress(psutil.NoSuchProcess):
            while True:
                self.peak_bytes = max(self.peak_bytes, api_process.memory_info().rss)
                time.sleep(0.05)

    def _build_path(self, action: str = "") -> str:
        return build_experiment_path(self.experiment_id, action)

    def _download_export(self, file_format: str) -> Path:
        with transfer.download_export(self._connection, self.experiment_id, format=file_format) as export:
            return transfer.save_file(*export, self._temporary_directory)

    def _measure_call(self, name: str, operation: Callable[[], Any], repeats: int = MAX_REPEATS) -> Any:
        """Record the median time of up to `repeats` calls within `TIME_BUDGET_SECONDS`. Return the last result."""
        durations: list[float] = []
        while len(durations) < repeats and sum(durations) < TIME_BUDGET_SECONDS:
            start_time = time.perf_counter()
            result = operation()
            durations.append(time.perf_counter() - start_time)
        self.milliseconds[name] = 1000 * statistics.median(durations)
        return result
