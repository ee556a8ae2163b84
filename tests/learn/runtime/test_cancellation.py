"""Built-in components check for cancellation in their loops."""

import threading
import time

import pytest

from cilcore.learn.runtime.cancellation import enable_cancellation
from cilcore.scheduling.jobs import JobStopped
from tests.support.engine import bind_component, make_outputs, make_review


@pytest.mark.parametrize(("role", "kind"), [("corrector", "bic_an"), ("selector", "herding"), ("selector", "k_center")])
def test_long_running_component_stops_soon_after_cancellation(role, kind):
    images = make_outputs([0, 1] * 20_000, features=[[1.0] * 16] * 40_000)
    cancelled = threading.Event()
    arguments = (
        [make_review(range(1), range(1, 2), exemplars=images)] if role == "corrector" else [images, 40_000, None]
    )

    def on_step(_):
        if cancelled.is_set():
            raise JobStopped

    threading.Timer(0.1, cancelled.set).start()
    start_time = time.thread_time()
    with pytest.raises(JobStopped), enable_cancellation(on_step):
        bind_component(role, kind)(*arguments)
    assert time.thread_time() - start_time < 2
