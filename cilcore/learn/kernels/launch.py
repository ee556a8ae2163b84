"""Launch Triton kernels, or precompile them in parallel: serial compilation of ResNet-32's takes 15 seconds."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton

from cilcore.hardware import count_cpu_cores

_compile_only = ContextVar("compile_only", default=False)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *tensors: Any, **sizes: Any) -> None:
    kernel.run(*tensors, grid=grid, warmup=_compile_only.get(), **sizes)


@contextmanager
def compile_without_running() -> Iterator[None]:
    """Make `launch_kernel` compile its kernel in a thread pool, and not run it, within the context."""
    token = _compile_only.set(True)
    try:
        with ThreadPoolExecutor(count_cpu_cores(), "compile") as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _compile_only.reset(token)
