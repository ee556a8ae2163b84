"""Tuning of glibc's malloc, which by default unmaps each freed activation, causing page faults in every step."""

import ctypes
import platform

IS_GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4
M_ARENA_MAX = -8
# By default a block of over 32 MB is always mapped anew, and a batch of 224-pixel images makes many.
RETAIN_OPTIONS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1, M_TOP_PAD: 2**26, M_ARENA_MAX: 1}
RELEASE_OPTIONS = {M_MMAP_MAX: 2**16, M_TRIM_THRESHOLD: 2**27}


def use_single_arena() -> None:
    """Call before any thread starts. An arena that a thread has created is reused, and always unmaps large blocks."""
    _set_malloc_options({M_ARENA_MAX: 1})


def enable_memory_retention() -> None:
    _set_malloc_options(RETAIN_OPTIONS)


def release_freed_memory() -> None:
    """Undo `enable_memory_retention`, so that an idle worker or notebook does not retain its peak memory."""
    _set_malloc_options(RELEASE_OPTIONS)
    if IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc_options(options: dict[int, int]) -> None:
    for option, value in options.items() if IS_GLIBC else ():
        ctypes.CDLL(None).mallopt(option, value)
