"""Allocates the scratch of a prefill call, and launches its kernels."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pla._contract import NO_ROWS, PrefillCall, Rule
from pla._options import Gate
from pla.kernels.dtypes import without_float64_gates
from pla.kernels.triton.lightning import clear_kernel, lightning_kernel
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
    stages: int = 3


def choose_tiling(rule: Rule, key_dim: int, value_dim: int, dtype: torch.dtype) -> Tiling:
    """Every choice fits in 99 KiB of shared memory."""
    key_block = next_power_of_two(key_dim)
    wide, fp32 = key_block > 128, dtype is torch.float32
    if rule == "lightning":
        # Only bf16 stays 16 bits wide in shared memory.
        roomy = dtype is torch.bfloat16 and not wide
        chunk, value_block, stages = (32, 64, 3) if roomy else (16 if wide else 32, 32, 2)
    else:
        chunk, value_block, stages = 32 if wide or fp32 else 64, 32, 2 if wide and fp32 else 3
    return Tiling(chunk, key_block, min(next_power_of_two(value_dim), value_block), stages, 4, 4)


def launch_prefill(call: PrefillCall) -> None:
    with torch.cuda.device(call.q.device) if call.q.is_cuda else nullcontext():
        for kernel, programs, arguments, warps, stages in prefill_launches(call):
            if programs:
                kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages)


def prefill_launches(call: PrefillCall) -> Iterator[Launch]:
    call = without_float64_gates(call)
    q, k, out, initial, final = call.q, call.k, call.out, call.initial, call.final
    tokens, heads, key_dim = q.shape
    _, value_heads, value_dim = out.shape
    tiling = choose_tiling(call.rule, key_dim, value_dim, q.dtype)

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

    if call.rule == "lightning":
        arguments = (chunk_table, out, out.stride(), tokens, value_heads, value_dim, tiling.chunk)
        yield Launch(clear_kernel, chunks, arguments, warps=4)
        inputs = (sequence_table, q, k, dense(call.g), q.stride(), k.stride(), call.scale)
        yield _serial_launch(lightning_kernel, inputs, heads, call, tiling)
    else:
        yield from _delta_rule_launches(call, tiling, sequence_table, chunk_table)


def _delta_rule_launches(
    call: PrefillCall, tiling: Tiling, sequence_table: Tensor, chunk_table: Tensor
) -> Iterator[Launch]:
    q, k, g, beta, out, gate = call.q, call.k, call.g, call.beta, call.out, call.gate
    assert beta is not None
    tokens, heads, key_dim = q.shape
    _, value_heads, value_dim = out.shape
    chunks = len(chunk_table)

    def scratch(heads: int, size: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return q.new_empty((chunks, heads, size), dtype=dtype)

    tile = tiling.chunk * tiling.key_block
    has_low_keys = q.dtype is torch.float32 and call.rule == "gdn"
    copies = (scratch(heads, tile), scratch(heads, tile), scratch(heads, tile) if has_low_keys else None)
    factors = scratch(heads, FACTORS.value * tiling.chunk, torch.float32)
    yield Launch(
        rescale_kernel,
        chunks * heads,
        (
            chunk_table, q, k, q.stride(), k.stride(), *copies, factors,
            tokens, heads, call.scale, int(call.normalize_qk), key_dim, tiling.key_block, tiling.chunk,
        ),
        warps=4,
    )  # fmt: skip

    triangles = scratch(value_heads, TRIANGLES.value * tiling.chunk**2)
    coefficients = scratch(value_heads, COEFFICIENTS.value * tiling.chunk, torch.float32)
    by_channel: tuple[object, ...] = (None, None, None)
    operands: tuple[Tensor | None, ...] = (*copies, None, None)
    by_token, tile_heads = g.stride(), heads
    if call.rule == "kda":
        tiles = queries, keys, update_high, update_low = tuple(scratch(value_heads, tile) for _ in range(4))
        decays = scratch(value_heads, tiling.key_block, torch.float32)
        by_channel, by_token = (tiles, decays, g.stride()), (0, 0)
        operands, tile_heads = (queries, update_high, update_low, keys, decays), value_heads
    gate_tensors = (None, None) if gate is None else (dense(gate.A_log), dense(gate.dt_bias))
    yield Launch(
        prepare_kernel,
        chunks * value_heads,
        (
            chunk_table, g, beta, *gate_tensors, out, *copies, factors, triangles, coefficients, *by_channel,
            out.stride(), *by_token, *beta.stride(),
            tokens, heads, value_heads, *gate_numbers(gate),
            key_dim, value_dim, tiling.key_block, tiling.chunk,
        ),
        tiling.prepare_warps,
    )  # fmt: skip
    yield _serial_launch(scan_kernel, (sequence_table, *operands, triangles, coefficients), tile_heads, call, tiling)


def _serial_launch(kernel: Any, inputs: tuple[object, ...], heads: int, call: PrefillCall, tiling: Tiling) -> Launch:
    """Both serial kernels end with the same arguments."""
    v, out, positions = call.v, call.out, call.checkpoint_positions
    _, value_heads, value_dim = v.shape
    entries = 0 if positions is None else positions.shape[1]
    checkpoint = call.checkpoint if entries else NO_ROWS
    pools = (call.initial.pool, call.final.pool, checkpoint.pool)
    return Launch(
        kernel,
        call.sequences * value_heads * -(-value_dim // tiling.value_block),
        (
            *inputs, v, out, *pools, dense(positions) if entries else None, dense(checkpoint.slots),
            v.stride(), out.stride(), *(None if pool is None else pool.stride() for pool in pools),
            heads, value_heads, entries, checkpoint.first, checkpoint.stop,
            call.q.shape[2], value_dim, tiling.key_block, tiling.value_block, tiling.chunk, tiling.stages,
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
