"""The arguments of one call, by name, and the tensors inside them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]

# All ones is NaN in every float type and -1 in every index type.
POISON_BYTE = 0xFF

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def map_tensors(arguments: Arguments, function: Callable[[str, Tensor], Any], prefix: str = "") -> Arguments:
    """Replaces each tensor by `function(name, tensor)`. One inside a bundle has a name like `gate.A_log`."""
    mapped = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            mapped[name] = function(prefix + name, value)
        elif isinstance(value, list):
            entries = {str(index): entry for index, entry in enumerate(value)}
            mapped[name] = list(map_tensors(entries, function, f"{prefix}{name}.").values())
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            mapped[name] = dataclasses.replace(value, **map_tensors(vars(value), function, f"{prefix}{name}."))
    return mapped


def named_tensors(arguments: Arguments) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(arguments, found.setdefault)
    return found


def with_tensors(arguments: Arguments, replacements: Mapping[str, Tensor]) -> Arguments:
    return map_tensors(arguments, replacements.get)


def widened(arguments: Arguments) -> Arguments:
    """Copies, with the floats in float64."""
    return map_tensors(arguments, lambda _, x: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True))


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, so that NaN equals NaN and -0 differs from 0."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def poisoned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    storage_bytes(tensor).fill_(POISON_BYTE)
    return tensor


def storage_bytes(tensor: Tensor) -> Tensor:
    """All the memory that `tensor` is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def first_difference(a: Tensor, b: Tensor) -> list[int] | None:
    """The index of the first element whose bits differ."""
    differs = bits(a) != bits(b)
    if not differs.any():
        return None
    flat = int(differs.flatten().view(torch.uint8).argmax())
    index: list[int] = []
    for size in reversed(a.shape):
        flat, position = divmod(flat, size)
        index.insert(0, position)
    return index
