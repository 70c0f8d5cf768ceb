"""The last prefill kernel: the serial chain, one program for VALUE_BLOCK rows of a sequence's state in one head.

With the symbols of `prepare`, and S the transposed state `[KEY_BLOCK, VALUE_BLOCK]` entering a chunk:

    R  = diag(beta a) V - diag(beta a^2 2^G) K' S                [CHUNK, VALUE_BLOCK]
    W  = T R
    O  = diag(z) (diag(2^G) Q' S + P W)
    S <- S 2^G[last] + K'^T diag(D[last, :]) W

Operands are fp16 and sums are fp32. S is held times a power of two that follows its size, so that S, R and W stay in
fp16's range whatever the size of the values.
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
from pla.kernels.triton.tiles import fetch_tile, unpack_tile

CHECKPOINT_INTERVAL = tl.constexpr(_options.CHECKPOINT_INTERVAL)
ENTRY_BLOCK = tl.constexpr(64)

# The largest entry is put at 2^4: room for a chunk's growth above, 18 octaves of full precision below.
TARGET_OCTAVE = tl.constexpr(4)
# A state that fades to nothing must not drive the scale so high that the next ordinary value overflows fp32.
LEAST_EXPONENT, MOST_EXPONENT = tl.constexpr(-126), tl.constexpr(80)


@triton.jit
def _follow(exponent: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The new exponent, and the factor that scaled data now need."""
    shift = tl.minimum(tl.minimum(TARGET_OCTAVE - exponent_of(largest), 126), MOST_EXPONENT - exponent)
    shift = tl.maximum(shift, LEAST_EXPONENT - exponent)
    return exponent + shift, power_of_two(shift)


