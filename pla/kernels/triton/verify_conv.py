"""The causal convolution of draft tokens, for one of q, k and v. A token's three earlier inputs are its ancestors'.

A program has BLOCK channels of all the tokens of one request. It only reads the convolution's state, and programs do
not wait for one another. Where sliding windows overlap, the threads that write one place write the same value.
"""

import triton
import triton.language as tl

from pla.kernels.triton.conv import HISTORY, convolve, inputs_at
from pla.kernels.triton.drafts import first_token, parent_of
from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.plan import NO_ROW, find_row


@triton.jit(
    do_not_specialize=[
        "window", "tokens", "parents_width", "slots_stride", "first_row", "stop_row",
        "window_slots_stride", "window_first_row", "window_stop_row",
    ],
    do_not_specialize_on_alignment=["x", "cu_seqlens", "parents", "slots", "window_slots"],
)  # fmt: skip
def verify_conv_kernel(
    x: tl.tensor,  # [T, heads, HEAD_DIM]
    x_strides: tl.tuple,
    out: tl.tensor,  # [T, C], dense fp32
    cu_seqlens: tl.tensor,  # [N + 1] or None
    window: tl.tensor,
    tokens: tl.int64,
    parents: tl.tensor,  # [N, parents_width], dense, or None
    parents_width: tl.int64,
    weight: tl.tensor,  # [C, 4]
    weight_strides: tl.tuple,
    bias: tl.tensor,  # [C] or None
    pool: tl.tensor,  # [slots, C, 3]
    pool_strides: tl.tuple,
    slots: tl.tensor,  # [N] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    windows: tl.tensor,  # [rows, steps, C, 3] or None
    windows_strides: tl.tuple,
    window_slots: tl.tensor,  # [N] or None
    window_slots_stride: tl.int64,
    window_first_row: tl.int64,
    window_stop_row: tl.int64,
    channels: tl.tensor,
    HEAD_DIM: tl.constexpr,
    STEPS: tl.constexpr,  # at least `window`
    BLOCK: tl.constexpr,
) -> None:
    blocks = (channels + BLOCK - 1) // BLOCK
    n = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :].to(tl.int64)
    in_channels = channel < channels
    row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)
    if row == NO_ROW:
        return
    begin = first_token(cu_seqlens, n, window, tokens)
    length = tl.minimum(first_token(cu_seqlens, n + 1, window, tokens) - begin, window)
    t = tl.arange(0, STEPS)[:, None].to(tl.int64)
    in_tile = (t < length) & in_channels

    x += begin * x_strides[0] + channel // HEAD_DIM * x_strides[1] + channel % HEAD_DIM * x_strides[2]
    history = pool + row * pool_strides[0] + channel * pool_strides[1]
    inputs, at = (), t
    for _ in tl.static_range(HISTORY + 1):
        earlier = inputs_at(at, length, x, x_strides[0], history, pool_strides[2], in_channels, in_channels)
        inputs = (earlier,) + inputs  # type: ignore[assignment]  # noqa: RUF005 - Triton has no unpacking
        at = parent_of(at, parents, n * parents_width, length)
    y = convolve(inputs, weight, weight_strides, bias, channel, in_channels)
    tl.store(out + (begin + t) * channels + channel, y, mask=in_tile)

    if windows is not None:
        window_row = find_row(window_slots, n * window_slots_stride, window_first_row, window_stop_row).to(tl.int64)
        if window_row != NO_ROW:
            taps = windows + window_row * windows_strides[0] + t * windows_strides[1] + channel * windows_strides[2]
            for tap in tl.static_range(HISTORY):
                tl.store(taps, round_to(inputs[tap + 1], windows.dtype.element_ty), mask=in_tile)
                taps += windows_strides[3]
