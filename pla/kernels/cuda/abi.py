"""The structs of `csrc/common/arguments.h`: their layouts, and their values as flat tuples ready to pack."""

import struct

import torch
from torch import Tensor

from pla._contract import NO_ROWS, Rows
from pla._options import Gate

# The C name of each 8-byte field, in order, with its `struct` code.
Layout = dict[str, str]
Values = tuple[int | float, ...]

DTYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.int32: 3, torch.int64: 4, torch.bool: 5}
ACTIVATED, SOFTPLUS, BOUNDED = range(3)


def layout(**fields: Layout | str) -> Layout:
    flat: Layout = {}
    for name, field in fields.items():
        flat |= {name: field} if isinstance(field, str) else {f"{name}.{part}": code for part, code in field.items()}
    return flat


def packer(fields: Layout) -> struct.Struct:
    return struct.Struct("=" + "".join(fields.values()))


def view_layout(rank: int) -> Layout:
    return {"data": "Q", "dtype": "q"} | {f"stride[{axis}]": "q" for axis in range(rank)}


ROWS = layout(pool=view_layout(4), slots=view_layout(2), first="q", stop="q")
GATE = layout(
    a_log=view_layout(1),
    dt_bias=view_layout(2),
    kind="q",
    lower_bound="d",
    softplus_beta="d",
    softplus_threshold="d",
    beta_scale="d",
)
_NO_ROWS = (0,) * len(ROWS)


def view(tensor: Tensor | None, rank: int) -> Values:
    """Takes the first `rank` strides, and zeros where the tensor has fewer."""
    if tensor is None:
        return (0,) * (2 + rank)
    return (tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *tensor.stride(), 0)[: 2 + rank]


def rows(source: Rows) -> Values:
    if source is NO_ROWS:
        return _NO_ROWS
    pool, slots, first, stop = source
    return view(pool, 4) + view(slots, 2) + (first, stop)


def gate(source: Gate | None) -> Values:
    if source is None:
        return (*view(None, 1), *view(None, 2), ACTIVATED, 0.0, 0.0, 0.0, 0.0)
    return (
        *view(source.A_log, 1),
        *view(source.dt_bias, 2),
        SOFTPLUS if source.lower_bound is None else BOUNDED,
        source.lower_bound or 0.0,
        source.softplus_beta,
        source.softplus_threshold,
        source.beta_scale,
    )
