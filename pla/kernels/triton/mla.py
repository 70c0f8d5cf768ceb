"""MLA decode over one partition of a request's cache. With scores in base 2, for each row:

    s = scale * log2(e) * (q . content + q_rotary . rotary)
    maximum = max(s);  sum = sum(2 ** (s - maximum));  partial = sum(2 ** (s - maximum) * content)

A request's rows are its (query token, head) pairs. A program has ROWS of them, keeps their `[ROWS, 512]` partial in
registers, and streams TILE tokens at a time through shared memory, where a tile serves as both keys and values.
Programs do not wait for one another; `mla_reduce` merges their results.

FP8 content is read as 16-bit pairs, which tensor cores can load transposed, and decoded in registers into two fp16
planes, of the even and the odd channels. Powers of two keep the queries and the weights within fp16's range.
"""

import triton
import triton.language as tl

from pla import _options
from pla.kernels.triton.interpreter import dot, loop_bound, round_to
from pla.kernels.triton.mla_split import find_owner, programs_per_token, read_lengths, split
from pla.kernels.triton.numerics import exponent_of, power_of_two
from pla.kernels.triton.plan import span_start

CONTENT_DIM = tl.constexpr(_options.CONTENT_DIM)
ROTARY_DIM = tl.constexpr(_options.ROTARY_DIM)

# Finite, so that a row that has seen nothing subtracts no infinity from itself.
LOWEST_MAXIMUM = tl.constexpr(-3e38)
WEIGHT_GAIN = tl.constexpr(4096.0)  # lifts small weights out of fp16's subnormal range


