"""One step of the recurrence for each request, under any of the three rules, in fp32:

    S <- S diag(exp(g))                              after the ring's pending updates, if there is a ring
    u  = beta (v - S k),  or v without beta
    S <- S + u k^T
    o  = scale S q                                   then the gated RMSNorm, if there is one

Rows of S never interact, so a head is cut into tiles of `[VALUE_BLOCK, KEY_BLOCK]`, and a program takes TILES of them
in turn. That is one, except that the norm and a ring's fill count each need a program to own the whole head. A tile's
arithmetic is the same either way. Programs do not wait for one another.
"""

import triton
import triton.language as tl

from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.numerics import ACTIVATED, NORM_EPSILON, activate_decay, sigmoid
from pla.kernels.triton.plan import NO_ROW, find_row
from pla.kernels.triton.ring import head_tile, replay


@triton.jit
def _head_vector(tensor: tl.tensor, strides: tl.tuple, n: tl.tensor, head: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tensor + n * strides[0] + head * strides[1] + index * strides[2]


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit(
    do_not_specialize=[
        "g_request_stride", "g_head_stride", "g_channel_stride", "beta_request_stride", "beta_head_stride",
        "slots_stride", "first_row", "stop_row", "final_slots_stride", "final_first_row", "final_stop_row",
        "capacity", "key_sharers", "group", "value_heads",
    ],
    do_not_specialize_on_alignment=[
        "q", "k", "v", "out", "g", "beta", "a_log", "dt_bias", "slots", "final_slots", "ring_fill",
        "norm_weight", "norm_gate",
    ],
)  # fmt: skip
def decode_kernel(
    q: tl.tensor,  # [N, H, K]
    k: tl.tensor,  # [N, H, K]
    v: tl.tensor,  # [N, HV, V]
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out: tl.tensor,  # [N, HV, V]
    out_strides: tl.tuple,
    g: tl.tensor,  # [N, HV, K] with CHANNEL_DECAY, otherwise [N, HV]
    g_request_stride: tl.int64,
    g_head_stride: tl.int64,
    g_channel_stride: tl.int64,
    beta: tl.tensor,  # [N, HV] or None
    beta_request_stride: tl.int64,
    beta_head_stride: tl.int64,
    a_log: tl.tensor,  # [HV] or None
    dt_bias: tl.tensor,  # [HV, K], [HV] or None
    lower_bound: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    beta_scale: tl.tensor,
    GATE: tl.constexpr,
    pool: tl.tensor,  # [slots, HV, V, K]
    pool_strides: tl.tuple,
    slots: tl.tensor,  # [N] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    final_pool: tl.tensor,
    final_strides: tl.tuple,
    final_slots: tl.tensor,
    final_slots_stride: tl.int64,
    final_first_row: tl.int64,
    final_stop_row: tl.int64,
    ring_keys: tl.tensor,  # [slots, H or HV, L, K] or None, like the rest of the ring
    ring_updates: tl.tensor,  # [slots, HV, L, V]
    ring_decays: tl.tensor,  # [slots, HV, L, K or 1]
    ring_fill: tl.tensor,  # [slots, HV]
    keys_strides: tl.tuple,
    updates_strides: tl.tuple,
    decays_strides: tl.tuple,
    fill_strides: tl.tuple,
    capacity: tl.tensor,
    key_sharers: tl.tensor,  # the heads for each of `ring_keys`
    norm_weight: tl.tensor,  # [V] or None
    norm_gate: tl.tensor,  # [N, HV, V]
    norm_gate_strides: tl.tuple,
    norm_eps: tl.tensor,
    NORM_SILU: tl.constexpr,
    scale: tl.tensor,
    group: tl.tensor,
    value_heads: tl.tensor,
    NORMALIZE: tl.constexpr,
    CHANNEL_DECAY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TILES: tl.constexpr,  # a power of two
) -> None:
    span: tl.constexpr = TILES * VALUE_BLOCK
    parts: tl.constexpr = (VALUE_DIM + span - 1) // span
    first_value = tl.program_id(0) % parts * span
    n = (tl.program_id(0) // parts // value_heads).to(tl.int64)
    head = tl.program_id(0) // parts % value_heads
    head, key_head = head.to(tl.int64), (head // group).to(tl.int64)
    flat_channel = tl.arange(0, KEY_BLOCK).to(tl.int64)
    channel = flat_channel[None, :]
    in_keys = channel < KEY_DIM

    # None of these loads needs the row, so they share its latency.
    row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)
    final_row = find_row(final_slots, n * final_slots_stride, final_first_row, final_stop_row).to(tl.int64)
    query = _load(_head_vector(q, q_strides, n, key_head, flat_channel), flat_channel < KEY_DIM)
    key = _load(_head_vector(k, k_strides, n, key_head, flat_channel), flat_channel < KEY_DIM)
    g += n * g_request_stride + head * g_head_stride
    log_decay = _load(g + channel * g_channel_stride, in_keys) if CHANNEL_DECAY else tl.load(g).to(tl.float32)
    if beta is not None:
        strength = tl.load(beta + n * beta_request_stride + head * beta_head_stride).to(tl.float32)
    if GATE != ACTIVATED:
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        if CHANNEL_DECAY:
            log_decay += _load(dt_bias + head * KEY_DIM + channel, in_keys)
        else:
            log_decay += tl.load(dt_bias + head).to(tl.float32)
        log_decay = activate_decay(log_decay, rate, lower_bound, softplus_beta, softplus_threshold, GATE)
        strength = beta_scale * sigmoid(strength)
    decay = tl.exp(log_decay)
    if NORMALIZE:
        # A sum to a scalar keeps one order, whatever layouts its users have. A sum to [1, 1] would not.
        query *= tl.rsqrt(tl.sum(query * query, 0) + NORM_EPSILON)
        key *= tl.rsqrt(tl.sum(key * key, 0) + NORM_EPSILON)
    query, key = (scale * query)[None, :], key[None, :]

    tile_index = tl.arange(0, TILES)[:, None]
    out_value = (first_value + tile_index * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]).to(tl.int64)
    in_outputs = out_value < VALUE_DIM
    outputs = tl.zeros((TILES, VALUE_BLOCK), tl.float32)
    if row != NO_ROW:
        writes_state = final_row != NO_ROW
        if ring_fill is not None:
            fill = ring_fill + row * fill_strides[0] + head * fill_strides[1]
            pending = tl.minimum(tl.maximum(tl.load(fill), 0), capacity)
            writes_state = pending == capacity
            free_entry = pending.to(tl.int64)
            keys = head_tile(ring_keys, keys_strides, row, head // key_sharers, 0, channel)
            decays = head_tile(ring_decays, decays_strides, row, head, 0, channel if CHANNEL_DECAY else 0)
        if norm_weight is not None:
            gates = _load(_head_vector(norm_gate, norm_gate_strides, n, head, out_value), in_outputs)
            weights = _load(norm_weight + out_value, in_outputs)

        for offset in range(0, min(span, VALUE_DIM), VALUE_BLOCK):
            value = (first_value + offset + tl.arange(0, VALUE_BLOCK))[:, None].to(tl.int64)
            in_values = value < VALUE_DIM
            state = _load(head_tile(pool, pool_strides, row, head, value, channel), in_values & in_keys)
            update = _load(_head_vector(v, v_strides, n, head, value), in_values)
            if ring_fill is not None:
                updates = head_tile(ring_updates, updates_strides, row, head, 0, value)
                state = replay(
                    state, pending, keys, updates, decays, keys_strides[2], updates_strides[2], decays_strides[2],
                    in_keys, in_values, CHANNEL_DECAY,
                )  # fmt: skip

            state *= decay
            if beta is not None:
                update = strength * (update - tl.sum(state * key, 1, keep_dims=True))
            state = tl.fma(update, key, state)
            if writes_state:
                tile = head_tile(final_pool, final_strides, final_row, head, value, channel)
                tl.store(tile, round_to(state, final_pool.dtype.element_ty), mask=in_values & in_keys)
            elif ring_fill is not None:
                tl.store(updates + free_entry * updates_strides[2], update, mask=in_values)
            outputs = tl.where(tile_index == offset // VALUE_BLOCK, tl.sum(state * query, 1)[None, :], outputs)

        if ring_fill is not None:
            if pending < capacity:
                tl.store(keys + free_entry * keys_strides[2], key, mask=in_keys & (head % key_sharers == 0))
                tl.store(decays + free_entry * decays_strides[2], decay, mask=in_keys if CHANNEL_DECAY else None)
            tl.debug_barrier()  # every warp has read the count
            tl.store(fill, tl.where(writes_state, 0, pending + 1))
        if norm_weight is not None:
            mean_square = tl.sum(tl.sum(outputs * outputs, 1), 0) / VALUE_DIM
            activated = gates * sigmoid(gates) if NORM_SILU else sigmoid(gates)
            outputs *= tl.rsqrt(mean_square + norm_eps) * weights * activated

    out = _head_vector(out, out_strides, n, head, out_value)
    tl.store(out, round_to(outputs, out.dtype.element_ty), mask=in_outputs)
