"""Cases for deferred writes. The first function serves a step and a flush alike."""

import math
from collections.abc import Iterator

import torch

from pla._options import MAX_RING_CAPACITY
from validation.decode.contract_cases import V_LAST
from validation.decode.recipe import Step, case, nan_requests
from validation.decode.requests import RING_ENTRIES
from validation.decode.timelines import ring_beside_plain
from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Random, Size
from validation.harness.layouts import misaligned, side_by_side, spaced, transposed
from validation.prefill.options import given, raw_gates, raw_qk
from validation.prefill.values import NAN, filled, scaled

DRIFT_STEPS = 10_000


def stored_ring_cases(base: Step) -> Iterator[Case]:
    ring = base.with_ring()
    yield case("ring/mixed-fills", ring, size=Size.TINY)
    yield case("ring/empty", base.with_ring(fills=(0,)))
    yield case("ring/full", base.with_ring(fills=(7,)))
    yield case("ring/every-fill", base.with_ring(fills=range(8)).but(requests=8))
    yield case("ring/counts-out-of-range", base.with_ring(fills=(-1, 8, -(2**31), 2**31 - 1, 256)))
    yield case("ring/cleared-by-an-entry", ring.but(filled((..., 0, slice(None)), **{"ring.decays": 0.0})))
    yield case("ring/padding", ring.but(slots=(3, -1, 0, 4), rows=4))
    null_row = (given(slot_zero_is_padding=True), filled(0, state=NAN))
    yield case("ring/slot-zero", ring.but(*null_row, slots=(1, 0, 2, 0), rows=3))
    yield case("ring/v-last-bf16", ring.but(V_LAST, pool_dtype=torch.bfloat16))
    yield case("ring/longest", base.with_ring(MAX_RING_CAPACITY))
    shared = base.with_shared_keys(fills=range(12)).but(heads=(2, 6), requests=6)
    yield case("ring/shared-keys", shared.but(transposed(1, 2, *RING_ENTRIES)))  # as `for_pool` lays them out
    if base.layer:
        return
    yield case("ring/spaced", ring.but(spaced(*RING_ENTRIES, "ring.fill")))
    if base.leads:
        yield case("ring/shared-keys-spaced", shared.but(spaced(*RING_ENTRIES, "ring.fill")))
        yield case("ring/shortest", base.with_ring(1))
        yield case("ring/v-last", ring.but(V_LAST))
        yield case("ring/fp16-pool", ring.but(pool_dtype=torch.float16))
        yield case("ring/k96-v192", ring.but(dims=(96, 192)))
        yield case("ring/misaligned", ring.but(misaligned(*RING_ENTRIES, "ring.fill")))
        yield case("ring/entry-major", ring.but(transposed(1, 2, *RING_ENTRIES), transposed(0, 1, "ring.fill")))
        yield case("ring/in-the-pool's-pages", ring.but(side_by_side("state", *RING_ENTRIES, gap=2)))


def ring_cases(base: Step) -> Iterator[Case]:
    yield from stored_ring_cases(base)
    ring = base.with_ring()
    yield case("ring/strong-decay", ring.but(filled(g=-100.0), filled(0, g=-math.inf)))
    yield case("ring/sick-neighbour", ring.but(nan_requests(1)), sick=(1,))
    if base.layer and base.leads:
        for group in (3, 8, 16):
            yield case(f"ring/group-{group}", ring.but(heads=(2, 2 * group)))
        yield case("ring/shared-keys-group-16", base.with_shared_keys().but(heads=(2, 32)))
    if not base.layer:
        yield case("ring/repeated-key", ring.but(_repeat_the_key))

    rings = {"": base.with_ring(fills=(0,))}
    if base.leads:
        rings["-shared-keys"] = base.with_shared_keys(fills=(0,))
    for suffix, empty in rings.items():
        yield case(f"drift/20-steps{suffix}", _timeline(empty, 20), procedure=ring_beside_plain(3, graph=False))
        yield case(
            f"drift/{DRIFT_STEPS}-steps{suffix}",
            _timeline(empty, DRIFT_STEPS),
            procedure=ring_beside_plain(3, graph=True),
            size=Size.LARGE,
            memory_gib=4,
        )


def _repeat_the_key(arguments: Arguments, random: Random) -> None:
    """Every pending entry has the key of this step."""
    arguments["ring"].keys[arguments["slots"]] = arguments["k"].float()[:, :, None]


def _timeline(base: Step, steps: int) -> Step:
    """Three requests that change places, with a memory of about 20,000 steps. One often rests, so the fills differ."""
    slots = [-1 if row == 2 and step % 4 == 0 else row for step in range(steps) for row in _rotated(step)]
    timeline = base.but(slots=slots, rows=3, heads=(2, 8))
    if base.rule == "lightning":
        return timeline.but(scaled(g=0.001))
    timeline = timeline.but(raw_gates(a_log=-9.0), gate_dtype=torch.bfloat16)
    return timeline if base.layer else timeline.but(raw_qk)


def _rotated(step: int) -> list[int]:
    return [(step + request) % 3 for request in range(3)]
