"""What a decode call or a layer step must compute, and the memory that it may write."""

import math

import torch
from torch import Tensor

import pla.reference
from pla.reference import UpdateRing
from pla.reference.conv import convolve
from pla.reference.gates import normalize
from pla.reference.norm import gated_rms_norm
from validation.decode.requests import POOLS, RING_ENTRIES, activations, route_requests, split_channels, take
from validation.harness.arguments import Arguments, named_tensors, widened, with_tensors
from validation.harness.definitions import Region
from validation.metrics import BLOCK_ELEMENTS

_PLACEMENT = ("out", "slots", "final_state", "final_slots", "slot_zero_is_padding", "pdl")


def solve(operator: str, arguments: Arguments) -> dict[str, Tensor]:
    """In float64, for each request that is not padding.

    `out`, its `typical` size, and the true `state`. For a layer step, `conv.state`. With a ring, `ring.fill` and the
    new entry, which is zero for a head whose state is written instead.
    """
    routing = route_requests(arguments, len(activations(arguments)))
    mathematical = {name: value for name, value in arguments.items() if name not in _PLACEMENT}
    parts = [
        _solve_in_place(operator, widened(take_rows(take(mathematical, block), routing.slots[block])))
        for block in in_blocks(routing.live.nonzero()[:, 0], arguments["state"])
    ]
    return {name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}


def in_blocks(indices: Tensor, pool: Tensor) -> tuple[Tensor, ...]:
    """Few enough rows at a time that the reference's float64 temporaries stay small."""
    return torch.split(indices, max(1, BLOCK_ELEMENTS // math.prod(pool.shape[1:])))


def take_rows(arguments: Arguments, rows: Tensor) -> Arguments:
    return with_tensors(arguments, {name: x[rows] for name, x in named_tensors(arguments).items() if name in POOLS})


def _solve_in_place(operator: str, arguments: Arguments) -> dict[str, Tensor]:
    state, norm = arguments["state"], arguments.pop("norm", None)
    query_length = _query_length(arguments)
    out = getattr(pla.reference, operator)(**arguments)

    results = {"state": state}
    if "conv" in arguments:
        results["conv.state"] = arguments["conv"].state
    if "ring" in arguments:
        results |= _newest_entries(arguments["ring"])
        pla.reference.flush_ring(state, arguments["ring"])

    typical = abs(arguments.get("scale", state.shape[3] ** -0.5)) * query_length * _rms(state.flatten(2))
    if norm is not None:
        # The norm magnifies an output that is small by chance, and its error with it.
        before, out = out, gated_rms_norm(out, norm.gate, norm)
        typical = typical * (_rms(out) / _rms(before)).nan_to_num()
    return results | {"out": out, "typical": typical}


def _query_length(arguments: Arguments) -> Tensor:
    """`[N, HV]`, as the recurrence sees it."""
    state = arguments["state"]
    if (conv := arguments.get("conv")) is not None:
        q = split_channels(convolve(arguments["x"][:, None], conv.state, conv)[0][:, 0], state)["q"]
    else:
        q = arguments["q"]
    if arguments.get("normalize_qk"):
        q = normalize(q)
    return q.square().sum(-1).sqrt().repeat_interleave(state.shape[1] // q.shape[1], dim=1)


def _newest_entries(ring: UpdateRing) -> dict[str, Tensor]:
    results = {"ring.fill": ring.fill.clone()}
    for name, entries in zip(RING_ENTRIES, (ring.keys, ring.updates, ring.decays), strict=True):
        results[name] = torch.where(ring.fill[..., None] > 0, last_entry(entries, ring.fill), 0.0)
    return results


def last_entry(entries: Tensor, fill: Tensor) -> Tensor:
    """`[N, HV, width]` of `[N, H or HV, L, width]`."""
    entries = entries.repeat_interleave(fill.shape[1] // entries.shape[1], dim=1)
    position = (fill.long() - 1).clamp(min=0)[:, :, None, None]
    return entries.gather(2, position.expand(-1, -1, 1, entries.shape[3]))[:, :, 0]


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(-1).sqrt()


def writes(arguments: Arguments) -> list[Region]:
    routing = route_requests(arguments, len(activations(arguments)))
    rows = routing.slots[routing.live]
    regions = [Region("out")] if "out" in arguments else []
    if "conv" in arguments:
        regions.append(Region("conv.state", rows))
    if (ring := arguments.get("ring")) is None:
        assert routing.final is not None
        return [*regions, Region(routing.final.pool, routing.final.rows)]

    # A head writes either its state or one entry.
    fill = ring.fill[rows].long().clamp(min=0)
    full = fill >= ring.keys.shape[2]
    n, head = full.nonzero(as_tuple=True)
    regions += [Region("ring.fill", rows), Region("state", (rows[n], head))]
    n, head = (~full).nonzero(as_tuple=True)
    sharers = (fill.shape[1] // ring.keys.shape[1], 1, 1)
    return regions + [
        Region(name, (rows[n], head // group, fill[n, head])) for name, group in zip(RING_ENTRIES, sharers, strict=True)
    ]
