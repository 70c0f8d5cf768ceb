"""Cases for the packed convolution."""

from collections.abc import Iterator
from typing import Any

import torch

from validation.conv.recipe import ConvRecipe
from validation.harness.definitions import Case, Size
from validation.harness.layouts import cast, misaligned, side_by_side, spaced, transposed
from validation.metrics import STEP_LIMIT
from validation.prefill.options import changed, given, has_initial_state, offsets, without
from validation.prefill.serving_cases import RAGGED, swept_lengths
from validation.prefill.values import NAN, filled, scaled

LIMITS = {"out": STEP_LIMIT}
TINY, LARGE = Size.TINY, Size.LARGE

_CHANNELS_LAST = transposed(-1, -2, "conv.state")
_NAN_STATE = {"conv.state": NAN}


def case(name: str, *recipes: ConvRecipe, size: Size = Size.SMALL, **details: Any) -> Case:
    return Case(name, recipes, LIMITS, size, **details)


def cases() -> Iterator[Case]:
    # Recompiles come first, before others compile what they look for. Graphs come last.
    for group in (_recompiles, _golden, _lengths, _shapes_and_dtypes, _options, _padding, _views, _limits, _serving):
        yield from group(ConvRecipe())


def _recompiles(base: ConvRecipe) -> Iterator[Case]:
    sweep = (base.but(lengths=lengths) for lengths in swept_lengths())
    yield case("serving/no-recompiles", base, *sweep, procedure="recompiles", size=LARGE, memory_gib=2)


def _golden(base: ConvRecipe) -> Iterator[Case]:
    packed = base.but(has_initial_state(1, 1, 1, 0, 1), lengths=(20, 0, 3, 5, 2), slots=(2, 0, -1, 1, 3), rows=4)
    yield case("golden/packed", packed.but(without("out"), spare_tokens=2), size=TINY, golden=True)


def _lengths(base: ConvRecipe) -> Iterator[Case]:
    yield case("lengths/shorter-than-the-filter", base.but(lengths=(1, 2, 3, 4, 1)), size=TINY)
    yield case("lengths/ragged", base.but(lengths=(1, 15, 17, 63, 65, 257, 128, 2)))
    # Sequences then begin and end at every offset within a tile of up to 64 tokens.
    yield case("lengths/every-phase", base.but(lengths=(65,) * 64, channels=128), size=Size.LONG)
    yield case("lengths/many", base.but(lengths=[n * 7 % 12 for n in range(139)] + [66]))
    yield case("lengths/empty-first", base.but(lengths=(0, 5)))
    yield case("lengths/empty-between", base.but(lengths=(5, 0, 4)))
    yield case("lengths/empty-last", base.but(lengths=(64, 0, 0)))
    yield case("lengths/empty-only", base.but(filled(x=NAN), lengths=(0,), spare_tokens=3))
    yield case("lengths/no-tokens", base.but(has_initial_state(1, 0), lengths=(0, 0)), size=TINY)
    yield case("lengths/no-sequences", base.but(filled(x=NAN), lengths=(), spare_tokens=3), size=TINY)
    yield case("lengths/rows-past-the-end", base.but(filled(slice(5, None), x=NAN), lengths=(5,), spare_tokens=200))
    yield case("lengths/rows-before-the-start", base.but(filled(slice(67), x=NAN), offsets(67, 70, 75)))
    yield case("lengths/offsets-past-both-ends", base.but(offsets(-70, 5, 2**31 - 1)))
    yield case("lengths/offsets-past-32-bits", base.but(offsets(3 - 2**32, 5, 2**32 + 9), index_dtype=torch.int64))


def _shapes_and_dtypes(base: ConvRecipe) -> Iterator[Case]:
    for channels in (8, 100, 1160):
        yield case(f"shapes/{channels}-channels", base.but(channels=channels))
    yield case("dtypes/fp16", base.but(dtype=torch.float16))
    yield case("dtypes/fp32", base.but(dtype=torch.float32))
    yield case("dtypes/fp32-state-and-weights", base.but(cast(torch.float32, "conv.state", "conv.weight", "conv.bias")))
    unlike = (cast(torch.bfloat16, "conv.state"), cast(torch.float64, "conv.weight"))
    yield case("dtypes/state-narrower-than-x", base.but(*unlike, dtype=torch.float16))
    yield case("range/inputs-1e5", base.but(scaled(x=1e5)))


