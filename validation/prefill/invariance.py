"""The procedure for `batch_invariant=True`: however the sequences are dealt out to calls, they keep their bits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from validation.harness.arguments import Arguments, first_difference, map_tensors, poisoned
from validation.harness.definitions import Script
from validation.harness.stage import Stage
from validation.harness.trial import Trial
from validation.prefill.routing import route


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a sequence, counted from its first."""

    sequence: int
    start: int
    stop: int


# From the sequences' lengths to the pieces of each call.
Schedule = Callable[[Sequence[int]], Iterator[list[Piece]]]


def alone(lengths: Sequence[int]) -> Iterator[list[Piece]]:
    return ([Piece(n, 0, length)] for n, length in enumerate(lengths))


def backwards(lengths: Sequence[int]) -> Iterator[list[Piece]]:
    yield [Piece(n, 0, length) for n, length in enumerate(lengths)][::-1]


def cut_at(*positions: int) -> Schedule:
    """As a server does with long prompts: a call takes the next piece of each sequence that has one."""

    def schedule(lengths: Sequence[int]) -> Iterator[list[Piece]]:
        for start, stop in zip((0, *positions), (*positions, max(lengths)), strict=True):
            yield [Piece(n, start, min(stop, length)) for n, length in enumerate(lengths) if length > start]

    return schedule


def same_bits(**schedules: Schedule) -> Script:
    """For a case with no padding, an fp32 pool that is updated in place, and checkpoints in a side buffer.

    A checkpoint must have the bits that a call which ends there leaves in the pool.
    """
    return Script(partial(_same_bits, schedules))


def _same_bits(schedules: Mapping[str, Schedule], trial: Trial) -> None:
    (problem,) = trial.problems
    stage = Stage(problem.arguments)
    returned = trial.call(stage.arguments)
    together = map_tensors(stage.arguments, lambda _, x: x.clone())
    trial.judge(problem, stage, returned)
    for name, schedule in schedules.items():
        if trial.verdict.failures:
            return
        if difference := next(_differences(trial, problem.arguments, schedule, together), None):
            trial.fail(f"{difference} differs from one call for all the sequences", name.replace("_", " "))


def _differences(trial: Trial, arguments: Arguments, schedule: Schedule, together: Arguments) -> Iterator[str]:
    routing = route(arguments)
    offsets, lengths = routing.offsets.tolist(), routing.offsets.diff().tolist()
    saved = together["checkpoints"]
    positions, saved_rows = saved.positions.tolist(), saved.slots.tolist()
    pool, out = arguments["state"].clone(), torch.zeros_like(together["out"])

    for pieces in schedule(lengths):
        spans = [torch.arange(offsets[n] + start, offsets[n] + stop) for n, start, stop in pieces]
        tokens = torch.cat(spans).to(out.device)
        part = _gather(arguments, pieces, tokens) | {"state": pool}
        trial.call(part)
        out[tokens] = part["out"]
        for n, _, stop in pieces:
            if stop and stop in positions[n]:
                row = saved_rows[n][positions[n].index(stop)]
                if index := first_difference(pool[routing.slots[n]], saved.pool[row]):
                    yield f"sequence {n} after {stop} tokens: state{index}"

    if index := first_difference(out, together["out"]):
        yield f"sequence {sum(offset <= index[0] for offset in offsets) - 1}: out{index}"
    if index := first_difference(pool, together["state"]):
        yield f"state{index}"


def _gather(arguments: Arguments, pieces: Sequence[Piece], tokens: Tensor) -> Arguments:
    sequences = tokens.new_tensor([piece.sequence for piece in pieces])
    # Lightning has no beta, and its g has no token axis.
    by_token = [name for name in ("q", "k", "v", "g", "beta") if name in arguments and arguments[name].dim() > 1]
    part = arguments | {name: arguments[name][tokens] for name in by_token}
    part["out"] = poisoned(part["v"].shape, part["v"].dtype, tokens.device)
    part["slots"] = arguments["slots"][sequences]
    part["cu_seqlens"] = arguments["cu_seqlens"].new_tensor([0, *accumulate(stop - start for _, start, stop in pieces)])
    # Unused entries, since leaving the argument out could cost another compilation.
    saved = arguments["checkpoints"]
    unused = torch.zeros_like(saved.positions[sequences])
    part["checkpoints"] = replace(saved, pool=saved.pool.clone(), positions=unused, slots=saved.slots[sequences])
    return part
