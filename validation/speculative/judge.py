"""Compares a finished verify or commit with the oracle, and says where it is wrong."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import Case, Verdict
from validation.harness.judging import healthy, is_aligned_pool, record, require_exact, wrong_return
from validation.metrics import errors_beyond_rounding
from validation.prefill.judge import cuda_may_decline as cuda_may_decline_prefill
from validation.speculative.oracle import solve
from validation.speculative.routing import CONV_STATES, CONV_WINDOWS, RECORDS, Destination, Request, destinations, route


def judge_verify(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    if complaint := wrong_return(returned, arguments["v"].shape, arguments["v"], arguments.get("out")):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    verdict, requests = Verdict(), route(arguments)
    if arguments["state"].element_size() == 2 and any(request.entries for request in requests):
        # A folded state near a tie may round either way, and the window goes on from the one that was stored.
        expected = {**expected, **solve({name: x for name, x in arguments.items() if name not in ("accepted", "path")})}
    _judge_output(verdict, case, returned, requests, expected)
    _judge_buffers(verdict, case, arguments, requests, expected)
    return verdict


def judge_commit(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    verdict = Verdict()
    _judge_buffers(verdict, case, arguments, route(arguments), expected)
    return verdict


def _judge_output(
    verdict: Verdict, case: Case, out: Tensor, requests: Sequence[Request], expected: Mapping[str, Tensor]
) -> None:
    computed = [(token, request.number, t) for request in requests for t, token in enumerate(request.tokens)]
    tokens, owners, _ = torch.tensor(computed, dtype=torch.long, device=out.device).view(-1, 3).T

    def place(i: int, head: int) -> str:
        return f"request {computed[i][1]}, token {computed[i][2]}, head {head}"

    if computed:
        errors = errors_beyond_rounding(out[tokens], expected["out"], expected["typical"])
        record(verdict, case, "out", errors, healthy(case, owners), place)
    if len(bad := (out != 0).any(-1).index_fill(0, tokens, False).nonzero()):
        row, head = bad[0].tolist()
        verdict.failures.append(f"out: row {row}, head {head} is padding or in no window, and is not zero")


def _judge_buffers(
    verdict: Verdict, case: Case, arguments: Arguments, requests: Sequence[Request], expected: Mapping[str, Tensor]
) -> None:
    tensors, found = named_tensors(arguments), destinations(arguments, requests)
    for name in filter(found.__contains__, ("state", "snapshots", *RECORDS)):
        _judge_computed(verdict, case, name, tensors[name], found[name], expected[name])
    for kind, names in {"conv_state": CONV_STATES, "conv_windows": CONV_WINDOWS}.items():
        if parts := list(filter(found.__contains__, names)):
            channels = [tensors[name].shape[-2] for name in parts]
            for name, wanted in zip(parts, torch.split(expected[kind].flatten(0, -3), channels, 1), strict=True):
                require_exact(verdict, name, tensors[name], found[name].where, wanted)


def _judge_computed(
    verdict: Verdict, case: Case, name: str, buffer: Tensor, found: Destination, wanted: Tensor
) -> None:
    actual, heads = buffer[found.where].reshape(wanted.shape), wanted.shape[1]
    if layered := wanted.dim() == 5:
        actual, wanted, heads = actual.flatten(1, 2), wanted.flatten(1, 2), wanted.shape[2]
    floor = 0.0
    if name == "records.decays":
        # A decay scales the state, so its error counts against 1. The logarithm of one that clears it is -inf.
        cleared = actual.isneginf() & wanted.isneginf()
        actual, wanted, floor = actual.masked_fill(cleared, 0), wanted.masked_fill(cleared, 0), 1.0

    def place(i: int, head: int) -> str:
        where = ", step ".join(map(str, found.places[i]))
        layer = f"layer {head // heads}, " if layered else ""
        return f"request {found.requests[i]}, {layer}head {head % heads}, in row {where} of {name}"

    judged = healthy(case, torch.tensor(found.requests, device=buffer.device))
    result = "records" if name in RECORDS else "state"
    record(verdict, case, result, errors_beyond_rounding(actual, wanted, floor), judged, place)


def cuda_may_decline_verify(arguments: Arguments) -> bool:
    snapshots = arguments.get("snapshots")
    return cuda_may_decline_prefill(arguments) or (snapshots is not None and not is_aligned_pool(snapshots))


def cuda_may_decline_commit(arguments: Arguments) -> bool:
    state = arguments["state"]
    return state is not None and not (state.shape[-2:] == (128, 128) and is_aligned_pool(state))
