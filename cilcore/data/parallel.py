"""Runs per-image tasks on all cores. Also the script of the worker processes.

Decoding a small image holds the GIL, so threads do not scale. `multiprocessing` would either fork a threaded server
or import the user's main module again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from cilcore.errors import CilError
from cilcore.hardware import count_cpu_cores

MIN_PROCESS_TASK_COUNT = 10_000  # Fewer tasks do not amortize the start of the processes.


def map_batches[T](get_task: Callable[[int], Callable[[], T]], count: int, batch_size: int) -> Iterator[list[T]]:
    """Run the picklable tasks `get_task(0)` to `get_task(count - 1)`, and yield their results in order, in batches."""
    worker_count = count_cpu_cores()
    thread_state = threading.local()

    def run_batch(start: int) -> list[T]:
        tasks = map(get_task, range(start, min(start + batch_size, count)))
        if count < MIN_PROCESS_TASK_COUNT or worker_count == 1:
            return [task() for task in tasks]
        if not hasattr(thread_state, "process"):
            thread_state.process = _start_worker(exit_stack)
        return _run_in_worker(thread_state.process, tasks)

    pending: deque[Future[list[T]]] = deque()
    with ExitStack() as exit_stack, ThreadPoolExecutor(worker_count) as pool:
        for start in range(0, count, batch_size):
            pending.append(pool.submit(run_batch, start))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@contextmanager
def open_worker() -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Yield a function that runs a picklable task in one child process, and raises `CilError` if that crashes."""
    with ExitStack() as exit_stack:
        get_process = cache(partial(_start_worker, exit_stack))  # Without a task, no process starts.
        yield lambda task: _run_in_worker(get_process(), iter([task]))[0]


def _start_worker(exit_stack: ExitStack) -> subprocess.Popen[bytes]:
    """Start a worker. It exits when its standard input closes, including when this process is killed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )
    exit_stack.enter_context(suppress(BrokenPipeError))
    return exit_stack.enter_context(process)


def _run_in_worker[T](process: subprocess.Popen[bytes], tasks: Iterator[Callable[[], T]]) -> list[T]:
    """Stream `tasks` one at a time, so that a batch of large files is never in memory. None ends the batch."""
    assert process.stdin and process.stdout
    try:
        for task in tasks:
            pickle.dump(task, process.stdin)
        pickle.dump(None, process.stdin)
        process.stdin.flush()
        results = pickle.load(process.stdout)
    except BrokenPipeError, EOFError:
        raise CilError(f"an image decoding process exited with status {process.wait()}") from None
    if error := next((result for result in results if isinstance(result, Exception)), None):
        raise error
    return results


def _serve_tasks() -> None:
    results: list[Any] = []
    with suppress(EOFError, BrokenPipeError):
        while True:
            if (task := pickle.load(sys.stdin.buffer)) is None:
                pickle.dump(results, sys.stdout.buffer)
                sys.stdout.buffer.flush()
                results = []
                continue
            try:
                results.append(task())
            except Exception as error:
                results.append(error)


if __name__ == "__main__":
    _serve_tasks()
