"""The memory layouts that the Hopper kernels move 16 bytes at a time."""

from math import gcd

from torch import Tensor


def has_aligned_rows(tensor: Tensor) -> bool:
    """True if the last axis is contiguous and every row starts on a 16-byte boundary."""
    return _is_aligned(tensor, tensor.stride())


def is_aligned_pool(pool: Tensor) -> bool:
    """The same for a pool, whose contiguous axis may be either of the last two."""
    strides = pool.stride()
    return _is_aligned(pool, strides if strides[-1] == 1 else (*strides[:-2], strides[-1], strides[-2]))


def _is_aligned(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    if tensor.data_ptr() % 16 or strides[-1] != 1:
        return not tensor.numel()
    step = 16 // tensor.itemsize
    if gcd(*strides[:-1]) % step == 0:
        return True  # the usual case, without reading the shape
    for axis, stride in enumerate(strides[:-1]):
        if stride % step and tensor.shape[axis] > 1:
            return not tensor.numel()
    return True


def misaligned(name: str, tensor: Tensor) -> str:
    return (
        f"it takes {name} with a contiguous inner axis and 16-byte aligned rows, "
        f"got strides {list(tensor.stride())} and an address that is {tensor.data_ptr() % 16} past a multiple of 16"
    )
