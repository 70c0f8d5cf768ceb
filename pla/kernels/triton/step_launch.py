"""Launches decode, the layer step, the ring's flush, the packed convolution, verify and commit."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pla._contract import CommitCall, ConvCall, DecodeCall, FlushCall, Rows, VerifyCall
from pla._contract.decode import Layer
from pla._contract.drafts import Accepted
from pla._contract.verify import ConvPart
from pla._options import Conv, GatedNorm, Records, UpdateRing
from pla.kernels.triton.commit import commit_kernel, restore_kernel
from pla.kernels.triton.conv import conv_prefill_kernel, conv_step_kernel
from pla.kernels.triton.decode import decode_kernel
from pla.kernels.triton.launch import Launch, dense, gate_numbers, next_power_of_two, run_launches
from pla.kernels.triton.ring import flush_kernel
from pla.kernels.triton.verify import norm_kernel, verify_kernel
from pla.kernels.triton.verify_conv import verify_conv_kernel

Arguments = tuple[object, ...]

STATE_TILE = 8192  # elements: 32 for each thread
STATE_WARPS = 8
CONV_WARPS = 4
CONV_STEP_BLOCK = 256
CONV_CHUNK, CONV_BLOCK, CONV_VECTOR = 32, 128, 8
LEAST_CONV_STEPS = 16  # so that all the usual windows share a kernel
NORM_WARPS = 1

# The kernels fuse by `tl.fma`. Left to itself, the compiler could round one variant differently from another.
OPTIONS = {"enable_fp_fusion": False}


def launch(call: DecodeCall | FlushCall | ConvCall | VerifyCall | CommitCall) -> None:
    run_launches(call.device, LAUNCHES[type(call)](call), **OPTIONS)


def _decode_launches(call: DecodeCall) -> Iterator[Launch]:
    inputs, out = call.inputs, call.out
    requests = out.shape[0]
    _, value_heads, value_dim, key_dim = call.state.shape
    norm = None
    if isinstance(inputs, Layer):
        # A launch of its own, since a group's value heads share the state of q's and k's convolution.
        x, conv, norm = inputs
        channels, keys = x.shape[1], call.heads * key_dim
        convolved = x.new_empty(x.shape, dtype=torch.float32)
        gap = inputs.weight_part_gap or None
        yield Launch(
            conv_step_kernel,
            requests * -(-channels // CONV_STEP_BLOCK),
            (x, *x.stride(), convolved, *_conv(conv, call.initial), channels, gap, CONV_STEP_BLOCK),
            CONV_WARPS,
        )
        q, k, v = convolved.split_with_sizes((keys, keys, channels - 2 * keys), 1)
        projections: Arguments = (q, k, v, (channels, key_dim, 1), (channels, key_dim, 1), (channels, value_dim, 1))
    else:
        q, k, v = inputs
        projections = (q, k, v, q.stride(), k.stride(), v.stride())

    key_block, value_block = _choose_tile(key_dim, value_dim)
    tiles = 1 if call.ring is None and norm is None else next_power_of_two(value_dim) // value_block
    yield Launch(
        decode_kernel,
        requests * value_heads * -(-value_dim // (tiles * value_block)),
        (
            *projections, out, out.stride(), *_gates(call),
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


def _verify_launches(call: VerifyCall) -> Iterator[Launch]:
    q, k, v, out, requests = call.q, call.k, call.v, call.out, call.sequences
    if requests == 0:
        out.zero_()  # otherwise the first and the last request clear the tokens outside all
        return
    _, value_heads, value_dim, key_dim = call.state.shape
    if call.fold is not None:
        yield from _fold_launches(call, call.fold)
    drafts = (dense(call.cu_seqlens), call.window, len(q), *_table(call.parents))
    if call.conv is not None:
        q, k, v = (x.new_empty(x.shape, dtype=torch.float32) for x in (q, k, v))
        for x, convolved, part in zip((call.q, call.k, call.v), (q, k, v), call.conv, strict=True):
            channels, windows = len(part.weight), part.windows
            yield Launch(
                verify_conv_kernel,
                requests * -(-channels // CONV_BLOCK),
                (
                    x, x.stride(), convolved, *drafts, *_conv(part, call.initial),
                    windows, None if windows is None else windows.stride(), *_slots(call.window_rows),
                    channels, x.shape[2], max(next_power_of_two(call.window), LEAST_CONV_STEPS), CONV_BLOCK,
                ),
                CONV_WARPS,
            )  # fmt: skip
    unnormed = out if call.norm is None else out.new_empty(out.shape, dtype=torch.float32)

    key_block, value_block = _choose_tile(key_dim, value_dim)
    table = call.initial.slots if call.has_slot_table else None
    yield Launch(
        verify_kernel,
        requests * value_heads * -(-value_dim // value_block),
        (
            q, k, v, q.stride(), k.stride(), v.stride(), unnormed, unnormed.stride(), *_gates(call), *drafts,
            *_rows(call.state, call.initial), dense(call.start_counts),
            *((0, 1) if table is None else (table.stride(1), table.shape[1])),
            *_saves(call.saves), *_records(call.records), *_slots(call.record_rows),
            int(call.update_state), call.scale, requests, value_heads // q.shape[1], value_heads,
            call.normalize_qk, call.rule == "kda", key_dim, value_dim, key_block, value_block,
        ),
        STATE_WARPS,
    )  # fmt: skip
    if call.norm is not None:
        yield Launch(
            norm_kernel,
            len(out) * value_heads,
            (unnormed, out, out.stride(), *_norm(call.norm), value_heads, value_dim, next_power_of_two(value_dim)),
            NORM_WARPS,
        )


def _fold_launches(call: VerifyCall, accepted: Accepted) -> Iterator[Launch]:
    """A commit of one layer. Verify's programs could not do it: they overwrite records that others still read."""
    assert call.records is not None
    choice = (*_accepted(accepted), None, None, 0, 0, 0, *_slots(call.initial), call.sequences)
    yield _replay_launch(choice, call.sequences, call.state, call.records, call.record_rows)
    for part in call.conv or ():
        assert part.windows is not None
        yield _restore_launch(choice, call.sequences, part.state[None], part.windows[None], call.window_rows, None)


