"""Cases for the call contract: shapes, dtypes, options, pools and views."""

from collections.abc import Iterator

import torch

from pla._contract import Rule
from validation.harness.definitions import Case, Size
from validation.harness.layouts import expanded, misaligned, side_by_side, spaced, transposed
from validation.prefill.options import (
    checkpoints,
    final_slots,
    final_state,
    given,
    has_initial_state,
    offsets,
    raw_gates,
    raw_qk,
    without,
)
from validation.prefill.recipe import Recipe, case
from validation.prefill.values import NAN, filled, nan_tokens, normal

TINY = Size.TINY


def contract_cases(rule: Rule) -> Iterator[Case]:
    base = Recipe(rule, lengths=(70, 5))
    for group in (_lengths, _shapes, _dtypes, _options, _pools, _padding, _checkpoints, _views):
        yield from group(base)
    if rule != "lightning":
        yield from _gates(base)


def _lengths(base: Recipe) -> Iterator[Case]:
    for length in (1, 15, 17, 63, 64, 65, 257):
        yield case(f"lengths/{length}", base.but(lengths=(length,)), size=TINY if length in (1, 65) else Size.SMALL)
    yield case("lengths/ragged", base.but(lengths=(1, 15, 17, 63, 65, 257, 128, 2)))
    yield case("lengths/empty-first", base.but(lengths=(0, 5)))
    yield case("lengths/empty-between", base.but(lengths=(5, 0, 4)), size=TINY)
    yield case("lengths/empty-last", base.but(lengths=(64, 0, 0)))
    yield case("lengths/empty-only", base.but(nan_tokens(0), lengths=(0,), spare_tokens=3), size=TINY)
    yield case("lengths/no-tokens", base.but(lengths=(0,)), size=TINY)
    yield case("lengths/no-sequences", base.but(nan_tokens(0), lengths=(), spare_tokens=3), size=TINY)
    yield case("lengths/rows-past-the-end", base.but(nan_tokens(5), lengths=(5,), spare_tokens=200), size=TINY)
    yield case("lengths/rows-before-the-start", base.but(nan_tokens(0, 67), offsets(67, 70, 75)))
    yield case("lengths/offsets-past-both-ends", base.but(offsets(-70, 5, 2**31 - 1)))
    yield case("lengths/offsets-past-32-bits", base.but(offsets(3 - 2**32, 5, 2**32 + 9), index_dtype=torch.int64))
    # With N = 40, a search or a prefix sum over the offsets needs more than one warp's worth of them.
    yield case("lengths/many", base.but(lengths=[n * 7 % 12 for n in range(39)] + [66]))


def _shapes(base: Recipe) -> Iterator[Case]:
    for heads in ((1, 1), (2, 6), (3, 3), (12, 12), (30, 30)):
        yield case(f"shapes/heads-{heads[0]}-{heads[1]}", base.but(heads=heads))
    yield case("shapes/k64-v128", base.but(dims=(64, 128)))
    yield case("shapes/k96-v192", base.but(dims=(96, 192), lengths=(70,)), size=TINY)
    yield case("shapes/k256-v256", base.but(dims=(256, 256), lengths=(70,)))


def _dtypes(base: Recipe) -> Iterator[Case]:
    yield case("dtypes/fp16", base.but(dtype=torch.float16), size=TINY)
    yield case("dtypes/fp32", base.but(dtype=torch.float32), size=TINY)
    yield case("dtypes/bf16-pool-and-gates", base.but(pool_dtype=torch.bfloat16, gate_dtype=torch.bfloat16))
    yield case("dtypes/fp16-pool-and-gates", base.but(pool_dtype=torch.float16, gate_dtype=torch.float16))
    yield case("dtypes/fp64-gates", base.but(gate_dtype=torch.float64))
    yield case("dtypes/int64", base.but(index_dtype=torch.int64), size=TINY)


def _options(base: Recipe) -> Iterator[Case]:
    yield case("options/none", base.but(without("cu_seqlens", "slots", "out"), lengths=(70,)), size=TINY)
    yield case("options/default-slots", base.but(without("slots")))
    yield case("options/scale", base.but(given(scale=-0.7)))
    yield case("options/no-state", base.but(given(state=None), without("slots")))
    yield case("options/no-state-but-final", base.but(given(state=None), final_state(3)))


