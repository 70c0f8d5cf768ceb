"""Lightning prefill: after `plan`, one program for VALUE_BLOCK rows of a sequence's state in one head, and no scratch.

With d the head's decay, n tokens in the chunk, and S the transposed state `[KEY_BLOCK, VALUE_BLOCK]` entering it:

    P[i, j] = d^(i - j) q[i] . k[j] for j <= i                   [CHUNK, CHUNK]
    O       = scale (diag(d^(i + 1)) Q S + P V)
    S      <- S d^n + K^T diag(d^(n - 1 - j)) V

No sum here telescopes as the delta rule's do, so operands can be bf16, or tf32 for other inputs, and need no scaling.
"""

import triton
import triton.language as tl

from pla.kernels.triton.interpreter import dot, loop_bound, round_to
from pla.kernels.triton.numerics import LOG2_E, LOG_DECAY_FLOOR
from pla.kernels.triton.plan import clear_rows, read_chunk
from pla.kernels.triton.states import find_block, load_state, next_stop, read_sequence, store_state


@triton.jit(do_not_specialize=["tokens", "value_heads"])
def clear_kernel(
    chunk_table: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    tokens: tl.tensor,
    value_heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Zeros the output rows of a chunk that belongs to no sequence."""
    first_token, length = read_chunk(chunk_table, tl.program_id(0), tokens)
    if length < 0:
        index = tl.arange(0, CHUNK)
        for head in range(loop_bound(value_heads)):
            rows = out + tl.cast(head, tl.int64) * out_strides[1]
            clear_rows(rows, out_strides, first_token + index, index < -length, VALUE_DIM)


@triton.jit(
    do_not_specialize=["heads", "value_heads", "checkpoint_entries", "checkpoint_first", "checkpoint_stop"],
    do_not_specialize_on_alignment=["g", "checkpoint_positions", "checkpoint_slots"],
)
def lightning_kernel(
    sequence_table: tl.tensor,
    q: tl.tensor,  # [T, H, K]
    k: tl.tensor,  # [T, H, K]
    g: tl.tensor,  # [HV]
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    scale: tl.tensor,
    v: tl.tensor,  # [T, HV, V]
    out: tl.tensor,  # [T, HV, V]
    initial_pool: tl.tensor,  # [slots, HV, V, K] or None, like the other two
    final_pool: tl.tensor,
    checkpoint_pool: tl.tensor,
    checkpoint_positions: tl.tensor,  # [N, C] or None
    checkpoint_slots: tl.tensor,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    initial_strides: tl.tuple,
    final_strides: tl.tuple,
    checkpoint_strides: tl.tuple,
    heads: tl.tensor,
    value_heads: tl.tensor,
    checkpoint_entries: tl.tensor,
    checkpoint_first: tl.tensor,
    checkpoint_stop: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    n, place = find_block(value_heads, KEY_DIM, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK)
    head, channel, row, _ = place
    begin, length, initial_row, final_row, _first_chunk = read_sequence(sequence_table, n)
    state = load_state(initial_pool, initial_strides, initial_row, place)
    operand: tl.constexpr = tl.bfloat16 if q.dtype.element_ty == tl.bfloat16 else tl.float32

    index = tl.arange(0, CHUNK)
    key_head = head // (value_heads // heads)
    in_keys, in_values = (channel < KEY_DIM)[None, :], (row < VALUE_DIM)[None, :]
    token = begin + index[:, None]
    q += token * q_strides[0] + key_head * q_strides[1] + channel[None, :].to(tl.int64) * q_strides[2]
    k += token * k_strides[0] + key_head * k_strides[1] + channel[None, :].to(tl.int64) * k_strides[2]
    v += token * v_strides[0] + head * v_strides[1] + row[None, :].to(tl.int64) * v_strides[2]
    out += token * out_strides[0] + head * out_strides[1] + row[None, :].to(tl.int64) * out_strides[2]

    log_decay = tl.load(g + head).to(tl.float32) * LOG2_E
    log_decay = tl.where(log_decay < LOG_DECAY_FLOOR, LOG_DECAY_FLOOR, log_decay)
    distance = index[:, None] - index[None, :]
    between = tl.where(distance >= 0, scale * tl.exp2(log_decay * tl.maximum(distance, 0)), 0.0)
    from_start = scale * tl.exp2(log_decay * (index[:, None] + 1))

    position = tl.zeros((), tl.int32)
    checkpoint = tl.zeros((), tl.int64)
    running = length > 0
    while running:
        checkpoint, running, stop, saved_row = next_stop(
            checkpoint_positions, checkpoint_slots, checkpoint_entries, checkpoint_first, checkpoint_stop,
            n, checkpoint, length,
        )  # fmt: skip
        for start in tl.range(loop_bound(position), loop_bound(stop), CHUNK, num_stages=STAGES):
            count, skipped = tl.minimum(length - start, CHUNK), tl.cast(start, tl.int64)
            present = index[:, None] < count
            queries = tl.load(q + skipped * q_strides[0], mask=present & in_keys, other=0.0).to(operand)
            keys = tl.load(k + skipped * k_strides[0], mask=present & in_keys, other=0.0).to(operand)
            values = tl.load(v + skipped * v_strides[0], mask=present & in_values, other=0.0).to(operand)

            scores = round_to(dot(queries, tl.trans(keys), None) * between, operand)
            outputs = dot(scores, values, dot(queries, round_to(state, operand), None) * from_start)
            tl.store(out + skipped * out_strides[0], round_to(outputs, out.dtype.element_ty), mask=present & in_values)

            to_end = tl.exp2(log_decay * tl.maximum(count - 1 - index[:, None], 0))
            writes = round_to(values.to(tl.float32) * to_end, operand)
            state = dot(tl.trans(keys), writes, state * tl.exp2(log_decay * count))

        position = stop
        store_state(checkpoint_pool, checkpoint_strides, saved_row, place, state)

    store_state(final_pool, final_strides, final_row, place, state)
