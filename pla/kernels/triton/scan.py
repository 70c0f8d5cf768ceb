"""The last prefill kernel: the serial chain, one program for VALUE_BLOCK rows of a sequence's state in one head.

With the symbols of `prepare`, and S the state `[VALUE_BLOCK, KEY_BLOCK]` entering a chunk:

    R   = V^T diag(beta a) - S K'^T diag(beta a^2 2^G)           [VALUE_BLOCK, CHUNK]
    W   = R T^T
    O^T = (S Q'^T diag(2^G) + W P^T) diag(z)
    S  <- S 2^G[last] + W diag(D[last, :]) K'

Operands are fp16 and sums are fp32. Each row is held times a power of two that follows its size, so that S, R and W
stay in fp16's range whatever the size of the values.
"""

import triton
import triton.language as tl

from pla import _options
from pla.kernels.triton.interpreter import loop_bound, round_to
from pla.kernels.triton.numerics import exponent_of, power_of_two
from pla.kernels.triton.plan import NO_ROW, SEQUENCE_FIELDS, find_row
from pla.kernels.triton.prepare import (
    COEFFICIENTS,
    FROM_START,
    INVERSE_HIGH,
    INVERSE_LOW,
    OUTPUT,
    PREDICTION,
    SCORES,
    TO_END,
    TRIANGLES,
    VALUE,
)

CHECKPOINT_INTERVAL = tl.constexpr(_options.CHECKPOINT_INTERVAL)
ENTRY_BLOCK = tl.constexpr(64)

# A row's largest entry is put at 2^4: room for a chunk's growth above, 18 octaves of full precision below.
TARGET_OCTAVE = tl.constexpr(4)
# A state that fades to nothing must not drive the scale so high that the next ordinary value overflows fp32.
LEAST_EXPONENT, MOST_EXPONENT = tl.constexpr(-126), tl.constexpr(80)


