"""Kernels compute in fp32. This is what becomes of float64."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from pla._contract import Call, ConvCall, DecodeCall, FlushCall, PrefillCall
from pla._contract.decode import Layer

T = TypeVar("T")

# The operands that may have any float type, and the fields on the way to them.
_PARAMETERS = ("g", "beta", "gate", "A_log", "dt_bias", "inputs", "conv", "norm", "weight", "bias")


def float64_refusal(call: Call) -> str | None:
    """Float64 activations and pools are left to the reference."""
    tensors: tuple[Tensor | None, ...]
    if isinstance(call, DecodeCall):
        conv_state = call.inputs.conv.state if isinstance(call.inputs, Layer) else None
        tensors = (call.out, call.state, call.final.pool, conv_state)
    elif isinstance(call, PrefillCall):
        tensors = (call.out, call.initial.pool, call.final.pool, call.checkpoint.pool)
    elif isinstance(call, ConvCall):
        tensors = (call.out, call.conv.state)
    elif isinstance(call, FlushCall):
        tensors = (call.state,)
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return "float64 activations and pools are for the reference"
    return None


def without_float64_gates(holder: T) -> T:
    """The same call with any float64 gate or weight rounded to fp32."""
    changes = {}
    for name in _PARAMETERS:
        if (field := getattr(holder, name, None)) is not None:
            if not isinstance(field, Tensor):
                narrowed = without_float64_gates(field)
            else:
                narrowed = field.float() if field.dtype is torch.float64 else field
            if narrowed is not field:
                changes[name] = narrowed
    if not changes:
        return holder
    return holder._replace(**changes) if isinstance(holder, Layer) else replace(holder, **changes)  # type: ignore[return-value, type-var]
