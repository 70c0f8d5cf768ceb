"""The problem behind a row of a decode grid: its inputs, its right answer and its least work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

import pla.reference
from pla._options import CONV_WIDTH, Conv, Gate, GatedNorm
from validation.bench.grid import Judge, Result, Work
from validation.bench.shapes import HEAD_DIM, Batch, Heads
from validation.metrics import state_errors


@dataclass(frozen=True)
class Problem:
    rule: Literal["gdn", "kda"]
    state_dtype: torch.dtype = torch.float32
    layer: bool = False  # with the convolution and the gated norm
    checked_steps: int = 1


@dataclass(frozen=True)
class DecodeInputs:
    """One layer. Those of a chain share all but the pool: activations come fresh from the previous kernel."""

    problem: Problem
    heads: Heads
    packed: Tensor  # [N, C] bf16: q, k and v, before the convolution if there is one
    unpacked: tuple[Tensor, ...]  # contiguous copies of q, k and v, for peers that cannot read them in place
    g: Tensor  # [N, HV] or [N, HV, K] bf16, raw
    beta: Tensor  # [N, HV] bf16, raw
    gate: Gate
    conv_weight: Tensor  # [C, 4] bf16
    history: Tensor  # [N, C, 3] bf16: the convolution's state at the start; only read
    norm: GatedNorm
    start: Tensor  # [N, HV, V, K]: the state at the start; only read
    slots: Tensor  # [N] int32: 1 to N, since vLLM reserves row 0
    out: Tensor  # [N, HV, V] bf16
    memory: Tensor  # [N + 1, HV, V, K]: the pool. Contenders take turns on it, so that they touch the same addresses

    def fresh_pool(self, keys_last: bool = True) -> Tensor:
        """The pool in this layout, with the state at the start in rows 1 to N."""
        pool = self.memory if keys_last else self.memory.mT
        pool[1:] = self.start
        return pool


def split_qkv(packed: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return tuple(packed.unflatten(-1, (-1, HEAD_DIM)).tensor_split([heads.qk, 2 * heads.qk], -2))


def random_source(device: torch.device) -> Callable[..., Tensor]:
    # A private generator: a failed graph capture can leave the default one unusable.
    generator = torch.Generator(device).manual_seed(0)

    def randn(*shape: int, mean: float = 0, size: float = 1, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean, size, generator=generator)

    return randn


def make_gate(rule: str, heads: Heads, randn: Callable[..., Tensor]) -> Gate:
    """A slow decay, so that the state at the start still shows after all the checked steps."""
    decays = (heads.value, HEAD_DIM) if rule == "kda" else (heads.value,)
    return Gate(randn(heads.value, size=0.25, dtype=torch.float32), randn(*decays, mean=-4, dtype=torch.float32))


def make_inputs(problem: Problem, heads: Heads, batch: Batch, device: torch.device) -> DecodeInputs:
    randn, requests, channels = random_source(device), batch.tokens, heads.channels
    packed, norm_gate = randn(requests, channels), randn(requests, heads.value, HEAD_DIM)
    start = randn(requests, heads.value, HEAD_DIM, HEAD_DIM, size=0.1, dtype=problem.state_dtype)
    gate = make_gate(problem.rule, heads, randn)
    return DecodeInputs(
        problem,
        heads,
        packed=packed,
        unpacked=tuple(x.clone(memory_format=torch.contiguous_format) for x in split_qkv(packed, heads)),
        g=randn(requests, *gate.dt_bias.shape),
        beta=randn(requests, heads.value),
        gate=gate,
        conv_weight=randn(channels, CONV_WIDTH, size=0.5),
        history=randn(requests, channels, CONV_WIDTH - 1),
        norm=GatedNorm(
            randn(HEAD_DIM, mean=1, size=0.1), norm_gate, activation="silu" if problem.rule == "gdn" else "sigmoid"
        ),
        start=start,
        slots=torch.arange(1, requests + 1, dtype=torch.int32, device=device),
        out=torch.empty_like(norm_gate),
        memory=start.new_empty((requests + 1, *start.shape[1:])),
    )


def make_layers(x: DecodeInputs, state_bytes: int) -> list[DecodeInputs]:
    layers = max(math.ceil(state_bytes / x.start.nbytes), 2)
    return [x, *(replace(x, memory=memory) for memory in x.memory.new_empty((layers - 1, *x.memory.shape)))]


def bind_operator(
    operators: ModuleType, x: DecodeInputs, packed: Tensor, pool: Tensor, history: Tensor | None, **options: Any
) -> partial[Tensor]:
    """The call of `pla.kernels` or `pla.reference` that solves the problem. A history makes it the layer step."""
    options |= {"gate": x.gate, "normalize_qk": True}
    if history is None:
        decode = getattr(operators, f"{x.problem.rule}_decode")
        return partial(decode, *split_qkv(packed, x.heads), x.g, x.beta, pool, **options)
    layer_step = getattr(operators, f"{x.problem.rule}_layer_step")
    return partial(layer_step, packed, x.g, x.beta, pool, Conv(x.conv_weight, history), norm=x.norm, **options)


def solve(x: DecodeInputs) -> Result:
    """In fp32, so that the rounding of a contender's results counts as its error and the reference's does not."""
    state = x.start.to(torch.float32, copy=True)
    step = bind_operator(pla.reference, x, x.packed.float(), state, x.history.clone() if x.problem.layer else None)
    outputs = [step() for _ in range(x.problem.checked_steps)]
    return Result(outputs[-1], state)


def make_judge(x: DecodeInputs) -> Judge:
    return judge_against(solve(x))


def judge_against(expected: Result) -> Judge:
    def judge(result: Result) -> tuple[float, float]:
        out = state_errors(result.out.unsqueeze(-1), expected.out.unsqueeze(-1))
        return out.worst, state_errors(result.state, expected.state).worst

    return judge


def work(problem: Problem, heads: Heads, batch: Batch) -> Work:
    """That of a step that writes its state, with or without a ring."""
    outputs = heads.value * HEAD_DIM
    per_request = heads.channels + outputs + heads.value + (outputs if problem.rule == "kda" else heads.value)
    if problem.layer:
        per_request += 2 * (CONV_WIDTH - 1) * heads.channels + outputs  # its state both ways, and the norm's gate
    state_bytes = 2 * outputs * HEAD_DIM * problem.state_dtype.itemsize
    return Work(batch.tokens * (per_request * torch.bfloat16.itemsize + state_bytes), flops=0)
