"""The dtype limit that all compiled kernels share."""

from dataclasses import replace

import torch

from pla._contract import PrefillCall


def float64_refusal(call: PrefillCall) -> str | None:
    """Kernels compute in fp32, so they leave float64 activations and pools to the reference."""
    for tensor in (call.q, call.initial.pool, call.final.pool, call.checkpoint.pool):
        if tensor is not None and tensor.dtype is torch.float64:
            return "float64 activations and pools are for the reference"
    return None


def without_float64_gates(call: PrefillCall) -> PrefillCall:
    """The same call with any float64 gate tensor rounded to fp32, in which the kernels activate them anyway."""
    gate = call.gate
    if gate is not None and torch.float64 in (gate.A_log.dtype, gate.dt_bias.dtype):
        call = replace(call, gate=replace(gate, A_log=gate.A_log.float(), dt_bias=gate.dt_bias.float()))
    if call.g.dtype is torch.float64:
        call = replace(call, g=call.g.float())
    if call.beta is not None and call.beta.dtype is torch.float64:
        call = replace(call, beta=call.beta.float())
    return call
