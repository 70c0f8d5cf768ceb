"""Allocates the scratch of a prefill call and launches its four kernels: plan, rescale, prepare, scan."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pla._contract import NO_ROWS, PrefillCall
from pla._options import Gate
from pla.kernels.dtypes import without_float64_gates
from pla.kernels.triton.numerics import ACTIVATED, BOUNDED, SOFTPLUS
from pla.kernels.triton.plan import CHUNK_FIELDS, SEQUENCE_FIELDS, plan_kernel
from pla.kernels.triton.prepare import COEFFICIENTS, TRIANGLES, prepare_kernel
from pla.kernels.triton.rescale import FACTORS, rescale_kernel
from pla.kernels.triton.scan import scan_kernel


class Tiling(NamedTuple):
    chunk: int
    key_block: int
    value_block: int
    stages: int
    prepare_warps: int
    scan_warps: int


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[object, ...]
    warps: int
    stages: int = 1


def choose_tiling(key_dim: int, value_dim: int, dtype: torch.dtype) -> Tiling:
    """Every choice fits in 99 KiB of shared memory."""
    key_block = next_power_of_two(key_dim)
    wide = key_block > 128
    return Tiling(
        chunk=32 if wide or dtype is torch.float32 else 64,
        key_block=key_block,
        value_block=min(next_power_of_two(value_dim), 32),
        stages=2 if wide and dtype is torch.float32 else 3,
        prepare_warps=4,
        scan_warps=4,
    )


def launch_prefill(call: PrefillCall) -> None:
    with torch.cuda.device(call.q.device) if call.q.is_cuda else nullcontext():
        for kernel, programs, arguments, warps, stages in prefill_launches(call):
            if programs:
                kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages)


def prefill_launches(call: PrefillCall) -> Iterator[Launch]:
    call = without_float64_gates(call)
    q, k, v, g, beta, out, gate = call.q, call.k, call.v, call.g, call.beta, call.out, call.gate
    assert beta is not None
    tokens, heads, key_dim = q.shape
    _, value_heads, value_dim = v.shape
    initial, final = call.initial, call.final
    tiling = choose_tiling(key_dim, value_dim, q.dtype)

    spans = call.sequences + 2
    chunks = tokens // tiling.chunk + spans
    sequence_table = q.new_empty((call.sequences, SEQUENCE_FIELDS.value), dtype=torch.int32)
    chunk_table = q.new_empty((chunks, CHUNK_FIELDS.value), dtype=torch.int32)
    indices = map(dense, (call.cu_seqlens, call.has_initial_state, initial.slots, final.slots))
    yield Launch(
        plan_kernel,
        spans,
        (
            sequence_table, chunk_table, *indices,
            tokens, call.sequences, initial.first, initial.stop, final.first, final.stop, tiling.chunk,
        ),
        warps=1,
    )  # fmt: skip

    queries = q.new_empty((chunks, heads, tiling.chunk, tiling.key_block), dtype=torch.float16)
    copies = (queries, torch.empty_like(queries), torch.empty_like(queries) if q.dtype is torch.float32 else None)
    factors = q.new_empty((chunks, heads, FACTORS.value, tiling.chunk), dtype=torch.float32)
    yield Launch(
        rescale_kernel,
        chunks * heads,
        (
            chunk_table, q, k, q.stride(), k.stride(), *copies, factors,
            tokens, heads, call.scale, int(call.normalize_qk), key_dim, tiling.key_block, tiling.chunk,
        ),
        warps=4,
    )  # fmt: skip

    prepared = (
        q.new_empty((chunks, value_heads, TRIANGLES.value, tiling.chunk**2), dtype=torch.float16),
        q.new_empty((chunks, value_heads, COEFFICIENTS.value, tiling.chunk), dtype=torch.float32),
    )
    gate_tensors = (None, None) if gate is None else (dense(gate.A_log), dense(gate.dt_bias))
    yield Launch(
        prepare_kernel,
        chunks * value_heads,
        (
            chunk_table, g, beta, *gate_tensors, out, *copies, factors, *prepared,
            out.stride(), *g.stride(), *beta.stride(),
            tokens, heads, value_heads, *gate_numbers(gate),
            value_dim, tiling.key_block, tiling.chunk,
        ),
        tiling.prepare_warps,
    )  # fmt: skip

    positions = call.checkpoint_positions
    entries = 0 if positions is None else positions.shape[1]
    checkpoint = call.checkpoint if entries else NO_ROWS
    pools = (initial.pool, final.pool, checkpoint.pool)
    yield Launch(
        scan_kernel,
        call.sequences * value_heads * -(-value_dim // tiling.value_block),
        (
            sequence_table, *copies, *prepared, v, out, *pools, dense(positions), dense(checkpoint.slots),
            v.stride(), out.stride(), *(None if pool is None else pool.stride() for pool in pools),
            heads, value_heads, entries, checkpoint.first, checkpoint.stop,
            key_dim, value_dim, tiling.key_block, tiling.value_block, tiling.chunk, tiling.stages,
        ),
        tiling.scan_warps,
        tiling.stages,
    )  # fmt: skip


def gate_numbers(gate: Gate | None) -> tuple[float, float, float, float, int]:
    if gate is None:
        return 0.0, 0.0, 0.0, 0.0, ACTIVATED.value
    kind = SOFTPLUS if gate.lower_bound is None else BOUNDED
    numbers = (gate.lower_bound or 0.0, gate.softplus_beta, gate.softplus_threshold, gate.beta_scale)
    lower_bound, softplus_beta, softplus_threshold, beta_scale = map(float, numbers)
    return lower_bound, softplus_beta, softplus_threshold, beta_scale, kind.value


def dense(small: Tensor | None) -> Tensor | None:
    return None if small is None else small.contiguous()


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
