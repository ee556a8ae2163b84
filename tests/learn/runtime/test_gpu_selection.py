"""Device selection when a GPU is unusable."""

import pytest
import torch

from cilcore.errors import InvalidInput
from cilcore.learn.runtime.gpus import choose_device


def test_unusable_gpu_is_skipped_with_one_warning(monkeypatch, caplog):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore lines")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert choose_device("auto").type == "cpu"
    (line,) = caplog.messages
    assert "GPU 0" in line and "no kernel image" in line and "NVIDIA driver" in line and "\n" not in line
    with pytest.raises(InvalidInput, match="no kernel image") as error:
        choose_device("cuda")
    assert error.value.field == "--device"
