"""Cases for what a server does with decode: model shapes, huge pools, any batch, graphs, streams and early launch."""

from collections.abc import Iterator

import torch

from pla._contract import Rule
from validation.decode.contract_cases import V_LAST
from validation.decode.invariance import DEPENDENT_LAUNCH, EVERY_CONFIGURATION, in_batches_of
from validation.decode.layer_cases import CHANNELS_LAST, GROUPS
from validation.decode.recipe import Step, case, nan_requests
from validation.decode.requests import RING_ENTRIES
from validation.decode.timelines import steps_between_prefills
from validation.harness.definitions import Case, Size
from validation.harness.layouts import cast, misaligned, side_by_side, transposed
from validation.metrics import PREFILL_LIMIT
from validation.prefill.options import final_state, without

LARGE = Size.LARGE

MODEL_HEADS: dict[Rule, tuple[tuple[int, int], ...]] = {
    "gdn": ((16, 32), (16, 48), (2, 8)),
    "kda": ((12, 12), (96, 96)),
    "lightning": ((64, 64),),
}

# With this many elements between rows, row 8 starts past element 2 ** 31.
HUGE_GAP = 2**28


def recompile_cases(base: Step) -> Iterator[Case]:
    model = base.as_a_model_calls()
    sweep = (model.but(requests=requests) for requests in (5, *range(1, 65)))
    yield case("serving/no-recompiles", *sweep, procedure="recompiles", size=LARGE, memory_gib=4)


def serving_cases(base: Step) -> Iterator[Case]:
    # Graphs come last, since a capture that fails can leave the process unfit for other cases.
    for group in (_call_sequences, _hand_overs, _models, _limits, _invariance, _graphs):
        yield from group(base)


def _call_sequences(base: Step) -> Iterator[Case]:
    yield case("serving/rewritten-metadata", base, base.but(slots=(0, -1)), procedure="rewrite")
    if base.leads:
        plain = base.but(without("out"))
        half, wide = plain.but(dtype=torch.float16), plain.but(index_dtype=torch.int64)
        yield case("serving/alternating-dtypes", plain, half, wide, plain, half, wide, procedure="alternate")
        yield case("serving/side-stream", base, procedure="side_stream")


def _hand_overs(base: Step) -> Iterator[Case]:
    lengths, steps, resumed = (70, 2), 4, 9  # one prompt is shorter than the convolution
    timeline = base.but(slots=[2] * (lengths[0] + steps + resumed) + [0] * (lengths[1] + steps + resumed), rows=3)
    recipes = {"k128-v128": timeline, "k64-v128": timeline.but(dims=(64, 128))}
    if base.leads:
        recipes["v-last"] = timeline.but(V_LAST)
    for name, recipe in recipes.items():
        procedure = steps_between_prefills(lengths, steps, resumed)
        yield case(f"hand-over/{name}", recipe, procedure=procedure, limit=PREFILL_LIMIT)


def _models(base: Step) -> Iterator[Case]:
    model = base.as_a_model_calls()
    yield case("model/small", model)
    for heads in MODEL_HEADS[base.rule]:
        batches = (model.but(heads=heads, requests=requests) for requests in (1, 8, 64))
        yield case(f"model/{heads[0]}-{heads[1]}", *batches, procedure="alternate", size=LARGE, memory_gib=8)

    if base.rule != "lightning":
        yield case("serving/races", model.but(requests=129), procedure="races", size=LARGE, memory_gib=2)
    if base.leads:
        ring = model.with_ring().but(requests=129)
        yield case("serving/races-with-a-ring", ring, procedure="races", size=LARGE, memory_gib=2)
        shared = model.with_shared_keys().but(requests=32)  # a single round of blocks, which `cuda` queues differently
        yield case("serving/races-with-shared-keys", shared, procedure="races", size=LARGE, memory_gib=2)
    if base.leads and base.layer:
        crowd = base.but(heads=(2, 32), requests=33)
        yield case("serving/races-in-a-group-of-16", crowd, procedure="races", size=LARGE, memory_gib=2)


