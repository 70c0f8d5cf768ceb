"""The checks of verify and commit. Only accepted records are read, so the others may hold anything."""

import torch
from torch import Tensor

from pla._contract import CommitCall, Rows, VerifyCall
from pla._contract.drafts import Accepted
from pla._options import Records
from pla._sanity import values
from pla._sanity.indices import (
    PADDING,
    Access,
    check_conflicts,
    check_window,
    row_accesses,
    sequence_spans,
    slot_access,
)

# The accepted entries, by request.
Entries = dict[int, list[int]]


def check_verify(call: VerifyCall) -> None:
    offsets = torch.arange(0, len(call.q) + 1, call.window) if call.cu_seqlens is None else call.cu_seqlens
    spans = sequence_spans(offsets, len(call.q))
    live = _starts(call, spans)
    lengths = {start.sequence: len(spans[start.sequence]) for start in live}
    _check_shapes_of_drafts(call, lengths)
    folded = {} if call.fold is None else _accepted_entries(call.fold, list(lengths), 0)
    live = [start for start in live if lengths[start.sequence] or folded.get(start.sequence)]
    requests = [start.sequence for start in live]

    check_conflicts(live, _table_writes(call, lengths))
    if call.update_state or call.fold is not None:
        check_conflicts([], live)
    if call.saves.pool is not None and not call.has_slot_table:
        rows = call.saves._replace(slots=None if call.saves.slots is None else call.saves.slots[:, 0])
        _own_rows("scratch_rows", rows, call.saves.pool, requests)
    if call.records is not None:
        recorded = _own_rows(_name_of_rows(call.records), call.record_rows, call.records.keys, requests)
        _check_records(call.records, recorded, folded, 0)

    tokens = _index([token for n in requests for token in spans[n]], call.device)
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        values.check_finite(name, tensor, tokens)
    values.check_gates(call.g, call.beta, call.gate, tokens)
    values.check_finite("state", call.state, _index([start.row for start in live], call.device))
    if call.norm is not None:
        values.check_finite("norm.weight", call.norm.weight)
        values.check_finite("norm.gate", call.norm.gate, tokens)
    _check_conv(call, live, folded)


def check_commit(call: CommitCall) -> None:
    pool = call.conv_state if call.state is None else call.state
    assert pool is not None
    live = row_accesses("slots", call.rows._replace(pool=pool[0]), range(call.sequences))
    requests = [access.sequence for access in live]
    entries = _accepted_entries(call.accepted, requests, 1)

    tracked = []
    if call.track_steps is not None:
        steps = call.track_steps.tolist()
        tracked = row_accesses(
            "track_slots", call.tracked._replace(pool=pool[0]), (n for n in requests if steps[n] >= 0)
        )
        for n in (access.sequence for access in tracked):
            if steps[n] not in entries[n]:
                raise ValueError(
                    f"track_steps: expected -1, or one of the accepted entries {entries[n]}, "
                    f"got {steps[n]} at track_steps[{n}]"
                )
    check_conflicts([], live + tracked)

    def as_given(tensor: Tensor) -> Tensor:
        return tensor if call.layered else tensor[0]

    if call.state is not None and (records := call.records) is not None:
        recorded = row_accesses(_name_of_rows(records), call.record_rows, requests)
        _check_records(records if call.layered else records.layer(0), recorded, entries, int(call.layered))
        for access in live:
            values.check_finite_at("state", as_given(call.state), {int(call.layered): access.row})
    if call.conv_windows is not None:
        for access in row_accesses("scratch_rows", call.window_rows, requests):
            n = access.sequence
            name, step = "accepted", entries[n][-1]
            if call.window_steps is not None:
                name, step = "window_steps", int(call.window_steps[n])
            _check_window(as_given(call.conv_windows), access, name, step)


def _starts(call: VerifyCall, spans: list[range]) -> list[Access]:
    if (slots := call.initial.slots) is None or not call.has_slot_table:
        return row_accesses("slots", call.initial, range(call.sequences))
    starts, width = [], slots.shape[1]
    counts = [1] * call.sequences if call.start_counts is None else call.start_counts.tolist()
    for n, (row, count) in enumerate(zip(slots.tolist(), counts, strict=True)):
        column = min(max(count, 1), width) - 1
        if spans[n] and (start := slot_access("slots", f"slots[{n}, {column}]", call.initial, n, row[column])):
            starts.append(start)
        if spans[n] and count != column + 1 and max(row) >= call.initial.first:
            raise ValueError(f"accepted: expected a count from 1 to {width}, got {count} at accepted[{n}]")
    return starts


