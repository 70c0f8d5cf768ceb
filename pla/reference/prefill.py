"""Packed sequences, pools, padding and checkpoints around the scan of one sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import torch
from torch import Tensor

from pla._contract import PrefillCall, Rows
from pla._options import CHECKPOINT_INTERVAL
from pla.reference import chunked, recurrence
from pla.reference.gates import scan_operands

_scan = ContextVar("scan", default=chunked.scan)


@contextmanager
def token_by_token() -> Iterator[None]:
    """Within this block the reference runs the token recurrence instead of the equal, faster chunked form."""
    previous = _scan.set(recurrence.scan)
    try:
        yield
    finally:
        _scan.reset(previous)


def prefill(call: PrefillCall) -> None:
    tokens, value_heads, value_dim = call.v.shape
    offsets = [0, tokens] if call.cu_seqlens is None else call.cu_seqlens.clamp(0, tokens).tolist()
    out = torch.zeros_like(call.out)
    # A call that ends at a multiple of 64 tokens rounds the state to its pool, so an invariant one rounds it at each.
    rounds = call.batch_invariant and (call.final.pool is None or call.final.pool.dtype is not torch.float64)

    for n, (begin, end) in enumerate(pairwise(offsets)):
        row = _row(call.initial, n)
        if row is None:
            continue
        state = call.q.new_zeros((value_heads, value_dim, call.q.shape[2]), dtype=torch.float64)
        if call.initial.pool is not None and (call.has_initial_state is None or call.has_initial_state[n]):
            state.copy_(call.initial.pool[row])

        length = max(end - begin, 0)
        saves = _checkpoint_entries(call, n, length)
        starts = range(0, length, CHECKPOINT_INTERVAL) if call.batch_invariant else ()
        for start, stop in pairwise(sorted({0, *starts, *saves, length})):
            span = slice(begin + start, begin + stop)
            out[span], state = _scan.get()(
                *scan_operands(call, (call.q[span], call.k[span], call.v[span]), span), state
            )
            if rounds:
                state = state.float().double()
            for entry in saves.get(stop, ()):
                _store(call.checkpoint, (n, entry), state)
        _store(call.final, n, state)

    call.out.copy_(out)


def _checkpoint_entries(call: PrefillCall, n: int, length: int) -> dict[int, list[int]]:
    """The checkpoint entries of sequence n that are in use, by position."""
    entries: dict[int, list[int]] = {}
    if call.checkpoint_positions is not None:
        for entry, position in enumerate(call.checkpoint_positions[n].tolist()):
            if 0 < position <= length and position % CHECKPOINT_INTERVAL == 0:
                entries.setdefault(position, []).append(entry)
    return entries


def _row(rows: Rows, index: int | tuple[int, int]) -> int | None:
    row = index if rows.slots is None else int(rows.slots[index])
    assert isinstance(row, int)
    return row if rows.first <= row < rows.stop else None


def _store(rows: Rows, index: int | tuple[int, int], state: Tensor) -> None:
    row = _row(rows, index)
    if rows.pool is not None and row is not None:
        rows.pool[row] = state
