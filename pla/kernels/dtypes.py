"""Kernels compute in fp32. This is what becomes of float64."""

from dataclasses import replace
from operator import is_
from typing import TypeVar, cast

import torch
from torch import Tensor

from pla._contract import (
    Call,
    CommitCall,
    ConvCall,
    DecodeCall,
    FlushCall,
    MlaCall,
    PrefillCall,
    ReduceCall,
    VerifyCall,
)
from pla._contract.decode import Layer
from pla._contract.verify import ConvPart
from pla._options import Records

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
    elif isinstance(call, VerifyCall):
        histories = () if call.conv is None else (call.conv[0].state, call.conv[0].windows)
        tensors = (call.out, call.state, *histories, *_buffers(call.records))
    elif isinstance(call, CommitCall):
        tensors = (call.state, call.conv_state, call.conv_windows, *_buffers(call.records))
    elif isinstance(call, MlaCall):
        tensors = (call.out,)
    elif isinstance(call, ReduceCall):
        tensors = (call.partials, call.out)
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return "float64 activations and pools are for the reference"
    return None


def _buffers(records: Records | None) -> tuple[Tensor | None, ...]:
    return () if records is None else (records.keys, records.values, records.decays, records.betas)


def without_float64_gates(holder: T) -> T:
    """The same call with any float64 gate or weight rounded to fp32."""
    if isinstance(holder, (DecodeCall, PrefillCall)) and not _has_float64_parameter(holder):
        return holder  # the search below is too slow for these calls
    if type(holder) is tuple:  # the parts of verify's convolution
        given = cast(tuple[ConvPart, ...], holder)
        parts = tuple(map(without_float64_gates, given))
        return holder if all(map(is_, parts, given)) else cast(T, parts)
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
    if isinstance(holder, Layer | ConvPart):
        return cast(T, holder._replace(**changes))
    return replace(holder, **changes)  # type: ignore[type-var]


def _has_float64_parameter(call: DecodeCall | PrefillCall) -> bool:
    gate, float64 = call.gate, torch.float64
    tensors: tuple[Tensor | None, ...] = (call.g, call.beta)
    if gate is not None:
        tensors += (gate.A_log, gate.dt_bias)
    if type(call) is DecodeCall and type(inputs := call.inputs) is Layer:
        tensors += (inputs.conv.weight, inputs.conv.bias)
        if inputs.norm is not None:
            tensors += (inputs.norm.weight, inputs.norm.gate)
    for tensor in tensors:  # noqa: SIM110 - a generator costs as much again
        if tensor is not None and tensor.dtype is float64:
            return True
    return False
