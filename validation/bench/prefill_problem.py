"""The problem behind a row of a prefill grid: its inputs, its right answer and its least work."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

import pla.kernels
import pla.reference
from pla._contract import Rule
from pla.kernels import Gate
from validation.bench.grid import Call, Contender, Judge, Result, Work
from validation.bench.shapes import HEAD_DIM, Batch, Heads
from validation.metrics import prefill_errors

_CHUNK = 64
_SLOW_DECAY_FACTOR = 1e-3
_KDA_BIAS = -4.0


@dataclass(frozen=True)
class PrefillInputs:
    rule: Rule
    heads: Heads
    batch: Batch
    q: Tensor  # [T, H, K] bf16, like k
    k: Tensor
    v: Tensor  # [T, HV, V] bf16
    g: Tensor
    beta: Tensor | None
    gate: Gate | None  # KDA's gates are raw, and its q and k are normalised in the kernel
    state: Tensor  # [N, HV, V, K] fp32; only read, so that every call does the same work
    cu_seqlens: Tensor  # [N + 1] int32


def make_inputs(
    heads: Heads, batch: Batch, device: torch.device, rule: Rule = "gdn", lower_bound: float | None = None
) -> PrefillInputs:
    # A private generator: a failed graph capture can leave the default one unusable.
    generator = torch.Generator(device).manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    tokens, slowing = batch.tokens, _SLOW_DECAY_FACTOR if batch.slow_decay else 1
    q, k = (randn(tokens, heads.qk, HEAD_DIM) for _ in "qk")
    v = randn(tokens, heads.value, HEAD_DIM).bfloat16()
    gate, beta = None, None
    if rule == "kda":
        g, beta = randn(tokens, heads.value, HEAD_DIM).bfloat16(), randn(tokens, heads.value).bfloat16()
        # This far below zero both activations are about exp(g + dt_bias).
        dt_bias = torch.full((heads.value, HEAD_DIM), _KDA_BIAS + math.log(slowing), device=device)
        gate = Gate(torch.zeros(heads.value, device=device), dt_bias, lower_bound)
    else:
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
        if rule == "gdn":
            g, beta = logsigmoid(randn(tokens, heads.value)) / 16 * slowing, randn(tokens, heads.value).sigmoid()
        else:
            g = -slowing * 2 ** (-8 / heads.value * torch.arange(1, heads.value + 1, device=device))
    state = randn(len(batch.lengths), heads.value, HEAD_DIM, HEAD_DIM) / 10
    cu_seqlens = torch.tensor(batch.offsets, dtype=torch.int32, device=device)
    return PrefillInputs(rule, heads, batch, q.bfloat16(), k.bfloat16(), v, g, beta, gate, state, cu_seqlens)


def _run(module: ModuleType, x: PrefillInputs, result: Result) -> Result:
    gates = (x.g,) if x.beta is None else (x.g, x.beta)
    raw: dict[str, Any] = {"gate": x.gate, "normalize_qk": True} if x.gate else {}
    operator = getattr(module, f"{x.rule}_prefill")
    operator(x.q, x.k, x.v, *gates, x.state, cu_seqlens=x.cu_seqlens, final_state=result.state, out=result.out, **raw)
    return result


def empty_result(x: PrefillInputs) -> Result:
    return Result(torch.empty_like(x.v), torch.empty_like(x.state))


def batched(tensor: Tensor | None) -> Tensor | None:
    """With the batch axis of 1 that most peers want."""
    return None if tensor is None else tensor[None]


def _bind_ours(backend: str, x: PrefillInputs) -> Call:
    result = empty_result(x)

    def call() -> Result:
        with pla.kernels.use_backend(backend):
            return _run(pla.kernels, x, result)

    return call


OURS: dict[str, Contender[PrefillInputs]] = {name: Contender(partial(_bind_ours, name)) for name in ("cuda", "triton")}


def solve(x: PrefillInputs) -> Result:
    """In fp32, so that the rounding of a contender's output counts as its error and the reference's does not."""
    wide = replace(x, q=x.q.float(), k=x.k.float(), v=x.v.float())
    return _run(pla.reference, wide, empty_result(wide))


def make_judge(x: PrefillInputs) -> Judge:
    expected = solve(x)
    q = normalize(x.q, dim=-1) if x.gate else x.q

    def judge(result: Result) -> tuple[float, float]:
        errors = prefill_errors(
            result.out, result.state, expected.out, expected.state, q, x.batch.offsets, HEAD_DIM**-0.5
        )
        return errors.out.worst, errors.state.worst

    return judge


def work(heads: Heads, batch: Batch, rule: Rule = "gdn") -> Work:
    narrow, wide = torch.bfloat16.itemsize, torch.float32.itemsize
    activations = 2 * (heads.qk + heads.value) * HEAD_DIM * narrow  # q, k, v, out
    gates = heads.value * {"gdn": 2 * wide, "kda": (HEAD_DIM + 1) * narrow, "lightning": 0}[rule]
    states = 2 * heads.value * HEAD_DIM**2 * wide

    # Per token. Q K^T is shared by a group unless channels decay apart. Each value head applies it, reads the state and
    # updates it. The delta rule does as much again with K K^T and its inverse, and reads the state once more.
    chunk_product, state_product = 2 * _CHUNK * HEAD_DIM, 2 * HEAD_DIM**2
    triangles = 1 if rule == "lightning" else 2
    chunk_products = triangles * (heads.value + (heads.value if rule == "kda" else heads.qk))
    flops = chunk_products * chunk_product + heads.value * (triangles + 1) * state_product
    return Work(batch.tokens * (activations + gates) + len(batch.lengths) * states, batch.tokens * flops)
