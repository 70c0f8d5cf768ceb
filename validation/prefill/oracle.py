"""What a prefill call must compute, and the memory that it may write."""

import torch
from torch import Tensor

import pla.reference
from pla._contract import Rule
from pla.reference import Checkpoints
from validation.harness.arguments import Arguments
from validation.harness.definitions import Region
from validation.prefill.routing import route

_MATHEMATICAL = ("g", "beta", "cu_seqlens", "gate", "normalize_qk", "scale")


def solve(rule: Rule, arguments: Arguments) -> dict[str, Tensor]:
    """In float64: `out`, each sequence's final `state` (zero for padding), and each used `checkpoint` in order."""
    routing = route(arguments)
    q, k, v = (arguments[name].double() for name in "qkv")
    head_shape = (*v.shape[1:], q.shape[2])
    sequences = torch.arange(len(routing.slots), device=q.device)

    state = q.new_zeros((len(sequences), *head_shape))
    if arguments["state"] is not None:
        state[routing.continues] = arguments["state"][routing.slots[routing.continues]].double()
    results = {"state": state}
    keywords = {name: arguments[name] for name in _MATHEMATICAL if name in arguments}

    if routing.checkpoints is not None:
        entries, positions = routing.checkpoints.entries, arguments["checkpoints"].positions
        results["checkpoint"] = q.new_zeros((len(entries), *head_shape))
        rows = entries.new_full((positions.numel(),), -1)
        rows[entries] = torch.arange(len(entries), device=q.device)
        keywords["checkpoints"] = Checkpoints(results["checkpoint"], positions, rows.view(positions.shape))

    reference = getattr(pla.reference, f"{rule}_prefill")
    results["out"] = reference(q, k, v, state=state, slots=torch.where(routing.live, sequences, -1), **keywords)
    return results


def writes(arguments: Arguments) -> list[Region]:
    routing = route(arguments)
    regions = [Region("out")] if "out" in arguments else []
    if routing.final is not None:
        pool, entries, rows = routing.final
        if pool == "state":
            # An empty sequence keeps its state to the bit.
            idle = (routing.offsets.diff() == 0) & routing.continues
            rows = rows[~(idle[entries] & (rows == routing.slots[entries]))]
        regions.append(Region(pool, rows))
    if routing.checkpoints is not None:
        regions.append(Region(routing.checkpoints.pool, routing.checkpoints.rows))
    return regions
