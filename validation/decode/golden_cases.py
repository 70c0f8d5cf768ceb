"""The decode and layer steps that `golden/` holds: one with K = V = 128, and narrow ones for the options."""

from collections.abc import Iterator

import torch

from validation.decode.recipe import Step, case
from validation.harness.definitions import Case, Size
from validation.prefill.options import changed, given, raw_gates, raw_qk, without


def golden_cases(base: Step) -> Iterator[Case]:
    wide = base.but(heads=(1, 2) if base.leads else (1, 1), slots=(0,), rows=1)
    narrow = base.with_ring(3).but(given(scale=0.5), heads=(2, 4), dims=(16, 32), slots=(2, -1, 0), rows=3)
    if base.rule != "lightning":
        wide = wide.but(raw_gates(), gate_dtype=torch.bfloat16)
        narrow = narrow.but(raw_gates(0.0, -1.0, lower_bound=-5.0, beta_scale=2.0), dtype=torch.float16)
    if base.layer:
        narrow = narrow.but(changed("norm", activation="sigmoid", eps=1e-3))
    elif base.rule != "lightning":
        wide = wide.but(raw_qk)

    recipes = {"ordinary": wide, "narrow-ring": narrow}
    if base.leads and not base.layer:
        recipes["ring"] = wide.with_ring(fills=(7, 3))
        recipes["narrow-shared-keys"] = narrow.but(shares_keys=True)
    for name, recipe in recipes.items():
        yield case(f"golden/{name}", recipe.but(without("out")), size=Size.TINY, golden=True)
