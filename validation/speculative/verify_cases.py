"""Cases for the contract of verify: its forms, windows, edges, types, views and hard values.

Each set of options can cost a compilation, so a case changes several at once, and the hard indices and values reuse
the options of `forms`.
"""

import math
from collections.abc import Iterator

import torch

from pla.reference import Records, UpdateRing
from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Random, Size
from validation.harness.layouts import cast, expanded, misaligned, side_by_side, spaced, transposed
from validation.prefill.options import changed, given, offsets, raw_gates, raw_qk, without
from validation.prefill.recipe import STATE_SIZE
from validation.prefill.values import NAN, correlated_keys, filled, nan_tokens, normal, one_hot_keys, scaled, uniform
from validation.speculative.recipe import Verify, case, narrowed
from validation.speculative.routing import RECORDS

TINY = Size.TINY
BF16, FP16, INT64 = torch.bfloat16, torch.float16, torch.int64
V_LAST = transposed(-1, -2, "state")
V_LAST_SNAPSHOTS = transposed(-1, -2, "state", "snapshots")
UPDATES = RECORDS[:3]

# Cut to 32 bits, these would be 1.
WRAPS_UP, WRAPS_DOWN = 2**32 + 1, 1 - 2**32


def forms(base: Verify) -> dict[str, Verify]:
    """One set of options for each way to call it."""
    model = base.as_a_model_calls()
    found = {
        "table": model.but(form="table"),
        "snapshots-tree": model.but(form="snapshots", tree=True),
        "replay": model.but(form="replay"),
        "folded": model.but(form="folded"),
    }
    if base.rule != "lightning":
        found["folded-tree-conv"] = model.but(form="folded", tree=True, conv="packed", norm=True)
    return found


def verify_cases(base: Verify) -> Iterator[Case]:
    for group in (_golden, _forms, _windows, _edges, _options, _shared_keys, _values):
        yield from group(base)
    if base.leads:
        yield from _hard_indices(base)
        yield from _layouts(base)
    if base.rule != "lightning":
        yield from _convolution(base)


def _golden(base: Verify) -> Iterator[Case]:
    delta = base.rule != "lightning"
    plain = base.but(without("out"), *((raw_gates(), raw_qk) if delta else ()))
    narrow = plain.but(heads=(1, 2), dims=(16, 32), lengths=(3, 2, 4), slots=(2, -1, 0), rows=3, accepted=(2, 1, 3))
    recipes = {
        "folded": plain.but(form="folded", heads=(1, 1), lengths=(4,), slots=(0,), rows=1, accepted=(3,)),
        "narrow-table": narrow.but(given(scale=0.5), form="table", dtype=FP16),
    }
    if delta:
        recipes["narrow-tree"] = narrow.but(form="snapshots", tree=True, conv="split", scratch_rows=(1, 2, 0))
        recipes["narrow-inputs"] = narrow.but(form="folded", tree=True, conv="packed", norm=True, inputs=True)
    if base.leads:
        recipes["narrow-shared-keys"] = narrow.but(form="folded", heads=(2, 4), shares_keys=True)
    for name, recipe in recipes.items():
        yield case(f"golden/{name}", recipe, size=TINY if base.leads or name == "folded" else Size.SMALL, golden=True)


def _forms(base: Verify) -> Iterator[Case]:
    for name, recipe in forms(base).items():
        yield case(f"forms/{name}", recipe)
    yield case("forms/output-only", base.but(without("slots", "out"), dense=True))
    yield case("forms/update-state", base.but(given(update_state=True), lengths=(4, 0, 1), tree=base.leads))
    if base.leads:
        yield case("forms/table-tree", base.but(without("accepted"), form="table", tree=True, dense=True))
        both = base.but(given(update_state=True), form="snapshots", scratch_rows=(2, 0, 3), dense=True)
        yield case("forms/snapshots-and-update-state", both)


