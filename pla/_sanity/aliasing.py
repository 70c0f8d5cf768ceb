"""Finds a written tensor that shares memory with another argument. It needs addresses and strides only."""

from itertools import combinations

from torch import Tensor

from pla._arguments import Flat, is_written
from pla._overlap import describe_view, is_same_view, overlap

# These may be one pool, or slices of one. Which of its rows collide is a matter of the slots.
_STATE_POOLS = ("state", "final_state", "checkpoints.pool")


def check_aliasing(flat: Flat) -> None:
    tensors = {name: value for name, value in flat.items() if isinstance(value, Tensor) and value.numel()}
    for (other, a), (written, b) in combinations(tensors.items(), 2):
        if not is_written(written, flat):
            other, written = written, other  # noqa: PLW2901
        if not is_written(written, flat) or not overlap(a, b):
            continue
        if other in _STATE_POOLS and written in _STATE_POOLS and _have_the_same_rows(a, b):
            continue
        if (other, written) == ("x", "out") and is_same_view(a, b):
            continue  # the convolution in place
        raise ValueError(
            f"{written}: expected memory of its own, since it is written, got a view that overlaps {other} "
            f"({written} is {describe_view(tensors[written])}; {other} is {describe_view(tensors[other])})"
        )


def _have_the_same_rows(a: Tensor, b: Tensor) -> bool:
    """True if a row of one pool is either exactly a row of the other, or apart from all of them."""
    if a.dtype != b.dtype or any(a.stride(axis) != b.stride(axis) and a.shape[axis] > 1 for axis in (1, 2, 3)):
        return False
    pitches = [pool.stride(0) * pool.element_size() for pool in (a, b) if len(pool) > 1 and pool.stride(0)]
    distance = a.data_ptr() - b.data_ptr()
    return all(step % min(pitches) == 0 for step in (*pitches, distance)) if pitches else distance == 0
