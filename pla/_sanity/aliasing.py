"""Finds a written tensor that shares memory with another argument. It needs addresses and strides only."""

from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from pla._arguments import Flat, is_written

# These may be one pool, or slices of one. Which of its rows collide is a matter of the slots.
_STATE_POOLS = ("state", "final_state", "checkpoints.pool")
# Deciding overlap is NP-hard in general. Slices and transposes take a few steps.
_MAX_WORK = 100_000


def check_aliasing(flat: Flat) -> None:
    tensors = {name: value for name, value in flat.items() if isinstance(value, Tensor) and value.numel()}
    for (other, a), (written, b) in combinations(tensors.items(), 2):
        if not is_written(written, flat):
            other, written = written, other  # noqa: PLW2901
        if not is_written(written, flat) or not _overlap(a, b):
            continue
        if other in _STATE_POOLS and written in _STATE_POOLS and _have_the_same_rows(a, b):
            continue
        raise ValueError(
            f"{written}: expected memory of its own, since it is written, got a view that overlaps {other} "
            f"({written} is {_describe(tensors[written])}; {other} is {_describe(tensors[other])})"
        )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Exact, so views that interleave within one page do not overlap."""
    try:
        return bool(np.shares_memory(_footprint(a), _footprint(b), _MAX_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return False


def _footprint(tensor: Tensor) -> Any:
    """What NumPy takes for an array at the tensor's addresses. They may be a GPU's: it must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return SimpleNamespace(__array_interface__=interface)


def _have_the_same_rows(a: Tensor, b: Tensor) -> bool:
    """True if a row of one pool is either exactly a row of the other, or apart from all of them."""
    if a.dtype != b.dtype or any(a.stride(axis) != b.stride(axis) and a.shape[axis] > 1 for axis in (1, 2, 3)):
        return False
    pitches = [pool.stride(0) * pool.element_size() for pool in (a, b) if len(pool) > 1 and pool.stride(0)]
    distance = a.data_ptr() - b.data_ptr()
    return all(step % min(pitches) == 0 for step in (*pitches, distance)) if pitches else distance == 0


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} with strides {list(tensor.stride())} at {tensor.data_ptr():#x}"
