"""A fork server for `cil api` and `cil worker`, which otherwise spend seconds on imports at every start.

The server is a separate interpreter that imports a command's modules once, and forks a child per request. A child is
a real process with its own pid, environment, signal handlers and exit code. Requests and responses are JSON lines.
"""

import functools
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

# Only modules that the command imports itself, so that a missing import still fails.
PRELOADED_MODULES = {
    "api": ["cilcore.cli", "cilcore_api.app"],
    "worker": ["cilcore.cli", "cilcore_worker.worker", "sklearn.datasets"],
}
# These variables are read at interpreter start or at import, so each combination of values needs a separate server.
STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LD_", "OMP_", "MKL_", "CUDA_")


class ForkServer:
    def __init__(self, command_name, environment):
        command = [sys.executable, "-P", __file__, *PRELOADED_MODULES[command_name]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment, text=True, **pipes)
        self._lock = threading.Lock()

    def send_request(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            response = self._process.stdout.readline()
        assert response, f"the fork server exited with code {self._process.wait()}"
        return json.loads(response)


class ForkedProcess(psutil.Process):
    """A child of a `ForkServer`, with the `poll`, `wait` and `returncode` of `psutil.Popen`."""

    def __init__(self, pid, server=None):
        super().__init__(pid)
        self._server = server
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.send_request(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        start_time = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start_time > timeout:
                raise psutil.TimeoutExpired(timeout, self.pid)
            time.sleep(0.01)
        return self.returncode


def can_fork(arguments):
    """Return whether `cil ARGUMENTS` can be forked. On macOS, system libraries are not fork-safe."""
    return sys.platform == "linux" and arguments[0] in PRELOADED_MODULES


def fork_command(arguments, environment, log_file):
    """Start `cil ARGUMENTS` in `environment`, and append its output to `log_file`."""
    variables = frozenset(item for item in environment.items() if item[0].startswith(STARTUP_VARIABLE_PREFIXES))
    server = _get_server(arguments[0], variables)
    pid = server.send_request(arguments=arguments, environment=environment, log_file=str(log_file), cwd=str(Path.cwd()))
    return ForkedProcess(pid, server)


@functools.cache
def _get_server(command_name, startup_variables):
    excluded_prefixes = ("CIL_", "AWS_", *STARTUP_VARIABLE_PREFIXES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return ForkServer(command_name, environment | dict(startup_variables))


def _serve_requests():
    """Return the request in each forked child. The server itself exits when its standard input closes."""
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            response = os.waitstatus_to_exitcode(status) if pid else None
        elif (response := os.fork()) == 0:
            return request
        print(json.dumps(response), flush=True)
    os._exit(0)


def _run_command(arguments, environment, log_file, cwd):
    with Path(os.devnull).open() as empty_input, Path(log_file).open("ab") as log:
        for source, descriptor in (empty_input, 0), (log, 1), (log, 2):
            os.dup2(source.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["cil", *arguments]
    sys.orig_argv = [sys.executable, "-P", "-m", "cilcore", *arguments]  # A worker re-executes this to reload plug-ins.
    runpy.run_module("cilcore", run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for module_name in sys.argv[1:]:
        importlib.import_module(module_name)
    gc.freeze()
    gc.enable()
    _run_command(**_serve_requests())
