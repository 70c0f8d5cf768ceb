"""Decode's step for each of a request's draft tokens, in fp32, keeping its states or its records.

A program holds one tile `[VALUE_BLOCK, KEY_BLOCK]` of one head in registers. In a tree it also holds the starting
state: when the next token does not descend from the current one, it goes down from the root again, and writes nothing
on the way. So no state passes through memory, and none is rounded.

A program reads and writes only its own tile of any state, and a head's first program writes the records that its tiles
have in common. Shared keys are written by the first head of their group. Programs do not wait for one another. The
convolution, a folded commit and the norm cross tiles, so they are launches of their own.
"""

import triton
import triton.language as tl

from pla.kernels.triton.drafts import advance, first_token, load_fp32, normalize, parent_of
from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.numerics import ACTIVATED, activate_decay, sigmoid
from pla.kernels.triton.plan import NO_ROW, find_row
from pla.kernels.triton.ring import head_tile

CLEARED_AT_ONCE = tl.constexpr(16)


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to(x, pointers.dtype.element_ty), mask=mask)


@triton.jit
def _clear(outputs: tl.tensor, step: tl.tensor, in_values: tl.tensor, begin: tl.tensor, end: tl.tensor) -> None:
    while begin < end:
        token = begin + tl.arange(0, CLEARED_AT_ONCE)[None, :]
        tl.store(outputs + token * step, 0.0, mask=in_values & (token < end))
        begin += CLEARED_AT_ONCE


