"""Fixtures for the tests of exported models."""

from functools import partial

import pytest


@pytest.fixture
def single_thread():
    """`Model` would use all cores, which slows down parallel test processes."""
    from cilcore.learn.runtime.execution_slot import use_thread_count

    with use_thread_count(1):
        yield


@pytest.fixture
def shallow_vit(monkeypatch):
    """Build timm's transformers with two blocks, which shortens training and the ONNX export."""
    import timm

    from cilcore.learn.training.frozen_features import measure_timm_network

    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=2))
    measure_timm_network.cache_clear()
    yield
    measure_timm_network.cache_clear()
