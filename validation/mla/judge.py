"""What MLA decode and the reduction must compute and may write, and the comparison with a finished call."""

from collections.abc import Mapping

import torch
from torch import Tensor

import pla.reference
from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Region, Verdict
from validation.harness.judging import healthy, record, wrong_return
from validation.metrics import Errors, errors_beyond_rounding, state_errors


def solve_decode(arguments: Arguments) -> dict[str, Tensor]:
    """In float64, on the cache as it is stored."""
    wide: Arguments = {"q": arguments["q"].double(), "q_rotary": arguments["q_rotary"].double(), "out": None}
    return {"out": pla.reference.mla_decode(**arguments | wide)}


def solve_reduce(arguments: Arguments) -> dict[str, Tensor]:
    out = arguments["partials"].new_empty(_reduced_shape(arguments), dtype=torch.float64)
    return {"out": pla.reference.mla_splitk_reduce(**arguments | {"out": out})}


def _reduced_shape(arguments: Arguments) -> torch.Size:
    shape: torch.Size = arguments["out"].shape if "out" in arguments else arguments["partials"].shape[1:]
    return shape


def writes(arguments: Arguments) -> list[Region]:
    return [Region("out")] if "out" in arguments else []


def judge_decode(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    q = arguments["q"]
    if complaint := wrong_return(returned, q.shape, q, arguments.get("out")):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    return _verdict(case, arguments, state_errors(returned, expected["out"]))


def judge_reduce(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    like = arguments["out" if "out" in arguments else "partials"]
    if complaint := wrong_return(returned, _reduced_shape(arguments), like, arguments.get("out")):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    return _verdict(case, arguments, errors_beyond_rounding(returned, expected["out"]))


def _verdict(case: Case, arguments: Arguments, errors: Errors) -> Verdict:
    """Each (token, head) is judged alone. Where the right result is zero, any other is infinitely wrong."""
    tokens = torch.arange(len(errors.rms), device=errors.rms.device)
    if (offsets := arguments.get("cu_seqlens")) is None:
        owner, requests = tokens // arguments.get("window", 1), len(tokens)
    else:
        owner, requests = torch.bucketize(tokens, offsets.long().contiguous(), right=True) - 1, len(offsets) - 1

    def place(token: int, head: int) -> str:
        request = int(owner[token])
        return f"row {token}, head {head}, of {f'request {request}' if 0 <= request < requests else 'no request'}"

    verdict = Verdict()
    record(verdict, case, "out", errors, healthy(case, owner), place)
    return verdict