@triton.jit
def _child_towards(goal: tl.tensor, t: tl.tensor, parents: tl.tensor, first: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The child of t on the way to a later token, or the root if that does not descend from t."""
    child, parent = goal, parent_of(goal, parents, first, length)
    while parent > t:
        child = parent
        parent = parent_of(child, parents, first, length)
    return tl.where(parent == t, child, 0)


@triton.jit(
    do_not_specialize=[
        "g_token_stride", "g_head_stride", "g_channel_stride", "beta_token_stride", "beta_head_stride",
        "window", "tokens", "requests", "parents_width", "slots_stride", "first_row", "stop_row",
        "slots_column_stride", "slots_width", "save_slots_stride", "save_first_row", "save_stop_row",
        "save_slots_column_stride", "record_slots_stride", "record_first_row", "record_stop_row",
        "key_sharers", "update_state", "group", "value_heads",
    ],
    do_not_specialize_on_alignment=[
        "q", "k", "v", "out", "g", "beta", "a_log", "dt_bias", "cu_seqlens", "parents", "slots", "start_counts",
        "save_slots", "record_slots", "record_keys", "record_values", "record_decays", "record_betas",
    ],
)  # fmt: skip
def verify_kernel(
    q: tl.tensor,  # [T, H, K]
    k: tl.tensor,  # [T, H, K]
    v: tl.tensor,  # [T, HV, V]
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out: tl.tensor,  # [T, HV, V]
    out_strides: tl.tuple,
    g: tl.tensor,  # [T, HV, K] with CHANNEL_DECAY, otherwise [T, HV]
    g_token_stride: tl.int64,
    g_head_stride: tl.int64,
    g_channel_stride: tl.int64,
    beta: tl.tensor,  # [T, HV] or None
    beta_token_stride: tl.int64,
    beta_head_stride: tl.int64,
    a_log: tl.tensor,  # [HV] or None
    dt_bias: tl.tensor,  # [HV, K], [HV] or None
    lower_bound: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    beta_scale: tl.tensor,
    GATE: tl.constexpr,
    cu_seqlens: tl.tensor,  # [N + 1] or None
    window: tl.tensor,
    tokens: tl.int64,
    parents: tl.tensor,  # [N, parents_width], dense, or None
    parents_width: tl.int64,
    pool: tl.tensor,  # [slots, HV, V, K]
    pool_strides: tl.tuple,
    slots: tl.tensor,  # [N], [N, slots_width] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    start_counts: tl.tensor,  # [N] or None
    slots_column_stride: tl.int64,
    slots_width: tl.int64,
    saves: tl.tensor,  # [rows, steps, HV, V, K] or None
    save_strides: tl.tuple,  # of one step
    save_slots: tl.tensor,  # [N, steps] or None
    save_slots_stride: tl.int64,
    save_first_row: tl.int64,
    save_stop_row: tl.int64,
    save_step_stride: tl.tensor,
    save_slots_column_stride: tl.int64,
    record_keys: tl.tensor,  # [rows, H or HV, L, K] or None, like the rest of the records
    record_values: tl.tensor,  # [rows, HV, L, V]
    record_decays: tl.tensor,  # [rows, HV, L, K or 1]
    record_betas: tl.tensor,  # [rows, HV, L] or None
    keys_strides: tl.tuple,
    values_strides: tl.tuple,
    decays_strides: tl.tuple,
    betas_strides: tl.tuple,
    key_sharers: tl.tensor,  # the heads for each of `record_keys`
    record_slots: tl.tensor,  # [N] or None
    record_slots_stride: tl.int64,
    record_first_row: tl.int64,
    record_stop_row: tl.int64,
    update_state: tl.tensor,
    scale: tl.tensor,
    requests: tl.tensor,
    group: tl.tensor,
    value_heads: tl.tensor,
    NORMALIZE: tl.constexpr,
    CHANNEL_DECAY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    parts: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    part = tl.program_id(0) % parts
    n = (tl.program_id(0) // parts // value_heads).to(tl.int64)
    head = tl.program_id(0) // parts % value_heads
    head, key_head = head.to(tl.int64), (head // group).to(tl.int64)
    flat_channel = tl.arange(0, KEY_BLOCK).to(tl.int64)
    channel = flat_channel[None, :]
    value = (part * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[:, None].to(tl.int64)
    in_keys, in_values = channel < KEY_DIM, value < VALUE_DIM
    zero = tl.zeros((), tl.int64)

    start_entry = n * slots_stride
    if start_counts is not None:
        count = tl.minimum(tl.maximum(tl.load(start_counts + n).to(tl.int64), 1), slots_width)
        start_entry += (count - 1) * slots_column_stride
    row = find_row(slots, start_entry, first_row, stop_row).to(tl.int64)
    begin, end = first_token(cu_seqlens, n, window, tokens), first_token(cu_seqlens, n + 1, window, tokens)
    length = tl.where(row == NO_ROW, 0, tl.minimum(tl.maximum(end - begin, 0), window))

    outputs = out + head * out_strides[1] + value * out_strides[2]
    _clear(outputs, out_strides[0], in_values, zero, tl.where(n == 0, begin, 0))
    _clear(outputs, out_strides[0], in_values, begin + length, tl.where(n == requests - 1, tokens, end))
    if length == 0:
        return

    tile = head_tile(pool, pool_strides, row, head, value, channel)
    start = load_fp32(tile, in_values & in_keys)
    queries = q + key_head * q_strides[1] + flat_channel * q_strides[2]
    keys = k + key_head * k_strides[1] + flat_channel * k_strides[2]
    values = v + head * v_strides[1] + value * v_strides[2]
    gates = g + head * g_head_stride
    if GATE != ACTIVATED:
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        if CHANNEL_DECAY:
            bias = load_fp32(dt_bias + head * KEY_DIM + channel, in_keys)
        else:
            bias = tl.load(dt_bias + head).to(tl.float32)
    if record_keys is not None:
        record_row = find_row(record_slots, n * record_slots_stride, record_first_row, record_stop_row).to(tl.int64)
    tl.debug_barrier()  # a slot table writes the starting row, which other threads may hold copies of

    state, t, goal = start, zero, zero
    while goal < length:
        token = begin + t
        query = load_fp32(queries + token * q_strides[0], flat_channel < KEY_DIM)
        given_key = load_fp32(keys + token * k_strides[0], flat_channel < KEY_DIM)
        given_value = load_fp32(values + token * v_strides[0], in_values)
        if CHANNEL_DECAY:
            log_decay = load_fp32(gates + token * g_token_stride + channel * g_channel_stride, in_keys)
        else:
            log_decay = tl.load(gates + token * g_token_stride).to(tl.float32)
        strength = None
        if beta is not None:
            strength = tl.load(beta + token * beta_token_stride + head * beta_head_stride).to(tl.float32)
        if GATE != ACTIVATED:
            log_decay = activate_decay(log_decay + bias, rate, lower_bound, softplus_beta, softplus_threshold, GATE)
            strength = beta_scale * sigmoid(strength)
        key, decay = given_key, tl.exp(log_decay)
        if NORMALIZE:
            query, key = normalize(query), normalize(key)
        state, update = advance(state, key[None, :], given_value, decay, strength)

        if t == goal:
            o = tl.sum(state * (scale * query)[None, :], 1, keep_dims=True)
            _store(outputs + token * out_strides[0], o, in_values)
            if saves is not None:
                save_entry = n * save_slots_stride + t * save_slots_column_stride
                save_row = find_row(save_slots, save_entry, save_first_row, save_stop_row).to(tl.int64)
                if save_row != NO_ROW:
                    saved = head_tile(saves + t * save_step_stride, save_strides, save_row, head, value, channel)
                    _store(saved, state, in_values & in_keys)
            if record_keys is not None:
                if record_betas is not None:
                    key, update, decay = given_key, given_value, log_decay
                if record_row != NO_ROW:
                    _store(head_tile(record_values, values_strides, record_row, head, t, value), update, in_values)
                if (record_row != NO_ROW) & (part == 0):
                    recorded_key = head_tile(record_keys, keys_strides, record_row, head // key_sharers, t, channel)
                    _store(recorded_key, key[None, :], in_keys & (head % key_sharers == 0))
                    if CHANNEL_DECAY:
                        _store(head_tile(record_decays, decays_strides, record_row, head, t, channel), decay, in_keys)
                    else:
                        _store(head_tile(record_decays, decays_strides, record_row, head, t, 0), decay, None)
                    if record_betas is not None:
                        _store(head_tile(record_betas, betas_strides, record_row, head, t, 0), strength, None)
            goal += 1

        if parents is None:
            t = goal
        else:
            t = _child_towards(goal, t, parents, n * parents_width, length)
            state = tl.where(t == 0, start, state)

    if update_state != 0:
        tl.debug_barrier()  # this comes after any save to the same row, whichever thread made it
        _store(tile, state, in_values & in_keys)


@triton.jit(do_not_specialize=["value_heads"], do_not_specialize_on_alignment=["out", "weight", "gate"])
def norm_kernel(
    x: tl.tensor,  # [T, HV, V], dense fp32
    out: tl.tensor,  # [T, HV, V]
    out_strides: tl.tuple,
    weight: tl.tensor,  # [V]
    gate: tl.tensor,  # [T, HV, V]
    gate_strides: tl.tuple,
    eps: tl.tensor,
    SILU: tl.constexpr,
    value_heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    token, head = (tl.program_id(0) // value_heads).to(tl.int64), (tl.program_id(0) % value_heads).to(tl.int64)
    value = tl.arange(0, VALUE_BLOCK).to(tl.int64)
    in_values = value < VALUE_DIM
    o = load_fp32(x + (token * value_heads + head) * VALUE_DIM + value, in_values)
    gates = load_fp32(gate + token * gate_strides[0] + head * gate_strides[1] + value * gate_strides[2], in_values)
    activated = gates * sigmoid(gates) if SILU else sigmoid(gates)
    factor = tl.rsqrt(tl.sum(o * o, 0) / VALUE_DIM + eps) * load_fp32(weight + value, in_values) * activated
    outputs = out + token * out_strides[0] + head * out_strides[1] + value * out_strides[2]
    _store(outputs, tl.where(o == 0, 0.0, o * factor), in_values)  # the gate of a cleared token may hold anything