def _windows(base: Verify) -> Iterator[Case]:
    every = forms(base)
    for name in every if base.leads else ("snapshots-tree", "folded"):
        yield case(f"windows/1-to-16-{name}", every[name].but(window=16).of(16))
    for name in every if base.leads else ("table", "folded"):
        yield case(f"windows/32-{name}", every[name].but(window=32, lengths=(32, 18), accepted=(32, 21)))
    if base.leads:
        for name in ("table", "folded-tree-conv"):
            yield case(f"windows/17-{name}", every[name].but(window=17, lengths=(17, 5), accepted=(17, 2)))
        yield case("windows/32-inputs", every["folded"].but(window=32, lengths=(32,), accepted=(32,), inputs=True))
        yield case("windows/1", every["folded"].but(window=1, lengths=(1, 0, 1), accepted=(1, 1, 0)))
        yield case("windows/4-of-40-columns", every["table"].but(capacity=40, accepted=(40, 33, 32)))
        yield case("windows/7-of-8-steps", every["table"].but(window=7, capacity=8, lengths=(7, 5), accepted=(8, 3)))
        # Every token is the root's child; then two chains that take turns; then the deepest tree.
        shapes = ([-1, *[0] * 15], [-1, 0, *range(14)], list(range(-1, 15)))
        trees = every["snapshots-tree"].but(window=16, lengths=(16,) * 3, parents=shapes)
        yield case("windows/star-ladder-and-chain", trees)
        reused = base.but(window=3, capacity=8, lengths=(3, 1, 2), conv="packed")
        snapshots = reused.but(narrowed(1, 3, "snapshots", "conv_windows"), form="snapshots")
        yield case("windows/3-of-8-steps", snapshots, reused.but(narrowed(2, 3, *UPDATES), form="replay"))


def _ragged(recipe: Verify) -> Verify:
    """Rows before the first request and after the last, an empty request, and one longer than the window."""
    return recipe.but(offsets(2, 2, 8, 9), nan_tokens(0, 2), nan_tokens(6, 8), nan_tokens(9), spare_tokens=2)


def _edges(base: Verify) -> Iterator[Case]:
    for name, recipe in forms(base).items():
        padded = recipe.but(nan_tokens(4, 10), lengths=(4, 3, 1, 2, 2), slots=(0, -1, 2**31 - 1, -7, 2), rows=5)
        yield case(f"padding/{name}", padded, recipe.but(nan_tokens(0), slots=(-1, -1, -1)))
        yield case(f"lengths/{name}", _ragged(recipe), recipe.but(offsets(-3, 2, 6, 99)), recipe.but(lengths=(0, 0)))
        if recipe.conv is None:
            yield case(f"padding/sick-neighbour-{name}", recipe.but(nan_tokens(4, 6)), sick=(1,))
    every = forms(base)
    yield case("lengths/no-requests", every["folded"].but(lengths=()))
    counts = (0, -1, 5, 2**31 - 1, -(2**31))
    for name in ("table", "folded"):
        yield case(f"edges/accepted-{name}", every[name].of(5).but(accepted=counts))
    bad = ([3, 1, 2, 3], [-1, -5, -1, 99], [0, 0, -(2**31), 1])
    yield case("edges/bad-parents", every["snapshots-tree"].but(lengths=(4, 4, 4), parents=bad))


def _hard_indices(base: Verify) -> Iterator[Case]:
    every = forms(base)
    table, layer = every["table"].but(rows=9, lengths=(4, 4, 4)), every["folded-tree-conv"]
    holes = ([1, -1, 9, 2], [3, 3, 4, 3], [5, 6, -1, 7])  # the last request starts from its hole
    yield case("edges/holes-in-the-table", table.but(table=holes, accepted=(1, 3, 3)))
    null_row = (given(slot_zero_is_padding=True), filled(0, state=NAN))
    zeros = table.but(*null_row, given(update_state=True), table=([1, 2, 0, 3], [0] * 4, [4, 5, 6, 0]))
    yield case("padding/slot-zero", zeros.but(accepted=(2, 1, 1)), layer.but(*null_row, slots=(2, 0, 1)))

    paths = ([0, 2, -1, 3], [0, 4, 1, 2], [-1, 0, 1, 2], [3, 1, 1, 0])
    yield case("edges/bad-paths", layer.of(4).but(path=paths, accepted=(4, 4, 2, 4)))
    yield case("edges/short-path", layer.but(path=([0, 3], [0, 1], [0, 2]), accepted=(4, 3, 1)))
    yield case("edges/accepted-past-16", every["folded"].but(capacity=32, accepted=(32, 17, 9)))

    # Row 0 of a side buffer is not padding.
    outside = layer.of(4).but(*null_row, record_rows=(-1, 0, 5, 2), scratch_rows=(0, 5, -1, 2), accepted=(2, 3, 1, 4))
    yield case("edges/rows-outside-their-buffers", outside, every["snapshots-tree"].but(scratch_rows=(4, 0, -1)))
    wide = layer.of(4).but(
        index_dtype=INT64,
        slots=(WRAPS_UP, 2, 3, 0),
        record_rows=(1, WRAPS_DOWN, 3, 0),
        scratch_rows=(1, 2, WRAPS_UP, 0),
        accepted=(1, 2, WRAPS_UP, 3),
        path=([0, 1, 2, 3],) * 3 + ([0, WRAPS_UP, 2, 3],),
        parents=([-1, 0, 0, WRAPS_UP],) * 4,
        lengths=(4,) * 4,
    )
    wide_table = table.but(index_dtype=INT64, table=([2, WRAPS_UP, 3, 4], [WRAPS_DOWN] * 4, [5, 6, 7, 8]))
    yield case("edges/past-32-bits", wide, wide_table.but(accepted=(WRAPS_DOWN, 1, WRAPS_UP)))