def _options(base: ConvRecipe) -> Iterator[Case]:
    unbiased = base.but(changed("conv", bias=None))
    yield case("options/none", base.but(without("cu_seqlens", "slots", "out"), lengths=(70,)))
    yield case("options/no-bias", unbiased)
    yield case("range/inputs-1e-7", unbiased.but(scaled(x=1e-7, **{"conv.state": 1e-7})))
    yield case("pools/channels-last", base.but(_CHANNELS_LAST, lengths=(9, 2)), size=TINY)
    yield case("pools/odd-slot-pitch", base.but(side_by_side("conv.state", gap=3)))
    recycled = base.but(lengths=(1, 7, 65, 2, 0), slots=(0, 1, 2, 3, 4))
    fresh = (filled(slice(0, None, 2), **_NAN_STATE), has_initial_state(0, 1, 0, 1, 0))
    yield case("pools/recycled-slots", recycled.but(*fresh))


def _padding(base: ConvRecipe) -> Iterator[Case]:
    padded = base.but(filled(slice(12, None), x=NAN), lengths=(7, 5, 70, 3), rows=3)
    null_row = (given(slot_zero_is_padding=True), filled(0, **_NAN_STATE))
    yield case("padding/negative", padded.but(slots=(0, 2, -1, -1)))
    yield case("padding/slot-zero", padded.but(*null_row, slots=(1, 2, 0, 0)))
    yield case("padding/past-the-pool", padded.but(slots=(0, 2, 3, 2**31 - 1)))
    yield case("padding/past-32-bits", padded.but(slots=(0, 2, 2**32 + 1, 1 - 2**32), index_dtype=torch.int64))
    sick = base.but(filled(slice(7, 16), x=NAN), lengths=(7, 9, 5))
    yield case("padding/between", sick.but(slots=(2, -7, 0)))
    yield case("padding/sick-neighbour", sick, sick=(1,))


def _views(base: ConvRecipe) -> Iterator[Case]:
    others = ("out", "conv.state", "conv.weight", "conv.bias", "cu_seqlens", "slots", "has_initial_state")
    flagged = base.but(has_initial_state(1, 0))
    yield case("views/x-from-a-wider-projection", base.but(side_by_side("x", gap=144)))
    yield case("views/misaligned-x", base.but(misaligned("x")))
    yield case("views/tokens-last", base.but(transposed(0, 1, "x", "out")))
    yield case("views/misaligned-but-for-x", flagged.but(misaligned(*others)))
    yield case("views/spaced-but-for-x", flagged.but(spaced(*others)))


def _limits(base: ConvRecipe) -> Iterator[Case]:
    yield case("model/8192-channels", base.but(channels=8192, lengths=RAGGED), size=LARGE, memory_gib=8)
    many = base.but(channels=8192, lengths=[1 + n % 5 for n in range(2050)])
    yield case("limits/2050-sequences", many, size=LARGE, memory_gib=8)
    yield case("limits/a-million-tokens", base.but(channels=128, lengths=(2**20 + 70, 5)), size=LARGE, memory_gib=12)
    # Token 63 and slot 8 are more than 2 ** 31 elements from the first.
    apart = base.but(side_by_side("x", "out", gap=2**25 + 2**20), lengths=(65, 3))
    yield case("limits/huge-row-stride", apart, size=LARGE, memory_gib=16)
    far = base.but(side_by_side("conv.state", gap=2**28), slots=(8, 1), rows=9)
    yield case("limits/huge-slot-pitch", far, size=LARGE, memory_gib=16)


def _serving(base: ConvRecipe) -> Iterator[Case]:
    captured = base.but(lengths=(128, 128), rows=4)
    shorter = captured.but(filled(slice(70, None), x=NAN), lengths=(70, 0), spare_tokens=186, slots=(3, 0))
    padded = captured.but(lengths=(1, 255), slots=(-1, 3))
    yield case("serving/rewritten-metadata", captured, padded, procedure="rewrite")
    plain = base.but(without("out"))
    half, wide = plain.but(dtype=torch.float16), plain.but(index_dtype=torch.int64)
    yield case("serving/alternating-dtypes", plain, half, wide, plain, half, wide, procedure="alternate")
    yield case("serving/side-stream", base, procedure="side_stream")
    # A sequence's first tokens read the state that its last ones replace.
    crowd = base.but(channels=2048, lengths=RAGGED + (130, 1, 2, 64) * 8)
    yield case("serving/races", crowd, procedure="races", size=LARGE, memory_gib=4)
    yield case("serving/graph", captured, shorter, padded, base.but(lengths=(700, 65, 1, 300)), procedure="graph")
