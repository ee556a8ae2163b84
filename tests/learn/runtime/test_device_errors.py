import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cilcore.learn.runtime.device_errors import describe_error, is_context_fatal, is_out_of_memory


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    ],
    ids=str,
)
def test_allocation_errors_of_every_library_are_recoverable(error):
    assert is_out_of_memory(error)
    assert not is_context_fatal(error)


def test_an_illegal_access_breaks_the_context():
    error = torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    assert is_context_fatal(error)
    assert not is_out_of_memory(error)


def test_traceback_starts_at_the_first_frame_outside_the_libraries():
    def fail():
        raise ValueError("invalid")

    with ThreadPoolExecutor(1) as executor:
        error = executor.submit(fail).exception()
    assert re.findall(r'File "(.*)"', describe_error(error)) == [__file__]
