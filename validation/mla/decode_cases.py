"""Cases for MLA decode."""

from collections.abc import Iterator
from typing import Any

import torch

from validation.harness.arguments import Arguments, map_tensors
from validation.harness.definitions import Case, Edit, Random, Script, Size
from validation.harness.layouts import expanded, misaligned, side_by_side, spaced, transposed
from validation.harness.stage import Stage
from validation.harness.trial import Trial
from validation.metrics import MLA_LIMIT
from validation.mla.recipe import MlaRecipe
from validation.prefill.options import given, offsets, without
from validation.prefill.serving_cases import RAGGED, swept_lengths
from validation.prefill.values import NAN, filled, scaled

LIMITS = {"out": MLA_LIMIT}
TINY, LONG, LARGE = Size.TINY, Size.LONG, Size.LARGE

_CACHE = ("cache.content", "cache.rotary")
_INDICES = ("page_table", "lengths", "cu_seqlens")
_NAN_QUERIES = {"q": NAN, "q_rotary": NAN}


def case(name: str, *recipes: MlaRecipe, size: Size = Size.SMALL, **details: Any) -> Case:
    return Case(name, recipes, LIMITS, size, **details)


def cases() -> Iterator[Case]:
    # Recompiles come first, before others compile what they look for. Graphs come last.
    for group in (_recompiles, _golden, _lengths, _drafts, _shapes, _pages, _range, _views, _limits, _serving):
        yield from group(MlaRecipe())


def _separate_buffers(arguments: Arguments, random: Random) -> None:
    arguments.update(map_tensors(arguments, lambda _, x: x.contiguous()))


def _entries(name: str, values: dict[Any, int]) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for place, value in values.items():
            arguments[name][place] = value

    return edit


def _one_token_repeated(arguments: Arguments, random: Random) -> None:
    """All weights but the first are equal, so their roundings do not average out."""
    cache, first_page = arguments["cache"], arguments["page_table"][0, 0]
    cache.content.copy_(random.normal(cache.content.shape[2]))
    cache.rotary.zero_()
    cache.rotary[first_page, 0] = random.normal(cache.rotary.shape[2]).to(cache.rotary.dtype)


def _recompiles(base: MlaRecipe) -> Iterator[Case]:
    sweep = (base.but(lengths=lengths) for lengths in swept_lengths())
    yield case("serving/no-recompiles", base, *sweep, procedure="recompiles", size=LARGE, memory_gib=4)


def _golden(base: MlaRecipe) -> Iterator[Case]:
    small = base.but(_separate_buffers, without("out"), heads=2, page_size=16)
    drafts = small.but(_entries("page_table", {(0, 1): -1}), lengths=(70, 0, 9, 3), queries=(3, 1, 0, 2), window=3)
    yield case("golden/ordinary", small.but(lengths=(70, 5)), size=TINY, golden=True)
    yield case("golden/fp8-drafts", drafts.but(fp8=True, size_range=4, spare_tokens=1), size=TINY, golden=True)


def _lengths(base: MlaRecipe) -> Iterator[Case]:
    ragged = base.but(lengths=(1, 15, 17, 31, 32, 33, 63, 64, 65, 257))
    yield case("lengths/ragged", ragged)
    yield case("lengths/ragged-fp8", ragged.but(fp8=True, size_range=4))
    yield case("lengths/empty", base.but(filled(slice(0, None, 2), **_NAN_QUERIES), lengths=(0, 5, 0)), size=TINY)
    yield case("lengths/no-requests", base.but(lengths=()), size=TINY)
    yield case("lengths/no-pages", base.but(lengths=(0, 0), pages=0, table_width=0, heads=1), size=TINY)
    yield case("lengths/far-below-the-table", base.but(lengths=(300,), table_width=4096))
    yield case("lengths/one-long-among-short", base.but(lengths=(3, 2000, 70, 1)))
    yield case("lengths/300-requests", base.but(lengths=[1 + n * 7 % 90 for n in range(300)], heads=1), size=LONG)
    full = base.but(lengths=(128, 128, 5), table_width=2)
    yield case("lengths/out-of-range", full.but(_entries("lengths", {0: 129, 1: 2**31 - 1, 2: -3})))
    wide = full.but(_entries("lengths", {0: 2**32 + 5, 2: 5 - 2**32}), index_dtype=torch.int64)
    yield case("lengths/past-32-bits", wide)
    for partitions in (1, 3, 130):
        yield case(f"partitions/{partitions}", base.but(given(partitions=partitions), lengths=(450, 5), heads=2))


