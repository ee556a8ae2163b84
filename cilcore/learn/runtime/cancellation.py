"""Cooperative cancellation for loops inside components."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cilcore.scheduling.jobs import StepCallback

_STEP_CALLBACK: ContextVar[StepCallback | None] = ContextVar("tick", default=None)


def stop_if_cancelled() -> None:
    """Check for cancellation. Call it in a long loop of a selector, a corrector or a method's hook.

    It blocks while another job needs the device exclusively, and does nothing outside a job.

    Raises:
        JobStopped: If the job has been cancelled or its worker is stopping. A component must not catch it.
    """
    if on_step := _STEP_CALLBACK.get():
        on_step(0)


@contextmanager
def enable_cancellation(on_step: StepCallback) -> Iterator[None]:
    """Make `stop_if_cancelled` call `on_step(0)` within the context."""
    token = _STEP_CALLBACK.set(on_step)
    try:
        yield
    finally:
        _STEP_CALLBACK.reset(token)
