"""The cases that `golden/` holds. They are few and small, since a 128 x 128 state alone takes 64 KB."""

import math
from collections.abc import Iterator

import torch

from pla._contract import Rule
from validation.harness.definitions import Case, Size
from validation.prefill.options import checkpoints, given, has_initial_state, raw_gates, raw_qk, without
from validation.prefill.recipe import Recipe, case
from validation.prefill.values import correlated_keys, filled


def golden_cases(rule: Rule) -> Iterator[Case]:
    for name, recipe in _recipes(rule).items():
        yield case(f"golden/{name}", recipe.but(without("out")), size=Size.TINY, golden=True)


def _recipes(rule: Rule) -> dict[str, Recipe]:
    narrow = Recipe(rule, lengths=(70, 0, 3, 5), heads=(2, 4), dims=(16, 32), slots=(2, 0, -1, 1), rows=3)
    narrow = narrow.but(has_initial_state(1, 1, 1, 0), given(scale=0.5), spare_tokens=2)
    recipes = {"packed": narrow.but(checkpoints([[64], [0], [0], [0]], [[0], [0], [0], [0]], side_rows=1))}
    if rule == "lightning":
        return recipes

    bounded = raw_gates(0.0, -4.0, lower_bound=-5.0, beta_scale=2.0)
    recipes["bounded-gate"] = narrow.but(bounded, raw_qk, dtype=torch.float16)
    if rule == "kda":
        recipes["raw-gate"] = Recipe(rule, dims=(32, 16), slots=(0,), rows=1).but(raw_gates(), raw_qk)
        return recipes

    wide = Recipe(rule, heads=(1, 1), slots=(0,), rows=1)
    return recipes | {
        "ordinary": wide.but(heads=(1, 2)),
        "raw-gate": wide.but(raw_gates(), raw_qk, lengths=(65, 17), slots=(1, 0), rows=2, gate_dtype=torch.bfloat16),
        "correlated-keys": wide.but(correlated_keys(0.03), lengths=(130,)),
        "cleared-state": wide.but(filled(40, g=-math.inf), filled(slice(10, 20), g=-20.0)),
    }
