"""Cases for the contract of decode and the layer step: shapes, dtypes, options, pools and views.

Where the rule makes no difference, GDN takes each kind of input alone, and the others take several at once.
"""

from collections.abc import Iterator

import torch

from validation.decode.recipe import Step, case, nan_requests
from validation.harness.definitions import Case, Size
from validation.harness.layouts import expanded, misaligned, side_by_side, spaced, transposed
from validation.prefill.options import final_slots, final_state, given, raw_gates, raw_qk, without
from validation.prefill.values import NAN, filled, normal, scaled

TINY = Size.TINY
V_LAST = transposed(-1, -2, "state")


def contract_cases(base: Step) -> Iterator[Case]:
    for group in (_shapes, _dtypes, _options, _pools, _padding, _views):
        yield from group(base)
    if base.rule != "lightning":
        yield from _gates(base)
    if not base.layer:
        yield from _final_pools(base)
        if base.rule != "lightning":
            yield from _qk_norm(base)


def _shapes(base: Step) -> Iterator[Case]:
    yield case("shapes/no-requests", base.but(requests=0), size=TINY)
    yield case("shapes/one-request", base.but(requests=1))
    yield case("shapes/33-requests", base.but(requests=33))
    for heads in ((1, 1), (2, 6), (3, 3), (12, 12), (30, 30)) if base.leads else ((2, 6), (3, 3)):
        yield case(f"shapes/heads-{heads[0]}-{heads[1]}", base.but(heads=heads))
    yield case("shapes/k96-v192", base.but(dims=(96, 192), requests=1), size=TINY)
    if base.leads:
        yield case("shapes/k256-v256", base.but(dims=(256, 256)))


def _dtypes(base: Step) -> Iterator[Case]:
    half = torch.float16
    yield case("dtypes/all-fp16", base.but(dtype=half, pool_dtype=half, gate_dtype=half))
    yield case("dtypes/all-bf16", base.but(pool_dtype=torch.bfloat16, gate_dtype=torch.bfloat16), size=TINY)
    if base.leads:
        yield case("dtypes/fp32", base.but(dtype=torch.float32))
        yield case("dtypes/fp64-gates", base.but(gate_dtype=torch.float64))


def _options(base: Step) -> Iterator[Case]:
    yield case("options/none", base.but(without("slots", "out")))
    yield case("options/scale", base.but(given(scale=-0.7)))
    yield case("options/pdl", base.but(given(pdl=True)))


def _gates(base: Step) -> Iterator[Case]:
    raw, bounded = base.but(raw_gates()), base.but(raw_gates(0.0, -1.0, lower_bound=-5.0))
    yield case("gates/raw", raw)
    yield case("gates/softplus-beta", base.but(raw_gates(softplus_beta=2.5)))
    yield case("gates/softplus-threshold", base.but(raw_gates(dt_bias=2.0, softplus_threshold=0.25)))
    yield case("gates/beta-scale", base.but(raw_gates(beta_scale=2.0)))
    yield case("gates/lower-bound", bounded)
    extreme = (filled(0, g=200.0, beta=200.0), filled(1, g=-200.0, beta=-200.0))
    yield case("gates/extreme-logits", raw.but(*extreme))
    yield case("gates/extreme-logits-bounded", bounded.but(*extreme))
    if not base.layer:
        awkward = (raw_gates(dtype=torch.bfloat16), misaligned("gate.A_log"), spaced("gate.dt_bias"))
        yield case("gates/misaligned-bf16-parameters", base.but(*awkward, gate_dtype=torch.float16))


def _qk_norm(base: Step) -> Iterator[Case]:
    raw = base.but(raw_qk)
    yield case("norm/ordinary", raw)
    yield case("norm/epsilon", raw.but(normal(1e-4, "q", "k")), size=TINY if base.leads else Size.SMALL)
    yield case("norm/zero", raw.but(filled(0, q=0.0), filled(1, k=0.0)))
    yield case("norm/huge", raw.but(scaled(q=1e4, k=1e4)))


