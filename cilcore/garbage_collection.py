"""Temporary suspension of Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable the collector, whose traversals dominate the run time of code that allocates millions of objects."""
    if not gc.isenabled():  # The caller that disabled it, possibly in another thread, re-enables it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