def _drafts(base: MlaRecipe) -> Iterator[Case]:
    # The last tile or partition of these is seen by only some of the queries.
    ragged = base.but(lengths=(66, 130, 8, 33, 40), queries=(4, 8, 8, 2, 0), window=8)
    yield case("drafts/uniform", base.but(lengths=(65, 3), window=3, heads=3), size=TINY)
    yield case("drafts/ragged", ragged)
    yield case("drafts/ragged-fp8", ragged.but(fp8=True, size_range=4))
    yield case("drafts/every-count", base.but(lengths=range(60, 69), queries=range(9), window=8, heads=5))
    yield case("drafts/fewer-cached-than-queried", base.but(lengths=(2, 40), window=4))
    yield case("drafts/longer-than-the-window", base.but(queries=(5, 2), window=3))
    spare = base.but(filled(slice(3, None), **_NAN_QUERIES), queries=(1, 2), window=2, spare_tokens=3)
    yield case("drafts/rows-past-the-end", spare)
    yield case("drafts/no-tokens", base.but(queries=(0, 0), window=2))
    yield case("drafts/no-requests", base.but(lengths=(), queries=(), spare_tokens=2))
    five = base.but(queries=(2, 3), window=4)
    yield case("drafts/rows-before-the-start", five.but(filled(slice(2), **_NAN_QUERIES), offsets(2, 4, 5)))
    yield case("drafts/offsets-past-both-ends", five.but(offsets(3 - 2**32, 2, 2**32 + 3), index_dtype=torch.int64))


def _shapes(base: MlaRecipe) -> Iterator[Case]:
    for heads in (1, 12, 30, 128):
        yield case(f"shapes/{heads}-heads", base.but(heads=heads))
    yield case("dtypes/fp16", base.but(dtype=torch.float16))
    yield case("dtypes/fp16-with-fp8", base.but(dtype=torch.float16, fp8=True, size_range=4))
    yield case("options/negative-scale", base.but(given(scale=-0.02), without("out", "window")))
    yield case("options/zero-scale", base.but(given(scale=0.0)))


def _pages(base: MlaRecipe) -> Iterator[Case]:
    for page_size in (1, 48, 256):
        yield case(f"pages/of-{page_size}", base.but(page_size=page_size))
    yield case("pages/shared-prefix", base.but(expanded(0, "page_table"), lengths=(150, 70, 64)))
    three = base.but(lengths=(150, 5, 70), pages=8)
    outside = _entries("page_table", {(0, 0): -1, (0, 2): 8, (1, 0): 2**31 - 1, (2, 1): -(2**31)})
    yield case("pages/outside-the-cache", three.but(outside, heads=2), size=TINY)
    yield case("pages/outside-the-cache-fp8", three.but(outside, fp8=True))
    wide = _entries("page_table", {(0, 1): 2**32 + 1, (2, 0): 1 - 2**32})
    yield case("pages/past-32-bits", base.but(wide, lengths=(150, 5, 70), page_size=16, index_dtype=torch.int64))
    sick = base.but(filled(1, **_NAN_QUERIES), _entries("page_table", {(2, 0): 0}), lengths=(70, 9, 5, 100))
    yield case("padding/sick-neighbours", sick, sick=(1, 2))


def _range(base: MlaRecipe) -> Iterator[Case]:
    fp8 = base.but(fp8=True)
    for suffix, recipe, content in (("", base, "cache.content"), ("-fp8", fp8, "cache.scales")):
        yield case(f"range/sharp-scores{suffix}", recipe.but(scaled(q=30)))
        yield case(f"range/content-1e6{suffix}", recipe.but(scaled(q=1e-6, **{content: 1e6})))
        yield case(f"range/content-1e-7{suffix}", recipe.but(scaled(q=1e7, **{content: 1e-7})))
        yield case(f"range/zero-queries{suffix}", recipe.but(filled(q=0)))
    yield case("range/scales-far-apart", fp8.but(size_range=40))
    yield case("range/zero-scales", fp8.but(scaled((slice(None), slice(0, None, 2)), **{"cache.scales": 0})))
    # Every score is then below -100, where an exponential is zero unless the maximum is taken from it.
    yield case("range/all-scores-low", base.but(filled((..., 0), q_rotary=-64, **{"cache.rotary": 40})))
    yield case("correlated/one-token-repeated", base.but(_one_token_repeated, lengths=(300,), heads=64))


