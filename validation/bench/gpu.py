"""Every measurement that needs the GPU."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from pla.cli import graphs
from pla.kernels.devices import describe
from validation.bench.report import Ceilings

T = TypeVar("T")

_REPLAYS = 15
_HOST_SAMPLES = 21


class Gpu:
    """The current CUDA device."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise ValueError("the benchmark needs a GPU, and PyTorch sees none")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.chip = describe(self.device)
        self.l2_bytes = graphs.l2_bytes(self.device)

    def measure_ceilings(self) -> Ceilings:
        # In place, because a copy inside a graph runs well below the memory's speed. Far larger than any L2 cache.
        buffer = torch.ones(2**28, device=self.device)
        size = 8192
        generator = torch.Generator(self.device).manual_seed(0)
        a, b, c = torch.randn((3, size, size), generator=generator, dtype=torch.bfloat16, device=self.device)

        def seconds(operation: Callable[[], object]) -> float:
            operation()
            # A short burst, like the rows: a long one would measure the power limit.
            return self.replay_us(self.capture(operation, calls=1)[0], replays=5) / 1e6

        return Ceilings(
            bytes_per_second=2 * buffer.nbytes / seconds(lambda: buffer.mul_(1.0001)),
            flops_per_second=2 * size**3 / seconds(lambda: torch.mm(a, b.T, out=c)),
        )

    def capture(self, call: Callable[[], T], calls: int) -> tuple[Callable[[], None], T]:
        return graphs.capture(call, calls)

    def replay_us(self, replay: Callable[[], None], replays: int = _REPLAYS) -> float:
        return statistics.median(graphs.replay_times_us(replay, replays))

    def host_us(self, call: Callable[[], object]) -> float:
        """The median time until an eager call returns. There are too few calls to fill the launch queue."""
        self.synchronize()
        seconds = []
        for _ in range(_HOST_SAMPLES):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        self.synchronize()
        return 1e6 * statistics.median(seconds)

    def allocated_bytes(self) -> int:
        return self._requested_bytes("current")

    def peak_bytes(self, call: Callable[[], object]) -> int:
        """The most memory in use during a call."""
        torch.cuda.reset_peak_memory_stats()
        call()
        return self._requested_bytes("peak")

    def release_memory(self) -> None:
        """Frees the private pools of deleted graphs, which a later capture could not reclaim."""
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _requested_bytes(self, statistic: str) -> int:
        """Requested sizes, since the allocator may hand out a block up to a megabyte larger."""
        return int(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"])