def pool_limit_cases(base: Step) -> Iterator[Case]:
    wide = base.but(heads=(16, 32))
    # N * HV is past 65,535, the most that a grid's second or third axis can hold.
    yield case("limits/1024-requests", wide.but(heads=(16, 64), requests=1024), size=LARGE, memory_gib=36)
    # Row 4096 starts at element 2 ** 31.
    yield case("limits/slot-4096", wide.but(slots=(4096, 1), rows=4098), size=LARGE, memory_gib=28)
    pages = base.with_ring().but(heads=(2, 8), slots=(8, 1), rows=9)
    pools: tuple[str, ...] = ("state", *RING_ENTRIES)
    if base.layer:
        pages, pools = pages.but(cast(torch.float32, "conv.state")), ("conv.state", *pools)
    yield case("limits/huge-slot-pitch", pages.but(side_by_side(*pools, gap=HUGE_GAP)), size=LARGE, memory_gib=32)


def _limits(base: Step) -> Iterator[Case]:
    if base.leads:
        yield from pool_limit_cases(base)
    if base.rule != "lightning":
        columns = (*base.projections, *(("norm.gate",) if base.layer else ()), "out", "g", "beta")
        apart = base.but(side_by_side(*columns, gap=HUGE_GAP), heads=(2, 8), requests=9, gate_dtype=torch.bfloat16)
        yield case("limits/huge-row-stride", apart, size=LARGE, memory_gib=16)


def _invariance(base: Step) -> Iterator[Case]:
    model = base.as_a_model_calls()
    yield case("batch/1-against-3", base.but(requests=3), procedure=in_batches_of(1))
    batches = {"": model, "-with-a-ring": model.with_ring()}
    if base.leads:
        batches["-v-last-bf16"] = base.but(V_LAST, pool_dtype=torch.bfloat16)
        batches["-v-last-shared-keys"] = model.with_shared_keys().but(V_LAST)
    for suffix, recipe in batches.items():
        crowd = recipe.but(requests=256)
        yield case(f"batch/1-against-256{suffix}", crowd, procedure=in_batches_of(1, 37), size=LARGE, memory_gib=3)

    # Only `cuda` runs these, so their variety costs no Triton compilation.
    padded = model.but(slots=(3, -1, 0), rows=4)
    pools = [padded, padded.but(V_LAST), padded.but(pool_dtype=torch.bfloat16)]
    pools.append(padded.but(V_LAST, dtype=torch.float16, pool_dtype=torch.float16))
    pools += [padded.but(V_LAST, pool_dtype=torch.bfloat16), padded.but(V_LAST, dtype=torch.float16)]
    configured = {"pools": pools, "rings": [recipe.with_ring() for recipe in pools[:3]]}
    configured["shared-keys"] = [recipe.with_shared_keys() for recipe in pools[:3]]
    # A wide copy needs each vector's start and its pitch aligned.
    awkward = (edit for name in RING_ENTRIES for edit in (misaligned(name), side_by_side(name, gap=2)))
    configured["misaligned-rings"] = [padded.with_ring().but(edit) for edit in awkward]
    if base.leads and base.layer:
        grouped = [padded.but(CHANNELS_LAST, heads=(2, 2 * group)) for group in GROUPS]
        configured["groups"] = [*grouped, *(recipe.but(V_LAST) for recipe in grouped)]
    elif base.leads:
        elsewhere = padded.but(final_state(4, torch.bfloat16))
        configured["final-state"] = [elsewhere.but(transposed(-1, -2, "final_state")), elsewhere.but(V_LAST)]
    for name, recipes in configured.items():
        yield case(f"configurations/{name}", *recipes, procedure=EVERY_CONFIGURATION, size=LARGE)


def _graphs(base: Step) -> Iterator[Case]:
    model = base.as_a_model_calls()
    for suffix, recipe in {"": model, "-with-a-ring": model.with_ring()}.items():
        captured = recipe.but(without("out"), slots=(0, 1, 2), rows=5)
        replays = (captured.but(nan_requests(1), slots=(4, -1, 0)), captured.but(slots=(3, 2, 1), fills=(7, 6, 0)))
        yield case(f"serving/graph{suffix}", captured, *replays, recipe.but(requests=40), procedure="graph")

        for batch in (1, 32, 129) if base.leads or not suffix else (32,):
            # Every other step has the slots of the one before it.
            shifted = ([(n + shift) % (batch + 1) for n in range(batch)] for shift in (0, 0, 1, 1))
            steps = (recipe.but(slots=slots) for slots in shifted)
            yield case(f"pdl/batch-{batch}{suffix}", *steps, procedure=DEPENDENT_LAUNCH, size=LARGE, memory_gib=2)
