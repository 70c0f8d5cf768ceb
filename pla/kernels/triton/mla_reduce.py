"""The split-K reduction. For each row, in fp32, over the partitions that are not empty:

    w = exp(maxima - max(maxima));  out = sum(w * partials) / sum(w * sums)

A program has some channels of one (token, head) of the output, and reads the partials in tiles of TILE elements. With
few partitions a tile is wide. With many it is narrow and deep, so that one request still fills the GPU. The order of
the sums depends only on the number of partitions and the tile. Programs do not wait for one another.
"""

import triton
import triton.language as tl

from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.plan import span_start

TILE = tl.constexpr(4096)
WIDE, NARROW = tl.constexpr(512), tl.constexpr(32)
SCAN_BLOCK = tl.constexpr(512)


@triton.jit
def _find_request(cu_seqlens: tl.tensor, token: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """The last that starts at or before the token: -1 before the first, and N past the last."""
    begun, first = 0, 0
    while first <= requests:
        n = first + tl.arange(0, SCAN_BLOCK)
        begun += tl.sum(((tl.load(cu_seqlens + n, mask=n <= requests) <= token) & (n <= requests)).to(tl.int32))
        first += SCAN_BLOCK
    return begun - 1


@triton.jit
def _read_statistics(
    statistics: tl.tuple, partition: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which partitions are in use, and their maxima and sums: -inf and 0 for the others."""
    maxima, maxima_step, sums, sums_step = statistics
    maximum = tl.load(maxima + partition * maxima_step, mask=partition < stop, other=0.0).to(tl.float32)
    total = tl.load(sums + partition * sums_step, mask=partition < stop, other=0.0).to(tl.float32)
    in_use = (total != 0) & (maximum != -float("inf"))
    return in_use, tl.where(in_use, maximum, -float("inf")), tl.where(in_use, total, 0.0)


@triton.jit
def _exp(x: tl.tensor, BASE2: tl.constexpr) -> tl.tensor:
    return tl.exp2(x) if BASE2 else tl.exp(x)


@triton.jit
def _merge(
    partials: tl.tensor,  # of this row
    partition_step: tl.tensor,
    channel_step: tl.tensor,
    statistics: tl.tuple,
    partitions: tl.tensor,
    out: tl.tensor,  # of this row
    out_step: tl.tensor,
    block: tl.tensor,
    depth: tl.tensor,
    BASE2: tl.constexpr,
    NORMALIZED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel = (block * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    merged = tl.zeros((TILE // WIDTH, WIDTH), tl.float32)
    totals = tl.zeros((TILE // WIDTH, 1), tl.float32)
    peak = -float("inf")
    first = 0
    while first < partitions:
        partition = (first + tl.arange(0, TILE // WIDTH)[:, None]).to(tl.int64)
        # Empty ones are read too, so that this load does not wait for the statistics.
        tile = partials + partition * partition_step + channel[None, :] * channel_step
        values = tl.load(tile, mask=(partition < partitions) & (channel < depth)[None, :], other=0.0).to(tl.float32)
        in_use, maximum, total = _read_statistics(statistics, partition, partitions)
        previous, peak = peak, tl.maximum(peak, tl.max(maximum))
        fade = tl.where(previous == peak, 1.0, _exp(previous - peak, BASE2))  # both may be -inf
        weight = tl.where(in_use, _exp(maximum - peak, BASE2), 0.0)
        totals = totals * fade + weight * total
        merged = merged * fade + tl.where(in_use, values, 0.0) * (weight * total if NORMALIZED else weight)
        first += TILE // WIDTH
    quotient = tl.sum(merged, 0) / tl.where(peak == -float("inf"), 1.0, tl.sum(totals))
    tl.store(out + channel * out_step, round_to(quotient, out.dtype.element_ty), mask=channel < depth)


@triton.jit(
    do_not_specialize=[
        "partition_stride", "maxima_partition_stride", "maxima_request_stride", "sums_partition_stride",
        "sums_request_stride", "partitions", "tokens", "requests", "heads", "window", "width",
    ],
    do_not_specialize_on_alignment=["maxima", "sums", "cu_seqlens"],
)  # fmt: skip
def reduce_kernel(
    partials: tl.tensor,  # [partitions, N, window * H, depth]
    partition_stride: tl.int64,
    partials_strides: tl.tuple,  # the other three
    maxima: tl.tensor,  # [partitions, N, window * H]
    maxima_partition_stride: tl.int64,
    maxima_request_stride: tl.int64,
    maxima_row_stride: tl.int64,
    sums: tl.tensor,
    sums_partition_stride: tl.int64,
    sums_request_stride: tl.int64,
    sums_row_stride: tl.int64,
    out: tl.tensor,  # [T, H, depth]
    out_strides: tl.tuple,
    cu_seqlens: tl.tensor,  # [N + 1] or None
    extents: tl.tensor,  # None, or [N, 2]: each request's first partition and count, with 1 in place of N above
    partitions: tl.tensor,
    tokens: tl.tensor,
    requests: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,  # WIDE or NARROW. Not a constant, since another batch size must compile nothing
    VECTOR: tl.constexpr,  # divides partition_stride
    BASE2: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:
    blocks = (depth + width - 1) // width
    block = tl.program_id(0) % blocks
    head = (tl.program_id(0) // blocks % heads).to(tl.int64)
    token = tl.program_id(0) // blocks // heads
    if cu_seqlens is None:
        n, query, has_row = token // window, token % window, token < tokens
    else:
        n = _find_request(cu_seqlens, token, requests)
        query = token - span_start(cu_seqlens, n + 1, requests, tokens)
        has_row = (n >= 0) & (n < requests) & (query >= 0) & (query < window)
    step = partition_stride // VECTOR * VECTOR  # the same, but shown to be aligned
    if extents is None:
        partitions = tl.where(has_row, partitions, 0)
        partials += n.to(tl.int64) * partials_strides[0]
        maxima += n * maxima_request_stride
        sums += n * sums_request_stride
    else:
        first = tl.load(extents + 2 * n, mask=has_row, other=0).to(tl.int64)
        partitions = tl.load(extents + 2 * n + 1, mask=has_row, other=0)
        partials += first * step
        maxima += first * maxima_partition_stride
        sums += first * sums_partition_stride

    row = query * heads + head
    partials += row * partials_strides[1]
    maxima += row * maxima_row_stride
    sums += row * sums_row_stride
    statistics = (maxima, maxima_partition_stride, sums, sums_partition_stride)
    out += token.to(tl.int64) * out_strides[0] + head * out_strides[1]
    operands = (partials, step, partials_strides[2], statistics, partitions, out, out_strides[2], block, depth)
    if width == WIDE:
        _merge(*operands, BASE2, NORMALIZED, WIDE)
    else:
        _merge(*operands, BASE2, NORMALIZED, NARROW)
