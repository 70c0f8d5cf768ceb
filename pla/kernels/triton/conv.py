"""The causal convolution, for one token of each request and for packed sequences. For each channel, in fp32:

    y[t] = silu(bias + w[0] x[t - 3] + w[1] x[t - 2] + w[2] x[t - 1] + w[3] x[t])

Before a sequence starts, x comes from its state, which then takes the last three inputs. A step's program has BLOCK
channels of one request; a packed one has a tile `[CHUNK, BLOCK]` of one sequence, with chunks numbered as in `plan`.
Only the program of a sequence's first chunk touches the state, so programs do not wait for one another.
"""

import triton
import triton.language as tl

from pla import _options
from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.numerics import sigmoid
from pla.kernels.triton.plan import NO_ROW, find_row, span_start

WIDTH = tl.constexpr(_options.CONV_WIDTH)
HISTORY = tl.constexpr(_options.CONV_WIDTH - 1)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def convolve(
    inputs: tl.tuple,  # one for each tap, oldest first
    weight: tl.tensor,
    weight_strides: tl.tuple,
    bias: tl.tensor,
    channel: tl.tensor,
    in_channels: tl.tensor,
) -> tl.tensor:
    total = tl.zeros(inputs[0].shape, tl.float32)
    if bias is not None:
        total += _load(bias + channel, in_channels)
    taps = weight + channel * weight_strides[0]
    for tap in tl.static_range(WIDTH):
        total = tl.fma(inputs[tap], _load(taps, in_channels), total)
        taps += weight_strides[1]
    return total * sigmoid(total)


@triton.jit(
    do_not_specialize=["x_request_stride", "x_channel_stride", "slots_stride", "first_row", "stop_row"],
    do_not_specialize_on_alignment=["x", "slots"],
)
def conv_step_kernel(
    x: tl.tensor,  # [N, C]
    x_request_stride: tl.int64,
    x_channel_stride: tl.int64,
    out: tl.tensor,  # [N, C], dense fp32
    weight: tl.tensor,  # [C, 4]
    weight_strides: tl.tuple,
    bias: tl.tensor,  # [C] or None
    pool: tl.tensor,  # [slots, C, 3]
    pool_strides: tl.tuple,
    slots: tl.tensor,  # [N] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    channels: tl.tensor,
    weight_part_gap: tl.tensor,  # elements that the weight skips after each third of the channels, or None
    BLOCK: tl.constexpr,
) -> None:
    blocks = (channels + BLOCK - 1) // BLOCK
    n = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    in_channels = channel < channels
    row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)
    newest = _load(x + n * x_request_stride + channel * x_channel_stride, in_channels)

    in_pool = channel < tl.where(row == NO_ROW, 0, channels)
    first = pool + row * pool_strides[0] + channel * pool_strides[1]
    second = first + pool_strides[2]
    third = second + pool_strides[2]
    inputs = (_load(first, in_pool), _load(second, in_pool), _load(third, in_pool), newest)
    if weight_part_gap is not None:
        weight += channel // (channels // 3) * weight_part_gap
    y = convolve(inputs, weight, weight_strides, bias, channel, in_channels)
    tl.store(out + n * channels + channel, y, mask=in_channels)
    tl.debug_barrier()  # the thread that writes an entry need not be the one that read it
    tl.store(first, round_to(inputs[1], pool.dtype.element_ty), mask=in_pool)
    tl.store(second, round_to(inputs[2], pool.dtype.element_ty), mask=in_pool)
    tl.store(third, round_to(newest, pool.dtype.element_ty), mask=in_pool)


