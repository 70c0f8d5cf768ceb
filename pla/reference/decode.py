"""Pools, padding and the ring around one step of the recurrence, for all requests at once."""

import torch
from einops import einsum, rearrange
from torch import Tensor

from pla._contract import DecodeCall, FlushCall
from pla._contract.decode import Layer
from pla._options import UpdateRing
from pla.reference.conv import convolve
from pla.reference.gates import scan_operands
from pla.reference.norm import gated_rms_norm
from pla.reference.recurrence import step
from pla.reference.rows import find_rows


def decode(call: DecodeCall) -> None:
    requests, device = len(call.out), call.out.device
    rows, live = find_rows(call.initial, requests, device)
    rows = rows[live]

    if isinstance(call.inputs, Layer):
        projections = _convolved_projections(call, call.inputs, live, rows)
    else:
        projections = tuple(x[live] for x in call.inputs)
    q, k, v, g, beta = scan_operands(call, projections, live)
    state = call.state[rows].double() if call.ring is None else _true_state(call.state, call.ring, rows)
    o, state, u = step(q, k, v, g, beta, state)
    if isinstance(call.inputs, Layer) and (norm := call.inputs.norm) is not None:
        o = gated_rms_norm(o, norm.gate[live], norm)

    call.out.zero_()
    call.out[live] = o.to(call.out.dtype)
    if call.ring is not None:
        _append_or_write(call.state, call.ring, rows, state, (k, u, g.exp()))
    elif (pool := call.final.pool) is not None:
        final_rows, stored = (x[live] for x in find_rows(call.final, requests, device))
        pool[final_rows[stored]] = state[stored].to(pool.dtype)


def flush(call: FlushCall) -> None:
    rows, live = find_rows(call.rows, call.count, call.state.device)
    rows = rows[live]
    call.state[rows] = _true_state(call.state, call.ring, rows).to(call.state.dtype)
    call.ring.fill[rows] = 0


def _convolved_projections(call: DecodeCall, layer: Layer, live: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    _, value_heads, value_dim, key_dim = call.state.shape
    y, history = convolve(layer.x[live, None], layer.conv.state[rows], layer.conv)
    layer.conv.state[rows] = history.to(layer.conv.state.dtype)
    q, k, v = y[:, 0].tensor_split([call.heads * key_dim, 2 * call.heads * key_dim], -1)
    return *(x.unflatten(-1, (call.heads, key_dim)) for x in (q, k)), v.unflatten(-1, (value_heads, value_dim))


def _true_state(pool: Tensor, ring: UpdateRing, rows: Tensor) -> Tensor:
    state = pool[rows].double()
    for entry in range(ring.keys.shape[2]):
        k, u, decay = (x[rows, :, entry].double() for x in (ring.keys, ring.updates, ring.decays))
        k = k.repeat_interleave(pool.shape[1] // k.shape[1], dim=1)
        pending = rearrange(ring.fill[rows] > entry, "n h -> n h 1 1")
        state = torch.where(pending, state * decay[:, :, None] + einsum(u, k, "n h v, n h k -> n h v k"), state)
    return state


def _append_or_write(pool: Tensor, ring: UpdateRing, rows: Tensor, state: Tensor, entry: tuple[Tensor, ...]) -> None:
    fill = ring.fill[rows].clamp(min=0)
    full = fill >= ring.keys.shape[2]
    n, head = full.nonzero(as_tuple=True)
    pool[rows[n], head] = state[n, head].to(pool.dtype)
    for entries, new in zip((ring.keys, ring.updates, ring.decays), entry, strict=True):
        group = pool.shape[1] // entries.shape[1]  # of heads that share an entry, which the first of them writes
        n, head = (~full[:, ::group]).nonzero(as_tuple=True)
        entries[rows[n], head, fill[n, head * group]] = new[n, head * group].to(entries.dtype)
    ring.fill[rows] = torch.where(full, 0, fill + 1)