@triton.jit
def _read_pages(
    table: tl.tensor, stride: tl.tensor, start: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """One for a tile within a page, or else one for each token."""
    position = start if PAGE % TILE == 0 else start + tl.arange(0, TILE)
    return tl.load(table + position // PAGE * stride, mask=position < stop, other=-1)


@triton.jit
def _token_pointers(
    tensor: tl.tensor, strides: tl.tuple, page: tl.tensor, within: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    # The rounding changes nothing, but shows the compiler that tokens are aligned.
    return tensor + page * (strides[0] // VECTOR * VECTOR) + within * (strides[1] // VECTOR * VECTOR)


@triton.jit
def _load_rows(rows: tl.tensor, step: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows[:, None] + tl.arange(0, WIDTH)[None, :].to(tl.int64) * step, mask=present[:, None], other=0)


@triton.jit
def _load_pairs(tokens: tl.tensor, step: tl.tensor, present: tl.tensor) -> tl.tensor:
    if tokens.dtype.element_ty == tl.int16:
        pairs = _load_rows(tokens, step, present, CONTENT_DIM // 2)
    else:  # bytes that are not adjacent or not aligned
        even = _load_rows(tokens, 2 * step, present, CONTENT_DIM // 2)
        odd = _load_rows(tokens + step, 2 * step, present, CONTENT_DIM // 2)
        pairs = even.to(tl.int16) | (odd.to(tl.int16) << 8)
    return pairs


@triton.jit
def decode_pairs(pairs: tl.tensor, NATIVE_FP8: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Without the chip's conversion, the bits move into fp16's fields, which makes every value 256 times too small."""
    if NATIVE_FP8:
        even = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        odd = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        even = (((pairs << 7) & 0x3F80) | ((pairs << 8) & -0x8000)).to(tl.float16, bitcast=True)
        odd = ((pairs >> 1) & -0x4080).to(tl.float16, bitcast=True)
    return even, odd


@triton.jit
def _fp16_planes(query: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The even and the odd channels with each row's largest near 2 ** 14, and the factors that undo this."""
    wide = query.to(tl.float32)
    shift = tl.maximum(exponent_of(tl.max(tl.abs(wide), 1)) - 14, -100)
    scaled = (wide * power_of_two(-shift)[:, None]).to(tl.float16)
    even, odd = tl.split(tl.reshape(scaled, (query.shape[0], CONTENT_DIM // 2, 2)))
    return even, odd, power_of_two(shift)


@triton.jit(
    do_not_specialize=[
        "table_row_stride", "table_page_stride", "cache_pages", "capacity", "tokens", "requests", "window",
        "most_partitions", "wave", "most_waves",
    ],
    do_not_specialize_on_alignment=["page_table", "lengths", "cu_seqlens"],
)  # fmt: skip
def mla_kernel(
    q: tl.tensor,  # [T, H, 512]
    q_strides: tl.tuple,
    q_rotary: tl.tensor,  # [T, H, 64]
    q_rotary_strides: tl.tuple,
    content: tl.tensor,  # [pages, PAGE, 512]; FP8 comes as bytes, or as 256 pairs of them
    content_strides: tl.tuple,
    rotary: tl.tensor,  # [pages, PAGE, 64]
    rotary_strides: tl.tuple,
    scales: tl.tensor,  # [pages, PAGE] with FP8, or None
    scales_strides: tl.tuple,
    page_table: tl.tensor,  # [N, capacity / PAGE]
    table_row_stride: tl.int64,
    table_page_stride: tl.int64,
    lengths: tl.tensor,  # [N]
    cu_seqlens: tl.tensor,  # [N + 1] or None
    partials: tl.tensor,  # [partitions of all requests, window * H, 512], dense fp32
    maxima: tl.tensor,  # [partitions of all requests, window * H]
    sums: tl.tensor,
    extents: tl.tensor,  # [N, 2], written: each request's first partition, and how many it has
    score_scale: tl.tensor,  # scale * log2(e)
    cache_pages: tl.int64,
    capacity: tl.tensor,
    tokens: tl.tensor,
    requests: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    most_partitions: tl.tensor,  # of one request
    wave: tl.tensor,  # the partitions that the GPU runs at once; 0 to split each request by its own length alone
    most_waves: tl.tensor,
    PAGE: tl.constexpr,
    VECTOR: tl.constexpr,  # divides the page and token strides of content and rotary
    NATIVE_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Programs that read the same tokens are neighbours, and those that the batch does not need come last.
    row_blocks = (window * heads + ROWS - 1) // ROWS
    partition, first_row = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks * ROWS
    rate = programs_per_token(lengths, requests, capacity, wave, most_waves)
    n, first_partition = find_owner(partition, lengths, requests, capacity, rate, most_partitions, TILE)
    length = read_lengths(lengths, n, requests, capacity)
    size, count = split(length, rate, most_partitions, TILE)
    if partition - first_partition >= count:
        return
    begin = (partition - first_partition) * size
    end = begin + tl.minimum(size, length - begin)
    if (begin == 0) & (first_row == 0):
        tl.store(extents + 2 * n, first_partition)
        tl.store(extents + 2 * n + 1, count)

    row = first_row + tl.arange(0, ROWS)
    result = partition.to(tl.int64) * window * heads + row
    first_query, queries = n * window, window
    if cu_seqlens is not None:
        first_query = span_start(cu_seqlens, n + 1, requests, tokens)
        queries = span_start(cu_seqlens, n + 2, requests, tokens) - first_query
    query, head = row // heads, (row % heads).to(tl.int64)
    in_rows = query < tl.minimum(queries, window)
    if (length == 0) | (first_row // heads >= queries):
        tl.store(sums + result, 0.0, mask=in_rows)
        return

    table = page_table + n * table_row_stride
    next_pages = _read_pages(table, table_page_stride, begin, end, PAGE, TILE)
    token = (first_query + query).to(tl.int64)
    q_tile = _load_rows(q + token * q_strides[0] + head * q_strides[1], q_strides[2], in_rows, CONTENT_DIM)
    q_rotary += token * q_rotary_strides[0] + head * q_rotary_strides[1]
    q_rotary_tile = _load_rows(q_rotary, q_rotary_strides[2], in_rows, ROTARY_DIM)
    last_seen = length - queries + query

    maximum = tl.full((ROWS,), LOWEST_MAXIMUM, tl.float32)
    column_sums = tl.zeros((ROWS, TILE), tl.float32)  # summed across warps only once, at the end
    if scales is None:
        partial = tl.zeros((ROWS, CONTENT_DIM), tl.float32)
    else:
        decoded_scale: tl.constexpr = 1.0 if NATIVE_FP8 else 256.0
        q_even, q_odd, q_factor = _fp16_planes(q_tile)
        partial_even = tl.zeros((ROWS, CONTENT_DIM // 2), tl.float32)
        partial_odd = tl.zeros((ROWS, CONTENT_DIM // 2), tl.float32)

    for start in range(loop_bound(begin), loop_bound(end), TILE):
        # A tile ahead, so that the copies of the cache do not wait for the page table.
        page = next_pages.to(tl.int64)
        next_pages = _read_pages(table, table_page_stride, start + TILE, end, PAGE, TILE)
        position = start + tl.arange(0, TILE)
        present = position < tl.where((page >= 0) & (page < cache_pages), end, 0)
        within = (start % PAGE + tl.arange(0, TILE) if PAGE % TILE == 0 else position % PAGE).to(tl.int64)
        visible = present[None, :] & (position[None, :] <= last_seen[:, None])

        content_rows = _token_pointers(content, content_strides, page, within, VECTOR)
        rotary_rows = _token_pointers(rotary, rotary_strides, page, within, VECTOR)
        scores = tl.zeros((ROWS, TILE), tl.float32)
        if scales is None:
            keys = _load_rows(content_rows, content_strides[2], present, CONTENT_DIM)
            scores = dot(q_tile, tl.trans(keys), scores)
        else:
            even, odd = decode_pairs(_load_pairs(content_rows, content_strides[2], present), NATIVE_FP8)
            token_scales = tl.load(_token_pointers(scales, scales_strides, page, within, 1), mask=present, other=0.0)
            scores = dot(q_odd, tl.trans(odd), dot(q_even, tl.trans(even), scores))
            scores = scores * (q_factor * decoded_scale)[:, None] * token_scales[None, :]
        scores = dot(q_rotary_tile, tl.trans(_load_rows(rotary_rows, rotary_strides[2], present, ROTARY_DIM)), scores)
        scores = tl.where(visible, scores * score_scale, -float("inf"))

        # Any reference point serves as the maximum. This one keeps a weight times its token's scale below 2.
        peaks = scores if scales is None else scores + tl.maximum(exponent_of(token_scales), -60)[None, :]
        previous, maximum = maximum, tl.maximum(maximum, tl.max(peaks, 1))
        fade = tl.exp2(previous - maximum)[:, None]
        weights = tl.exp2(scores - maximum[:, None])
        if scales is None:
            rounded = round_to(weights, keys.dtype)
            partial = dot(rounded, keys, partial * fade)
            weights = rounded.to(tl.float32)  # so that the rounding cancels where the values are alike
        else:
            scaled_weights = (weights * (token_scales * WEIGHT_GAIN)[None, :]).to(tl.float16)
            partial_even = dot(scaled_weights, even, partial_even * fade)
            partial_odd = dot(scaled_weights, odd, partial_odd * fade)
        column_sums = column_sums * fade + weights

    if scales is not None:
        partial = tl.reshape(tl.join(partial_even, partial_odd), (ROWS, CONTENT_DIM)) * (decoded_scale / WEIGHT_GAIN)
    tl.store(partials + result[:, None] * CONTENT_DIM + tl.arange(0, CONTENT_DIM), partial, mask=in_rows[:, None])
    tl.store(maxima + result, maximum, mask=in_rows)
    tl.store(sums + result, tl.sum(column_sums, 1), mask=in_rows)
