"""What the serial prefill kernels share: a program's sequence, and its block of the state in the pools.

A block is held transposed, `[KEY_BLOCK, VALUE_BLOCK]`. Its `place` is (value head, key channels, value channels, mask).
"""

import triton
import triton.language as tl

from pla import _options
from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.plan import NO_ROW, SEQUENCE_FIELDS, find_row

CHECKPOINT_INTERVAL = tl.constexpr(_options.CHECKPOINT_INTERVAL)
ENTRY_BLOCK = tl.constexpr(64)


@triton.jit
def find_block(
    value_heads: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """This program's sequence and place."""
    value_blocks: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    keys = tl.arange(0, KEY_BLOCK)
    values = tl.program_id(0) % value_blocks * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    head = (tl.program_id(0) // value_blocks % value_heads).to(tl.int64)
    n = (tl.program_id(0) // value_blocks // value_heads).to(tl.int64)
    return n, (head, keys, values, (keys < KEY_DIM)[:, None] & (values < VALUE_DIM)[None, :])


@triton.jit
def read_sequence(sequence_table: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    fields = sequence_table + n * SEQUENCE_FIELDS
    begin, first_chunk = tl.load(fields).to(tl.int64), tl.load(fields + 4).to(tl.int64)
    return begin, tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), first_chunk


@triton.jit
def _block(pool: tl.tensor, strides: tl.tuple, row: tl.tensor, place: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    head, keys, values, inside = place
    corner = pool + row.to(tl.int64) * strides[0] + head * strides[1]
    pointers = corner + values[None, :].to(tl.int64) * strides[2] + keys[:, None].to(tl.int64) * strides[3]
    return pointers, inside & (row != NO_ROW)


@triton.jit
def load_state(pool: tl.tensor, strides: tl.tuple, row: tl.tensor, place: tl.tuple) -> tl.tensor:
    """Zero without a pool or a row."""
    state = tl.zeros(place[3].shape, tl.float32)
    if pool is not None:
        pointers, mask = _block(pool, strides, row, place)
        state = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_state(pool: tl.tensor, strides: tl.tuple, row: tl.tensor, place: tl.tuple, state: tl.tensor) -> None:
    if pool is not None:
        pointers, mask = _block(pool, strides, row, place)
        tl.store(pointers, round_to(state, pool.dtype.element_ty), mask=mask)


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
        least = tl.min(tl.where(due & (order < least), order, least), 0)
        first += ENTRY_BLOCK
    return least


@triton.jit
def next_stop(
    positions: tl.tensor,  # [N, C] or None
    slots: tl.tensor,
    entries: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    n: tl.tensor,
    checkpoint: tl.tensor,  # from the previous call, or 0
    length: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The next checkpoint, whether there is one, the token before which to stop, and the row to save the state in.

    A scan runs from stop to stop, so that its inner loop has no branch and can be pipelined.
    """
    due = length < 0
    stop = length
    row = tl.full((), NO_ROW, tl.int32)
    if positions is not None:
        checkpoint = _next_checkpoint(positions + n * entries, entries, checkpoint, length)
        due = checkpoint // entries <= length
        stop = tl.minimum(checkpoint // entries, length).to(tl.int32)
        row = tl.where(due, find_row(slots, n * entries + checkpoint % entries, first_row, stop_row), NO_ROW)
    return checkpoint, due, stop, row
