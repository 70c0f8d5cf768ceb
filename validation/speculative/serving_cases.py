"""Cases for what a server does with verify and commit: model shapes, huge pools, any batch, graphs and long runs."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from validation.decode.serving_cases import HUGE_GAP, MODEL_HEADS
from validation.harness.definitions import Case, Size
from validation.harness.layouts import cast, side_by_side
from validation.metrics import PREFILL_LIMIT
from validation.prefill.options import raw_gates, raw_qk, without
from validation.prefill.values import nan_tokens, scaled
from validation.speculative.commit_cases import FULL, PLAIN
from validation.speculative.invariance import DEPENDENT_LAUNCH, in_batches_of
from validation.speculative.recipe import Commit, Verify, case
from validation.speculative.timelines import Timeline, draft_then_plain_step, drafts_beside_plain
from validation.speculative.verify_cases import BF16, FP16, INT64, UPDATES, V_LAST, forms

LARGE = Size.LARGE
DRIFT_STEPS = 4000

# More requests than a grid's second or third axis can hold. Only the last two are not padding.
_CROWD = (*[-1] * 66_000, 2, 0)
_BATCH_SIZES = (5, *range(1, 65))


def verify_recompile_cases(base: Verify) -> Iterator[Case]:
    for name, recipe in _chosen_forms(base).items():
        sweep = (recipe.of(requests) for requests in _BATCH_SIZES)
        yield case(f"serving/no-recompiles-{name}", *sweep, procedure="recompiles", size=LARGE, memory_gib=4)


def verify_serving_cases(base: Verify) -> Iterator[Case]:
    # Graphs come last, since a capture that fails can leave the process unfit for other cases.
    for group in (_call_sequences, _hand_overs, _models, _limits, _invariance, _graphs, _drift):
        yield from group(base)


def _chosen_forms(base: Verify) -> dict[str, Verify]:
    """The form with the most options, and for the leading rule that with shared keys and those that save states."""
    every = forms(base)
    richest = list(every)[-1]
    if not base.leads:
        return {richest: every[richest]}
    chosen = {name: every[name] for name in ("table", "snapshots-tree", richest)}
    return chosen | {"shared-keys": every[richest].but(shares_keys=True)}


def _call_sequences(base: Verify) -> Iterator[Case]:
    if not base.leads:
        return
    for name, recipe in _chosen_forms(base).items():
        other = recipe.but(lengths=(1, 4, 4), slots=(0, -1, 3), seed=1)
        yield case(f"serving/rewritten-metadata-{name}", recipe, other, procedure="rewrite")
    plain = base.but(without("out"), form="folded")
    half, wide = plain.but(dtype=FP16), plain.but(index_dtype=INT64)
    yield case("serving/alternating-dtypes", plain, half, wide, plain, half, wide)
    yield case("serving/side-stream", forms(base)["folded-tree-conv"], procedure="side_stream")


def _hand_overs(base: Verify) -> Iterator[Case]:
    replay, accepted = base.but(form="replay"), (3, 0, 9)
    yield case(
        "drift/draft-then-plain-step", replay.but(lengths=(5,) * 3), procedure=draft_then_plain_step(0, accepted)
    )
    recipes = {"k64-v128": replay.but(dims=(64, 128)), "k128-v128": replay}
    if base.leads:
        recipes["v-last"] = replay.but(V_LAST)
    for name, recipe in recipes.items():
        procedure = draft_then_plain_step(70, accepted)
        yield case(f"hand-over/{name}", recipe.but(lengths=(75,) * 3), procedure=procedure, limit=PREFILL_LIMIT)


def _models(base: Verify) -> Iterator[Case]:
    heads = MODEL_HEADS[base.rule][0]
    for name, recipe in forms(base.but(heads=heads, dense=True)).items():
        if base.rule != "lightning" or name == "folded":
            yield case(f"model/{name}", recipe.of(8), recipe.of(33), size=LARGE, memory_gib=8)
    if base.rule != "lightning":
        for name, recipe in _chosen_forms(base.but(heads=(2, 8))).items():
            yield case(f"serving/races-{name}", recipe.of(129), procedure="races", size=LARGE, memory_gib=3)


def _limits(base: Verify) -> Iterator[Case]:
    if base.rule == "lightning":
        return
    layer = base.but(form="folded", conv="packed", norm=True)
    columns = side_by_side("q", "k", "v", "g", "norm.gate", "out", "beta", gap=HUGE_GAP)
    yield case("limits/huge-row-stride", layer.but(columns, heads=(2, 8), gate_dtype=BF16), size=LARGE, memory_gib=16)
    if not base.leads:
        return
    yield case("limits/66002-requests", _crowded(forms(base)["folded"]), size=LARGE, memory_gib=2)
    # N * HV is past 65,535.
    many = forms(base.but(heads=(16, 64)))["replay"].of(1024)
    yield case("limits/1024-requests", many, size=LARGE, memory_gib=20)
    # Row 4096 starts at element 2 ** 31.
    table = ([4096, 1, 4097, 2], [3, 4099, 4098, 4])
    far = forms(base.but(heads=(16, 32)))["table"].but(lengths=(4, 4), table=table, rows=4100, accepted=(1, 2))
    yield case("limits/slot-4096", far, size=LARGE, memory_gib=28)

    conv, rows = ("conv.state", "conv_windows"), {"lengths": (4, 3), "slots": (8, 1), "rows": 9}
    pages = layer.but(cast(torch.float32, *conv), side_by_side("state", *conv, *UPDATES, gap=HUGE_GAP), **rows)
    yield case("limits/huge-slot-pitch", pages, size=LARGE, memory_gib=32)
    snapshots = base.but(side_by_side("snapshots", gap=HUGE_GAP), form="snapshots", tree=True, pool_dtype=BF16, **rows)
    yield case("limits/huge-snapshot-pitch", snapshots.but(scratch_rows=(8, 1)), size=LARGE, memory_gib=16)


def _invariance(base: Verify) -> Iterator[Case]:
    def placed(recipe: Verify, requests: int) -> Verify:
        return recipe.of(requests).but(dense=True, scratch_rows=range(requests) if recipe.tree else None)

    yield case("batch/1-against-3", placed(forms(base)["folded"], 3), procedure=in_batches_of(1))
    for name, recipe in _chosen_forms(base.but(heads=(2, 8))).items():
        crowd = placed(recipe, 256)
        yield case(f"batch/1-against-256-{name}", crowd, procedure=in_batches_of(1, 37), size=LARGE, memory_gib=6)


def _graphs(base: Verify) -> Iterator[Case]:
    for name, recipe in _chosen_forms(base).items():
        captured = recipe.but(without("out"), rows=5)
        padded = captured.but(nan_tokens(1, 5), lengths=(1, 4, 4), slots=(4, -1, 0), seed=1)
        shorter = captured.but(lengths=(4, 0, 2), spare_tokens=3, slots=(0, 1, 2), seed=2)
        yield case(f"serving/graph-{name}", captured, padded, shorter, recipe.of(40), procedure="graph")

    if base.rule == "lightning":
        return
    for name, recipe in _chosen_forms(base.but(heads=(2, 8), dense=True)).items():
        for batch in (2, 129) if recipe.conv and base.leads else (32,) if recipe.form != "snapshots" else ():
            # The requests change places, and accept other tokens in each step.
            shifted = ([(n + shift) % batch for n in range(batch)] for shift in (0, 0, 1, 1))
            steps = (recipe.of(batch).but(slots=slots, seed=seed) for seed, slots in enumerate(shifted))
            yield case(f"pdl/batch-{batch}-{name}", *steps, procedure=DEPENDENT_LAUNCH, size=LARGE, memory_gib=6)


def _drift(base: Verify) -> Iterator[Case]:
    """The decay alone would give a memory of about 20,000 tokens."""
    chain = Timeline(**asdict(base))
    if base.rule == "lightning":
        chain = chain.but(scaled(g=0.001))
        tree = chain.but(tree=True)
    else:
        chain = chain.but(raw_gates(a_log=-9.0), raw_qk, gate_dtype=BF16)
        tree = chain.but(tree=True, conv="packed", norm=True)
    runs = {"replay": chain, "folded": chain, "replay-tree": tree, "folded-tree": tree}
    if base.leads:
        runs["replay-inputs"] = chain.but(inputs=True, record_dtype=BF16)
        runs["folded-shared-keys"] = chain.but(shares_keys=True)
    for name, recipe in runs.items():
        folded = name.startswith("folded")
        yield case(f"drift/6-steps-{name}", recipe.but(steps=6), procedure=drafts_beside_plain(3, folded, graph=False))
        if base.leads or not recipe.tree:
            long, procedure = recipe.but(steps=DRIFT_STEPS), drafts_beside_plain(3, folded, graph=True)
            yield case(f"drift/{DRIFT_STEPS}-steps-{name}", long, procedure=procedure, size=LARGE, memory_gib=3)


def _crowded(recipe: Verify | Commit) -> Verify | Commit:
    counts = (*[1] * (len(_CROWD) - 2), 4, 2)
    return recipe.but(lengths=counts, accepted=counts, slots=_CROWD, rows=3)


def _tracking(recipe: Commit, requests: int) -> Commit:
    """A tree with a convolution, in which every other request saves its first step."""
    rows = range(requests)
    tracked = {"track_steps": [-(n % 2) for n in rows], "track_slots": [requests + 1 + n for n in rows]}
    return recipe.of(requests).but(tree=True, conv="packed", rows=2 * requests + 1, scratch_rows=rows, **tracked)


def commit_recompile_cases() -> Iterator[Case]:
    sweep = (_tracking(PLAIN, requests) for requests in _BATCH_SIZES)
    yield case("serving/no-recompiles", *sweep, procedure="recompiles", size=LARGE, memory_gib=4)


def commit_serving_cases() -> Iterator[Case]:
    other = FULL.but(slots=(5, -1, 0), accepted=(1, 2, 2), track_slots=(2, 3, -1), track_steps=(0, 2, 0))
    yield case("serving/rewritten-metadata", FULL, other, procedure="rewrite")
    half, wide = FULL.but(record_dtype=FP16), FULL.but(index_dtype=INT64)
    yield case("serving/alternating-dtypes", FULL, half, wide, FULL, half, wide)
    yield case("serving/side-stream", FULL, procedure="side_stream")

    # The layers and heads of a model, with N * layers * HV past 65,535.
    yield case("limits/36-layers-of-57", PLAIN.but(layers=36, heads=(16, 32)).of(57), size=LARGE, memory_gib=36)
    yield case("model/kda", _tracking(PLAIN.but(rule="kda", layers=20, heads=(12, 12)), 8), size=LARGE, memory_gib=4)
    yield case("limits/66002-requests", _crowded(PLAIN), size=LARGE)
    conv = ("conv_state", "conv_windows")
    apart, pools = FULL.but(cast(torch.float32, *conv)), ("state", *conv, *UPDATES)
    layers = apart.but(side_by_side(*pools, gap=HUGE_GAP), layers=9)
    yield case("limits/huge-layer-pitch", layers, size=LARGE, memory_gib=32)
    far = {"rows": 9, "slots": (8, 1, 2), "record_rows": (0, 5, 8), "scratch_rows": (2, 8, 0)}
    pages = apart.but(side_by_side(*pools, gap=HUGE_GAP), layers=None, **far)
    yield case("limits/huge-slot-pitch", pages, size=LARGE, memory_gib=32)

    wide = PLAIN.but(heads=(2, 8))
    yield case("serving/races", _tracking(wide, 129), procedure="races", size=LARGE, memory_gib=3)
    yield case("batch/1-against-3", FULL, procedure=in_batches_of(1))
    yield case("batch/1-against-256", _tracking(wide, 256), procedure=in_batches_of(1, 37), size=LARGE, memory_gib=6)
    yield case("serving/graph", FULL, other, _tracking(PLAIN, 40), procedure="graph")
