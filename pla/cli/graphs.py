"""Timing by CUDA-graph replay, on the current device."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")


def capture(call: Callable[[], T], calls: int = 1) -> tuple[Callable[[], None], T]:
    """Records a warmed-up call several times over. Returns the replay, and the result that a replay rewrites."""
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph, which stays on its side stream after a failed capture.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for _ in range(calls - 1):
                call()
            result = call()
        finally:
            graph.capture_end()
    return graph.replay, result


def replay_times_us(replay: Callable[[], None], replays: int) -> list[float]:
    """They are queued back to back behind one that is not timed, so the GPU does not wait for the host."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        replay()
        mark.record()
    torch.cuda.synchronize()
    return [1e3 * float(start.elapsed_time(end)) for start, end in pairwise(marks)]


def l2_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size)
