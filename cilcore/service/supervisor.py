"""Run the API and the worker as child processes, restart them when they exit, and terminate them on shutdown."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NoReturn

from cilcore.errors import CilError
from cilcore.file_lease import release_all_leases

SUPERVISED_VARIABLE = "CIL_SUPERVISED"
GRACE_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 4
MAX_RESTART_DELAY_SECONDS = 30
STABLE_UPTIME_SECONDS = 10


def create_listener(host: str, port: int) -> socket.socket:
    """Open the API's socket. It stays open across restarts of the API, so requests queue instead of failing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise CilError(f"cannot listen on {host}:{port}: {reason}; see --host and --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def exit_with_supervisor() -> None:
    """Terminate this process when its supervisor exits for any reason, which closes the pipe on standard input."""

    def watch_stdin() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    # The variable then holds this process's pid, which survives `restart_current_process` and matches no child.
    if os.environ.get(SUPERVISED_VARIABLE) in ("yes", str(os.getpid())):
        os.environ[SUPERVISED_VARIABLE] = str(os.getpid())
        threading.Thread(target=watch_stdin, daemon=True).start()


@contextmanager
def limit_shutdown_time(raise_on_sigterm: bool = False) -> Iterator[None]:
    """End the process at most `SHUTDOWN_TIMEOUT_SECONDS` after SIGTERM or SIGINT, whatever it is waiting for.

    With `raise_on_sigterm`, SIGTERM raises `SystemExit`, so that cleanup runs as it does after Ctrl-C.
    The timer starts from the wakeup descriptor, since Python's handlers cannot run while the main thread is in C code.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_exit_after_signal, args=(reader,), name="shutdown", daemon=True).start()
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    previous_handler = signal.getsignal(signal.SIGTERM)
    if raise_on_sigterm:
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    os.register_at_fork(after_in_child=_reset_signal_handling)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_descriptor)
        writer.close()


def _reset_signal_handling() -> None:
    """Keep signals to a forked child, such as a plug-in's pool worker, from starting the parent's timer."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit_after_signal(reader: socket.socket) -> None:
    with reader:
        while received := reader.recv(1):
            if received[0] in (signal.SIGTERM, signal.SIGINT):
                time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
                cleanup = threading.Thread(target=release_all_leases, daemon=True)  # The file system may hang too.
                cleanup.start()
                cleanup.join(1)
                os._exit(128 + received[0])


def restart_current_process() -> NoReturn:
    """Re-execute this process's command. The pid is preserved, and supervised children exit."""
    release_all_leases()
    os.execv(sys.executable, sys.orig_argv)


class SupervisedProcess:
    def __init__(self, arguments: list[str], log: IO[bytes] | None, listener: socket.socket | None = None) -> None:
        self.name = arguments[0]
        self._arguments = arguments
        self._log = log
        self._inherited_descriptors = [listener.fileno()] if listener else []
        self._restart_delay = 0.0
        self._restart_time = 0.0
        self._spawn_process()

    def _spawn_process(self) -> None:
        self._start_time = time.monotonic()
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "cilcore",
                *self._arguments,
                *(f"--socket={fd}" for fd in self._inherited_descriptors),
            ],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=self._inherited_descriptors,
            env=os.environ | {SUPERVISED_VARIABLE: "yes"},
        )

    def restart_if_exited(self) -> None:
        """Restart the process if it has exited.

        The delay grows exponentially, up to `MAX_RESTART_DELAY_SECONDS`, while the process exits within
        `STABLE_UPTIME_SECONDS` of starting.
        """
        if self.process.returncode is None and self.process.poll() is not None:
            exited_early = time.monotonic() - self._start_time < STABLE_UPTIME_SECONDS
            self._restart_time = time.monotonic() + (self._restart_delay if exited_early else 0)
            self._restart_delay = min(MAX_RESTART_DELAY_SECONDS, 2 * self._restart_delay + 0.25) if exited_early else 0
            print(f"The {self.name} exited with code {self.process.returncode}; restarting it.", file=sys.stderr)
        if self.process.returncode is not None and time.monotonic() >= self._restart_time:
            self._spawn_process()

    def wait_or_kill(self) -> None:
        try:
            self.process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()


@contextmanager
def terminate_on_exit(children: list[SupervisedProcess]) -> Iterator[list[SupervisedProcess]]:
    """Terminate `children` when the block exits, including those appended during the block."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        yield children
    finally:
        for child in children:
            child.process.terminate()
        for child in children:
            child.wait_or_kill()
