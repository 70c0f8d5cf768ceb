"""The problem behind a row of the GDN prefill grid: its inputs, its right answer and its least work."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

import pla.reference
from validation.bench.grid import Judge, Result, Work
from validation.bench.shapes import HEAD_DIM, Batch, Heads
from validation.metrics import prefill_errors

_CHUNK = 64
_SLOW_DECAY_FACTOR = 1e-3


@dataclass(frozen=True)
class GdnInputs:
    heads: Heads
    batch: Batch
    q: Tensor  # [T, H, K] bf16, unit length
    k: Tensor  # [T, H, K] bf16, unit length
    v: Tensor  # [T, HV, V] bf16
    g: Tensor  # [T, HV] fp32, the log of the decay
    beta: Tensor  # [T, HV] fp32
    state: Tensor  # [N, HV, V, K] fp32; only read, so that every call does the same work
    cu_seqlens: Tensor  # [N + 1] int32


def make_inputs(heads: Heads, batch: Batch, device: torch.device) -> GdnInputs:
    # A private generator: a failed graph capture can leave the default one unusable.
    generator = torch.Generator(device).manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    tokens = batch.tokens
    return GdnInputs(
        heads,
        batch,
        q=normalize(randn(tokens, heads.qk, HEAD_DIM), dim=-1).bfloat16(),
        k=normalize(randn(tokens, heads.qk, HEAD_DIM), dim=-1).bfloat16(),
        v=randn(tokens, heads.value, HEAD_DIM).bfloat16(),
        g=logsigmoid(randn(tokens, heads.value)) / 16 * (_SLOW_DECAY_FACTOR if batch.slow_decay else 1),
        beta=randn(tokens, heads.value).sigmoid(),
        state=randn(len(batch.lengths), heads.value, HEAD_DIM, HEAD_DIM) / 10,
        cu_seqlens=torch.tensor(batch.offsets, dtype=torch.int32, device=device),
    )


def solve(x: GdnInputs) -> Result:
    """In fp32, so that the rounding of a contender's output counts as its error and the reference's does not."""
    q, k, v = x.q.float(), x.k.float(), x.v.float()
    final = torch.empty_like(x.state)
    out = pla.reference.gdn_prefill(q, k, v, x.g, x.beta, x.state, cu_seqlens=x.cu_seqlens, final_state=final)
    return Result(out, final)


def make_judge(x: GdnInputs) -> Judge:
    expected = solve(x)

    def judge(result: Result) -> tuple[float, float]:
        errors = prefill_errors(
            result.out, result.state, expected.out, expected.state, x.q, x.batch.offsets, HEAD_DIM**-0.5
        )
        return errors.out.worst, errors.state.worst

    return judge


def work(heads: Heads, batch: Batch) -> Work:
    activations = 2 * (heads.qk + heads.value) * HEAD_DIM * torch.bfloat16.itemsize  # q, k, v, out
    gates = 2 * heads.value * torch.float32.itemsize
    states = 2 * heads.value * HEAD_DIM**2 * torch.float32.itemsize

    # Per token. K K^T and Q K^T are shared by a group; each value head applies the inverse and the masked scores,
    # and makes three products with the state.
    chunk_product, state_product = 2 * _CHUNK * HEAD_DIM, 2 * HEAD_DIM**2
    flops = heads.qk * 2 * chunk_product + heads.value * (2 * chunk_product + 3 * state_product)
    return Work(batch.tokens * (activations + gates) + len(batch.lengths) * states, batch.tokens * flops)
