"""The download of pretrained weights: its errors, and the locks that it must not hold."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from safetensors.torch import save_file

from cilcore.learn.method import timm_weights
from cilcore.learn.runtime import device
from cilcore.learn.runtime.lock import DeviceLock
from cilcore.learn.runtime.seeds import fork_global_rng
from tests.support.engine import run_on_small_dataset
from tests.support.specs import make_tiny_spec

NAME = "test_vit.r160_in1k"
SPEC = make_tiny_spec(network={"kind": "timm", "name": NAME, "size": 32}, scenario={"increment": 2, "tasks": 1})
TIMEOUT = 20


@pytest.fixture
def set_hub(monkeypatch):
    """Provide a function that replaces timm's download function."""

    def patch_download(download_file):
        monkeypatch.setattr(timm.models._hub, "hf_hub_download", download_file)

    timm_weights._download_weights.cache_clear()
    yield patch_download
    timm_weights._download_weights.cache_clear()


@pytest.mark.parametrize("error", [FileNotFoundError("not in the local cache"), RuntimeError("client is closed")])
def test_a_failed_download_names_the_model_and_the_cache(set_hub, error):
    def download_file(*_, **__):
        raise error

    set_hub(download_file)
    message = run_on_small_dataset(SPEC)[0]["error"]
    assert NAME in message
    assert "HF_HOME" in message
    assert "Traceback" not in message


def test_shared_download_holds_neither_device_lock_nor_rng_lock(set_hub, tmp_path, monkeypatch):
    state = timm.create_model(NAME).state_dict()
    save_file(state, tmp_path / "weights")
    started = threading.Event()
    locks_acquired = threading.Event()
    wait_results = []

    def download_file(*_, **__):
        started.set()
        wait_results.append(locks_acquired.wait(TIMEOUT))
        return tmp_path / "weights"

    set_hub(download_file)
    lock = DeviceLock()
    monkeypatch.setattr(device, "DeviceLock", lambda: lock)
    with ThreadPoolExecutor() as executor:
        runs = executor.submit(run_on_small_dataset, SPEC | {"seeds": 2}, lanes=2)
        assert started.wait(TIMEOUT)
        with lock.acquire_shared(), lock.acquire_exclusive(), fork_global_rng(0):
            locks_acquired.set()
    assert [result["error"] for result in runs.result()] == [None, None]
    assert wait_results == [True]
    downloaded = timm_weights.TimmModel(NAME, 32).get_weights().state
    assert torch.equal(downloaded["blocks.0.attn.qkv.weight"], state["blocks.0.attn.qkv.weight"])