def _options(base: Verify) -> Iterator[Case]:
    every = forms(base)
    yield case("options/scale-and-pdl", every["folded"].but(given(scale=-0.7, pdl=True)))
    odd = base.but(heads=(2, 6), form="folded", tree=True)
    yield case("pools/folded-v-last-bf16", odd.but(V_LAST, pool_dtype=BF16))
    halves = base.but(heads=(3, 3), form="snapshots", dtype=FP16, gate_dtype=FP16, pool_dtype=FP16)
    yield case("pools/snapshots-fp16", halves.but(*(() if base.leads else (V_LAST_SNAPSHOTS,))))
    yield case("shapes/k96-v192", base.but(dims=(96, 192), form="folded", lengths=(3,), dtype=torch.float32))
    if base.rule == "lightning":
        yield case("records/fp16-updates", base.but(form="folded", record_dtype=FP16))
        return
    inputs = every["folded"].but(inputs=True, record_dtype=BF16, record_rows=(0, 3, 1))
    yield case("records/bf16-inputs", inputs)
    bounded = raw_gates(0.0, -1.0, lower_bound=-5.0, beta_scale=2.0)
    unnormalized = base.but(bounded, cast(BF16, "records.betas"), form="folded", tree=True, inputs=True)
    yield case("records/inputs-with-a-bounded-gate", unnormalized.but(V_LAST))
    softplus = changed("gate", softplus_beta=2.5, softplus_threshold=0.25)
    extreme = (filled(1, g=200.0, beta=200.0), filled(4, g=-200.0, beta=-200.0))
    yield case("gates/softplus-and-extreme-logits", every["table"].but(softplus), every["replay"].but(*extreme))
    small = (normal(1e-4, "q", "k"), filled(1, q=0.0), filled(2, k=0.0))
    yield case("norm/epsilon", every["folded"].but(*small), inputs.but(*small, scaled(**{"records.keys": 1e-3})))


def _shared_keys(base: Verify) -> Iterator[Case]:
    shared = base.but(heads=(2, 6), shares_keys=True)
    every = forms(shared)
    yield case("shared-keys/replay-and-folded", every["replay"], every["folded"])
    if not base.leads:
        return
    folded, layer = every["folded"], every["folded-tree-conv"]
    padded = folded.but(nan_tokens(4, 6), slots=(0, -1, 2), record_rows=(1, 2, -1))
    yield case("shared-keys/padding-and-lengths", padded, _ragged(folded))
    yield case("shared-keys/window-11", layer.but(window=11, lengths=(11, 6), accepted=(7, 11)))
    yield case("shared-keys/bf16-inputs", folded.but(spaced(*RECORDS), inputs=True, record_dtype=BF16))
    unnormalized = shared.but(V_LAST, form="folded", heads=(1, 16), dtype=FP16, pool_dtype=BF16, lengths=(4,))
    yield case("shared-keys/group-16", unnormalized)


def _layouts(base: Verify) -> Iterator[Case]:
    yield case("pools/table-v-last-bf16", base.but(V_LAST, form="table", pool_dtype=BF16, heads=(12, 12), lengths=(4,)))
    yield case("pools/table-bf16", base.but(form="table", pool_dtype=BF16))
    heads_inside = transposed(-2, -3, "state", "snapshots")
    yield case("pools/heads-inside-rows", base.but(heads_inside, form="snapshots", heads=(1, 2)))
    pitched = (V_LAST_SNAPSHOTS, transposed(0, 1, "snapshots"), transposed(0, 1, "state"))
    yield case("pools/snapshots-v-last", base.but(*pitched, form="snapshots", tree=True, heads=(1, 1)))
    paged = base.but(side_by_side("state", *UPDATES, gap=4), form="folded", capacity=7, heads=(30, 30), lengths=(3,))
    yield case("records/in-the-pool's-pages", paged)
    ring = base.but(_into_a_ring, form="replay", capacity=7)
    yield case("records/update-ring", ring, ring.but(form="folded", heads=(2, 6), capacity=11, shares_keys=True))
    unlike = (cast(FP16, "records.keys"), cast(BF16, "records.values"), cast(BF16, "records.decays"))
    yield case("records/unlike-dtypes", base.but(*unlike, form="folded", pool_dtype=FP16, gate_dtype=torch.float64))
    yield case("shapes/k256-v256", base.but(dims=(256, 256), form="snapshots", tree=True, lengths=(4,)))

    tree = base.but(
        form="folded", tree=True, heads=(2, 4), inputs=True, record_rows=(0, 3, 1), conv="packed", norm=True
    )
    indices = ("slots", "cu_seqlens", "parents", "accepted", "path", "scratch_rows", "records.rows")
    conv = ("conv.weight", "conv.bias", "conv.state", "conv_windows", "norm.weight", "norm.gate")
    # `cuda` may decline awkward q, k, v and pools, so those are apart.
    others = ("g", "beta", "out", *RECORDS, *indices, *conv)
    yield case("views/misaligned", tree.but(misaligned(*others)))
    yield case("views/spaced", tree.but(spaced(*others)))
    inside = (transposed(0, 1, "q", "k", "v", "g", "beta", "out", "slots"), expanded(1, "q"))
    yield case("views/token-axis-inside", base.but(*inside, form="table", heads=(2, 4)))
    awkward = (misaligned("q", "state"), spaced("k", "v", "snapshots"))
    yield case("views/awkward-qkv-and-pools", base.but(*awkward, form="snapshots"))


