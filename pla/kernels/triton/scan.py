"""The last prefill kernel: the serial chain, one program for VALUE_BLOCK rows of a sequence's state in one head.

With the symbols of `prepare`, and S the transposed state `[KEY_BLOCK, VALUE_BLOCK]` entering a chunk:

    R  = diag(beta a) V - diag(beta a^2 2^G) K' S                [CHUNK, VALUE_BLOCK]
    W  = T R
    O  = diag(z) (diag(2^G) Q' S + P W)
    S <- S 2^G[last] + K'^T diag(D[last, :]) W

For KDA the decays are in the tiles that `prepare_channels` wrote, and S decays by key channel.

Operands are fp16 and sums are fp32. S is held times a power of two that follows its size, so that S, R and W stay in
fp16's range whatever the size of the values. That power decides what underflows, and it depends on the chunk before.
With INVARIANT each chunk derives it anew from the fp32 state alone, as a call that started there would.
"""

import triton
import triton.language as tl

from pla.kernels.triton.chunk import (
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
from pla.kernels.triton.interpreter import loop_bound, round_to
from pla.kernels.triton.numerics import exponent_of, power_of_two
from pla.kernels.triton.states import find_block, load_state, next_stop, read_sequence, store_state
from pla.kernels.triton.tiles import fetch_tile, unpack_tile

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
def _scale_afresh(state: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    exponent, rescale = _follow(tl.zeros((), tl.int32), tl.max(tl.abs(state)))
    return exponent, state * rescale


@triton.jit(
    do_not_specialize=["heads", "value_heads", "checkpoint_entries", "checkpoint_first", "checkpoint_stop"],
    do_not_specialize_on_alignment=["checkpoint_positions", "checkpoint_slots"],
)
def scan_kernel(
    sequence_table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    keys_low: tl.tensor,  # or None
    readout_keys: tl.tensor,  # KDA only, like the next; `keys` and `keys_low` then serve the update alone
    channel_decays: tl.tensor,
    triangles: tl.tensor,
    coefficients: tl.tensor,
    INVARIANT: tl.constexpr,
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
    per_channel: tl.constexpr = channel_decays is not None
    n, place = find_block(value_heads, KEY_DIM, VALUE_DIM, KEY_BLOCK, VALUE_BLOCK)
    head, channel, row, _ = place
    begin, length, initial_row, final_row, first_chunk = read_sequence(sequence_table, n)
    state = load_state(initial_pool, initial_strides, initial_row, place)
    exponent = tl.zeros((), tl.int32)
    if not INVARIANT:
        exponent, state = _scale_afresh(state)

    index = tl.arange(0, CHUNK)
    in_values = (row < VALUE_DIM)[None, :]
    token = begin + index[:, None]
    v += token * v_strides[0] + head * v_strides[1] + row[None, :].to(tl.int64) * v_strides[2]
    out += token * out_strides[0] + head * out_strides[1] + row[None, :].to(tl.int64) * out_strides[2]
    # Scratch memory is indexed by chunk: move to this head, and to the sequence's first chunk.
    tile_size: tl.constexpr = CHUNK * KEY_BLOCK
    square: tl.constexpr = CHUNK * CHUNK
    first_item = first_chunk * value_heads + head
    first_tile = (first_chunk * heads + head // (value_heads // heads)) * tile_size
    copy = index[:, None] * KEY_BLOCK + channel[None, :]
    triangles += first_item * (TRIANGLES * square)
    coefficients += first_item * (COEFFICIENTS * CHUNK)
    last_chunk = (length - 1) // CHUNK

    position = tl.zeros((), tl.int32)
    checkpoint = tl.zeros((), tl.int64)
    running = length > 0
    while running:
        checkpoint, running, stop, saved_row = next_stop(
            checkpoint_positions, checkpoint_slots, checkpoint_entries, checkpoint_first, checkpoint_stop,
            n, checkpoint, length,
        )  # fmt: skip

        # Triton prefetches the loop's loads into shared memory. Not all left operands would fit there: those wait in
        # registers instead, each fetched as soon as there is room.
        ahead = tl.minimum(position // CHUNK, last_chunk).to(tl.int64)
        squares = triangles + ahead * value_heads * (TRIANGLES * square)
        first_ahead = first_tile + ahead * heads * tile_size
        inverse_high = fetch_tile(squares + INVERSE_HIGH * square, CHUNK, CHUNK)
        inverse_low = fetch_tile(squares + INVERSE_LOW * square, CHUNK, CHUNK)
        if per_channel:
            readout_rows = fetch_tile(readout_keys + first_ahead, CHUNK, KEY_BLOCK)
            low_columns = fetch_tile(keys_low + first_ahead, KEY_BLOCK, CHUNK)
        else:
            query_rows = fetch_tile(queries + first_ahead, CHUNK, KEY_BLOCK)
            scores = fetch_tile(squares + SCORES * square, CHUNK, CHUNK)
        for start in tl.range(loop_bound(position), loop_bound(stop), CHUNK, num_stages=STAGES):
            chunk = tl.cast(start // CHUNK, tl.int64)
            ahead = tl.minimum(chunk + 1, last_chunk)
            tile, next_tile = first_tile + chunk * heads * tile_size, first_tile + ahead * heads * tile_size
            squares = triangles + ahead * value_heads * (TRIANGLES * square)
            vectors = coefficients + chunk * value_heads * (COEFFICIENTS * CHUNK)
            present = (index < length - start)[:, None] & in_values
            key_rows = tl.load(keys + tile + copy)
            if keys_low is not None and not per_channel:
                low_rows = tl.load(keys_low + tile + copy)
            values = tl.load(v + chunk * CHUNK * v_strides[0], mask=present, other=0.0).to(tl.float32)

            if INVARIANT:
                exponent, state = _scale_afresh(state * power_of_two(-exponent))
            rounded_state = state.to(tl.float16)
            if per_channel:
                predictions = tl.dot(unpack_tile(readout_rows, CHUNK), rounded_state)
                scores = fetch_tile(triangles + (chunk * value_heads * TRIANGLES + SCORES) * square, CHUNK, CHUNK)
                query_rows = tl.zeros((tile_size // 2,), tl.int32)
                if chunk <= last_chunk:  # always, but Triton prefetches no load under a condition
                    query_rows = fetch_tile(queries + tile, CHUNK, KEY_BLOCK)
                state *= tl.load(channel_decays + (first_item + chunk * value_heads) * KEY_BLOCK + channel)[:, None]
                decay = 1.0
            else:
                predictions = tl.dot(key_rows, rounded_state)
                if keys_low is not None:
                    predictions = tl.dot(low_rows, rounded_state, predictions)
                outputs = tl.dot(unpack_tile(query_rows, CHUNK), rounded_state)
                query_rows = fetch_tile(queries + next_tile, CHUNK, KEY_BLOCK)
                decay = tl.load(vectors + FROM_START * CHUNK + CHUNK - 1)
            vectors += index
            residuals = values * (tl.load(vectors + VALUE * CHUNK) * power_of_two(exponent))[:, None]
            residuals -= predictions * tl.load(vectors + PREDICTION * CHUNK)[:, None]

            largest = tl.maximum(tl.max(tl.abs(residuals)), decay * tl.max(tl.abs(state)))
            exponent, rescale = _follow(exponent, largest)
            residuals = (residuals * rescale).to(tl.float16)
            writes = tl.dot(unpack_tile(inverse_low, CHUNK), residuals)
            writes = tl.dot(unpack_tile(inverse_high, CHUNK), residuals, writes)
            rounded_writes = writes.to(tl.float16)

            state *= decay * rescale
            if per_channel:
                readout_rows = fetch_tile(readout_keys + next_tile, CHUNK, KEY_BLOCK)
                state = tl.dot(unpack_tile(low_columns, KEY_BLOCK), rounded_writes, state)
                inverse_high = fetch_tile(squares + INVERSE_HIGH * square, CHUNK, CHUNK)
                inverse_low = fetch_tile(squares + INVERSE_LOW * square, CHUNK, CHUNK)
                state = tl.dot(tl.trans(key_rows), rounded_writes, state)
                outputs = tl.dot(unpack_tile(query_rows, CHUNK), rounded_state) * rescale
                low_columns = fetch_tile(keys_low + next_tile, KEY_BLOCK, CHUNK)
            else:
                inverse_high = fetch_tile(squares + INVERSE_HIGH * square, CHUNK, CHUNK)
                inverse_low = fetch_tile(squares + INVERSE_LOW * square, CHUNK, CHUNK)
                decayed_writes = (writes * tl.load(vectors + TO_END * CHUNK)[:, None]).to(tl.float16)
                state = tl.dot(tl.trans(key_rows), decayed_writes, state)
                if keys_low is not None:
                    state = tl.dot(tl.trans(low_rows), decayed_writes, state)
                outputs *= (tl.load(vectors + FROM_START * CHUNK) * rescale)[:, None]
            outputs = tl.dot(unpack_tile(scores, CHUNK), rounded_writes, outputs)
            if not per_channel:
                scores = fetch_tile(squares + SCORES * square, CHUNK, CHUNK)
            outputs *= (tl.load(vectors + OUTPUT * CHUNK) * power_of_two(-exponent))[:, None]
            tl.store(out + chunk * CHUNK * out_strides[0], round_to(outputs, out.dtype.element_ty), mask=present)

        position = stop
        store_state(checkpoint_pool, checkpoint_strides, saved_row, place, state * power_of_two(-exponent))

    store_state(final_pool, final_strides, final_row, place, state * power_of_two(-exponent))
