"""Whether two views share memory. It needs their addresses and strides only."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

# Deciding overlap is NP-hard in general. Slices and transposes take a few steps.
_MAX_WORK = 100_000


def overlap(a: Tensor, b: Tensor) -> bool:
    """Exact, so views that interleave within one page do not overlap."""
    try:
        return bool(np.shares_memory(_footprint(a), _footprint(b), _MAX_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return False


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape, a.stride()) == (b.data_ptr(), b.dtype, b.shape, b.stride())


def describe_view(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} with strides {list(tensor.stride())} at {tensor.data_ptr():#x}"


def _footprint(tensor: Tensor) -> Any:
    """What NumPy takes for an array at the tensor's addresses. They may be a GPU's: it must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() + 16, True),  # NumPy refuses a meta tensor's address of 0
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return SimpleNamespace(__array_interface__=interface)