def _gates(base: Recipe) -> Iterator[Case]:
    raw = base.but(raw_gates())
    yield case("gates/raw", raw)
    yield case("gates/softplus-beta", base.but(raw_gates(softplus_beta=2.5)))
    yield case("gates/softplus-threshold", base.but(raw_gates(softplus_threshold=0.25)))
    yield case("gates/beta-scale", base.but(raw_gates(beta_scale=2.0)))
    yield case("gates/lower-bound", base.but(raw_gates(0.0, -4.0, lower_bound=-5.0)))
    yield case("gates/bf16-parameters", base.but(raw_gates(dtype=torch.bfloat16), gate_dtype=torch.float16))
    extreme = (filled(9, g=200.0, beta=-200.0), filled(30, g=-200.0, beta=200.0))
    yield case("gates/extreme-logits", raw.but(*extreme), size=TINY)
    yield case("gates/extreme-logits-bounded", base.but(raw_gates(0.0, -4.0, lower_bound=-5.0), *extreme))
    yield case("gates/misaligned-parameters", raw.but(misaligned("gate.A_log"), spaced("gate.dt_bias")))

    yield case("norm/ordinary", base.but(raw_qk))
    yield case("norm/epsilon", base.but(raw_qk, normal(1e-4, "q", "k")), size=TINY)
    yield case("norm/zero", base.but(raw_qk, filled(slice(3, None, 4), q=0.0), filled(slice(0, None, 3), k=0.0)))
    yield case("norm/huge", base.but(raw_qk, normal(1e4, "q", "k")))


def _pools(base: Recipe) -> Iterator[Case]:
    yield case("pools/v-last", base.but(transposed(-1, -2, "state")), size=TINY)
    yield case("pools/v-last-bf16", base.but(transposed(-1, -2, "state"), pool_dtype=torch.bfloat16))
    yield case("pools/v-last-k64", base.but(transposed(-1, -2, "state"), dims=(64, 128)))
    yield case("pools/slot-pitch", base.but(side_by_side("state", gap=1040)))
    yield case("pools/head-major", base.but(transposed(0, 1, "state")))
    yield case("pools/final-state", base.but(final_state(3)))
    yield case("pools/final-slots", base.but(final_slots(0, 3), rows=4))
    # One cached prefix is continued three ways; one of the results is not wanted, and one sequence is a plain copy.
    forks = base.but(final_slots(0, -1, 3, 2), lengths=(70, 5, 9, 0), slots=(1, 1, 1, 1))
    yield case("pools/shared-prefix", forks, size=TINY)
    yield case("pools/unlike-final-state", forks.but(final_state(4, torch.bfloat16), transposed(-1, -2, "final_state")))
    recycled = base.but(lengths=(1, 7, 65, 3, 0), slots=(0, 1, 2, 3, 4))
    fresh = (filled(slice(0, None, 2), state=NAN), filled(5, state=NAN), has_initial_state(0, 1, 0, 1, 0))
    yield case("pools/recycled-slots", recycled.but(*fresh), size=TINY)


def _padding(base: Recipe) -> Iterator[Case]:
    padded = base.but(nan_tokens(12), lengths=(7, 5, 70, 3), rows=3)
    null_row = (given(slot_zero_is_padding=True), filled(0, state=NAN))
    yield case("padding/negative", padded.but(slots=(0, 2, -1, -1)), size=TINY)
    yield case("padding/slot-zero", padded.but(*null_row, slots=(1, 2, 0, 0)), size=TINY)
    yield case("padding/past-the-pool", padded.but(slots=(0, 2, 3, 2**31 - 1)))
    # Cut to 32 bits, these would be row 1.
    yield case("padding/past-32-bits", padded.but(slots=(0, 2, 2**32 + 1, 1 - 2**32), index_dtype=torch.int64))
    yield case("padding/between", base.but(nan_tokens(7, 77), lengths=(7, 70, 5), slots=(2, -7, 0)))
    yield case("padding/with-final-slots", padded.but(final_state(4), final_slots(3, 4, 1, 2), slots=(0, 2, -1, 3)))
    three = base.but(lengths=(7, 9, 5))
    yield case("padding/sick-neighbour", three.but(nan_tokens(7, 16)), sick=(1,), size=TINY)
    yield case("padding/infinite-neighbour", three.but(filled(slice(7, 16), k=torch.inf, v=-torch.inf)), sick=(1,))


