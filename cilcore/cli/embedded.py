"""Start the API and the workers as child processes on one machine."""

import importlib.util
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cilcore.artifacts import ArtifactStore
from cilcore.client.connection import Connection
from cilcore.errors import CilError
from cilcore.hardware import count_cpu_cores
from cilcore.service.supervisor import SupervisedProcess, get_listener_url, terminate_on_exit
from cilcore.service.tokens import ensure_token
from cilcore.settings import Settings
from cilcore.storage.sql import identity
from cilcore.storage.sql.queue import worker_registry
from cilcore.storage.sql.schema import migrate_database


@contextmanager
def run_embedded_service(
    settings: Settings,
    listener: socket.socket,
    device: str = "auto",
    worker_count: int | None = None,
    slot_count: int | None = None,
    plugins: Sequence[Path] = (),
    log: IO[bytes] | None = None,
    wait_for_workers: bool = False,
) -> Iterator[tuple[Connection, list[SupervisedProcess]]]:
    """Yield a connection and the processes once the API is healthy and, if `wait_for_workers`, the workers register."""
    token = ensure_token(settings)
    database = migrate_database(settings)
    identity.bind_artifact_store(database, ArtifactStore(settings.artifacts_url, retry_timeout=0))
    devices = _detect_devices(device) if worker_count != 0 else ["cpu"]
    with database.read() as view:
        had_gpu = any(worker.device == "cuda" for worker in worker_registry.list_workers(view))

    def has_registered_workers() -> bool:
        with database.read() as connection:
            registered_pids = {worker.pid for worker in worker_registry.list_workers(connection, only_alive=True)}
        return all(child.process.pid in registered_pids for child in children if child.name == "worker")

    commands = build_worker_commands(worker_count, devices, slot_count, plugins)
    with terminate_on_exit([SupervisedProcess(command, log) for command in commands]) as children:
        # Specs are resolved against the registered workers, so those with a GPU or plug-ins must precede the API.
        if devices != ["cpu"] or had_gpu or plugins:
            _wait_until(has_registered_workers, children, log)
        children.append(SupervisedProcess(["api"], log, listener))
        connection = Connection(get_listener_url(listener), token)
        _wait_until(connection.is_healthy, children, log)
        if wait_for_workers:
            _wait_until(has_registered_workers, children, log)
        yield connection, children


def build_worker_commands(
    worker_count: int | None, devices: list[str], slot_count: int | None, plugins: Sequence[Path]
) -> list[list[str]]:
    count = len(devices) if worker_count is None else worker_count
    if slot_count is None and devices == ["cpu"] and count > 1:
        slot_count = max(1, count_cpu_cores() // count)
    common_flags = [f"--plugin={plugin}" for plugin in plugins] + ([f"--lanes={slot_count}"] if slot_count else [])
    return [["worker", f"--device={devices[index % len(devices)]}", *common_flags] for index in range(count)]


def check_installed(worker_count: int | None) -> None:
    """Fail early on a missing library that only the child processes import. They would otherwise restart forever."""
    for name in ["fastapi"] if worker_count == 0 else ["fastapi", "torch"]:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(name=name)


def _detect_devices(requested_device: str) -> list[str]:
    """List the usable GPUs in a child process. Importing torch takes seconds, so this requires `nvidia-smi`."""
    if requested_device not in ("auto", "cuda"):
        return [requested_device]
    output = ""
    if shutil.which("nvidia-smi"):
        command = [sys.executable, "-P", "-m", "cilcore.learn.runtime.gpus"]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    return [f"cuda:{index}" for index in output.split()] or ["cpu" if requested_device == "auto" else requested_device]


def _wait_until(is_ready: Callable[[], bool], children: list[SupervisedProcess], log: IO[bytes] | None) -> None:
    while not is_ready():
        for child in children:
            if child.process.poll() is not None:
                raise CilError(f"the {child.name} could not start; see {log.name if log else 'its message above'}")
        time.sleep(0.05)
