"""Reads rows of arrays that are memory-mapped on the host ahead of the GPU that needs them."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import torch
from torch import Tensor

GATHER_DEPTH = 3  # Chunks that are gathered at once, each on its own thread, to overlap their disk reads.


def gather_ahead(arrays: Sequence[Tensor], index_chunks: Iterable[Tensor], pin_memory: bool) -> Generator[list[Tensor]]:
    """Yield the rows of each of `arrays` for each chunk, while background threads gather the next chunks.

    The calling thread allocates the buffers, so only it calls CUDA.
    """

    def fill_buffers(indices: Tensor, buffers: list[Tensor]) -> list[Tensor]:
        for array, buffer in zip(arrays, buffers, strict=True):
            # NumPy releases the GIL, and starts no threads. With the default mode it would copy the rows twice.
            array.numpy().take(indices.numpy(), 0, buffer.numpy(), "clip")
        return buffers

    pending: deque[Future[list[Tensor]]] = deque()
    with ThreadPoolExecutor(GATHER_DEPTH, "gather") as executor:
        for indices in index_chunks:
            buffers = [array.new_empty(len(indices), *array.shape[1:], pin_memory=pin_memory) for array in arrays]
            pending.append(executor.submit(fill_buffers, indices, buffers))
            if len(pending) > GATHER_DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch_rows(arrays: Sequence[Tensor], indices: Tensor, chunk_size: int) -> Generator[list[Tensor]]:
    """Yield chunks of rows on the GPU of `indices`. Each is copied on a side stream while the previous one is used."""
    compute_stream = torch.cuda.current_stream(indices.device)
    # High priority selects another pool of streams than that of the slots.
    copy_stream = torch.cuda.Stream(indices.device, priority=-1)
    previous = None
    try:
        with closing(gather_ahead(arrays, indices.cpu().split(chunk_size), pin_memory=True)) as chunks:
            for buffers in chunks:
                copy_stream.synchronize()  # Completes `previous`, and limits how far the host runs ahead.
                rows = [torch.empty_like(buffer, device=indices.device) for buffer in buffers]
                copy_stream.wait_stream(compute_stream)  # Queued kernels may still use the memory of `rows`.
                with torch.cuda.stream(copy_stream):
                    for target, buffer in zip(rows, buffers, strict=True):
                        target.copy_(buffer, non_blocking=True)
                if previous:
                    yield previous
                previous = rows
    finally:
        copy_stream.synchronize()
    if previous:
        yield previous
