"""Detection of the GPUs that the installed torch can use. Run as a module, it prints their indices."""

import logging
import re
import warnings

import torch

from cilcore.errors import InvalidInput

log = logging.getLogger(__name__)
DRIVER_HINT = "update the NVIDIA driver, or install a torch build for this GPU"


def choose_device(name: str) -> torch.device:
    """Resolve a device name. Selecting a GPU disables TF32 for the process.

    Args:
        name: `cpu`, `cuda`, `cuda:N`, or `auto` for the first usable GPU and otherwise the CPU.

    Raises:
        InvalidInput: If `name` is malformed or names a missing or unusable GPU.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InvalidInput("--device", f"should be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "auto":
        name = next((f"cuda:{index}" for index in range(torch.cuda.device_count()) if is_gpu_usable(index)), "cpu")
    if name == "cpu":
        return torch.device(name)
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise InvalidInput("--device", f"{name} was requested, but this machine has {torch.cuda.device_count()} GPUs")
    if error_message := _probe_gpu(index):
        raise InvalidInput("--device", f"{name} cannot be used ({error_message}); {DRIVER_HINT}")
    # By default cuDNN rounds fp32 inputs to TF32, which has 10 bits of mantissa.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    return torch.device("cuda", index)


def is_gpu_usable(index: int) -> bool:
    """Return whether GPU `index` can run an operation, and log a warning if it cannot."""
    if error_message := _probe_gpu(index):
        log.warning(
            "GPU %d cannot be used (%s), so training continues without it; %s.", index, error_message, DRIVER_HINT
        )
    return not error_message


def _probe_gpu(index: int) -> str | None:
    """Run an operation and return its error message, if any. `device_count` includes unsupported GPUs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=f"cuda:{index}").sum().item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].partition(". ")[0]
    return None


if __name__ == "__main__":
    print(*filter(is_gpu_usable, range(torch.cuda.device_count())))