def _commit_launches(call: CommitCall) -> Iterator[Launch]:
    requests = call.sequences
    choice = (*_accepted(call.accepted), dense(call.track_steps), *_slots(call.tracked), *_slots(call.rows), requests)
    if call.state is not None and call.records is not None:
        yield _replay_launch(choice, requests, call.state, call.records, call.record_rows)
    if call.conv_state is not None and call.conv_windows is not None:
        yield _restore_launch(choice, requests, call.conv_state, call.conv_windows, call.window_rows, call.window_steps)


def _replay_launch(choice: Arguments, requests: int, state: Tensor, records: Records, rows: Rows) -> Launch:
    """`state` and `records` have a layer axis, or neither has."""
    layers, (value_heads, value_dim, key_dim) = state.shape[:-4].numel(), state.shape[-3:]
    key_block, value_block = _choose_tile(key_dim, value_dim)
    buffers = (records.keys, records.values, records.decays, records.betas)
    return Launch(
        commit_kernel,
        layers * requests * value_heads * -(-value_dim // value_block),
        (
            *choice, state, state.stride()[-4:], state.stride(0),
            *_records(records), *(0 if buffer is None else buffer.stride(0) for buffer in buffers), *_slots(rows),
            value_heads, records.normalize_keys, records.decays.shape[-1] > 1,
            key_dim, value_dim, key_block, value_block,
        ),
        STATE_WARPS,
    )  # fmt: skip


def _restore_launch(
    choice: Arguments, requests: int, state: Tensor, windows: Tensor, rows: Rows, window_steps: Tensor | None
) -> Launch:
    layers, _, steps, channels, _ = windows.shape
    return Launch(
        restore_kernel,
        layers * requests * -(-channels // CONV_STEP_BLOCK),
        (
            *choice, state, state.stride()[1:], state.stride(0), windows, windows.stride()[1:], windows.stride(0),
            *_slots(rows), dense(window_steps), steps, channels, CONV_STEP_BLOCK,
        ),
        CONV_WARPS,
    )  # fmt: skip


LAUNCHES: dict[type, Callable[[Any], Iterator[Launch]]] = {
    DecodeCall: _decode_launches,
    FlushCall: _flush_launches,
    ConvCall: _conv_launches,
    VerifyCall: _verify_launches,
    CommitCall: _commit_launches,
}


@cache
def _choose_tile(key_dim: int, value_dim: int) -> tuple[int, int]:
    """The tile fixes the order of the sums, so it depends on neither the batch nor the ring."""
    key_block = next_power_of_two(key_dim)
    return key_block, min(next_power_of_two(value_dim), STATE_TILE // key_block)


def _rows(pool: Tensor | None, rows: Rows) -> Arguments:
    assert pool is not None
    return pool, pool.stride(), *_slots(rows)


def _slots(rows: Rows) -> Arguments:
    return rows.slots, 1 if rows.slots is None else rows.slots.stride(0), rows.first, rows.stop


def _table(indices: Tensor | None) -> Arguments:
    return dense(indices), 0 if indices is None else indices.shape[1]


def _gates(call: DecodeCall | VerifyCall) -> Arguments:
    g, beta, gate = call.g, call.beta, call.gate
    g_strides = (0, g.stride(0), 0) if call.rule == "lightning" else (*g.stride(), 0)[:3]
    gate_tensors = (None, None) if gate is None else (dense(gate.A_log), dense(gate.dt_bias))
    return g, *g_strides, beta, *((0, 0) if beta is None else beta.stride()), *gate_tensors, *gate_numbers(gate)


def _accepted(accepted: Accepted) -> Arguments:
    return dense(accepted.counts), *_table(accepted.path), accepted.limit


def _saves(saves: Rows) -> Arguments:
    if saves.pool is None:
        return None, None, *_slots(saves), 0, 0
    row, step, *within = saves.pool.stride()
    return saves.pool, (row, *within), *_slots(saves), step, 0 if saves.slots is None else saves.slots.stride(1)


def _records(records: Records | None) -> Arguments:
    """The strides are those within a layer."""
    if records is None:
        return (None,) * 9
    keys, values, decays, betas = records.keys, records.values, records.decays, records.betas
    strides = (buffer.stride()[-4:] for buffer in (keys, values, decays))
    betas_strides = None if betas is None else (*betas.stride()[-3:], 0)
    return keys, values, decays, betas, *strides, betas_strides, values.shape[-3] // keys.shape[-3]


def _ring(ring: UpdateRing | None) -> Arguments:
    if ring is None:
        return (None,) * 10
    keys, updates, decays, fill = ring.keys, ring.updates, ring.decays, ring.fill
    strides = (keys.stride(), updates.stride(), decays.stride(), fill.stride())
    return keys, updates, decays, fill, *strides, keys.shape[2], fill.shape[1] // keys.shape[1]


def _norm(norm: GatedNorm | None) -> Arguments:
    if norm is None:
        return (None,) * 5
    return dense(norm.weight), norm.gate, norm.gate.stride(), float(norm.eps), norm.activation == "silu"


def _conv(conv: Conv | ConvPart, rows: Rows) -> Arguments:
    return conv.weight, conv.weight.stride()[-2:], dense(conv.bias), *_rows(conv.state, rows)
