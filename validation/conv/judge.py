"""What the packed convolution must compute and may write, and the comparison with a finished call."""

from collections.abc import Mapping

import torch
from torch import Tensor

import pla.reference
from pla.reference import Conv
from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Region, Verdict
from validation.harness.judging import healthy, is_aligned, record, require_exact, wrong_return
from validation.metrics import errors_beyond_rounding
from validation.prefill.judge import judge_unowned_rows
from validation.prefill.routing import Routing, route


def _route(arguments: Arguments) -> Routing:
    return route(arguments | {"q": arguments["x"], "state": arguments["conv"].state})


def solve(arguments: Arguments) -> dict[str, Tensor]:
    """In float64: `out`, and the `conv.state` of each sequence that is not padding."""
    routing, conv = _route(arguments), arguments["conv"]
    sequences = torch.arange(len(routing.slots), device=conv.state.device)
    state = conv.state.new_zeros((len(sequences), *conv.state.shape[1:]), dtype=torch.float64)
    state[routing.continues] = conv.state[routing.slots[routing.continues]].double()
    out = pla.reference.causal_conv_prefill(
        arguments["x"].double(),
        Conv(conv.weight, state, conv.bias),
        cu_seqlens=routing.offsets,
        slots=torch.where(routing.live, sequences, -1),
    )
    return {"out": out, "conv.state": state[routing.live]}


def writes(arguments: Arguments) -> list[Region]:
    routing = _route(arguments)
    return [Region("conv.state", routing.slots[routing.live]), *([Region("out")] if "out" in arguments else [])]


def judge(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    x = arguments["x"]
    if complaint := wrong_return(returned, x.shape, x, arguments.get("out")):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    routing, verdict = _route(arguments), Verdict()
    owner = torch.bucketize(torch.arange(len(x), device=x.device), routing.offsets.contiguous(), right=True) - 1

    # Each token is judged alone, as one head.
    out = returned[:, None]
    errors = errors_beyond_rounding(out, expected["out"][:, None])
    record(verdict, case, "out", errors, healthy(case, owner), lambda row, _: f"row {row}, sequence {int(owner[row])}")
    judge_unowned_rows(verdict, out, routing)
    require_exact(verdict, "conv.state", arguments["conv"].state, routing.slots[routing.live], expected["conv.state"])
    return verdict


def cuda_may_decline(arguments: Arguments) -> bool:
    """Only for fp32 activations, or an x that 16-byte accesses cannot cover."""
    x = arguments["x"]
    return x.element_size() > 2 or x.shape[1] % 8 != 0 or not is_aligned(x)
