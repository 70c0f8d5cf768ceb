"""Compares a finished prefill call with the oracle, and says where it is wrong."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pla.reference.gates import normalize
from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import Case, Verdict
from validation.harness.report import percent
from validation.metrics import ELEMENT_LIMIT, Errors, first_bad_token, output_errors, state_errors
from validation.prefill.routing import Destination, Routing, route


def judge(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    if complaint := _wrong_return(arguments, returned):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    routing = route(arguments)
    healthy = torch.ones_like(routing.live)
    for sequence in case.sick:
        healthy[sequence] = False

    verdict = Verdict()
    _judge_output(verdict, case, arguments, returned, expected, routing, healthy & routing.live)
    _judge_unowned_rows(verdict, returned, routing)
    tensors = named_tensors(arguments)
    if (final := routing.final) is not None:
        wanted = expected["state"] if len(final.entries) == len(healthy) else expected["state"][final.entries]
        errors = state_errors(tensors[final.pool][final.rows], wanted)
        _record(verdict, case, "state", errors, healthy[final.entries], lambda i, head: _place(final, 1, i, head))
    if (saved := routing.checkpoints) is not None:
        positions = tensors["checkpoints.positions"]
        columns = positions.shape[1]

        def place(i: int, head: int) -> str:
            return f"{_place(saved, columns, i, head)}, after {int(positions.flatten()[saved.entries[i]])} tokens"

        errors = state_errors(tensors[saved.pool][saved.rows], expected["checkpoint"])
        _record(verdict, case, "checkpoint", errors, healthy[saved.entries // max(columns, 1)], place)
    return verdict


def _wrong_return(arguments: Arguments, returned: object) -> str | None:
    v, out = arguments["v"], arguments.get("out")
    if not isinstance(returned, Tensor):
        return f"returned {type(returned).__name__}, expected the output tensor"
    if (returned.shape, returned.dtype, returned.device) != (v.shape, v.dtype, v.device):
        return (
            f"returned {returned.dtype} {list(returned.shape)} on {returned.device}, "
            f"expected {v.dtype} {list(v.shape)} on {v.device}"
        )
    if out is not None and returned.data_ptr() != out.data_ptr():
        return "returned another tensor than the `out` that it was given"
    return None


def _judge_output(
    verdict: Verdict,
    case: Case,
    arguments: Arguments,
    out: Tensor,
    expected: Mapping[str, Tensor],
    routing: Routing,
    judged: Tensor,
) -> None:
    q = normalize(arguments["q"].double()) if arguments.get("normalize_qk") else arguments["q"]
    scale = arguments.get("scale", q.shape[2] ** -0.5)
    errors = output_errors(out, expected["out"], expected["state"], q, routing.offsets, scale)

    def place(sequence: int, head: int) -> str:
        begin, end = routing.offsets[sequence : sequence + 2].tolist()
        size, largest = float(errors.size[sequence, head]), float(errors.largest[sequence, head])
        actual, wanted = out[begin:end, head], expected["out"][begin:end, head]
        token = first_bad_token(actual, wanted, size, largest, case.limits["out"])
        return f"sequence {sequence}, head {head}, first bad token {token} of {end - begin}"

    _record(verdict, case, "out", errors, judged, place)


def _judge_unowned_rows(verdict: Verdict, out: Tensor, routing: Routing) -> None:
    """The rows of padding, and those outside the offsets, are exactly zero."""
    # Owner 0 is before the first sequence and owner N + 1 is past the last.
    owner = torch.bucketize(torch.arange(len(out), device=out.device), routing.offsets.contiguous(), right=True)
    nobody = routing.live.new_zeros(1)
    unowned = (~torch.cat([nobody, routing.live, nobody])[owner]).nonzero()[:, 0]
    bad = (out[unowned] != 0).any(-1).nonzero()
    if len(bad):
        row, head = int(unowned[bad[0, 0]]), int(bad[0, 1])
        sequence = int(owner[row]) - 1
        whose = f"padding sequence {sequence}" if 0 <= sequence < len(routing.live) else "no sequence"
        verdict.failures.append(f"out: row {row}, head {head} belongs to {whose}, and is not zero")


def _place(destination: Destination, columns: int, i: int, head: int) -> str:
    sequence, row = int(destination.entries[i]) // columns, int(destination.rows[i])
    return f"sequence {sequence}, head {head}, in row {row} of {destination.pool}"


def _record(
    verdict: Verdict, case: Case, name: str, errors: Errors, judged: Tensor, place: Callable[[int, int], str]
) -> None:
    """Notes the worst error among the `judged` rows, and describes the worst failing head."""
    rms, element = (torch.where(judged[:, None], x, 0.0) for x in (errors.rms, errors.element))
    errors, limit = errors._replace(rms=rms, element=element), case.limits[name]
    verdict.errors[name] = errors.worst
    failing = errors.failing(limit)
    if not failing.any():
        return
    i, head = divmod(int(torch.where(failing, rms, -1.0).argmax()), rms.shape[1])
    if rms[i, head].isinf():
        what = "NaN, infinite, or not zero where it must be"
    elif rms[i, head] > limit:
        what = f"RMS error {percent(float(rms[i, head]))}, limit {limit:.1%}"
    else:
        what = f"an element is off by {percent(float(element[i, head]))} of the largest, limit {ELEMENT_LIMIT:.0%}"
    verdict.failures.append(f"{name}: {place(i, head)}: {what} ({int(failing.sum())} of {failing.numel()} heads fail)")


def cuda_may_decline(arguments: Arguments) -> bool:
    """Only for K or V other than 128, fp32 activations, or tiles that TMA cannot address."""
    tensors = named_tensors(arguments)
    q, v = tensors["q"], tensors["v"]
    if (q.shape[2], v.shape[2]) != (128, 128) or q.element_size() > 2:
        return True
    tiled = [tensors[name] for name in "qkvg" if tensors[name].dim() == 3]
    pools = [tensors[name] for name in ("state", "final_state", "checkpoints.pool") if name in tensors]
    return not (all(map(_is_aligned, tiled)) and all(_is_aligned(pool) or _is_aligned(pool.mT) for pool in pools))


def _is_aligned(x: Tensor) -> bool:
    steps = [int(x.storage_offset())] + [x.stride(axis) for axis in range(x.dim() - 1) if x.shape[axis] > 1]
    return x.stride(-1) == 1 and all(step * x.element_size() % 16 == 0 for step in steps)
