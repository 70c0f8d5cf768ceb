"""Cases for the contract of commit. Hard indices and values reuse a few sets of options, to spare compilations."""

import math
from collections.abc import Iterator

import torch

from validation.harness.definitions import Case, Size
from validation.harness.layouts import cast, misaligned, spaced, transposed
from validation.prefill.options import changed, given, without
from validation.prefill.values import NAN, filled, normal, scaled
from validation.speculative.recipe import Commit, case, narrowed
from validation.speculative.routing import RECORDS
from validation.speculative.verify_cases import BF16, FP16, INT64, UPDATES, V_LAST, WRAPS_DOWN, WRAPS_UP

PLAIN = Commit("gdn")
# Every index tensor but `window_steps`. The tracked steps are the last, the first and an inner one.
FULL = PLAIN.but(
    conv="packed",
    rows=7,
    slots=(3, 1, 2),
    accepted=(3, 2, 3),
    path=([0, 1, 3, -1], [0, 2, -1, -1], [0, 2, 3, -1]),
    track_steps=(3, 0, 2),
    track_slots=(6, 0, 4),
    record_rows=(0, 5, 1),
    scratch_rows=(2, 6, 0),
)
NORMALIZED = (scaled(**{"records.keys": 3.0}), changed("records", normalize_keys=True))
ONLY_WINDOWS = given(state=None, records=None)


def commit_cases() -> Iterator[Case]:
    for group in (_golden, _forms, _edges, _layouts, _values):
        yield from group()


def _golden() -> Iterator[Case]:
    recipes = {
        "ordinary": PLAIN.but(heads=(1, 1), lengths=(4,), slots=(0,), rows=1, accepted=(3,)),
        "narrow-tracked": FULL.but(dims=(16, 32), channels=24),
        "narrow-inputs": PLAIN.but(*NORMALIZED, rule="kda", dims=(16, 32), inputs=True, record_dtype=BF16, layers=None),
    }
    for name, recipe in recipes.items():
        yield case(f"golden/{name}", recipe, size=Size.TINY, golden=True)


def _forms() -> Iterator[Case]:
    yield case("forms/updates", PLAIN)
    yield case("forms/tracked-tree-conv", FULL)
    yield case(
        "forms/no-layer-axis-or-slots", PLAIN.but(without("slots"), slots=(0, 1, 2), layers=None, conv="sliding")
    )
    yield case("forms/36-layers", FULL.but(layers=36, heads=(1, 1)))
    only_windows = FULL.but(ONLY_WINDOWS, channels=1000)
    yield case("forms/only-windows", only_windows, only_windows.but(accepted=(9, 0, 1), path=None))
    chosen = FULL.but(window_steps=(0, 3, -1), accepted=(3, 0, 1))
    yield case("forms/window-steps", chosen, chosen.but(window_steps=(4, -9, 2), track_steps=(4, 1, -1)))
    for rule, prefix in (("gdn", "records"), ("kda", "per-channel")):
        long = PLAIN.but(rule=rule, window=32, heads=(1, 1), layers=1).of(33)
        yield case(f"{prefix}/0-to-32-updates", long)
        yield case(f"{prefix}/0-to-32-bf16-inputs", long.but(*NORMALIZED, inputs=True, record_dtype=BF16, tree=True))
        yield case(f"{prefix}/inputs-v-last", FULL.but(V_LAST, rule=rule, inputs=True, heads=(3, 3)))
        yield case(f"{prefix}/bf16-pool", FULL.but(*((V_LAST,) if rule == "kda" else ()), rule=rule, pool_dtype=BF16))
    shared = FULL.but(heads=(2, 6), shares_keys=True)
    yield case("shared-keys/updates-and-inputs", shared, shared.but(V_LAST, inputs=True))
    yield case("records/one-entry", PLAIN.but(window=1, accepted=(1, 0, 2)))
    yield case("records/3-of-8-entries", PLAIN.but(narrowed(3, 3, *UPDATES), window=3, capacity=8))


