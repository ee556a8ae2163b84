"""Large activations are reused across steps, and released when the device is idle."""

import resource
import subprocess
import sys

import psutil
import pytest
import torch

from cilcore.learn.runtime import allocator

ELEMENT_COUNT = 2**25  # 128 MB, which glibc would by default map again for every allocation.


@pytest.mark.skipif(not allocator.IS_GLIBC, reason="only glibc's allocator is tuned")
def test_large_block_is_reused_until_memory_is_released():
    def count_page_misses():
        initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(ELEMENT_COUNT)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count

    allocator.enable_memory_retention()
    assert min(count_page_misses() for _ in range(12)) < 10
    retained_bytes = psutil.Process().memory_info().rss
    allocator.release_freed_memory()
    assert psutil.Process().memory_info().rss < retained_bytes - 3 * ELEMENT_COUNT


STAGE_THREADS_SCRIPT = """
import contextlib, resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
from cilcore.cli import main
from cilcore.learn.runtime.allocator import enable_memory_retention

def count_page_faults():
    for _ in range(3):
        initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        b"x" * 2**26
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_count

sys.argv = ["cil", "--version"]
with contextlib.suppress(SystemExit):
    main()
threading.Thread(target=threading.Event().wait, daemon=True).start()
(earlier_thread := threading.Thread()).start()
earlier_thread.join()
enable_memory_retention()
print(ThreadPoolExecutor(1).submit(count_page_faults).result())
"""


@pytest.mark.skipif(not allocator.IS_GLIBC, reason="only glibc's allocator is tuned")
def test_thread_of_a_command_reuses_large_blocks_although_other_threads_started_earlier():
    output = subprocess.check_output([sys.executable, "-c", STAGE_THREADS_SCRIPT], text=True)
    assert int(output.split()[-1]) < 10
