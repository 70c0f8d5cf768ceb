"""What a verify or a commit must compute, and the memory that it may write.

It takes the arithmetic of one token from the reference, and none of its routing. Requests advance side by side,
since a loop over thousands of them would leave a GPU idle.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pla.reference import Conv
from pla.reference.commit import replay
from pla.reference.conv import convolve
from pla.reference.gates import activate_beta, activate_decay, normalize
from pla.reference.norm import gated_rms_norm
from pla.reference.recurrence import step
from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import Region
from validation.metrics import BLOCK_ELEMENTS
from validation.speculative.routing import (
    CONV_STATES,
    CONV_WINDOWS,
    RECORDS,
    Request,
    destinations,
    is_layered,
    present,
    route,
)


def solve(arguments: Arguments) -> dict[str, Tensor]:
    """In float64, what goes to each place of each destination, with the parts of a split convolution joined.

    For verify, also `out` and its `typical` size, for each token that is computed.
    """
    parts: dict[str, list[Tensor]] = {}
    for block in _in_blocks(route(arguments), arguments):
        results = _commit(arguments, block)
        if "q" in arguments:
            results |= _verify(arguments, block, results)
        for name, x in results.items():
            parts.setdefault(name, []).append(x)
    return {name: torch.cat(parts.pop(name)) for name in list(parts)}


def writes(arguments: Arguments) -> list[Region]:
    regions = [Region(name, found.where) for name, found in destinations(arguments, route(arguments)).items()]
    return [Region("out"), *regions] if "out" in arguments else regions


def _in_blocks(requests: list[Request], arguments: Arguments) -> Iterator[list[Request]]:
    """Few enough at a time that the float64 states of all their steps stay small."""
    state, steps = arguments["state"], max((len(x.tokens) + len(x.entries) for x in requests), default=0) + 1
    row_size = 1 if state is None else math.prod(state.shape[:-4]) * math.prod(state.shape[-3:])
    size = max(1, BLOCK_ELEMENTS // (steps * row_size))
    return (requests[begin : begin + size] for begin in range(0, len(requests), size))


def _commit(arguments: Arguments, requests: list[Request]) -> dict[str, Tensor]:
    tensors, results = named_tensors(arguments), {}

    def by_row(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if is_layered(arguments) else x

    if replayed := [x for x in requests if x.entries and x.record_row is not None]:
        states = [by_row(tensors["state"])[[x.slot for x in replayed]].double()]
        rows: Any = torch.tensor([x.record_row for x in replayed], device=states[0].device)
        entries: Any = _padded([x.entries for x in replayed], rows.device)
        for column in entries.T:
            states.append(replay(states[-1], arguments["records"], rows, column))
        results["state"] = _written(torch.stack(states[1:], 1), replayed, "state")

    if restored := [(x.window_row, t) for x in requests for t in x.writes["conv_state"].values()]:
        rows, steps = map(list, zip(*restored, strict=True))
        windows = [by_row(x).movedim(-3, 1)[rows, steps] for x in present(tensors, CONV_WINDOWS)]
        results["conv_state"] = torch.cat(windows, -2).double()
    return results


def _verify(arguments: Arguments, requests: list[Request], committed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not any(x.tokens for x in requests):
        return {}
    tensors, device = named_tensors(arguments), arguments["q"].device
    tokens, parents = _padded([x.tokens for x in requests], device), _padded([x.parents for x in requests], device)
    everyone = torch.arange(len(requests), device=device)

    def start(kind: str, names: Sequence[str]) -> Tensor:
        """The requests' rows, as a fold has stored them."""
        rows = torch.cat([pool[[x.slot for x in requests]] for pool in present(tensors, names)], 1)
        if kind in committed:
            rows[[i for i, x in enumerate(requests) if x.writes[kind]]] = committed[kind].to(rows.dtype)
        # Entry -1 of the step axis is the start, and entry t will be what token t leaves.
        return rows.double()[:, None].repeat_interleave(tokens.shape[1] + 1, 1)

    q, k, v = (tensors[name][tokens].double() for name in "qkv")  # [N, W, heads, width]
    by_token = {}
    if (conv := _joined_conv(tensors)) is not None:
        x = torch.cat([part.flatten(2) for part in (q, k, v)], 2)
        by_token["conv_windows"] = histories = start("conv_state", CONV_STATES)
        for t, parent in enumerate(parents.T):
            x[:, t, None], histories[:, t] = convolve(x[:, t, None], histories[everyone, parent], conv)
        convolved = x.split([part[0, 0].numel() for part in (q, k, v)], 2)
        q, k, v = (part.reshape(like.shape) for part, like in zip(convolved, (q, k, v), strict=True))

    q, k = (part.repeat_interleave(v.shape[2] // part.shape[2], 2) for part in (q, k))
    raw_k = k
    if arguments.get("normalize_qk"):
        q, k = normalize(q), normalize(k)
    q = q * arguments.get("scale", q.shape[3] ** -0.5)
    g, beta = _gates(arguments, tokens)

    states, out, u = start("state", ("state",)), torch.empty_like(v), torch.empty_like(v)
    for t, parent in enumerate(parents.T):
        operands = (q[:, t], k[:, t], v[:, t], g[:, t], None if beta is None else beta[:, t])
        out[:, t], states[:, t], u[:, t] = step(*operands, states[everyone, parent])

    typical = q.norm(dim=-1) * _rms(states[:, :-1].flatten(3))
    if (norm := arguments.get("norm")) is not None:
        # The norm magnifies an output that is small by chance, and its error with it.
        before, out = out, gated_rms_norm(out, norm.gate[tokens], norm)
        typical = typical * (_rms(out) / _rms(before)).nan_to_num()

    if "records.keys" not in tensors:
        by_token |= {"state": states, "snapshots": states}
    elif beta is not None and "records.betas" in tensors:
        by_token |= dict(zip(RECORDS, (raw_k, v, g, beta[..., None]), strict=True))
    else:
        by_token |= dict(zip(RECORDS, (k, u, g.exp()), strict=False))
    if (keys := tensors.get("records.keys")) is not None:
        by_token["records.keys"] = by_token["records.keys"].unflatten(2, (keys.shape[1], -1))[:, :, :, 0]
    results = {name: _written(x, requests, name.partition(".")[0]) for name, x in by_token.items()}
    computed = torch.tensor([[t < len(x.tokens) for t in range(tokens.shape[1])] for x in requests], device=device)
    return {name: x for name, x in results.items() if len(x)} | {"out": out[computed], "typical": typical[computed]}


def _gates(arguments: Arguments, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """Activated: `[N, W, HV, K or 1]` and `[N, W, HV]`."""
    if "beta" not in arguments:
        return arguments["g"].double()[:, None].expand(*tokens.shape, -1, 1), None
    g, beta = (arguments[name][tokens.flatten()].double() for name in ("g", "beta"))
    g = torch.atleast_3d(g)
    if (gate := arguments.get("gate")) is not None:
        g, beta = activate_decay(g, gate), activate_beta(beta, gate)
    return g.reshape(*tokens.shape, *g.shape[1:]), beta.reshape(*tokens.shape, -1)


def _joined_conv(tensors: Mapping[str, Tensor]) -> Conv | None:
    """Only its parameters are meant."""
    weights = present(tensors, ("conv.weight", *(f"split_conv.weight_{part}" for part in "qkv")))
    return Conv(torch.cat(weights), present(tensors, CONV_STATES)[0], tensors.get("conv.bias")) if weights else None


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Zeros fill up the short rows. Nobody looks at what is computed from them."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=device)


def _written(by_step: Tensor, requests: Sequence[Request], kind: str) -> Tensor:
    """Of `[requests, steps, ...]`, what the requests write to this kind of buffer."""
    sources = [(i, t) for i, request in enumerate(requests) for t in request.writes[kind].values()]
    return by_step[torch.tensor(sources, dtype=torch.long, device=by_step.device).view(-1, 2).unbind(1)]


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(-1).sqrt()
