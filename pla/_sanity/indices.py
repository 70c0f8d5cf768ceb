"""Checks of offsets, slots and checkpoint positions, on the host."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from pla._contract import Rows
from pla._options import CHECKPOINT_INTERVAL

PADDING = -1


class Access(NamedTuple):
    """A sequence's use of one row of a pool."""

    sequence: int
    row: int
    address: int | None  # of the row, by which two views of one pool agree; None without a pool
    argument: str
    place: str


def sequence_spans(cu_seqlens: Tensor | None, tokens: int) -> list[range]:
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    for n, offset in enumerate(offsets):
        if not 0 <= offset <= tokens:
            raise ValueError(f"cu_seqlens: expected offsets from 0 to T = {tokens}, got {offset} at cu_seqlens[{n}]")
        if n and offset < offsets[n - 1]:
            raise ValueError(
                f"cu_seqlens: expected offsets that do not decrease, "
                f"got {offset} at cu_seqlens[{n}] after {offsets[n - 1]}"
            )
    return [range(begin, end) for begin, end in pairwise(offsets)]


def check_window(request: int, tokens: int, window: int) -> None:
    if tokens > window:
        raise ValueError(f"cu_seqlens: expected at most window = {window} tokens, got {tokens} in request {request}")


def row_accesses(argument: str, rows: Rows, sequences: Iterable[int]) -> list[Access]:
    """The rows that these sequences name, without the padding."""
    if rows.slots is None:
        found = (slot_access(argument, f"the default {argument}[{n}]", rows, n, n) for n in sequences)
    else:
        slots = rows.slots.tolist()
        found = (slot_access(argument, f"{argument}[{n}]", rows, n, slots[n]) for n in sequences)
    return [access for access in found if access is not None]


def checkpoint_accesses(rows: Rows, positions: Tensor | None, lengths: dict[int, int]) -> list[Access]:
    """The rows that get a checkpoint of a sequence in `lengths`."""
    if positions is None or rows.slots is None:
        return []
    accesses = []
    all_positions, all_slots = positions.tolist(), rows.slots.tolist()
    for n, length in lengths.items():
        for c, (position, slot) in enumerate(zip(all_positions[n], all_slots[n], strict=True)):
            if position and (access := slot_access("checkpoints.slots", f"checkpoints.slots[{n}, {c}]", rows, n, slot)):
                if not 0 < position <= length or position % CHECKPOINT_INTERVAL:
                    raise ValueError(
                        f"checkpoints.positions: expected 0, or a multiple of {CHECKPOINT_INTERVAL} within the "
                        f"{length} tokens of its sequence, got {position} at checkpoints.positions[{n}, {c}]"
                    )
                accesses.append(access)
    return accesses


def check_conflicts(reads: list[Access], writes: list[Access]) -> None:
    writers: dict[int | None, Access] = {}
    for write in writes:
        if (first := writers.setdefault(write.address, write)) is not write:
            hint = ". If 0 marks padding, pass slot_zero_is_padding=True" if write.row == first.row == 0 else ""
            raise ValueError(
                f"{write.argument}: expected one writer for each row, "
                f"got row {write.row} at {write.place}, which {first.place} writes too{hint}"
            )
    for read in reads:
        if (writer := writers.get(read.address)) and writer.sequence != read.sequence:
            raise ValueError(
                f"{writer.argument}: expected a row that no other sequence starts from, "
                f"got row {writer.row} at {writer.place}, which {read.place} reads"
            )


def slot_access(argument: str, place: str, rows: Rows, sequence: int, slot: int) -> Access | None:
    # The operators take any slot out of range for padding, but one other than -1 is more often a wrong index.
    if not PADDING <= slot < rows.stop:
        raise ValueError(
            f"{argument}: expected a row from 0 to {rows.stop - 1}, or {PADDING} for padding, got {slot} at {place}"
        )
    if slot < rows.first:
        return None
    pool = rows.pool
    address = None if pool is None else pool.data_ptr() + slot * pool.stride(0) * pool.element_size()
    return Access(sequence, slot, address, argument, place)
