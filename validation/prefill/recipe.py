"""Ordinary inputs for a prefill call, which edits then make hard."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from pla._contract import Rule
from validation.harness.arguments import Arguments, poisoned
from validation.harness.definitions import BaseRecipe, Case, Random, Size
from validation.metrics import PREFILL_LIMIT

# About the size of the entries of a state that ordinary inputs have built up.
STATE_SIZE = 0.25


@dataclass(frozen=True)
class Recipe(BaseRecipe):
    """Unit q and k, normal v, `g = logsigmoid(randn) / 16`, `beta = sigmoid(randn)`, a random pool, a NaN output."""

    rule: Rule
    lengths: Sequence[int] = (70,)
    heads: tuple[int, int] = (1, 2)  # H, HV
    dims: tuple[int, int] = (128, 128)  # K, V
    dtype: torch.dtype = torch.bfloat16
    gate_dtype: torch.dtype = torch.float32
    pool_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    slots: Sequence[int] | None = None  # default: rows N down to 1
    rows: int | None = None  # default: N + 1
    spare_tokens: int = 0  # past the last offset

    def ordinary(self, random: Random) -> Arguments:
        (heads, value_heads), (key_dim, value_dim) = self.heads, self.dims
        sequences, tokens = len(self.lengths), sum(self.lengths) + self.spare_tokens
        rows = sequences + 1 if self.rows is None else self.rows
        decay_shape = {"gdn": (tokens, value_heads), "kda": (tokens, value_heads, key_dim), "lightning": (value_heads,)}

        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(list(values), dtype=self.index_dtype, device=random.device)

        arguments: Arguments = {
            "q": normalize(random.normal(tokens, heads, key_dim), dim=-1).to(self.dtype),
            "k": normalize(random.normal(tokens, heads, key_dim), dim=-1).to(self.dtype),
            "v": random.normal(tokens, value_heads, value_dim).to(self.dtype),
            "g": (logsigmoid(random.normal(*decay_shape[self.rule])) / 16).to(self.gate_dtype),
            "state": random.normal(rows, value_heads, value_dim, key_dim).mul_(STATE_SIZE).to(self.pool_dtype),
            "cu_seqlens": indices([0, *accumulate(self.lengths)]),
            "slots": indices(range(sequences, 0, -1) if self.slots is None else self.slots),
            "out": poisoned((tokens, value_heads, value_dim), self.dtype, random.device),
        }
        if self.rule != "lightning":
            arguments["beta"] = random.normal(tokens, value_heads).sigmoid().to(self.gate_dtype)
        return arguments


def case(
    name: str,
    *recipes: Recipe,
    size: Size = Size.SMALL,
    limit: float = PREFILL_LIMIT,
    state_limit: float | None = None,
    **details: Any,
) -> Case:
    limits = {"out": limit, "state": state_limit or limit, "checkpoint": state_limit or limit}
    return Case(name, recipes, limits, size, **details)


large = partial(case, size=Size.LARGE, memory_gib=2)
