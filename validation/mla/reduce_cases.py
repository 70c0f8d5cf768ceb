"""Cases for the split-K reduction."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Edit, Random, Size
from validation.harness.layouts import cast, misaligned, side_by_side, spaced, transposed
from validation.metrics import STEP_LIMIT
from validation.mla.recipe import ReduceRecipe
from validation.prefill.options import given, offsets, without
from validation.prefill.values import NAN, filled, scaled

LIMITS = {"out": STEP_LIMIT}
TINY, LARGE = Size.TINY, Size.LARGE

_INPUTS = ("partials", "maxima", "sums")
_ALL = slice(None)


def case(name: str, *recipes: ReduceRecipe, size: Size = Size.SMALL, **details: Any) -> Case:
    return Case(name, recipes, LIMITS, size, **details)


def cases() -> Iterator[Case]:
    # Recompiles come first, before others compile what they look for. Graphs come last.
    for group in (_recompiles, _golden, _shapes_and_dtypes, _empty, _ragged, _views, _limits, _serving):
        yield from group(ReduceRecipe())


def _without_sum(at: Any) -> Edit:
    return filled(at, partials=NAN, maxima=NAN, sums=0)


def _without_maximum(at: Any) -> Edit:
    return filled(at, partials=NAN, maxima=-math.inf, sums=NAN)


def _shifted(by: float) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        arguments["maxima"] += by

    return edit


def _recompiles(base: ReduceRecipe) -> Iterator[Case]:
    sweep = (base.but(partitions=200 // n, queries=(1,) * n) for n in range(1, 65))
    yield case("serving/no-recompiles", base, *sweep, procedure="recompiles", size=LARGE, memory_gib=1)


def _golden(base: ReduceRecipe) -> Iterator[Case]:
    holes = base.but(_without_sum(1), _without_maximum((3, 0)), depth=64)
    ragged = holes.but(given(base2=True, normalized=True), queries=(2, 0, 3), window=3, spare_tokens=1)
    yield case("golden/ordinary", holes.but(without("out")), size=TINY, golden=True)
    yield case("golden/ragged", ragged, size=TINY, golden=True)


def _shapes_and_dtypes(base: ReduceRecipe) -> Iterator[Case]:
    for partitions in (1, 9, 96, 600):
        yield case(f"partitions/{partitions}", base.but(partitions=partitions, depth=96))
    yield case("partitions/130", base.but(_without_sum(slice(3, 70)), partitions=130, depth=40, heads=1), size=TINY)
    for depth in (1, 100, 1160):
        yield case(f"shapes/depth-{depth}", base.but(depth=depth))
    yield case("dtypes/fp32-out", base.but(dtype=torch.float32))
    yield case("dtypes/fp16-out", base.but(dtype=torch.float16))
    yield case("dtypes/bf16-inputs", base.but(cast(torch.bfloat16, *_INPUTS), without("out")))
    yield case("dtypes/float64-statistics", base.but(cast(torch.float64, "maxima", "sums")))
    yield case("options/base-2", base.but(given(base2=True)))
    yield case("options/normalized", base.but(given(normalized=True)))
    yield case("range/maxima-1e4", base.but(_shifted(1e4)))
    yield case("range/maxima-below-1e4", base.but(_shifted(-1e4)))
    yield case("range/maxima-far-apart", base.but(scaled(maxima=200)))
    yield case("range/partials-1e6", base.but(scaled(partials=1e6)))


def _empty(base: ReduceRecipe) -> Iterator[Case]:
    yield case("empty/by-sum", base.but(_without_sum(slice(0, None, 2))))
    yield case("empty/by-maximum", base.but(_without_maximum(slice(0, None, 2))))
    yield case("empty/with-a-large-maximum", base.but(filled(1, maxima=1e30, sums=0)))
    yield case("empty/request", base.but(_without_sum((_ALL, 0)), _without_maximum((_ALL, 1, 0))), size=TINY)
    yield case("empty/no-partitions", base.but(partitions=0), size=TINY)
    yield case("empty/no-requests", base.but(queries=()))
    yield case("padding/sick-neighbour", base.but(filled((2, 1), maxima=NAN), queries=(1, 1, 1)), sick=(1,))


def _ragged(base: ReduceRecipe) -> Iterator[Case]:
    yield case("ragged/every-count", base.but(queries=(3, 0, 0, 1, 8, 2, 0), window=8, heads=3, spare_tokens=2))
    yield case("ragged/600-requests", base.but(queries=[n % 50 // 48 for n in range(600)], window=1, depth=16))
    yield case("ragged/longer-than-the-window", base.but(queries=(5, 2), window=3))
    yield case("ragged/no-requests", base.but(queries=(), window=2, spare_tokens=2))
    five = base.but(queries=(2, 3), window=4)
    yield case("ragged/rows-before-the-start", five.but(offsets(2, 4, 5)))
    yield case("ragged/offsets-past-both-ends", five.but(offsets(3 - 2**32, 2, 2**32 + 3), index_dtype=torch.int64))


def _views(base: ReduceRecipe) -> Iterator[Case]:
    ragged = base.but(queries=(2, 1), window=2)
    yield case("views/batch-first", ragged.but(transposed(0, 1, *_INPUTS, "out")))
    yield case("views/misaligned", ragged.but(misaligned(*_INPUTS, "out", "cu_seqlens")))
    yield case("views/spaced", ragged.but(spaced(*_INPUTS, "out", "cu_seqlens")))
    yield case("views/one-buffer", ragged.but(side_by_side(*_INPUTS, gap=1)))


def _limits(base: ReduceRecipe) -> Iterator[Case]:
    many = base.but(queries=(1,) * 1024, heads=128, partitions=2)
    yield case("limits/1024-requests", many, size=LARGE, memory_gib=8)
    # Partition 8 is more than 2 ** 31 elements from the first.
    far = base.but(cast(torch.bfloat16, *_INPUTS), side_by_side(*_INPUTS, gap=2**28), partitions=9)
    yield case("limits/huge-partition-pitch", far, size=LARGE, memory_gib=16)


def _serving(base: ReduceRecipe) -> Iterator[Case]:
    captured = base.but(queries=(2, 2), window=4)
    other = captured.but(_without_sum(slice(2, None)), queries=(3, 0), spare_tokens=1)
    yield case("serving/rewritten-metadata", captured, other, procedure="rewrite")
    plain = base.but(without("out"))
    half = plain.but(cast(torch.float16, "partials"))
    yield case("serving/alternating-dtypes", plain, half, plain, half, procedure="alternate")
    yield case("serving/side-stream", base, procedure="side_stream")
    crowd = base.but(partitions=264, queries=(1,) * 4, heads=16)
    yield case("serving/races", crowd, procedure="races", size=LARGE, memory_gib=2)
    yield case("serving/graph", captured, other, base.but(partitions=130, heads=16), procedure="graph")
