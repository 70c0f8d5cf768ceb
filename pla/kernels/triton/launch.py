"""Allocates the scratch of a prefill call, and launches its kernels."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pla._contract import NO_ROWS, PrefillCall, Rule
from pla._options import Gate
from pla.kernels.dtypes import without_float64_gates
from pla.kernels.triton.chunk import COEFFICIENTS, TRIANGLES
from pla.kernels.triton.lightning import clear_kernel, lightning_kernel
from pla.kernels.triton.numerics import ACTIVATED, BOUNDED, SOFTPLUS
from pla.kernels.triton.plan import CHUNK_FIELDS, SEQUENCE_FIELDS, plan_kernel
from pla.kernels.triton.prepare import prepare_kernel
from pla.kernels.triton.prepare_channels import prepare_channels_kernel
from pla.kernels.triton.rescale import FACTORS, rescale_kernel
from pla.kernels.triton.scan import scan_kernel

WARPS = 4  # of every prefill kernel but the plan


class Tiling(NamedTuple):
    chunk: int
    key_block: int
    value_block: int
    stages: int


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
    if rule == "kda" and wide:
        chunk = 16  # with 32, the scan spills heavily, and as Triton 3.6 compiles it for Hopper its output is wrong
    return Tiling(chunk, key_block, min(next_power_of_two(value_dim), value_block), stages)


def run_launches(device: torch.device, launches: Iterable[Launch], **options: object) -> None:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            run_launches(device, launches, **options)
        return
    for kernel, programs, arguments, warps, stages in launches:
        if programs:
            kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, **options)


def launch_prefill(call: PrefillCall) -> None:
    run_launches(call.device, prefill_launches(call))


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
        yield Launch(clear_kernel, chunks, arguments, WARPS)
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

    prepared = (
        scratch(value_heads, TRIANGLES.value * tiling.chunk**2),
        scratch(value_heads, COEFFICIENTS.value * tiling.chunk, torch.float32),
    )
    *numbers, kind = gate_numbers(gate)
    gate_tensors = (None, None) if gate is None else (dense(gate.A_log), dense(gate.dt_bias))
    ending = (
        out, out.stride(), beta, *beta.stride(), *gate_tensors, tuple(numbers), *prepared,
        tokens, heads, value_heads, kind, value_dim, tiling.key_block, tiling.chunk,
    )  # fmt: skip
    tile, normalize = tiling.chunk * tiling.key_block, int(call.normalize_qk)
    scanning = (*prepared, call.batch_invariant)

    if call.rule == "kda":
        decayed = (
            *(scratch(value_heads, tile) for _ in range(4)),
            scratch(value_heads, tiling.key_block, torch.float32),
        )
        inputs = (chunk_table, q, k, g, q.stride(), k.stride(), g.stride(), call.scale, normalize, *decayed, key_dim)
        yield Launch(prepare_channels_kernel, chunks * value_heads, (*inputs, *ending), WARPS)
        yield _serial_launch(scan_kernel, (sequence_table, *decayed, *scanning), value_heads, call, tiling)
        return

    copies = (scratch(heads, tile), scratch(heads, tile), scratch(heads, tile) if q.dtype is torch.float32 else None)
    factors = scratch(heads, FACTORS.value * tiling.chunk, torch.float32)
    yield Launch(
        rescale_kernel,
        chunks * heads,
        (
            chunk_table, q, k, q.stride(), k.stride(), *copies, factors,
            tokens, heads, call.scale, normalize, key_dim, tiling.key_block, tiling.chunk,
        ),
        WARPS,
    )  # fmt: skip
    yield Launch(
        prepare_kernel,
        chunks * value_heads,
        (chunk_table, *copies, factors, g, *g.stride(), *ending),
        WARPS,
    )
    yield _serial_launch(scan_kernel, (sequence_table, *copies, None, None, *scanning), heads, call, tiling)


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
        WARPS,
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
