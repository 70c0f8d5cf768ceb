"""Ordinary inputs for a verify or a commit. Whatever a call has no need to read holds NaN."""

import random as host_random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pla.reference import GatedNorm, Records, SplitConv
from validation.conv.recipe import random_conv
from validation.harness.arguments import Arguments, named_tensors, with_tensors
from validation.harness.definitions import BaseRecipe, Case, Edit, Random, Size
from validation.harness.layouts import side_by_side
from validation.metrics import STEP_LIMIT
from validation.prefill.options import raw_gates, raw_qk
from validation.prefill.recipe import STATE_SIZE, Recipe
from validation.prefill.values import NAN
from validation.speculative.routing import accepted_entries

RESULTS = ("out", "state", "records")

Form = Literal["output", "table", "snapshots", "replay", "folded"]
Table = Sequence[Sequence[int]]
_Self = TypeVar("_Self", bound="_Drafts")


@dataclass(frozen=True)
class _Drafts(Recipe):
    """What verify and commit share. There is a request for each of `lengths`."""

    lengths: Sequence[int] = (4, 2, 3)
    window: int = 4
    capacity: int | None = None  # the steps of each buffer and table. Default: `window`
    tree: bool = False
    seed: int = 0  # of the default trees, paths and accepted counts
    accepted: Sequence[int] | None = None  # default: from the whole window to nothing
    path: Table | None = None
    inputs: bool = False  # records with betas
    record_dtype: torch.dtype = torch.float32  # of keys and values
    record_rows: Sequence[int] | None = None
    shares_keys: bool = False  # the records have a key for each key head
    conv: Literal["packed", "sliding", "split"] | None = None
    scratch_rows: Sequence[int] | None = None

    def of(self: _Self, requests: int) -> _Self:
        """With this many requests, of every length."""
        return self.but(lengths=list(islice(cycle(range(self.window, 0, -1)), requests)))

    @property
    def leads(self) -> bool:
        """Whether this rule takes the cases that no rule bears on. Each can cost a compilation."""
        return self.rule == "gdn"

    @property
    def _steps(self) -> int:
        return self.capacity or self.window

    @property
    def _rows(self) -> int:
        return len(self.lengths) + 1 if self.rows is None else self.rows

    @property
    def _slots(self) -> Sequence[int]:
        return range(len(self.lengths), 0, -1) if self.slots is None else self.slots

    @property
    def _counts(self) -> Sequence[int]:
        if self.accepted is not None:
            return self.accepted
        turn = (self.window, 1, 0, *range(self.window - 1, 1, -1))
        return [turn[(n + self.seed) % len(turn)] for n in range(len(self.lengths))]

    @property
    def _paths(self) -> Table | None:
        if self.path is not None or not self.tree:
            return self.path
        draw = host_random.Random(self.seed)
        sizes = (min(max(count, 1), self.window) for count in self._counts)
        paths = ([0, *sorted(draw.sample(range(1, self.window), size - 1))] for size in sizes)
        return [path + [-1] * (self.window - len(path)) for path in paths]

    def _indices(self, random: Random, values: Sequence[Any] | None, *shape: int) -> Tensor | None:
        if values is None:
            return None
        return torch.tensor(list(values), dtype=self.index_dtype, device=random.device).view(len(values), *shape)

    def _accepted(self, limit: int) -> list[list[int]]:
        paths = self._paths
        return [accepted_entries(count, paths[n] if paths else None, limit) for n, count in enumerate(self._counts)]

    def _records(self, random: Random, used: Table, *layers: int) -> Records:
        """Only the `used` entries of each request hold numbers."""
        (key_dim, value_dim), shape = self.dims, (*layers, self._rows, self.heads[1], self._steps)
        rows = self._slots if self.record_rows is None else self.record_rows
        unused = [[True] * self._steps for _ in range(self._rows)]
        for row, entries in zip(rows, used, strict=True):
            for entry in entries if 0 <= row < self._rows else ():
                unused[row][entry] = False
        mask = torch.tensor(unused, dtype=torch.bool, device=random.device).view(self._rows, 1, self._steps, 1)

        key_shape = (*layers, self._rows, self.heads[0], self._steps) if self.shares_keys else shape
        keys = normalize(random.normal(*key_shape, key_dim), dim=-1).masked_fill_(mask, NAN).to(self.record_dtype)
        values = random.normal(*shape, value_dim).masked_fill_(mask, NAN).to(self.record_dtype)
        decays = random.uniform(0.7, 1.0, *shape, key_dim if self.rule == "kda" else 1).masked_fill_(mask, NAN)
        indices = self._indices(random, self.record_rows)
        if not self.inputs:
            return Records(keys, values, decays, rows=indices)
        betas = random.uniform(0.0, 1.0, *shape).masked_fill_(mask[..., 0], NAN)
        return Records(keys, values, decays.log(), betas, indices)

    def _windows(self, random: Random, channels: int, *layers: int) -> Tensor:
        if self.conv == "sliding":
            return random.normal(*layers, self._rows, self._steps + 2, channels).to(self.dtype).unfold(-2, 3, 1)
        return random.normal(*layers, self._rows, self._steps, channels, 3).to(self.dtype)


