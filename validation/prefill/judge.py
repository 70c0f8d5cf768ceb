"""Compares a finished prefill call with the oracle, and says where it is wrong."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from pla.reference.gates import normalize
from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import Case, Verdict
from validation.harness.judging import is_aligned, is_aligned_pool, record, wrong_return
from validation.metrics import first_bad_token, output_errors, state_errors
from validation.prefill.routing import Destination, Routing, route

_CHUNK = 64


def judge(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    if complaint := wrong_return(returned, arguments["v"].shape, arguments["v"], arguments.get("out")):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    routing = route(arguments)
    healthy = torch.ones_like(routing.live)
    for sequence in case.sick:
        healthy[sequence] = False

    verdict = Verdict()
    _judge_output(verdict, case, arguments, returned, expected, routing, healthy & routing.live)
    judge_unowned_rows(verdict, returned, routing)
    tensors = named_tensors(arguments)
    if (final := routing.final) is not None:
        wanted = expected["state"] if len(final.entries) == len(healthy) else expected["state"][final.entries]
        errors = state_errors(tensors[final.pool][final.rows], wanted)
        record(verdict, case, "state", errors, healthy[final.entries], lambda i, head: _place(final, 1, i, head))
    if (saved := routing.checkpoints) is not None:
        positions = tensors["checkpoints.positions"]
        columns = positions.shape[1]

        def place(i: int, head: int) -> str:
            return f"{_place(saved, columns, i, head)}, after {int(positions.flatten()[saved.entries[i]])} tokens"

        errors = state_errors(tensors[saved.pool][saved.rows], expected["checkpoint"])
        record(verdict, case, "checkpoint", errors, healthy[saved.entries // max(columns, 1)], place)
    return verdict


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

    record(verdict, case, "out", errors, judged, place)
    if case.by_chunk:
        _judge_chunks(verdict, case, out, expected["out"], routing, judged)


def _judge_chunks(
    verdict: Verdict, case: Case, out: Tensor, expected: Tensor, routing: Routing, judged: Tensor
) -> None:
    """Over a whole sequence, a wrong stretch hides behind larger outputs or among many right ones."""
    offsets = routing.offsets.tolist()
    for sequence in judged.nonzero()[:, 0].tolist():
        begin, end = offsets[sequence : sequence + 2]
        if chunks := (end - begin) // _CHUNK:  # a shorter tail could be near zero by chance
            rows = slice(begin, begin + chunks * _CHUNK)
            actual, wanted = (x[rows].unflatten(0, (chunks, _CHUNK)).transpose(1, 2) for x in (out, expected))
            record(verdict, case, "out", state_errors(actual, wanted), None, partial(_chunk_place, sequence))


def _chunk_place(sequence: int, chunk: int, head: int) -> str:
    return f"sequence {sequence}, head {head}, tokens {chunk * _CHUNK} to {(chunk + 1) * _CHUNK - 1}"


def judge_unowned_rows(verdict: Verdict, out: Tensor, routing: Routing) -> None:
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


def cuda_may_decline(arguments: Arguments) -> bool:
    """Only for K or V other than 128, fp32 activations, or tiles that TMA cannot address."""
    tensors = named_tensors(arguments)
    q, v = tensors["q"], tensors["v"]
    if (q.shape[2], v.shape[2]) != (128, 128) or q.element_size() > 2:
        return True
    tiled = [tensors[name] for name in "qkvg" if tensors[name].dim() == 3]
    pools = [tensors[name] for name in ("state", "final_state", "checkpoints.pool") if name in tensors]
    return not (all(map(is_aligned, tiled)) and all(map(is_aligned_pool, pools)))
