"""Capture and replay of a training step as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cilcore.garbage_collection import disable_garbage_collection

WARM_UP_STEPS = 3
_CAPTURE_LOCK = threading.RLock()


class _CapturedStep:
    """Owns a graph. Freeing a graph invalidates any capture in progress, so the finalizer waits for it."""

    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self.graph.replay()

    def __del__(self) -> None:
        with _CAPTURE_LOCK:
            del self.graph


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(step: Callable[[], None], rng: torch.Generator) -> Callable[[], None]:
    """Return a function that replays `step` as a CUDA graph, or `step` itself if `rng` is not on a GPU.

    The caller must hold the device lock exclusively, and restore the model's state afterwards, because `step` runs
    `WARM_UP_STEPS` times first. Random operations in `step`, such as dropout, use `rng` instead of the global CUDA RNG.
    """
    if rng.device.type != "cuda":
        return step
    captured_step = _CapturedStep()
    with _CAPTURE_LOCK, override_cuda_rng(rng):
        for _ in range(WARM_UP_STEPS):
            step()
        # A graph must own its cuBLAS workspace: the stream's is freed with any other graph that was captured on it.
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        stream = torch.cuda.current_stream()
        # The lock is reentrant, so it does not prevent this thread's garbage collector from freeing a graph.
        with (
            disable_garbage_collection(),
            torch.cuda.graph(captured_step.graph, stream=stream, capture_error_mode="thread_local"),
        ):
            step()
        torch._C._cuda_clearCublasWorkspaces()
    return captured_step


def is_sync_free(step: Callable[[], None]) -> bool:
    """Run `step`, and return whether it avoided host synchronization, as graph capture requires.

    Call this first, because a failed capture can leave the stream unusable. Hold the device lock exclusively.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    return True


@contextmanager
def override_cuda_rng(rng: torch.Generator) -> Iterator[None]:
    """Use `rng` as its GPU's global RNG within the context. No other thread may use the global RNG meanwhile."""
    if rng.device.type != "cuda":
        yield
        return
    global_rng = torch.cuda.default_generators[torch.cuda.current_device()]
    previous_state = global_rng.graphsafe_get_state()
    global_rng.graphsafe_set_state(rng)
    try:
        yield
    finally:
        global_rng.graphsafe_set_state(previous_state)