def _checkpoints(base: Recipe) -> Iterator[Case]:
    one = base.but(lengths=(130,))
    yield case("checkpoints/in-the-pool", one.but(checkpoints([[128]], [[0]])), size=TINY)
    yield case("checkpoints/side-buffer", one.but(checkpoints([[128]], [[1]], side_rows=2)))
    yield case("checkpoints/at-the-end", base.but(checkpoints([[128]], [[0]]), lengths=(128,)))
    unlike = (checkpoints([[64]], [[1]], 2, torch.bfloat16), transposed(-1, -2, "checkpoints.pool"))
    yield case("checkpoints/unlike-pool", one.but(*unlike))

    three = base.but(lengths=(5, 260, 130), slots=(1, 2, 3), rows=12)
    positions = [[0, 0, 0, 0, 0], [256, 64, 192, 64, 128], [0, 128, 0, 64, 0]]
    slots = [[0, 0, 0, 0, 0], [4, 9, 6, 7, 11], [10, 5, 10, 8, 10]]
    yield case("checkpoints/many-unordered", three.but(checkpoints(positions, slots)))
    # Past the end, not a multiple of 64, negative, outside the pool, or of a padded sequence: only row 9 is written.
    positions = [[64, 0, 5, -64], [320, 100, 64, 128], [64, 128, 0, 0]]
    slots = [[4, 5, 6, 7], [8, 10, -1, 9], [11, 12, 0, 0]]
    yield case("checkpoints/unused-entries", three.but(checkpoints(positions, slots), slots=(1, 2, -1)))
    yield case("checkpoints/past-the-pool", one.but(checkpoints([[64, 128]], [[2, 0]], side_rows=2)))
    null_row = one.but(given(slot_zero_is_padding=True), rows=3)
    yield case("checkpoints/slot-zero-of-the-pool", null_row.but(checkpoints([[64, 128]], [[0, 2]])))
    yield case("checkpoints/slot-zero-of-a-side-buffer", null_row.but(checkpoints([[64]], [[0]], side_rows=1)))
    every_chunk = checkpoints([range(4096, 0, -64)], [range(64)], side_rows=64)
    yield case("checkpoints/every-chunk", base.but(every_chunk, lengths=(4100,)), size=Size.LONG)
    # More entries in use than a kernel searches at once, with the earliest position among the first.
    crowded = checkpoints([[64] + [128] * 127], [[0] + [-1] * 126 + [1]], side_rows=2)
    yield case("checkpoints/128-entries", one.but(crowded))


def _views(base: Recipe) -> Iterator[Case]:
    grouped = base.but(heads=(2, 4))
    gates = ("g",) if base.rule == "lightning" else ("g", "beta")
    scalar_gates = gates[1:] if base.rule == "kda" else gates
    yield case("views/packed-qkv", grouped.but(side_by_side("q", "k", "v"), lengths=(20, 5)), size=TINY)
    yield case("views/gates-from-one-projection", grouped.but(side_by_side(*gates, gap=3)))
    yield case("views/head-major", grouped.but(transposed(0, 1, "q", "k", "v", "out")))
    if base.rule != "lightning":
        yield case("views/head-major-gates", grouped.but(transposed(0, 1, *gates)))
    yield case("views/expanded-qk", grouped.but(expanded(1, "q", "k")))
    yield case("views/out-with-odd-pitch", base.but(side_by_side("out", gap=3)))
    yield case("views/spaced-out", base.but(spaced("out")))
    yield case("views/misaligned-gates-and-out", base.but(misaligned(*scalar_gates, "out")), size=TINY)
    yield case("views/misaligned-qkv", base.but(misaligned("q", "k", "v")))
    yield case("views/misaligned-pool", base.but(misaligned("state")))
    yield case("views/spaced-qkv-and-pool", base.but(spaced("q", "k", "v", "state")))

    indices = ("cu_seqlens", "slots", "final_slots", "has_initial_state", "checkpoints.positions", "checkpoints.slots")
    indexed = base.but(final_slots(3, 0), has_initial_state(1, 0), checkpoints([[0, 64], [0, 0]], [[5, 4], [5, 5]]))
    yield case("views/spaced-indices", indexed.but(spaced(*indices), rows=6))
    yield case("views/misaligned-indices", indexed.but(misaligned(*indices), rows=6))
