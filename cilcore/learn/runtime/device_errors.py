"""Classification and formatting of the exceptions that a job raises."""

import re
import sysconfig
import traceback
from pathlib import Path

import torch

from cilcore.errors import CilError

# The CPU allocator, the CUDA runtime, Triton and NVIDIA's libraries have no exception type for this.
_ALLOCATION_ERROR_PATTERN = re.compile(r"can't allocate memory|CUDA.*: out of memory|\bCU\w+_ALLOC(ATION)?_FAILED")
_LIBRARY_DIRECTORIES = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_ALLOCATION_ERROR_PATTERN.search(str(error)))


def is_context_fatal(error: BaseException) -> bool:
    """Return whether `error` leaves the CUDA context unusable, as every CUDA error except out-of-memory does."""
    return isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)


def is_device_error(error: BaseException) -> bool:
    return is_out_of_memory(error) or is_context_fatal(error)


def describe_error(error: BaseException) -> str:
    """Return a one-line message, followed by the traceback unless `error` is a `CilError` or out-of-memory."""
    if isinstance(error, CilError):
        return str(error)
    first_line = (
        f"the code called sys.exit({error.code!r})" if isinstance(error, SystemExit) else str(error).partition("\n")[0]
    )
    if is_out_of_memory(error):
        return f"out of memory, with no other job on the device; try a smaller batch_size ({first_line})"
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):  # Skip to the plug-in's frame.
        start = start.tb_next
    lines = traceback.format_exception(type(error), error, start or error.__traceback__, limit=-8)
    return f"{type(error).__name__}: {first_line}\n{''.join(lines)}"