def _edges() -> Iterator[Case]:
    yield case("lengths/no-requests", PLAIN.but(lengths=()))
    yield case("padding/outside-the-pool", FULL.but(slots=(-1, 1, 7)), FULL.but(slots=(2**31 - 1, -7, -1)))
    null_row = (given(slot_zero_is_padding=True), filled((slice(None), 0), state=NAN))
    yield case("padding/slot-zero", FULL.but(*null_row, slots=(3, 1, 0)))
    yield case("padding/sick-neighbour", PLAIN.but(filled((slice(None), 2), state=NAN)), sick=(1,))

    chain = PLAIN.of(5).but(accepted=(0, -1, 5, 2**31 - 1, -(2**31)), conv="packed")
    yield case("edges/accepted", chain, FULL.but(accepted=(0, -1, 99)))
    paths = FULL.but(path=([0, 2, -1, 3], [0, 4, 1, 2], [-1, 0, 1, 2]), accepted=(4, 4, 2))
    yield case("edges/bad-paths", paths, FULL.but(path=([3, 1, 3, 0],) * 3), FULL.but(path=([0, 3], [0, 1], [0, 2])))
    yield case("edges/rows-outside-their-buffers", FULL.but(record_rows=(-1, 7, 1), scratch_rows=(2, -1, 7)))
    unaccepted, nowhere = FULL.but(track_steps=(2, 3, -1)), FULL.but(track_slots=(-1, 7, -9))
    yield case("edges/tracking", unaccepted, nowhere, FULL.but(track_slots=FULL.slots))
    yield case("edges/step-outside-the-windows", FULL.but(narrowed(2, 3, "conv_windows")))
    wide = FULL.but(index_dtype=INT64, slots=(3, 5, 2), record_rows=(0, 5, 4))
    rows = wide.but(slots=(WRAPS_UP, 5, 2), record_rows=(0, WRAPS_DOWN, 4), scratch_rows=(2, 6, WRAPS_UP))
    steps = wide.but(track_steps=(WRAPS_UP, 0, 2), track_slots=(6, WRAPS_DOWN, 4), accepted=(WRAPS_UP, 2, WRAPS_DOWN))
    yield case("edges/past-32-bits", rows, steps, wide.but(path=([0, WRAPS_UP, 2, 3],) * 3))


def _layouts() -> Iterator[Case]:
    unlike = (cast(FP16, "records.keys"), cast(BF16, "records.values"), cast(BF16, "records.decays"))
    windows = (cast(torch.float32, "conv_windows"), normal(1.0, "conv_windows"), transposed(-1, -2, "conv_state"))
    yield case("records/unlike-dtypes", FULL.but(*unlike, *windows, pool_dtype=FP16))
    yield case("shapes/k96-v192", FULL.but(dims=(96, 192), rule="kda"))
    yield case("shapes/k256-v256", PLAIN.but(dims=(256, 256), inputs=True))
    pools = ("state", *UPDATES, "conv_state", "conv_windows")
    yield case("views/layer-axis-inside", FULL.but(transposed(0, 1, *pools), transposed(2, 3, *UPDATES[:2])))
    indices = ("accepted", "slots", "path", "track_steps", "track_slots", "scratch_rows", "records.rows")
    others, inputs = (*RECORDS, *indices, "conv_state", "conv_windows"), FULL.but(inputs=True)
    yield case("views/misaligned", inputs.but(misaligned(*others)))
    yield case("views/spaced", inputs.but(spaced(*others)))
    yield case("views/misaligned-pool", PLAIN.but(misaligned("state")))


def _values() -> Iterator[Case]:
    first, inputs = (..., 0, slice(None)), FULL.but(V_LAST, inputs=True, heads=(3, 3))
    cleared = FULL.but(filled(first, **{"records.decays": 0.0}), scaled(state=1e6))
    yield case("decay/cleared", cleared, inputs.but(filled(first, **{"records.decays": -math.inf}), scaled(state=1e6)))
    yield case(
        "decay/strong", FULL.but(filled(**{"records.decays": 1e-30})), inputs.but(scaled(**{"records.decays": 300}))
    )
    yield case("decay/none", FULL.but(filled(**{"records.decays": 1.0})))
    yield case("range/1e-7-and-1e6", *(FULL.but(scaled(state=x, **{"records.values": x})) for x in (1e-7, 1e6)))
