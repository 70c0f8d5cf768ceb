"""What each kind of call really reads and writes. Padding, fresh slots and idle ring entries may hold anything."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pla._contract import ConvCall, DecodeCall, FlushCall, PrefillCall
from pla._contract.decode import Layer
from pla._sanity import values
from pla._sanity.indices import Access, check_conflicts, checkpoint_accesses, row_accesses, sequence_spans


def check_prefill(call: PrefillCall) -> None:
    spans = sequence_spans(call.cu_seqlens, len(call.q))
    live = row_accesses("slots", call.initial, range(call.sequences))
    lengths = {access.sequence: len(spans[access.sequence]) for access in live}
    reads = [] if call.initial.pool is None else _continuing(live, call.has_initial_state)
    saves = checkpoint_accesses(call.checkpoint, call.checkpoint_positions, lengths)
    check_conflicts(reads, _final_accesses(call, live) + saves)

    tokens = _index((token for n in lengths for token in spans[n]), call.device)
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        values.check_finite(name, tensor, tokens)
    values.check_gates(call.g, call.beta, call.gate, tokens)
    values.check_finite("state", call.initial.pool, _index((a.row for a in reads if spans[a.sequence]), call.device))


def check_decode(call: DecodeCall) -> None:
    live = row_accesses("slots", call.initial, range(len(call.out)))
    check_conflicts(live, _final_accesses(call, live))

    requests = _index((access.sequence for access in live), call.device)
    rows = _index((access.row for access in live), call.device)
    if isinstance(call.inputs, Layer):
        values.check_finite("x", call.inputs.x, requests)
        values.check_conv(call.inputs.conv, rows)
        if (norm := call.inputs.norm) is not None:
            values.check_finite("norm.weight", norm.weight)
            values.check_finite("norm.gate", norm.gate, requests)
    else:
        for name, tensor in call.inputs._asdict().items():
            values.check_finite(name, tensor, requests)
    values.check_gates(call.g, call.beta, call.gate, requests)
    values.check_finite("state", call.state, rows)
    if call.ring is not None:
        values.check_ring(call.ring, rows)


def check_flush(call: FlushCall) -> None:
    live = row_accesses("slots", call.rows, range(call.count))
    check_conflicts([], live)

    rows = _index((access.row for access in live), call.device)
    values.check_ring(call.ring, rows)
    rows = rows[call.ring.fill[rows].any(1)]  # often a small part of a large pool
    values.check_finite("state", call.state, rows, call.ring.fill[rows][..., None, None] > 0)


def check_conv(call: ConvCall) -> None:
    spans = sequence_spans(call.cu_seqlens, len(call.x))
    live = row_accesses("slots", call.rows, range(call.sequences))
    check_conflicts([], live)

    values.check_finite("x", call.x, _index((token for a in live for token in spans[a.sequence]), call.device))
    reads = _continuing(live, call.has_initial_state)
    values.check_conv(call.conv, _index((a.row for a in reads if spans[a.sequence]), call.device))


def _final_accesses(call: PrefillCall | DecodeCall, live: list[Access]) -> list[Access]:
    if call.final.pool is None:
        return []
    argument = "slots" if call.final.slots is call.initial.slots else "final_slots"
    return row_accesses(argument, call.final, (access.sequence for access in live))


def _continuing(live: list[Access], has_initial_state: Tensor | None) -> list[Access]:
    if has_initial_state is None:
        return live
    continues = has_initial_state.tolist()
    return [access for access in live if continues[access.sequence]]


def _index(positions: Iterable[int], device: torch.device) -> Tensor:
    return torch.tensor(list(positions), dtype=torch.int64, device=device)