@triton.jit
def _find_span(
    cu_seqlens: tl.tensor, chunk: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The last span whose first chunk is not after this one."""
    span, stop = tl.zeros((), tl.int32), sequences + 2
    while stop - span > 1:
        middle = (span + stop) // 2
        has_begun = span_start(cu_seqlens, middle, sequences, tokens) // CHUNK + middle <= chunk
        span, stop = tl.where(has_begun, middle, span), tl.where(has_begun, stop, middle)
    return span


@triton.jit
def inputs_at(
    position: tl.tensor,  # [4, 1], from -3
    length: tl.tensor,
    x: tl.tensor,  # [1, BLOCK] pointers to position 0
    x_step: tl.tensor,
    history: tl.tensor,  # [1, BLOCK] pointers to position -3
    history_step: tl.tensor,
    in_channels: tl.tensor,
    in_history: tl.tensor,
) -> tl.tensor:
    given = _load(x + position * x_step, (position >= 0) & (position < length) & in_channels)
    remembered = _load(history + (position + HISTORY) * history_step, (position < 0) & in_history)
    return tl.where(position < 0, remembered, given)


@triton.jit(
    do_not_specialize=[
        "x_token_stride", "x_channel_stride", "out_token_stride", "out_channel_stride",
        "slots_stride", "first_row", "stop_row", "tokens", "sequences",
    ],
    do_not_specialize_on_alignment=["slots", "cu_seqlens", "has_initial_state"],
)  # fmt: skip
def conv_prefill_kernel(
    x: tl.tensor,  # [T, C]
    x_token_stride: tl.int64,
    x_channel_stride: tl.int64,
    out: tl.tensor,  # [T, C]
    out_token_stride: tl.int64,
    out_channel_stride: tl.int64,
    weight: tl.tensor,  # [C, 4]
    weight_strides: tl.tuple,
    bias: tl.tensor,  # [C] or None
    pool: tl.tensor,  # [slots, C, 3]
    pool_strides: tl.tuple,
    slots: tl.tensor,  # [N] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    cu_seqlens: tl.tensor,  # [N + 1] or None
    has_initial_state: tl.tensor,  # [N] or None
    tokens: tl.tensor,
    sequences: tl.tensor,
    channels: tl.tensor,
    VECTOR: tl.constexpr,  # above 1: in x and out, channels are adjacent and this divides the token stride
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (channels + BLOCK - 1) // BLOCK
    chunk = tl.program_id(0) // blocks
    channel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :].to(tl.int64)
    in_channels = channel < channels
    span = _find_span(cu_seqlens, chunk, sequences, tokens, CHUNK)
    begin = span_start(cu_seqlens, span, sequences, tokens)
    length = tl.maximum(span_start(cu_seqlens, span + 1, sequences, tokens) - begin, 0)
    start = (chunk - begin // CHUNK - span) * CHUNK
    n = span.to(tl.int64) - 1
    row = tl.full((), NO_ROW, tl.int64)
    if (span > 0) & (span <= sequences):
        row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)

    # The rounding changes nothing, but shows the compiler that rows are aligned.
    x_step, out_step = x_token_stride // VECTOR * VECTOR, out_token_stride // VECTOR * VECTOR
    x += begin.to(tl.int64) * x_step + (channel if VECTOR > 1 else channel * x_channel_stride)
    out += begin.to(tl.int64) * out_step + (channel if VECTOR > 1 else channel * out_channel_stride)
    position = (start + tl.arange(0, CHUNK))[:, None].to(tl.int64)
    if row == NO_ROW:
        zeros = round_to(tl.zeros((CHUNK, BLOCK), tl.float32), out.dtype.element_ty)
        tl.store(out + position * out_step, zeros, mask=(position < length) & in_channels)
        return

    if start < length:
        in_body = (position >= HISTORY) & (position < length) & in_channels
        inputs = ()
        for tap in tl.static_range(WIDTH):
            inputs += (_load(x + (position + tap - HISTORY) * x_step, in_body),)  # type: ignore[assignment]
        y = convolve(inputs, weight, weight_strides, bias, channel, in_channels)
        tl.store(out + position * out_step, round_to(y, out.dtype.element_ty), mask=in_body)

    # The three outputs that need the state, and the new state.
    if start == 0:
        in_history = in_channels
        if has_initial_state is not None:
            in_history = channel < tl.where(tl.load(has_initial_state + n) != 0, channels, 0)
        history = pool + row * pool_strides[0] + channel * pool_strides[1]
        edge = tl.arange(0, WIDTH)[:, None].to(tl.int64)
        in_edge = (edge < HISTORY) & in_channels
        early = ()
        for tap in tl.static_range(WIDTH):
            at = edge + tap - HISTORY
            early += (inputs_at(at, length, x, x_step, history, pool_strides[2], in_channels, in_history),)  # type: ignore[assignment]
        last = inputs_at(edge + length - HISTORY, length, x, x_step, history, pool_strides[2], in_channels, in_history)
        early_y = convolve(early, weight, weight_strides, bias, channel, in_channels)
        tl.store(out + edge * out_step, round_to(early_y, out.dtype.element_ty), mask=in_edge & (edge < length))
        tl.debug_barrier()  # every warp has read the old state
        tl.store(history + edge * pool_strides[2], round_to(last, pool.dtype.element_ty), mask=in_edge)
