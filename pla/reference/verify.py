"""A chain or a tree of draft tokens for each request, and what is kept of it."""

from itertools import pairwise

import torch
from torch import Tensor

from pla._contract import VerifyCall
from pla._contract.verify import ConvPart
from pla._options import Conv
from pla.reference.commit import accepted_entries, replay
from pla.reference.conv import convolve
from pla.reference.gates import scan_operands
from pla.reference.norm import gated_rms_norm
from pla.reference.recurrence import step
from pla.reference.rows import find_row


def verify(call: VerifyCall) -> None:
    tokens = len(call.q)
    offsets = (
        range(0, tokens + 1, call.window) if call.cu_seqlens is None else call.cu_seqlens.clamp(0, tokens).tolist()
    )
    out = torch.zeros_like(call.out)
    for n, (begin, end) in enumerate(pairwise(offsets)):
        if (slot := _starting_slot(call, n)) is None:
            continue
        _fold(call, n, slot)
        if end > begin:
            span = slice(begin, min(end, begin + call.window))
            out[span] = _verify_request(call, n, slot, span)
    call.out.copy_(out)


def _starting_slot(call: VerifyCall, n: int) -> int | None:
    if (table := call.initial.slots) is None or not call.has_slot_table:
        return find_row(call.initial, n)
    count = 1 if call.start_counts is None else int(call.start_counts[n].clamp(1, table.shape[1]))
    return find_row(call.initial, n, count - 1)


def _fold(call: VerifyCall, n: int, slot: int) -> None:
    """Commits the last window. What follows starts from the pools, and so from their rounding."""
    if call.fold is None or not (entries := accepted_entries(call.fold, n)):
        return
    if call.records is not None and (row := find_row(call.record_rows, n)) is not None:
        state = call.state[slot].double()
        for entry in entries:
            state = replay(state, call.records, row, entry)
        call.state[slot] = state
    if (row := find_row(call.window_rows, n)) is not None:
        for part in call.conv or ():
            if part.windows is not None and entries[-1] < part.windows.shape[1]:
                part.state[slot] = part.windows[row, entries[-1]]


def _verify_request(call: VerifyCall, n: int, slot: int, span: slice) -> Tensor:
    length = span.stop - span.start
    given = [-1] * length if call.parents is None else call.parents[n, :length].tolist()
    parents = [parent if 0 <= parent < t else t - 1 for t, parent in enumerate(given)]

    projections = tuple(x[span] for x in (call.q, call.k, call.v))
    if call.conv is not None:
        row = find_row(call.window_rows, n)
        projections = tuple(
            _convolve(x, part, parents, slot, row) for x, part in zip(projections, call.conv, strict=True)
        )
    q, k, v, g, beta = scan_operands(call, projections, span)

    o, u = torch.empty_like(v), torch.empty_like(v)
    states = {-1: call.state[slot].to(torch.float64, copy=True)}
    for t, parent in enumerate(parents):
        o[t], states[t], u[t] = step(q[t], k[t], v[t], g[t], None if beta is None else beta[t], states[parent])
        if call.saves.pool is not None and (row := find_row(call.saves, n, t)) is not None:
            call.saves.pool[row, t] = states[t]
    if call.update_state:
        call.state[slot] = states[length - 1]

    if (records := call.records) is not None and (row := find_row(call.record_rows, n)) is not None:
        if records.betas is None or beta is None:
            recorded = [(records.keys, k), (records.values, u), (records.decays, g.exp())]
        else:
            raw_k = projections[1].repeat_interleave(v.shape[1] // call.k.shape[1], 1)
            recorded = [(records.keys, raw_k), (records.values, v), (records.decays, g), (records.betas, beta)]
        for buffer, by_token in recorded:
            sharers = by_token.shape[1] // buffer.shape[1]  # heads that keep one key
            buffer[row, :, :length] = by_token[:, ::sharers].transpose(0, 1)
    return o if call.norm is None else gated_rms_norm(o, call.norm.gate[span], call.norm)


def _convolve(x: Tensor, part: ConvPart, parents: list[int], slot: int, row: int | None) -> Tensor:
    """A token's history is that of its ancestors."""
    conv, histories, outputs = Conv(part.weight, part.state, part.bias), {-1: part.state[slot]}, []
    for t, parent in enumerate(parents):
        y, histories[t] = convolve(x[t].reshape(1, -1), histories[parent], conv)
        outputs.append(y)
        if part.windows is not None and row is not None:
            part.windows[row, t] = histories[t]
    return torch.cat(outputs).reshape(x.shape)