@triton.jit
def _pool_tile(
    pool: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, values: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    corner = pool + row.to(tl.int64) * strides[0] + head * strides[1]
    return corner + values[None, :].to(tl.int64) * strides[2] + keys[:, None].to(tl.int64) * strides[3]


@triton.jit
def _store_state(tile: tl.tensor, state: tl.tensor, exponent: tl.tensor, mask: tl.tensor) -> None:
    tl.store(tile, round_to(state * power_of_two(-exponent), tile.dtype.element_ty), mask=mask)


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
    do_not_specialize=["heads", "value_heads", "checkpoint_entries", "checkpoint_first", "checkpoint_stop"],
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
    in_values = (row < VALUE_DIM)[None, :]
    in_state = in_values & (channel < KEY_DIM)[:, None]
    state = tl.zeros((KEY_BLOCK, VALUE_BLOCK), tl.float32)
    if initial_pool is not None:
        tile = _pool_tile(initial_pool, initial_strides, initial_row, head, row, channel)
        state = tl.load(tile, mask=in_state & (initial_row != NO_ROW), other=0.0).to(tl.float32)
    exponent, rescale = _follow(tl.zeros((), tl.int32), tl.max(tl.abs(state)))
    state *= rescale

    token = begin + index[:, None]
    v += token * v_strides[0] + head * v_strides[1] + row[None, :].to(tl.int64) * v_strides[2]
    out += token * out_strides[0] + head * out_strides[1] + row[None, :].to(tl.int64) * out_strides[2]
    # Scratch memory is indexed by chunk: move to this head, and to the sequence's first chunk.
    tile_size: tl.constexpr = CHUNK * KEY_BLOCK
    square: tl.constexpr = CHUNK * CHUNK
    first_tile = (first_chunk * heads + key_head) * tile_size
    copy = index[:, None] * KEY_BLOCK + channel[None, :]
    triangles += (first_chunk * value_heads + head) * (TRIANGLES * square)
    coefficients += (first_chunk * value_heads + head) * (COEFFICIENTS * CHUNK)
    last_chunk = (length - 1) // CHUNK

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

        # Triton prefetches the loop's loads into shared memory. The left operands would not fit there: each waits in
        # registers instead, fetched as soon as the previous one has been used.
        ahead = tl.minimum(position // CHUNK, last_chunk).to(tl.int64)
        squares = triangles + ahead * value_heads * (TRIANGLES * square)
        query_rows = fetch_tile(queries + first_tile + ahead * heads * tile_size, CHUNK, KEY_BLOCK)
        inverse_high = fetch_tile(squares + INVERSE_HIGH * square, CHUNK, CHUNK)
        inverse_low = fetch_tile(squares + INVERSE_LOW * square, CHUNK, CHUNK)
        scores = fetch_tile(squares + SCORES * square, CHUNK, CHUNK)
        for start in tl.range(loop_bound(position), loop_bound(stop), CHUNK, num_stages=STAGES):
            chunk = tl.cast(start // CHUNK, tl.int64)
            ahead = tl.minimum(chunk + 1, last_chunk)
            squares = triangles + ahead * value_heads * (TRIANGLES * square)
            vectors = coefficients + chunk * value_heads * (COEFFICIENTS * CHUNK)
            present = (index < length - start)[:, None] & in_values
            key_rows = tl.load(keys + first_tile + chunk * heads * tile_size + copy)
            values = tl.load(v + chunk * CHUNK * v_strides[0], mask=present, other=0.0).to(tl.float32)
            decay = tl.load(vectors + FROM_START * CHUNK + CHUNK - 1)
            vectors += index

            rounded_state = state.to(tl.float16)
            predictions = tl.dot(key_rows, rounded_state)
            if keys_low is not None:
                low_rows = tl.load(keys_low + first_tile + chunk * heads * tile_size + copy)
                predictions = tl.dot(low_rows, rounded_state, predictions)
            outputs = tl.dot(unpack_tile(query_rows, CHUNK), rounded_state)
            query_rows = fetch_tile(queries + first_tile + ahead * heads * tile_size, CHUNK, KEY_BLOCK)
            residuals = values * (tl.load(vectors + VALUE * CHUNK) * power_of_two(exponent))[:, None]
            residuals -= predictions * tl.load(vectors + PREDICTION * CHUNK)[:, None]

            largest = tl.maximum(tl.max(tl.abs(residuals)), decay * tl.max(tl.abs(state)))
            exponent, rescale = _follow(exponent, largest)
            residuals = (residuals * rescale).to(tl.float16)
            writes = tl.dot(unpack_tile(inverse_low, CHUNK), residuals)
            writes = tl.dot(unpack_tile(inverse_high, CHUNK), residuals, writes)
            inverse_high = fetch_tile(squares + INVERSE_HIGH * square, CHUNK, CHUNK)
            inverse_low = fetch_tile(squares + INVERSE_LOW * square, CHUNK, CHUNK)

            decayed_writes = (writes * tl.load(vectors + TO_END * CHUNK)[:, None]).to(tl.float16)
            state = tl.dot(tl.trans(key_rows), decayed_writes, state * (decay * rescale))
            if keys_low is not None:
                state = tl.dot(tl.trans(low_rows), decayed_writes, state)
            outputs *= (tl.load(vectors + FROM_START * CHUNK) * rescale)[:, None]
            outputs = tl.dot(unpack_tile(scores, CHUNK), writes.to(tl.float16), outputs)
            scores = fetch_tile(squares + SCORES * square, CHUNK, CHUNK)
            outputs *= (tl.load(vectors + OUTPUT * CHUNK) * power_of_two(-exponent))[:, None]
            tl.store(out + chunk * CHUNK * out_strides[0], round_to(outputs, out.dtype.element_ty), mask=present)

        position = stop
        if checkpoint_pool is not None:
            entry = n * checkpoint_entries + checkpoint % checkpoint_entries
            saved_row = find_row(checkpoint_slots, entry, checkpoint_first, checkpoint_stop)
            saved_tile = _pool_tile(checkpoint_pool, checkpoint_strides, saved_row, head, row, channel)
            _store_state(saved_tile, state, exponent, in_state & running & (saved_row != NO_ROW))

    if final_pool is not None:
        final_tile = _pool_tile(final_pool, final_strides, final_row, head, row, channel)
        _store_state(final_tile, state, exponent, in_state & (final_row != NO_ROW))
