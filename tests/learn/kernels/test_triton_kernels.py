"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

MIN_SHARED_MEMORY_BYTES = 99 * 1024  # The minimum among GPUs that support bf16.


def run_module(module, *arguments, **environment):
    """Run a module in a child process, because Triton selects the interpreter or the compiler at import time."""
    command = [sys.executable, "-m", f"tests.support.{module}", *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
def test_kernels_match_torch_modules_on_even_and_odd_sizes():
    errors = run_module("kernel_errors", 3, 7, 12, 3, TRITON_INTERPRET="1")
    assert errors == pytest.approx({"evaluation": 0, "training": 0, "gradients": 0, "statistics": 0}, abs=1e-4)


@pytest.mark.slow
def test_kernels_compile_for_consumer_gpu_and_fit_shared_memory(tmp_path):
    # Shared memory is allocated before ptxas runs, so its optimizations do not affect the sizes.
    environment = {"TRITON_CACHE_DIR": str(tmp_path), "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    assert 0 < max(run_module("kernel_sizes", 86, **environment).values()) <= MIN_SHARED_MEMORY_BYTES
