"""Every use of streams, graphs and device memory statistics. All act on the current device."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def capture(function: Callable[[], object]) -> tuple[Callable[[], None], object]:
    """Records `function` in a graph. Returns the replay, and what the function returned."""
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which a capture that fails leaves switched.
    with warnings.catch_warnings(), torch.cuda.stream(torch.cuda.current_stream()):
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        with torch.cuda.graph(graph):
            # A read from the host then raises before it reaches the driver and spoils the capture.
            torch.cuda.set_sync_debug_mode("error")
            try:
                returned = function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return graph.replay, returned


@contextmanager
def second_stream() -> Iterator[Callable[[int], None]]:
    """Yields a function that queues this many GPU-filling matrix products on another stream."""
    stream = torch.cuda.Stream()

    def queue(products: int) -> None:
        with torch.cuda.stream(stream):
            _keep_busy(products)

    try:
        yield queue
    finally:
        torch.cuda.synchronize()


@contextmanager
def delayed_side_stream() -> Iterator[None]:
    """Work in this block goes to another stream, and starts long after work sent to the default one."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            _keep_busy(300)
            yield
    finally:
        torch.cuda.synchronize()


def _keep_busy(products: int) -> None:
    matrix = torch.ones(4096, 4096, dtype=torch.float16, device="cuda")
    for _ in range(products):
        torch.mm(matrix, matrix)


def release_memory() -> None:
    torch.cuda.empty_cache()


def free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / 2**30


def fault() -> str | None:
    """The error that has made the device unusable for this process, such as an illegal address."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