@dataclass(frozen=True)
class Verify(_Drafts):
    form: Form = "output"
    dense: bool = False  # whole windows, and no `cu_seqlens`
    parents: Table | None = None
    table: Table | None = None  # default: rows of its own for each of `slots`
    norm: bool = False

    def ordinary(self, random: Random) -> Arguments:
        lengths = (self.window,) * len(self.lengths) if self.dense else self.lengths
        own_table = self.form == "table" and self.table is None
        arguments = Recipe.ordinary(
            replace(self, lengths=lengths, rows=self._rows * (self._steps if own_table else 1)), random
        )
        if self.dense:
            del arguments["cu_seqlens"]
        arguments |= {"window": self.window, "parents": self._indices(random, self._parents, self._steps)}
        arguments |= self._form(random, arguments["state"])
        if self.conv is not None:
            arguments |= self._convolution(random, [arguments[name].flatten(1).shape[1] for name in "qkv"])
            arguments["normalize_qk"] = True
            if self.form == "folded":
                arguments["scratch_rows"] = self._indices(random, self._slots)
        if self.scratch_rows is not None:
            arguments["scratch_rows"] = self._indices(random, self.scratch_rows)
        if self.norm:
            weight, gate = 1 + 0.25 * random.normal(self.dims[1]), random.normal(*arguments["v"].shape)
            arguments["norm"] = GatedNorm(weight.to(self.dtype), gate.to(self.dtype))
        return {name: x for name, x in arguments.items() if x is not None}

    def __call__(self, random: Random) -> Arguments:
        arguments = super().__call__(random)
        if self.inputs and "records" in arguments and arguments.get("normalize_qk"):
            arguments["records"].keys.mul_(3)
            arguments["records"] = replace(arguments["records"], normalize_keys=True)
        return arguments

    def as_a_model_calls(self) -> "Verify":
        """Raw bf16 projections in packed buffers, with heads of long and of short memory."""
        if self.rule == "lightning":
            return self.but(side_by_side("q", "k", "v"))
        raw = self.but(raw_gates(spread=1.5), raw_qk, gate_dtype=torch.bfloat16)
        return raw.but(side_by_side("q", "k", "v"), side_by_side("g", "beta", gap=-self.heads[1] % 8))

    @property
    def _parents(self) -> Table | None:
        if self.parents is not None or not self.tree:
            return self.parents
        draw = host_random.Random(self.seed)
        return [[-1, *(draw.randrange(t) for t in range(1, self._steps))] for _ in self.lengths]

    def _form(self, random: Random, state: Tensor) -> Arguments:
        if self.form == "table":
            steps = range(self._steps)
            own = [[slot + t * self._rows if 0 <= slot < self._rows else slot for t in steps] for slot in self._slots]
            counts = [max(count, 1) for count in self._counts] if self.accepted is None else self.accepted
            table = self._indices(random, self.table or own, self._steps)
            return {"slots": table, "accepted": self._indices(random, counts)}
        if self.form == "snapshots":
            return {"snapshots": state.new_full((self._rows, self._steps, *state.shape[1:]), NAN)}
        if self.form == "replay":
            return {"records": self._records(random, [()] * len(self.lengths))}
        if self.form == "folded":
            paths = self._paths
            return {
                "records": self._records(random, self._accepted(self._steps)),
                "accepted": self._indices(random, self._counts),
                "path": self._indices(random, paths, len(paths[0]) if paths else self.window),
            }
        return {}

    def _convolution(self, random: Random, widths: Sequence[int]) -> Arguments:
        if self.conv != "split":
            conv = random_conv(random, self._rows, sum(widths), self.dtype)
            return {"conv": conv, "conv_windows": self._windows(random, sum(widths))}
        parts = [random_conv(random, self._rows, width, self.dtype) for width in widths]
        windows = [self._windows(random, width) for width in widths]
        return {"split_conv": SplitConv(*(x.weight for x in parts), *(x.state for x in parts), *windows)}


@dataclass(frozen=True)
class Commit(_Drafts):
    """Of `lengths`, only the number matters. The rule decides whether decays are per channel."""

    layers: int | None = 2  # None for no layer axis
    channels: int = 384
    track_steps: Sequence[int] | None = None
    track_slots: Sequence[int] | None = None
    window_steps: Sequence[int] | None = None

    def ordinary(self, random: Random) -> Arguments:
        layers, paths = () if self.layers is None else (self.layers,), self._paths
        state = random.normal(*layers, self._rows, self.heads[1], *reversed(self.dims)).mul_(STATE_SIZE)
        arguments: Arguments = {
            "state": state.to(self.pool_dtype),
            "records": self._records(random, self._accepted(self._steps), *layers),
            "accepted": self._indices(random, self._counts),
            "slots": self._indices(random, self._slots),
            "path": self._indices(random, paths, len(paths[0]) if paths else self.window),
        }
        for name in ("track_steps", "track_slots", "window_steps", "scratch_rows"):
            arguments[name] = self._indices(random, getattr(self, name))
        if self.conv is not None:
            arguments["conv_state"] = random.normal(*layers, self._rows, self.channels, 3).to(self.dtype)
            arguments["conv_windows"] = self._windows(random, self.channels, *layers)
        return {name: x for name, x in arguments.items() if x is not None}


def narrowed(axis: int, steps: int, *names: str) -> Edit:
    """Buffers that were allocated for more steps are viewed as their first few."""

    def edit(arguments: Arguments, random: Random) -> None:
        tensors = named_tensors(arguments)
        arguments.update(with_tensors(arguments, {name: tensors[name].narrow(axis, 0, steps) for name in names}))

    return edit


def case(name: str, *recipes: BaseRecipe, size: Size = Size.SMALL, limit: float = STEP_LIMIT, **details: Any) -> Case:
    """Several recipes are called in turn, unless a procedure is named."""
    details.setdefault("procedure", "call" if len(recipes) == 1 else "alternate")
    return Case(name, recipes, dict.fromkeys(RESULTS, limit), size, **details)