@triton.jit
def _follow(exponent: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows' new exponents, and the factors that scaled data now need."""
    shift = tl.minimum(tl.minimum(TARGET_OCTAVE - exponent_of(largest), 126), MOST_EXPONENT - exponent)
    shift = tl.maximum(shift, LEAST_EXPONENT - exponent)
    return exponent + shift, power_of_two(shift)


@triton.jit
def _pool_tile(
    pool: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, values: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    corner = pool + row.to(tl.int64) * strides[0] + head * strides[1]
    return corner + values[:, None].to(tl.int64) * strides[2] + keys[None, :].to(tl.int64) * strides[3]


@triton.jit
def _store_state(tile: tl.tensor, state: tl.tensor, exponent: tl.tensor, mask: tl.tensor) -> None:
    tl.store(tile, round_to(state * power_of_two(-exponent)[:, None], tile.dtype.element_ty), mask=mask)


@triton.jit
def _next_checkpoint(positions: tl.tensor, entries: tl.tensor, after: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The least of `position * entries + entry` beyond `after` over the entries in use, or one past the sequence."""
    least = (length.to(tl.int64) + 1) * entries
    first = 0
    while first < entries:
        entry = first + tl.arange(0, ENTRY_BLOCK)
        position = tl.load(positions + entry, mask=entry < entries, other=0).to(tl.int64)
        order = position * entries + entry
        due = (position > 0) & (position <= length) & (position % CHECKPOINT_INTERVAL == 0) & (order > after)
        least = tl.min(tl.where(due, order, least), 0)
        first += ENTRY_BLOCK
    return least


@triton.jit(
    do_not_specialize=["tokens", "heads", "value_heads", "checkpoint_entries", "checkpoint_first", "checkpoint_stop"],
    do_not_specialize_on_alignment=["checkpoint_positions", "checkpoint_slots"],
)
def scan_kernel(
    sequence_table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    keys_low: tl.tensor,  # or None
    triangles: tl.tensor,
    coefficients: tl.tensor,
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
    tokens: tl.tensor,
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
    value_blocks: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    row = tl.program_id(0) % value_blocks * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    head = (tl.program_id(0) // value_blocks % value_heads).to(tl.int64)
    n = (tl.program_id(0) // value_blocks // value_heads).to(tl.int64)
    key_head = head // (value_heads // heads)
    fields = sequence_table + n * SEQUENCE_FIELDS
    begin, length = tl.load(fields).to(tl.int64), tl.load(fields + 1)
    initial_row, final_row, first_chunk = tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4).to(tl.int64)

    index, channel = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)
    in_state = (row < VALUE_DIM)[:, None] & (channel < KEY_DIM)[None, :]
    state = tl.zeros((VALUE_BLOCK, KEY_BLOCK), tl.float32)
    if initial_pool is not None:
        tile = _pool_tile(initial_pool, initial_strides, initial_row, head, row, channel)
        state = tl.load(tile, mask=in_state & (initial_row != NO_ROW), other=0.0).to(tl.float32)
    exponent, rescale = _follow(tl.zeros((VALUE_BLOCK,), tl.int32), tl.max(tl.abs(state), 1))
    state *= rescale[:, None]

    copy = index[:, None] * (heads * KEY_BLOCK) + channel[None, :]
    matrix = index[:, None] * (TRIANGLES * CHUNK) + index[None, :]
    v_tile = index[None, :].to(tl.int64) * v_strides[0] + row[:, None].to(tl.int64) * v_strides[2]
    out_tile = index[None, :].to(tl.int64) * out_strides[0] + row[:, None].to(tl.int64) * out_strides[2]

    # Each pass runs to the next checkpoint, so that the inner loop has no branch and can be pipelined.
    position = tl.zeros((), tl.int32)
    checkpoint = tl.zeros((), tl.int64)
    running = length > 0
    while running:
        stop = length
        running = length < 0
        if checkpoint_pool is not None:
            positions = checkpoint_positions + n * checkpoint_entries
            checkpoint = _next_checkpoint(positions, checkpoint_entries, checkpoint, length)
            running = checkpoint // checkpoint_entries <= length
            stop = tl.minimum(checkpoint // checkpoint_entries, length).to(tl.int32)

        for start in tl.range(loop_bound(position), loop_bound(stop), CHUNK, num_stages=STAGES):
            token = begin + start
            present = start + index < length
            in_values = (row < VALUE_DIM)[:, None] & present[None, :]
            copies = (token * heads + key_head) * KEY_BLOCK
            matrices = triangles + (head * tokens + token) * (TRIANGLES * CHUNK)
            vector = coefficients + ((first_chunk + start // CHUNK) * value_heads + head) * (COEFFICIENTS * CHUNK)

            key_rows = tl.load(keys + copies + copy, mask=present[:, None], other=0.0)
            query_rows = tl.load(queries + copies + copy, mask=present[:, None], other=0.0)
            values = tl.load(v + token * v_strides[0] + head * v_strides[1] + v_tile, mask=in_values, other=0.0)
            decay = tl.load(vector + FROM_START * CHUNK + CHUNK - 1)

            rounded_state = state.to(tl.float16)
            predictions = tl.dot(rounded_state, tl.trans(key_rows))
            if keys_low is not None:
                low_rows = tl.load(keys_low + copies + copy, mask=present[:, None], other=0.0)
                predictions = tl.dot(rounded_state, tl.trans(low_rows), predictions)
            outputs = tl.dot(rounded_state, tl.trans(query_rows))
            residuals = values.to(tl.float32) * tl.load(vector + VALUE * CHUNK + index)[None, :]
            residuals *= power_of_two(exponent)[:, None]
            residuals -= predictions * tl.load(vector + PREDICTION * CHUNK + index)[None, :]

            largest = tl.maximum(tl.max(tl.abs(residuals), 1), decay * tl.max(tl.abs(state), 1))
            exponent, rescale = _follow(exponent, largest)
            residuals = (residuals * rescale[:, None]).to(tl.float16)
            inverse_high = tl.load(matrices + INVERSE_HIGH * CHUNK + matrix, mask=present[:, None], other=0.0)
            inverse_low = tl.load(matrices + INVERSE_LOW * CHUNK + matrix, mask=present[:, None], other=0.0)
            writes = tl.dot(residuals, tl.trans(inverse_high), tl.dot(residuals, tl.trans(inverse_low)))

            decayed_writes = (writes * tl.load(vector + TO_END * CHUNK + index)[None, :]).to(tl.float16)
            state = tl.dot(decayed_writes, key_rows, state * (decay * rescale)[:, None])
            if keys_low is not None:
                state = tl.dot(decayed_writes, low_rows, state)

            scores = tl.load(matrices + SCORES * CHUNK + matrix, mask=present[:, None], other=0.0)
            outputs *= tl.load(vector + FROM_START * CHUNK + index)[None, :]
            outputs = tl.dot(writes.to(tl.float16), tl.trans(scores), outputs * rescale[:, None])
            outputs *= tl.load(vector + OUTPUT * CHUNK + index)[None, :]
            outputs = round_to(outputs * power_of_two(-exponent)[:, None], out.dtype.element_ty)
            tl.store(out + token * out_strides[0] + head * out_strides[1] + out_tile, outputs, mask=in_values)

        position = stop
        if checkpoint_pool is not None:
            entry = n * checkpoint_entries + checkpoint % checkpoint_entries
            saved_row = find_row(checkpoint_slots, entry, checkpoint_first, checkpoint_stop)
            saved_tile = _pool_tile(checkpoint_pool, checkpoint_strides, saved_row, head, row, channel)
            _store_state(saved_tile, state, exponent, in_state & running & (saved_row != NO_ROW))

    if final_pool is not None:
        final_tile = _pool_tile(final_pool, final_strides, final_row, head, row, channel)
        _store_state(final_tile, state, exponent, in_state & (final_row != NO_ROW))
