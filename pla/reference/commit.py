"""Replays the accepted records onto the pool, and restores the convolution's window."""

import torch
from torch import Tensor

from pla._contract import CommitCall
from pla._contract.drafts import Accepted
from pla._options import Records
from pla.reference.gates import normalize
from pla.reference.recurrence import step
from pla.reference.rows import find_row


def commit(call: CommitCall) -> None:
    for n in range(call.sequences):
        if (slot := find_row(call.rows, n)) is None:
            continue
        entries = accepted_entries(call.accepted, n)
        track_slot = find_row(call.tracked, n)
        track_step = None if call.track_steps is None or track_slot is None else int(call.track_steps[n])

        row = find_row(call.record_rows, n)
        if call.state is not None and call.records is not None and row is not None and entries:
            state = call.state[:, slot].double()
            for entry in entries:
                state = replay(state, call.records, row, entry)
                if entry == track_step:
                    call.state[:, track_slot] = state
            call.state[:, slot] = state

        row = find_row(call.window_rows, n)
        if call.conv_state is not None and call.conv_windows is not None and row is not None:
            if call.window_steps is not None:
                last = int(call.window_steps[n])
            else:
                last, track_step = entries[-1] if entries else -1, track_step if track_step in entries else None
            for target, source in ((track_slot, track_step), (slot, last)):
                if source is not None and 0 <= source < call.conv_windows.shape[2]:
                    call.conv_state[:, target] = call.conv_windows[:, row, source]


def accepted_entries(accepted: Accepted, n: int) -> list[int]:
    count = min(max(int(accepted.counts[n]), 0), accepted.limit)
    entries = []
    for entry in range(count) if accepted.path is None else accepted.path[n, :count].tolist():
        if not 0 <= entry < accepted.limit:
            break
        entries.append(entry)
    return entries


def replay(state: Tensor, records: Records, row: int, entry: int) -> Tensor:
    """Applies one record to `[..., HV, V, K]`, which has a layer axis if the records do."""
    k, v, decay = (x[..., row, :, entry, :].double() for x in (records.keys, records.values, records.decays))
    k = k.repeat_interleave(v.shape[-2] // k.shape[-2], -2)
    if records.betas is None:
        return state * decay[..., None, :] + v[..., None] * k[..., None, :]
    k = normalize(k) if records.normalize_keys else k
    return step(torch.zeros_like(k), k, v, decay, records.betas[..., row, :, entry].double(), state)[1]
