"""Verify of more tokens than a window holds, one at a time. No index is read on the host, so graphs can capture it."""

from typing import Any

import torch
from torch import Tensor

from pla import _signatures, kernels
from pla._contract import Rows, VerifyCall
from pla._options import MAX_WINDOW


def verify_by_token(is_kda: bool, inputs: tuple[Tensor, ...], pool: Tensor, longest: int, **options: Any) -> None:
    """Takes the options of a slot table, of snapshots and of a tree."""
    q, k, v, g, beta = inputs
    if options.get("cu_seqlens") is None:
        options["cu_seqlens"] = torch.arange(0, len(q) + 1, longest, device=q.device)
    check = _signatures.kda_verify if is_kda else _signatures.gdn_verify
    call = check(q, k, v, g, beta, pool, window=MAX_WINDOW, **options)
    for name in ("parents", "snapshots"):
        if (given := options.get(name)) is not None and given.shape[1] < longest:
            raise ValueError(f"{name}: expected an entry for each of the {longest} tokens, got {given.shape[1]}")
    if call.sequences == 0 or len(pool) == 0:
        call.out.zero_()
        return

    requests = torch.arange(call.sequences, device=q.device)
    offsets = options["cu_seqlens"].long().clamp(0, len(q))
    start = _starting_slots(call, requests)
    lengths = offsets.diff().clamp(0, longest) * _is_inside(start, call.initial)
    # Before token 0 and after each, in fp32 so that a 16-bit pool's rounding is not carried on.
    states = pool.new_zeros((1 + longest, call.sequences, *pool.shape[1:]), dtype=torch.float32)
    states[0] = pool[start.clamp(0, len(pool) - 1)]
    out = call.out.new_zeros((len(q) + 1, *call.out.shape[1:]))  # the last row takes the tokens that do not exist
    second_column = torch.full_like(requests, 2)
    verify = kernels.kda_verify if is_kda else kernels.gdn_verify
    for t in range(longest):
        exists, tokens = t < lengths, (offsets[:-1] + t).clamp(max=len(q) - 1)
        parents = torch.full_like(requests, -1) if call.parents is None else call.parents[:, t].long()
        parents = parents.where((parents >= 0) & (parents < t), t - 1)
        # A slot table of two columns: the token's own state, and the one that it continues.
        table = (torch.stack([torch.full_like(parents, t), parents], 1) + 1) * call.sequences + requests[:, None]
        out[tokens.where(exists, len(q))] = verify(
            q[tokens], k[tokens], v[tokens], g[tokens], beta[tokens], states.flatten(0, 1),
            window=1, slots=table.where(exists[:, None], -1), accepted=second_column,
            gate=call.gate, normalize_qk=call.normalize_qk, scale=call.scale,
        )  # fmt: skip

    call.out.copy_(out[:-1])
    if (saves := call.saves).pool is not None:
        for t in range(longest):
            rows = requests if saves.slots is None else saves.slots[:, t if call.has_slot_table else 0].long()
            target = pool if call.has_slot_table else saves.pool[:, t]
            _write_rows(target, rows, states[1 + t], (t < lengths) & _is_inside(rows, saves))
    if call.update_state:
        _write_rows(pool, start, states[lengths, requests], lengths > 0)


def _starting_slots(call: VerifyCall, requests: Tensor) -> Tensor:
    if (slots := call.initial.slots) is None:
        return requests
    if call.start_counts is not None:
        return slots[requests, call.start_counts.long().clamp(1, slots.shape[1]) - 1].long()
    return (slots[:, 0] if call.has_slot_table else slots).long()


def _is_inside(indices: Tensor, rows: Rows) -> Tensor:
    return (indices >= rows.first) & (indices < rows.stop)


def _write_rows(pool: Tensor, rows: Tensor, states: Tensor, wanted: Tensor) -> None:
    """A mask would make the host wait. So the other requests repeat a wanted write, or rewrite a row as it is."""
    if len(pool):
        source = torch.arange(len(rows), device=rows.device).where(wanted, wanted.int().argmax(0, keepdim=True))
        rows = rows[source].clamp(0, len(pool) - 1)
        pool[rows] = states[source].to(pool.dtype).where(wanted.any(), pool[rows])
