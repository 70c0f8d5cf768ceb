"""The first prefill kernel: turns the optional offsets, slots and flags into two int32 tables.

The large kernels then need no variant for each mix of those arguments, and never search for a chunk's sequence.

    sequence_table[n]   first token, length, initial row, final row, first chunk
    chunk_table[c]      first token, length

A row of -1 is absent. A negative chunk length marks output rows to clear: those of padding, and those before the
first sequence or after the last. Span s (sequence s - 1) starts at chunk `first token // CHUNK + s`, which leaves
room for every span without a running sum; the chunks in between have length 0.
"""

import triton
import triton.language as tl

SEQUENCE_FIELDS = tl.constexpr(5)
CHUNK_FIELDS = tl.constexpr(2)
NO_ROW = tl.constexpr(-1)
BLOCK = tl.constexpr(128)


@triton.jit
def find_row(slots: tl.tensor, index: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    row = index
    if slots is not None:
        row = tl.load(slots + index)
    return tl.where((row >= first) & (row < stop), row, NO_ROW).to(tl.int32)


@triton.jit
def read_chunk(chunk_table: tl.tensor, chunk: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first token and the signed length, within the batch: offsets that run backwards leave entries unwritten."""
    first_token = tl.load(chunk_table + chunk * CHUNK_FIELDS)
    room = tl.where(first_token < 0, 0, tl.maximum(tokens - first_token, 0))
    length = tl.load(chunk_table + chunk * CHUNK_FIELDS + 1)
    return first_token.to(tl.int64), tl.minimum(tl.maximum(length, -room), room)


@triton.jit
def clear_rows(head: tl.tensor, strides: tl.tuple, token: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Zeros these tokens of one head of the output."""
    for first in range(0, WIDTH, 16):
        channels = (first + tl.arange(0, 16)[None, :]).to(tl.int64)
        tl.store(head + token[:, None] * strides[0] + channels * strides[2], 0.0, mask=present[:, None])


@triton.jit
def span_start(cu_seqlens: tl.tensor, span: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where a span starts, clamped to the batch so that bad offsets cannot reach other memory."""
    offset = tl.where(span <= 1, 0, tokens)
    if cu_seqlens is not None:
        given = tl.load(cu_seqlens + span - 1, mask=(span > 0) & (span <= sequences + 1), other=0)
        offset = tl.where(span > sequences + 1, tokens, tl.minimum(tl.maximum(given, 0), tokens)).to(tl.int32)
    return offset


@triton.jit(
    do_not_specialize=["tokens", "sequences", "initial_first", "initial_stop", "final_first", "final_stop"],
    do_not_specialize_on_alignment=["cu_seqlens", "has_initial_state", "slots", "final_slots"],
)
def plan_kernel(
    sequence_table: tl.tensor,
    chunk_table: tl.tensor,
    cu_seqlens: tl.tensor,  # [N + 1] or None
    has_initial_state: tl.tensor,  # [N] or None
    slots: tl.tensor,  # [N] or None
    final_slots: tl.tensor,  # [N] or None
    tokens: tl.tensor,
    sequences: tl.tensor,
    initial_first: tl.tensor,
    initial_stop: tl.tensor,
    final_first: tl.tensor,
    final_stop: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    begin = span_start(cu_seqlens, span, sequences, tokens)
    end = tl.maximum(span_start(cu_seqlens, span + 1, sequences, tokens), begin)
    first_chunk = begin // CHUNK + span

    live = (span > 0) & (span <= sequences)
    if live:
        n = span - 1
        initial_row = find_row(slots, n, initial_first, initial_stop)
        live = initial_row != NO_ROW
        if has_initial_state is not None:
            initial_row = tl.where(tl.load(has_initial_state + n) != 0, initial_row, NO_ROW)
        entry = sequence_table + n * SEQUENCE_FIELDS
        tl.store(entry, begin)
        tl.store(entry + 1, tl.where(live, end - begin, 0))
        tl.store(entry + 2, initial_row)
        tl.store(entry + 3, tl.where(live, find_row(final_slots, n, final_first, final_stop), NO_ROW))
        tl.store(entry + 4, first_chunk)

    chunks = end // CHUNK - begin // CHUNK + 1
    done = 0
    while done < chunks:
        index = done + tl.arange(0, BLOCK)
        token = begin + index * CHUNK
        length = tl.minimum(tl.maximum(end - token, 0), CHUNK)
        entries = chunk_table + (first_chunk + index) * CHUNK_FIELDS
        tl.store(entries, token, mask=index < chunks)
        tl.store(entries + 1, tl.where(live, length, -length), mask=index < chunks)
        done += BLOCK
