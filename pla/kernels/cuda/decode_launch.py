"""Hands a decode call, a layer step or a flush to `csrc/decode/`."""

import torch

from pla._contract import DecodeCall, FlushCall
from pla._contract.decode import Layer
from pla._environment import pdl_by_default
from pla._options import UpdateRing
from pla.kernels.cuda import abi
from pla.kernels.cuda.alignment import is_aligned_pool, misaligned
from pla.kernels.cuda.build import Library
from pla.kernels.cuda.decode_configs import DecodeConfig, DecodeShape
from pla.kernels.cuda.launcher import Launcher
from pla.kernels.cuda.tuning import choose_config
from pla.kernels.cuda.variants import HEAD_DIM, POOL_TYPES, head_size_refusal
from pla.kernels.devices import describe
from pla.kernels.dtypes import float64_refusal, without_float64_gates

# By (layer step, the pool's dtype, keys last).
LAUNCHERS = {
    (layer, dtype, keys_last): Launcher(
        Library(
            f"{'layer' if layer else 'decode'}-{name}-{'k' if keys_last else 'v'}-last",
            "decode/kernel.cu",
            (f"PLA_LAYER={int(layer)}", f"PLA_STORED={stored}", f"PLA_KEYS_LAST={int(keys_last)}"),
        )
    )
    for layer in (False, True)
    for dtype, (name, stored) in POOL_TYPES.items()
    for keys_last in (True, False)
}

_STEP = abi.layout(
    **dict.fromkeys(("q", "k", "v", "g"), abi.view_layout(3)),
    beta=abi.view_layout(2),
    out=abi.view_layout(3),
    gate=abi.GATE,
)
_NUMBERS = abi.layout(
    **dict.fromkeys(("requests", "heads", "value_heads", "normalize_qk"), "q"),
    scale="d",
    **dict.fromkeys((*DecodeConfig._fields, "pdl", "multiprocessors"), "q"),
)
_RING = abi.layout(
    **dict.fromkeys(("keys", "updates", "decays"), abi.view_layout(4)),
    fill=abi.view_layout(2),
    capacity="q",
    shares_keys="q",
)
_LAYER = abi.layout(
    conv_weight=abi.view_layout(2),
    conv_part_gap="q",
    conv_bias=abi.view_layout(1),
    conv_state=abi.view_layout(3),
    norm_weight=abi.view_layout(1),
    norm_gate=abi.view_layout(3),
    norm_eps="d",
    norm_silu="q",
)
_COMMON = abi.layout(initial=abi.ROWS, final=abi.ROWS) | _STEP | _NUMBERS
ARGUMENTS = _COMMON | abi.layout(ring=_RING, layer=_LAYER)

# The optional parts are packed apart, so that a call without them does not pay for their fields.
_pack_common, _pack_ring, _pack_layer = (abi.packer(part).pack for part in (_COMMON, _RING, _LAYER))
_NO_RING, _NO_LAYER = (bytes(abi.packer(part).size) for part in (_RING, _LAYER))


def declines(call: DecodeCall | FlushCall) -> str | None:
    state = call.state
    _, _, value_dim, key_dim = state.shape
    if reason := head_size_refusal(key_dim, value_dim):
        return reason
    if not is_aligned_pool(state):
        return misaligned("state", state)
    if isinstance(call, DecodeCall):
        if call.out.dtype is torch.float32:
            return "it takes bf16 or fp16 activations, got torch.float32"
        final = call.final.pool
        if final is not None and final is not state and not is_aligned_pool(final):
            return misaligned("final_state", final)
    return float64_refusal(call)


def shape_of(call: DecodeCall) -> DecodeShape:
    state, layer = call.state, isinstance(call.inputs, Layer)
    requests, value_heads, _ = call.out.shape
    group = value_heads // call.heads if layer else 1
    return DecodeShape(layer, call.ring is not None, state.dtype, state.stride(3) == 1, group, requests * value_heads)


def launcher_of(call: DecodeCall | FlushCall) -> Launcher:
    layer = isinstance(call, DecodeCall) and isinstance(call.inputs, Layer)
    return LAUNCHERS[layer, call.state.dtype, call.state.stride(3) == 1]