def _table_writes(call: VerifyCall, lengths: dict[int, int]) -> list[Access]:
    if call.initial.slots is None or not call.has_slot_table:
        return []
    table = call.initial.slots.tolist()
    places = ((n, t) for n, length in lengths.items() for t in range(length))
    writes = (slot_access("slots", f"slots[{n}, {t}]", call.initial, n, table[n][t]) for n, t in places)
    return [write for write in writes if write is not None]


def _check_shapes_of_drafts(call: VerifyCall, lengths: dict[int, int]) -> None:
    for n, length in lengths.items():
        check_window(n, length, call.window)
        for t, parent in enumerate([] if call.parents is None else call.parents[n, :length].tolist()):
            if t and not PADDING <= parent < t:
                raise ValueError(
                    f"parents: expected an earlier token, or -1 for the one before, got {parent} at parents[{n}, {t}]"
                )


def _accepted_entries(accepted: Accepted, requests: list[int], fewest: int) -> Entries:
    counts, paths = accepted.counts.tolist(), None if accepted.path is None else accepted.path.tolist()
    most = accepted.limit if accepted.path is None else min(accepted.limit, accepted.path.shape[1])
    entries = {}
    for n in requests:
        if not fewest <= counts[n] <= most:
            raise ValueError(f"accepted: expected a count from {fewest} to {most}, got {counts[n]} at accepted[{n}]")
        entries[n] = list(range(counts[n])) if paths is None else paths[n][: counts[n]]
        for j, entry in enumerate(entries[n]):
            if not (entries[n][j - 1] < entry < accepted.limit if j else entry == 0):
                raise ValueError(
                    f"path: expected entries that rise from 0 and stay below {accepted.limit}, "
                    f"got {entry} at path[{n}, {j}]"
                )
    return entries


def _own_rows(argument: str, rows: Rows, buffer: Tensor, requests: list[int]) -> list[Access]:
    accesses = row_accesses(argument, rows._replace(pool=buffer), requests)
    check_conflicts([], accesses)
    return accesses


def _name_of_rows(records: Records) -> str:
    return "slots" if records.rows is None else "records.rows"


def _check_records(records: Records, rows: list[Access], entries: Entries, row_axis: int) -> None:
    for access in rows:
        for entry in entries.get(access.sequence, ()):
            place = {row_axis: access.row, row_axis + 2: entry}
            values.check_finite_at("records.keys", records.keys, place)
            values.check_finite_at("records.values", records.values, place)
            values.check_finite_at("records.decays", records.decays, place, is_logarithm=records.betas is not None)
            values.check_finite_at("records.betas", records.betas, place)


def _check_conv(call: VerifyCall, live: list[Access], folded: Entries) -> None:
    if call.conv is None:
        return
    rows = []
    if (windows := call.conv[0].windows) is not None:
        rows = _own_rows("scratch_rows", call.window_rows, windows, [start.sequence for start in live])
    restored = {access.sequence: access for access in rows if folded.get(access.sequence)}
    slots = _index([start.row for start in live if start.sequence not in restored], call.device)
    parts = call.conv

    def joined(field: str, axis: int) -> Tensor:
        """So that a channel has the number that it has in a packed convolution."""
        return torch.cat([getattr(part, field) for part in parts], axis)

    values.check_finite("conv.weight", joined("weight", 0))
    values.check_finite("conv.bias", None if parts[0].bias is None else joined("bias", 0))
    values.check_finite("conv.state", joined("state", 1), slots)
    if restored:
        windows = joined("windows", 2)
        for n, access in restored.items():
            _check_window(windows, access, "accepted", folded[n][-1])


def _check_window(windows: Tensor, access: Access, argument: str, step: int) -> None:
    steps = windows.shape[-3]
    if not PADDING <= step < steps:
        raise ValueError(
            f"{argument}: expected one of the {steps} conv windows, got step {step} for request {access.sequence}"
        )
    if step >= 0:
        values.check_finite_at("conv_windows", windows, {windows.ndim - 4: access.row, windows.ndim - 3: step})


def _index(positions: list[int], device: torch.device) -> Tensor:
    return torch.tensor(positions, dtype=torch.int64, device=device)