def _pools(base: Step) -> Iterator[Case]:
    yield case("pools/v-last", base.but(V_LAST), size=TINY)
    yield case("pools/slot-pitch", base.but(side_by_side("state", gap=1040)))
    yield case("pools/head-major", base.but(transposed(0, 1, "state")))
    yield case("pools/v-last-bf16", base.but(V_LAST, pool_dtype=torch.bfloat16))
    if base.leads:
        yield case("pools/v-last-fp16", base.but(V_LAST, pool_dtype=torch.float16))
        yield case("pools/misaligned-and-spaced", base.but(spaced("state")), base.but(misaligned("state")),
                   procedure="alternate")  # fmt: skip


def _final_pools(base: Step) -> Iterator[Case]:
    # One cached prefix is continued three ways, and one of the results is not wanted.
    forks = base.but(final_slots(0, -1, 3), slots=(1, 1, 1), rows=4)
    v_last = transposed(-1, -2, "final_state")
    yield case("pools/shared-prefix", forks)
    yield case("pools/unlike-final-state", forks.but(final_state(4, torch.bfloat16), v_last), size=TINY)
    if not base.leads:
        return
    yield case("pools/final-state", base.but(final_state(3)))
    yield case("pools/v-last-to-k-last", forks.but(final_state(4), V_LAST, pool_dtype=torch.float16))
    padded = base.but(nan_requests(slice(2, None)), slots=(0, 2, -1, 3), rows=3)
    yield case("padding/with-final-slots", padded.but(final_state(4), final_slots(3, 4, 1, 2)))
    null_row = base.but(given(slot_zero_is_padding=True), final_slots(0, 3), rows=4)
    yield case("padding/final-slot-zero-of-the-pool", null_row)
    yield case("padding/final-slot-zero-of-a-side-buffer", null_row.but(final_state(4)))


def _padding(base: Step) -> Iterator[Case]:
    padded = base.but(nan_requests(slice(2, None)), rows=3)
    null_row = (given(slot_zero_is_padding=True), filled(0, state=NAN))
    yield case("padding/negative", padded.but(slots=(0, 2, -1, -1)))
    yield case("padding/slot-zero", padded.but(*null_row, slots=(1, 2, 0, 0)), size=TINY if base.leads else Size.SMALL)
    yield case("padding/past-the-pool", padded.but(slots=(0, 2, 3, 2**31 - 1)))
    yield case("padding/between", base.but(nan_requests(1), slots=(2, -7, 0)))
    yield case("padding/only", base.but(nan_requests(...), slots=(-1, -1)))
    yield case("padding/sick-neighbour", base.but(nan_requests(1), filled(2, state=NAN), requests=3), sick=(1,))
    if base.leads:
        # Cut to 32 bits, these would be row 1.
        yield case("padding/past-32-bits", padded.but(slots=(0, 2, 2**32 + 1, 1 - 2**32), index_dtype=torch.int64))


def _views(base: Step) -> Iterator[Case]:
    grouped = base.but(heads=(2, 4))
    gates = ("g",) if base.rule == "lightning" else ("g", "beta")
    everything = (*base.projections, *gates, "out", "slots")
    yield case("views/misaligned", grouped.but(misaligned(*everything)))
    yield case("views/spaced", grouped.but(spaced(*everything)))
    if not base.layer:
        yield case("views/packed-qkv", grouped.but(side_by_side("q", "k", "v")))
    if not base.leads:
        return
    odd_pitches = (side_by_side(*names, gap=3) for names in (base.projections, gates, ("out",)))
    yield case("views/odd-pitches", grouped.but(*odd_pitches))
    yield case("views/request-axis-inside", grouped.but(transposed(0, 1, *everything[:-1])))
    if not base.layer:
        yield case("views/expanded-qk", grouped.but(expanded(1, "q", "k")))
        yield case("views/spaced-final-slots", base.but(final_slots(3, 0), spaced("final_slots"), rows=4))