def load(call: DecodeCall | FlushCall) -> None:
    launcher_of(call).load()


def run(call: DecodeCall | FlushCall) -> None:
    device = call.state.device
    if isinstance(call, FlushCall):
        arguments = _flush_arguments(call)
    else:
        config = choose_config(device, shape_of(call))
        pdl = pdl_by_default() if call.pdl is None else call.pdl
        try:
            arguments = step_arguments(call, config, pdl)
        except KeyError:  # float64 has no code; looking for it first would slow every call
            call = without_float64_gates(call)
            arguments = step_arguments(call, config, pdl)
    launcher_of(call)(arguments, device.index)


def step_arguments(call: DecodeCall, config: DecodeConfig, pdl: bool) -> bytes:
    inputs, initial = call.inputs, abi.rows(call.initial)
    if isinstance(inputs, Layer):
        projections, layer = _split_projections(inputs, call.heads), _layer_arguments(inputs)
    else:
        projections, layer = (*abi.view(inputs.q, 3), *abi.view(inputs.k, 3), *abi.view(inputs.v, 3)), _NO_LAYER
    in_place = call.final.pool is call.state and call.final.slots is call.initial.slots
    requests, value_heads, _ = call.out.shape
    common = _pack_common(
        *initial,
        *(initial if in_place else abi.rows(call.final)),
        *projections,
        *abi.view(call.g.expand(2, -1) if call.beta is None else call.g, 3),  # Lightning's gets a request stride of 0
        *abi.view(call.beta, 2),
        *abi.view(call.out, 3),
        *abi.gate(call.gate),
        requests,
        call.heads,
        value_heads,
        call.normalize_qk,
        call.scale,
        *config,
        pdl,
        describe(call.device).multiprocessors,
    )
    return common + (_NO_RING if call.ring is None else _ring_arguments(call.ring)) + layer


def _flush_arguments(call: FlushCall) -> bytes:
    rows, heads, value_heads = abi.rows(call.rows), call.ring.keys.shape[1], call.state.shape[1]
    numbers = dict.fromkeys(_NUMBERS, 0) | {"requests": call.count, "heads": heads, "value_heads": value_heads}
    return _pack_common(*rows, *rows, *[0] * len(_STEP), *numbers.values()) + _ring_arguments(call.ring) + _NO_LAYER


def _split_projections(layer: Layer, heads: int) -> abi.Values:
    """The views of q, k and v in `x`."""
    address, dtype, request_stride, channel_stride = abi.view(layer.x, 2)
    rest = (dtype, request_stride, HEAD_DIM * channel_stride, channel_stride)
    step = part_bytes(layer, heads)
    return (address, *rest, address + step, *rest, address + 2 * step, *rest)


def part_bytes(layer: Layer, heads: int) -> int:
    """From q to k in `x`, and from k to v."""
    return heads * HEAD_DIM * layer.x.stride(1) * layer.x.element_size()


def _layer_arguments(layer: Layer) -> bytes:
    _, conv, norm = layer
    weight = (*abi.view(conv.weight, 0), *conv.weight.stride()[-2:], layer.weight_part_gap)
    convolution = (*weight, *abi.view(conv.bias, 1), *abi.view(conv.state, 3))
    if norm is None:
        return _pack_layer(*convolution, *abi.view(None, 1), *abi.view(None, 3), 0.0, False)
    return _pack_layer(
        *convolution, *abi.view(norm.weight, 1), *abi.view(norm.gate, 3), norm.eps, norm.activation == "silu"
    )


def _ring_arguments(ring: UpdateRing) -> bytes:
    *decays, channel_stride = abi.view(ring.decays, 4)
    _, value_heads, capacity, width = ring.decays.shape
    vectors = (*abi.view(ring.keys, 4), *abi.view(ring.updates, 4), *decays, channel_stride if width > 1 else 0)
    return _pack_ring(*vectors, *abi.view(ring.fill, 2), capacity, ring.keys.shape[1] < value_heads)
