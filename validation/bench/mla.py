"""The grids of MLA decode over a cold cache, judged by their share of the memory's bandwidth."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import pla.kernels
from pla._options import CONTENT_DIM, FP8, ROTARY_DIM
from validation.bench.grid import Call, Chain, Contender, Grid, Judge, Result, Work
from validation.bench.report import FLOOR, Target
from validation.bench.shapes import Batch, Heads
from validation.harness.arguments import Arguments
from validation.harness.definitions import Random
from validation.metrics import state_errors
from validation.mla.judge import solve_decode
from validation.mla.recipe import MlaRecipe

_MOST_LAYERS = 256  # so a cache of under a thousand tokens may stay in L2
_TARGETS = (
    Target("triton", [FLOOR], 0.75, first_batch=64),
    Target("triton", [FLOOR], 0.60, first_batch=1, last_batch=1),
)


@dataclass(frozen=True)
class MlaInputs:
    recipe: MlaRecipe
    arguments: Arguments


def make_inputs(form: MlaRecipe, heads: Heads, batch: Batch, device: torch.device) -> MlaInputs:
    recipe = replace(form, heads=heads.value, lengths=batch.lengths)
    return _draw(recipe, device)


def _draw(recipe: MlaRecipe, device: torch.device) -> MlaInputs:
    return MlaInputs(recipe, recipe(Random("mla", device, on_device=True)))


def make_layers(x: MlaInputs, cache_bytes: int) -> list[MlaInputs]:
    layers = -(-cache_bytes // (sum(x.recipe.lengths) * _token_bytes(x.recipe)))
    return [x, *(_draw(x.recipe, x.arguments["q"].device) for _ in range(min(layers, _MOST_LAYERS) - 1))]


def make_judge(x: MlaInputs) -> Judge:
    expected = solve_decode(x.arguments)["out"]
    return lambda result: (state_errors(result.out, expected).worst, 0.0)


def _token_bytes(form: MlaRecipe) -> int:
    content = CONTENT_DIM * FP8.itemsize + torch.float32.itemsize if form.fp8 else CONTENT_DIM * form.dtype.itemsize
    return content + ROTARY_DIM * form.dtype.itemsize


def work(form: MlaRecipe, heads: Heads, batch: Batch) -> Work:
    rows, channels = form.window * heads.value, 2 * CONTENT_DIM + ROTARY_DIM  # of the scores and of the output
    query_bytes = len(batch.lengths) * rows * channels * form.dtype.itemsize
    return Work(batch.tokens * _token_bytes(form) + query_bytes, flops=2 * batch.tokens * rows * channels)


def _bind(x: MlaInputs) -> Call:
    no_state: Tensor = x.arguments["out"].new_empty(0)
    return lambda: Result(pla.kernels.mla_decode(**x.arguments), no_state)


def _grid(name: str, form: MlaRecipe, targets: tuple[Target, ...] = ()) -> Grid[MlaInputs]:
    return Grid(
        name=name,
        heads=(Heads(16, 16),),
        batches=tuple(map(Batch.parse, ("64x8192", "1x131072", "1x131072+31x4096"))),
        make_inputs=partial(make_inputs, form),
        make_judge=make_judge,
        work=partial(work, form),
        contenders={"triton": Contender(_bind, context=partial(pla.kernels.use_backend, "triton"))},
        chain=Chain(make_layers, checked_steps=1, takes_lengths=True),
        targets=targets,
    )


GRIDS = (
    _grid("mla_bf16", MlaRecipe(), _TARGETS),
    _grid("mla_fp8", MlaRecipe(fp8=True)),
    _grid("mla_mtp2", MlaRecipe(window=2)),
    _grid("mla_mtp4", MlaRecipe(window=4)),
)