def _into_a_ring(arguments: Arguments, random: Random) -> None:
    records = arguments["records"]
    _, stored, capacity, _ = records.keys.shape
    key_heads = stored if stored < records.values.shape[1] else None
    ring = UpdateRing.for_pool(arguments["state"], "gdn", capacity, key_heads=key_heads)
    keys, updates = ring.keys.copy_(records.keys), ring.updates.copy_(records.values)
    arguments["records"] = Records(keys, updates, ring.decays.copy_(records.decays))


def _convolution(base: Verify) -> Iterator[Case]:
    model = base.as_a_model_calls()
    channels_last = transposed(-1, -2, "conv.state")
    yield case("conv/sliding-folded", model.but(channels_last, form="folded", conv="sliding", heads=(2, 8)))
    split = base.but(form="replay", conv="split", norm=True, inputs=True, record_dtype=BF16, scratch_rows=(2, 0, 3))
    gate = changed("norm", activation="sigmoid", eps=1e-2)
    yield case("conv/split", split.but(gate, transposed(-1, -2, "split_conv.state_k", "split_conv.windows_v")))
    if not base.leads:
        return
    # The folded window is rounded to the conv state's type before it is used.
    unlike = (cast(torch.float32, "conv_windows", "conv.weight"), normal(1.0, "conv_windows"), cast(BF16, "conv.state"))
    yield case("conv/unlike-dtypes", base.but(*unlike, form="folded", conv="packed", dtype=FP16, heads=(1, 16)))
    bare = base.but(without("conv_windows"), changed("conv", bias=None), given(normalize_qk=False), scaled(k=0.1))
    yield case("conv/no-windows-or-bias", bare.but(scaled(**{"conv.state": 0.1}), conv="packed", tree=True))
    short = model.but(narrowed(1, 4, "conv_windows"), form="folded", conv="packed", capacity=8, accepted=(8, 5, 4))
    yield case("conv/step-outside-the-windows", short)


def _values(base: Verify) -> Iterator[Case]:
    # Activated gates, so that the values are the ones written here.
    kinds = {"tree": base.but(form="snapshots", tree=True), "folded": base.but(form="folded")}
    kinds["chain"] = base.but(form="snapshots")
    for name, recipe in kinds.items():
        strong = [recipe.but(filled(g=g)) for g in (-6.0, -20.0, -100.0)]
        strong.append(recipe.but(filled(1, g=-math.inf), scaled(state=1e6)))
        if base.rule == "kda":
            strong.append(recipe.but(filled(g=0.0), filled((..., slice(0, None, 2)), g=-20.0)))
        yield case(f"decay/strong-{name}", *strong)
        yield case(f"decay/slow-{name}", recipe.but(filled(g=0.0)), recipe.but(uniform("g", math.log(0.99), 0.0)))
        huge, tiny = recipe.but(scaled(v=1e5, state=1e5 / STATE_SIZE)), recipe.but(scaled(v=1e-7, state=1e-7))
        yield case(f"range/{name}", huge, tiny, recipe.but(filled(v=0.0, state=0.0)))
    if base.rule == "lightning":
        return
    long = kinds["folded"].but(window=16, lengths=(16, 16), accepted=(0, 0))
    repeated = long.but(correlated_keys(0.0), filled(g=0.0, beta=1.99))
    yield case("correlated/16-tokens", long.but(correlated_keys(0.003)), long.but(correlated_keys(0.03)), repeated)
    # The entry that is written is sigmoid(0.5) = 0.62246, which bf16 would turn into 0.62109.
    logits = forms(base)["table"].but(one_hot_keys, filled(state=0.0, v=1.0, beta=0.5))
    yield case("rounding/beta-logit", logits)
