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
    if isinstance(holder, DecodeCall) and not _has_float64_parameter(holder):
        return holder  # the search below is too slow for a decode call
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
    return holder._replace(**changes) if isinstance(holder, Layer) else replace(holder, **changes)  # type: ignore[type-var]


def _has_float64_parameter(call: DecodeCall) -> bool:
    gate, inputs, float64 = call.gate, call.inputs, torch.float64
    tensors: tuple[Tensor | None, ...] = (call.g, call.beta)
    if gate is not None:
        tensors += (gate.A_log, gate.dt_bias)
    if type(inputs) is Layer:
        tensors += (inputs.conv.weight, inputs.conv.bias)
        if inputs.norm is not None:
            tensors += (inputs.norm.weight, inputs.norm.gate)
    for tensor in tensors:  # noqa: SIM110 - a generator costs as much again
        if tensor is not None and tensor.dtype is float64:
            return True
    return False
