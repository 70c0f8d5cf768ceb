"""Ordinary inputs for a decode call, a layer step or a flush."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pla._contract import Rule
from pla.reference import GatedNorm, UpdateRing
from validation.conv.recipe import random_conv
from validation.decode.requests import per_request
from validation.harness.arguments import Arguments
from validation.harness.definitions import BaseRecipe, Case, Edit, Random, Size
from validation.harness.layouts import side_by_side
from validation.metrics import STEP_LIMIT
from validation.prefill.options import raw_gates, raw_qk
from validation.prefill.recipe import Recipe
from validation.prefill.values import NAN

RESULTS = ("out", "state", "ring")


@dataclass(frozen=True)
class Step(Recipe):
    """The prefill recipe with one token for each request. A layer step has a bias, q/k norm and an output norm."""

    layer: bool = False
    requests: int = 2  # unless `slots` says how many
    capacity: int | None = None  # of a ring
    fills: Sequence[int] | None = None  # repeated over all heads of the ring's keys. Default: from empty to full
    shares_keys: bool = False  # the ring has H heads of them

    def ordinary(self, random: Random) -> Arguments:
        requests = self.requests if self.slots is None else len(self.slots)
        arguments = Recipe.ordinary(replace(self, lengths=(1,) * requests), random)
        del arguments["cu_seqlens"]
        state = arguments["state"]
        if self.capacity is not None:
            key_heads = arguments["k"].shape[1] if self.shares_keys else state.shape[1]
            arguments["ring"] = _random_ring(random, state, self.rule, self.capacity, self.fills, key_heads)
        if self.layer:
            channels = sum(arguments.pop(name).flatten(1).shape[1] for name in "qkv")
            weight, gate = 1 + 0.25 * random.normal(self.dims[1]), random.normal(*arguments["out"].shape)
            arguments |= {
                "x": random.normal(requests, channels).to(self.dtype),
                "conv": random_conv(random, len(state), channels, self.dtype),
                "norm": GatedNorm(weight.to(self.dtype), gate.to(self.dtype)),
                "normalize_qk": True,
            }
        return arguments

    @property
    def projections(self) -> tuple[str, ...]:
        return ("x",) if self.layer else ("q", "k", "v")

    @property
    def leads(self) -> bool:
        """Whether this rule takes the cases that no rule bears on. Each can cost a compilation."""
        return self.rule == "gdn"

    def with_ring(self, capacity: int = 7, fills: Sequence[int] | None = None) -> "Step":
        """With three requests, whose heads cover the default fill counts."""
        return self.but(capacity=capacity, fills=fills, requests=3)

    def with_shared_keys(self, fills: Sequence[int] | None = None) -> "Step":
        """A ring that keeps a key once for each key head, and is as long as the docs advise for that."""
        return self.with_ring(11, fills).but(shares_keys=True)

    def as_a_model_calls(self) -> "Step":
        """Raw bf16 projections in packed buffers, with heads of long and of short memory."""
        model = self.but(heads=(2, 8))
        if self.rule != "lightning":
            model = model.but(raw_gates(spread=1.5), side_by_side("g", "beta"), gate_dtype=torch.bfloat16)
        if self.layer:
            return model.but(side_by_side("x", "norm.gate"))
        return (model if self.rule == "lightning" else model.but(raw_qk)).but(side_by_side("q", "k", "v"))


def _random_ring(
    random: Random, state: Tensor, rule: Rule, capacity: int, fills: Sequence[int] | None, key_heads: int
) -> UpdateRing:
    """The entries that are not in use hold NaN."""
    rows, heads, value_dim, key_dim = state.shape
    counts = islice(cycle(fills or (capacity, 0, 1, capacity - 1, capacity // 2)), rows * key_heads)
    fill = torch.tensor(list(counts), dtype=torch.int32, device=random.device).view(rows, key_heads)
    fill = fill.repeat_interleave(heads // key_heads, dim=1)
    unused = torch.arange(capacity, device=random.device)[:, None] >= fill[:, :, None, None]
    keys, updates, decays = (
        entries.masked_fill(unused[:, :: heads // entries.shape[1]], NAN)
        for entries in (
            normalize(random.normal(rows, key_heads, capacity, key_dim), dim=-1),
            random.normal(rows, heads, capacity, value_dim),
            random.uniform(0.7, 1.0, rows, heads, capacity, key_dim if rule == "kda" else 1),
        )
    )
    return UpdateRing(keys, updates, decays, fill)


def nan_requests(at: Any) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for x in per_request(arguments).values():
            if x.is_floating_point():
                x[at] = NAN

    return edit


def case(name: str, *recipes: BaseRecipe, size: Size = Size.SMALL, limit: float = STEP_LIMIT, **details: Any) -> Case:
    return Case(name, recipes, dict.fromkeys(RESULTS, limit), size, **details)
