"""Chooses the tiles and partitions of MLA decode, allocates its scratch, and launches it and the reduction."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pla._contract import MlaCall, ReduceCall
from pla._options import CONTENT_DIM
from pla.kernels.devices import describe
from pla.kernels.triton.interpreter import INTERPRETED
from pla.kernels.triton.launch import Launch, dense, run_launches
from pla.kernels.triton.mla import mla_kernel
from pla.kernels.triton.mla_reduce import NARROW, WIDE, reduce_kernel
from pla.kernels.triton.mla_split import LEAST_TOKENS
from pla.kernels.triton.numerics import LOG2_E

# A large batch runs in up to this many waves of programs, since smaller partitions end closer together.
MOST_WAVES = 4
MOST_WIDE_PARTITIONS = 96  # for each request, on average
REDUCE_WARPS = 4
INTERPRETER_MULTIPROCESSORS = 2

_LONGEST_REQUEST = 2**30  # so that positions fit in 32 bits


class Tiling(NamedTuple):
    rows: int
    tokens: int
    warps: int
    stages: int
    resident: int  # programs on one multiprocessor of a Hopper GPU


def choose_tiling(rows: int, is_fp8: bool) -> Tiling:
    """Every choice fits in 99 KiB of shared memory."""
    if is_fp8:
        return Tiling(16, 32, 4, 4, 2)
    return Tiling(16, 32, 4, 3, 2) if rows <= 16 else Tiling(32, 32, 4, 2, 2)


def launch(call: MlaCall | ReduceCall) -> None:
    run_launches(call.device, mla_launches(call) if isinstance(call, MlaCall) else [reduce_launch(call)])


def mla_launches(call: MlaCall) -> Iterator[Launch]:
    q, cache, requests = call.q, call.cache, call.sequences
    tokens, heads, _ = q.shape
    rows, capacity = call.window * heads, min(call.capacity, _LONGEST_REQUEST)
    multiprocessors, native_fp8 = _chip(call.device)
    tiling = choose_tiling(rows, cache.scales is not None)
    row_blocks = -(-rows // tiling.rows)
    if call.partitions:
        wave, most, partitions = 0, call.partitions, call.partitions * requests
    else:
        wave = max(multiprocessors * tiling.resident // row_blocks, 1)
        most = max(min(wave, capacity // LEAST_TOKENS.value), 1)
        # Beyond the waves, one for each request whose share rounds down to none.
        partitions = min(MOST_WAVES * wave + requests, most * requests)

    partials = q.new_empty((partitions, 1, rows, CONTENT_DIM), dtype=torch.float32)
    maxima, sums = (partials.new_empty(partials.shape[:3]) for _ in range(2))
    extents = q.new_empty((requests, 2), dtype=torch.int32)
    content, rotary, scales = cache.content, cache.rotary, cache.scales
    if scales is not None:
        content = _as_integers(content)
    vector = _vector(8, *content.stride()[:2], *rotary.stride()[:2])
    cu_seqlens = dense(call.cu_seqlens)
    yield Launch(
        mla_kernel,
        partitions * row_blocks,
        (
            q, q.stride(), call.q_rotary, call.q_rotary.stride(), content, content.stride(), rotary, rotary.stride(),
            scales, None if scales is None else scales.stride(), call.page_table, *call.page_table.stride(),
            dense(call.lengths), cu_seqlens, partials, maxima, sums, extents, call.scale * LOG2_E.value,
            len(content), capacity, tokens, requests, heads, call.window, most, wave, MOST_WAVES,
            content.shape[1], vector, native_fp8 and scales is not None, tiling.rows, tiling.tokens,
        ),
        tiling.warps,
        tiling.stages,
    )  # fmt: skip
    yield reduce_launch(ReduceCall(partials, maxima, sums, call.out, call.window, cu_seqlens, True, False), extents)


def reduce_launch(call: ReduceCall, extents: Tensor | None = None) -> Launch:
    """With `extents`, the partials have a batch of 1, whose partitions belong to the requests in turn."""
    partials, out = call.partials, call.out
    maxima, sums = (x.float() if x.dtype is torch.float64 else x for x in (call.maxima, call.sums))
    partitions, requests, _, depth = partials.shape
    if extents is not None:
        requests = len(extents)
        partitions //= max(requests, 1)
    tokens, heads, _ = out.shape
    partition_stride, *strides = partials.stride()
    width = (WIDE if partitions <= MOST_WIDE_PARTITIONS else NARROW).value
    return Launch(
        reduce_kernel,
        tokens * heads * -(-depth // width),
        (
            partials, partition_stride, tuple(strides), maxima, *maxima.stride(), sums, *sums.stride(),
            out, out.stride(), dense(call.cu_seqlens), extents, partitions, tokens, requests, heads, call.window, depth,
            width, _vector(8, partition_stride, depth), call.base2, call.normalized,
        ),
        REDUCE_WARPS,
    )  # fmt: skip


def _chip(device: torch.device) -> tuple[int, bool]:
    """Its multiprocessors, and whether to use its own conversion from FP8."""
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER_MULTIPROCESSORS, False
    chip = describe(device)
    return chip.multiprocessors, chip.is_hopper


def _as_integers(fp8: Tensor) -> Tensor:
    """Pairs of channels where the layout allows. Before Ada, Triton refuses even a pointer to this type."""
    paired = fp8.stride(2) == 1 and _vector(2, int(fp8.storage_offset()), fp8.data_ptr(), *fp8.stride()[:2]) == 2
    return fp8.view(torch.int16 if paired else torch.uint8)


def _vector(elements: int, *strides: int) -> int:
    return 1 if any(stride % elements for stride in strides) else elements
