"""`flush_ring`: its oracle, its judge and its cases."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import pla.reference
from validation.decode.oracle import in_blocks, take_rows
from validation.decode.recipe import Step, case
from validation.decode.requests import route_requests
from validation.decode.ring_cases import stored_ring_cases
from validation.decode.serving_cases import pool_limit_cases
from validation.harness.arguments import Arguments, widened
from validation.harness.definitions import Case, Random, Region, Size, Verdict
from validation.harness.judging import record, require_exact
from validation.harness.layouts import misaligned, spaced
from validation.metrics import errors_beyond_rounding
from validation.prefill.options import given, without


def solve(arguments: Arguments) -> dict[str, Tensor]:
    """For each row that is named: its true `state` in float64, and which heads have updates `pending`."""
    rows, pools = _rows(arguments), {name: arguments[name] for name in ("state", "ring")}
    states = []
    for block in in_blocks(rows, arguments["state"]):
        exact = widened(take_rows(pools, block))
        pla.reference.flush_ring(**exact)
        states.append(exact["state"])
    return {"state": torch.cat(states), "pending": arguments["ring"].fill[rows] > 0}


def writes(arguments: Arguments) -> list[Region]:
    rows = _rows(arguments)
    n, head = (arguments["ring"].fill[rows] > 0).nonzero(as_tuple=True)
    return [Region("ring.fill", rows), Region("state", (rows[n], head))]


def judge(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    verdict, rows, pending = Verdict(), _rows(arguments), expected["pending"].bool()
    errors = errors_beyond_rounding(arguments["state"][rows], expected["state"])
    record(verdict, case, "state", errors, pending, lambda i, head: f"row {int(rows[i])}, head {head}")
    require_exact(verdict, "ring.fill", arguments["ring"].fill, rows, torch.zeros_like(pending))
    return verdict


def _rows(arguments: Arguments) -> Tensor:
    routing = route_requests(arguments, len(arguments["slots" if "slots" in arguments else "state"]))
    return routing.slots[routing.live]


@dataclass(frozen=True)
class Flush(Step):
    def ordinary(self, random: Random) -> Arguments:
        arguments = super().ordinary(random)
        return {name: arguments[name] for name in ("state", "ring", "slots")}


def cases() -> Iterator[Case]:
    base = Flush("gdn").with_ring()
    per_channel, large = base.but(rule="kda"), base.but(heads=(2, 8))
    sweep = (large.but(requests=requests) for requests in (5, *range(1, 65)))
    yield case("serving/no-recompiles", *sweep, procedure="recompiles", size=Size.LARGE, memory_gib=4)

    wide = base.but(slots=(0,), rows=1, fills=(7, 3))
    yield case("golden/ordinary", wide, size=Size.TINY, golden=True)
    narrow = per_channel.but(without("slots"), dims=(16, 32), pool_dtype=torch.bfloat16)
    yield case("golden/narrow-per-channel", narrow, size=Size.TINY, golden=True)

    yield from stored_ring_cases(base)
    for each in stored_ring_cases(per_channel):
        yield replace(each, name=each.name.replace("ring/", "per-channel/"))

    yield case("options/all-rows", base.but(without("slots")))
    yield case("options/all-rows-but-zero", base.but(without("slots"), given(slot_zero_is_padding=True)))
    yield case("shapes/no-rows", base.but(requests=0), size=Size.TINY)
    yield case("shapes/heads-3", base.but(heads=(3, 3)))
    yield case("shapes/k256-v256", base.but(dims=(256, 256)))
    yield case("padding/past-32-bits", base.but(slots=(0, 2**32 + 1, 1 - 2**32), index_dtype=torch.int64))
    yield case("views/spaced-slots", base.but(spaced("slots")))
    yield case("views/misaligned-pool", base.but(misaligned("state")))
    yield from pool_limit_cases(base)

    other_rows = base.but(slots=(0, -1, 2), fills=(2, 7, 0))
    yield case("serving/rewritten-metadata", base, other_rows, procedure="rewrite")
    yield case("serving/side-stream", base, procedure="side_stream")
    yield case("serving/races", large.but(requests=129), procedure="races", size=Size.LARGE, memory_gib=2)
    yield case("serving/graph", base, other_rows, base.but(requests=40), procedure="graph")