def _views(base: MlaRecipe) -> Iterator[Case]:
    ragged = base.but(queries=(1, 1))
    fp8 = ragged.but(fp8=True, size_range=4)
    yield case("views/separate-buffers", fp8.but(_separate_buffers))
    yield case("views/packed-queries", base.but(side_by_side("q", "q_rotary", "out", gap=16)))
    yield case("views/heads-first", base.but(transposed(0, 1, "q", "q_rotary", "out", "page_table", *_CACHE)))
    for name, layout in (("misaligned", misaligned), ("spaced", spaced)):
        yield case(f"views/{name}", ragged.but(layout("q", "q_rotary", "out", *_CACHE, *_INDICES)))
        yield case(f"views/{name}-fp8", fp8.but(layout(*_CACHE, "cache.scales")))


def _limits(base: MlaRecipe) -> Iterator[Case]:
    for suffix, recipe in (("", base), ("-fp8", base.but(fp8=True, size_range=4))):
        yield case(f"model/64x8k{suffix}", recipe.but(lengths=(8192,) * 64), size=LARGE, memory_gib=8)
        yield case(f"model/1x128k{suffix}", recipe.but(lengths=(131072,)), size=LARGE, memory_gib=8)
        drafts = recipe.but(lengths=RAGGED, queries=(4, 1, 3, 4, 2, 4), window=4, heads=128)
        yield case(f"model/128-heads-of-drafts{suffix}", drafts, size=LARGE, memory_gib=4)
    yield case("model/one-long-among-short", base.but(lengths=(2048,) * 63 + (131072,)), size=LARGE, memory_gib=8)
    yield case("model/several-waves", base.but(lengths=(400_000, 70) * 3), size=LARGE, memory_gib=24)
    many = base.but(lengths=[1 + n % 70 for n in range(1024)], heads=64)
    yield case("limits/1024-requests", many, size=LARGE, memory_gib=4)
    # Page 8 and query 63 are more than 2 ** 31 elements from the first.
    far = base.but(side_by_side(*_CACHE, gap=2**28), lengths=(400, 5))
    yield case("limits/huge-page-pitch", far, size=LARGE, memory_gib=16)
    apart = base.but(side_by_side("q", "q_rotary", "out", gap=2**25 + 2**20), lengths=(9,) * 65)
    yield case("limits/huge-row-stride", apart, size=LARGE, memory_gib=16)


def _alone_and_together(trial: Trial) -> None:
    """With `partitions`, a request has the same bits alone, and with a narrower page table."""
    (problem,) = trial.problems
    stage = Stage(problem.arguments)
    together = trial.judge(problem, stage, trial.call(stage.arguments))
    stage.reset()
    arguments = stage.arguments
    for n, length in enumerate(arguments["lengths"].tolist()):
        own = {name: arguments[name][n : n + 1] for name in ("q", "q_rotary", "lengths", "out")}
        own["page_table"] = arguments["page_table"][n : n + 1, : -(-length // arguments["cache"].content.shape[1])]
        trial.call(arguments | own)
    trial.compare(problem, stage, arguments["out"], together, "each request alone")


def _serving(base: MlaRecipe) -> Iterator[Case]:
    fixed = base.but(given(partitions=4), lengths=[700] + [1 + n * 37 % 300 for n in range(23)])
    yield case("batch/fixed-partitions", fixed, procedure=Script(_alone_and_together))
    captured = base.but(lengths=(128, 128), queries=(2, 2), window=4, pages=40, table_width=32)
    shorter = captured.but(lengths=(70, 0), queries=(1, 0), spare_tokens=3)
    longer = captured.but(lengths=(1, 2000), queries=(1, 3))
    yield case("serving/rewritten-metadata", captured, longer, procedure="rewrite")
    plain = base.but(without("out"))
    others = (plain.but(dtype=torch.float16), plain.but(index_dtype=torch.int64), plain.but(fp8=True))
    yield case("serving/alternating-dtypes", plain, *others, plain, *others, procedure="alternate")
    yield case("serving/side-stream", base, procedure="side_stream")
    for suffix, crowd in (("", base), ("-fp8", base.but(fp8=True)), ("-drafts", base.but(window=4))):
        yield case(f"serving/races{suffix}", crowd.but(lengths=RAGGED * 6), procedure="races", size=LARGE, memory_gib=4)
    yield case("serving/graph", captured, shorter, longer, base.but(lengths=RAGGED), procedure="graph")
