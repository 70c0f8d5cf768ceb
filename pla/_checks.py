"""Checks of single arguments. They look at metadata only, never at device memory."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)

# A name stands for an axis whose size is free.
Shape = tuple[int | str, ...]


def check_tensor(
    name: str, value: object, shape: Shape, dtypes: tuple[torch.dtype, ...], device: torch.device | None
) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, got a sparse or nested one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.shape != shape and not _fits(value.shape, shape):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, like the first argument, got one on {value.device}")
    refuse_gradient(name, value)
    return value


def refuse_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name}: expected a tensor that needs no gradient, got one with requires_grad=True. "
            "These operators are for inference: call them under torch.no_grad() or torch.inference_mode()"
        )


def _fits(actual: torch.Size, expected: Shape) -> bool:
    if len(actual) != len(expected):
        return False
    for size, wanted in zip(actual, expected, strict=True):
        if size != wanted and not isinstance(wanted, str):
            return False
    return True


def check_writable(name: str, tensor: Tensor) -> None:
    """Refuses a view whose elements may share memory, such as an expanded tensor."""
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"{name}: expected a view whose elements do not overlap, since it is written, "
                f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
            )
        reach += stride * (size - 1)


def check_number(name: str, value: object, expected: str, accept: Callable[[float], bool] = math.isfinite) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    number = float(value)
    if not accept(number):
        raise ValueError(f"{name}: expected {expected}, got {value}")
    return number


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}: expected a bool, got {type(value).__name__}")


def check_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    if not 1 <= value <= most:
        raise ValueError(f"{name}: expected 1 to {most}, got {value}")
