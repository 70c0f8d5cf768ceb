"""Launches decode, the layer step, the ring's flush and the packed convolution."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pla._contract import ConvCall, DecodeCall, FlushCall, Rows
from pla._contract.decode import Layer
from pla._options import Conv, GatedNorm, UpdateRing
from pla.kernels.triton.conv import conv_prefill_kernel, conv_step_kernel
from pla.kernels.triton.decode import decode_kernel
from pla.kernels.triton.launch import Launch, dense, gate_numbers, next_power_of_two
from pla.kernels.triton.ring import flush_kernel

Arguments = tuple[object, ...]

STATE_TILE = 8192  # elements: 32 for each thread
STATE_WARPS = 8
CONV_WARPS = 4
CONV_STEP_BLOCK = 256
CONV_CHUNK, CONV_BLOCK, CONV_VECTOR = 32, 128, 8

# The kernels fuse by `tl.fma`. Left to itself, the compiler could round one variant differently from another.
OPTIONS = {"enable_fp_fusion": False}


def launch(call: DecodeCall | FlushCall | ConvCall) -> None:
    device = call.device
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(call)
        return
    for kernel, programs, arguments, warps, stages in LAUNCHES[type(call)](call):
        if programs:
            kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, **OPTIONS)


def _decode_launches(call: DecodeCall) -> Iterator[Launch]:
    inputs, g, beta, gate, out = call.inputs, call.g, call.beta, call.gate, call.out
    requests = out.shape[0]
    _, value_heads, value_dim, key_dim = call.state.shape
    norm = None
    if isinstance(inputs, Layer):
        # A launch of its own, since a group's value heads share the state of q's and k's convolution.
        x, conv, norm = inputs
        channels, keys = x.shape[1], call.heads * key_dim
        convolved = x.new_empty(x.shape, dtype=torch.float32)
        yield Launch(
            conv_step_kernel,
            requests * -(-channels // CONV_STEP_BLOCK),
            (x, *x.stride(), convolved, *_conv(conv, call.initial), channels, CONV_STEP_BLOCK),
            CONV_WARPS,
        )
        q, k, v = convolved.split_with_sizes((keys, keys, channels - 2 * keys), 1)
        projections: Arguments = (q, k, v, (channels, key_dim, 1), (channels, key_dim, 1), (channels, value_dim, 1))
    else:
        q, k, v = inputs
        projections = (q, k, v, q.stride(), k.stride(), v.stride())

    key_block, value_block = _choose_tile(key_dim, value_dim)
    tiles = 1 if call.ring is None and norm is None else next_power_of_two(value_dim) // value_block
    g_strides = (0, g.stride(0), 0) if call.rule == "lightning" else (*g.stride(), 0)[:3]
    gate_tensors = (None, None) if gate is None else (dense(gate.A_log), dense(gate.dt_bias))
    yield Launch(
        decode_kernel,
        requests * value_heads * -(-value_dim // (tiles * value_block)),
        (
            *projections, out, out.stride(), g, *g_strides, beta, *((0, 0) if beta is None else beta.stride()),
            *gate_tensors, *gate_numbers(gate),
            *_rows(call.initial.pool, call.initial), *_rows(call.final.pool, call.final),
            *_ring(call.ring), *_norm(norm), call.scale, value_heads // call.heads, value_heads,
            call.normalize_qk, call.rule == "kda", key_dim, value_dim, key_block, value_block, tiles,
        ),
        STATE_WARPS,
    )  # fmt: skip


def _flush_launches(call: FlushCall) -> Iterator[Launch]:
    _, value_heads, value_dim, key_dim = call.state.shape
    yield Launch(
        flush_kernel,
        call.count * value_heads,
        (
            *_rows(call.state, call.rows), *_ring(call.ring), value_heads,
            call.ring.decays.shape[3] > 1, key_dim, value_dim, *_choose_tile(key_dim, value_dim),
        ),
        STATE_WARPS,
    )  # fmt: skip


def _conv_launches(call: ConvCall) -> Iterator[Launch]:
    x, out = call.x, call.out
    if x.data_ptr() == out.data_ptr():
        x = x.clone()  # a chunk reads three tokens that its neighbour would overwrite
    tokens, channels = x.shape
    # Triton's own test of each stride would compile again for a new length of a channel-major tensor.
    aligned = all(tensor.stride(1) == 1 and tensor.stride(0) % CONV_VECTOR == 0 for tensor in (x, out))
    yield Launch(
        conv_prefill_kernel,
        (tokens // CONV_CHUNK + call.sequences + 2) * -(-channels // CONV_BLOCK),
        (
            x, *x.stride(), out, *out.stride(), *_conv(call.conv, call.rows),
            dense(call.cu_seqlens), dense(call.has_initial_state), tokens, call.sequences, channels,
            CONV_VECTOR if aligned else 1, CONV_CHUNK, CONV_BLOCK,
        ),
        CONV_WARPS,
    )  # fmt: skip


LAUNCHES: dict[type, Callable[[Any], Iterator[Launch]]] = {
    DecodeCall: _decode_launches,
    FlushCall: _flush_launches,
    ConvCall: _conv_launches,
}


@cache
def _choose_tile(key_dim: int, value_dim: int) -> tuple[int, int]:
    """The tile fixes the order of the sums, so it depends on neither the batch nor the ring."""
    key_block = next_power_of_two(key_dim)
    return key_block, min(next_power_of_two(value_dim), STATE_TILE // key_block)


def _rows(pool: Tensor | None, rows: Rows) -> Arguments:
    assert pool is not None
    return pool, pool.stride(), rows.slots, 1 if rows.slots is None else rows.slots.stride(0), rows.first, rows.stop


def _ring(ring: UpdateRing | None) -> Arguments:
    if ring is None:
        return (None,) * 9
    keys, updates, decays, fill = ring.keys, ring.updates, ring.decays, ring.fill
    return keys, updates, decays, fill, keys.stride(), updates.stride(), decays.stride(), fill.stride(), keys.shape[2]


def _norm(norm: GatedNorm | None) -> Arguments:
    if norm is None:
        return (None,) * 5
    return dense(norm.weight), norm.gate, norm.gate.stride(), float(norm.eps), norm.activation == "silu"


def _conv(conv: Conv, rows: Rows) -> Arguments:
    return conv.weight, conv.weight.stride(), dense(conv.bias), *_rows(conv.state, rows)
