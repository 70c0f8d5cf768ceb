"""The second prefill kernel: all of a chunk that needs neither the state nor the values, one program for each head.

Each key is a k' and each scaled query z q', where k' and q' are fp16 copies with a norm in [1/2, 1). G is the running
sum of the log decay within the chunk, and D[i, j] = 2^(G[i] - G[j]). It writes, for `scan`:

    k', q'                                                       [T, H, KEY_BLOCK]
    T = (I + A)^-1, with A[i, j] = beta[i] a[i]^2 D[i, j] k'[i] . k'[j] for j < i, as a high and a low part
    P[i, j] = D[i, j] q'[i] . k'[j] for j <= i                   [HV, T, 3, CHUNK], with T's parts
    beta a, beta a^2 2^G, 2^G, 2^(G[last] - G) and z             [chunks, HV, 5, CHUNK]

The copies of 16-bit keys are exact, so a repeated key stays one direction. fp32 keys get a low part for that.
"""

import triton
import triton.language as tl

from pla.kernels.triton.numerics import (
    ACTIVATED,
    LOG2_E,
    NORM_EPSILON,
    activate_decay,
    exponent_of,
    power_of_two,
    sigmoid,
    split_fp16,
)
from pla.kernels.triton.plan import CHUNK_FIELDS

TRIANGLES = tl.constexpr(3)
INVERSE_HIGH, INVERSE_LOW, SCORES = (tl.constexpr(index) for index in range(3))
COEFFICIENTS = tl.constexpr(5)
VALUE, PREDICTION, FROM_START, TO_END, OUTPUT = (tl.constexpr(index) for index in range(5))

# Any decay below this (in base 2) is zero in fp32. The floor keeps -inf out of the differences of running sums.
LOG_DECAY_FLOOR = tl.constexpr(-150.0)


@triton.jit
def _rescaled_rows(pointers: tl.tensor, mask: tl.tensor, NORMALIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rows divided by a power of two to a norm in [1/2, 1), and what to multiply each by."""
    rows = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    squared_norm = tl.sum(rows * rows, 1)
    exponent = (exponent_of(squared_norm) >> 1) + 1
    factor = power_of_two(exponent)
    if NORMALIZE:
        factor *= tl.rsqrt(squared_norm + NORM_EPSILON)
    return rows * power_of_two(-exponent)[:, None], factor


@triton.jit
def _invert(couplings: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(I + couplings)^-1 as two fp16 parts.

    The high part comes from block substitution, doubling the diagonal blocks. One Newton step gives the low part,
    without which near-collinear keys and beta near 2 lose several percent.
    """
    distance = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    identity = tl.where(distance == 0, 1.0, 0.0)
    high, low = split_fp16(-couplings)
    inverse = (identity - tl.where(distance == 1, couplings, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            joining = tl.dot(inverse, tl.where((distance >> level) == 1, high, 0.0)).to(tl.float16)
            inverse = tl.dot(joining, inverse, inverse.to(tl.float32)).to(tl.float16)
    residual = tl.dot(low, inverse, tl.dot(high, inverse, identity - inverse.to(tl.float32)))
    return inverse, tl.dot(inverse, residual.to(tl.float16)).to(tl.float16)


@triton.jit(
    do_not_specialize=[
        "tokens",
        "heads",
        "value_heads",
        "g_token_stride",
        "g_head_stride",
        "beta_token_stride",
        "beta_head_stride",
    ],
    do_not_specialize_on_alignment=["g", "beta", "a_log", "dt_bias"],
)
def prepare_kernel(
    chunk_table: tl.tensor,
    q: tl.tensor,  # [T, H, K]
    k: tl.tensor,  # [T, H, K]
    g: tl.tensor,  # [T, HV]
    beta: tl.tensor,  # [T, HV]
    a_log: tl.tensor,  # [HV] or None
    dt_bias: tl.tensor,  # [HV] or None
    out: tl.tensor,  # [T, HV, V]
    queries: tl.tensor,
    keys: tl.tensor,
    keys_low: tl.tensor,  # or None
    triangles: tl.tensor,
    coefficients: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    out_strides: tl.tuple,
    g_token_stride: tl.int64,
    g_head_stride: tl.int64,
    beta_token_stride: tl.int64,
    beta_head_stride: tl.int64,
    tokens: tl.tensor,
    heads: tl.tensor,
    value_heads: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    beta_scale: tl.tensor,
    GATE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0) // value_heads
    head = (tl.program_id(0) % value_heads).to(tl.int64)
    group = value_heads // heads
    key_head = head // group
    length = tl.load(chunk_table + chunk * CHUNK_FIELDS + 1)
    index = tl.arange(0, CHUNK)
    token = tl.load(chunk_table + chunk * CHUNK_FIELDS).to(tl.int64) + index
    # Offsets that run backwards leave entries of the table unwritten.
    present = (index < tl.abs(length)) & (token >= 0) & (token < tokens)

    if length < 0:
        rows = out + token[:, None] * out_strides[0] + head * out_strides[1]
        for first in range(0, VALUE_DIM, 16):
            channels = (first + tl.arange(0, 16)[None, :]).to(tl.int64)
            tl.store(rows + channels * out_strides[2], 0.0, mask=present[:, None])
    if length <= 0:
        return

    log_decay = tl.load(g + token * g_token_stride + head * g_head_stride, mask=present, other=0.0).to(tl.float32)
    strength = tl.load(beta + token * beta_token_stride + head * beta_head_stride, mask=present, other=0.0)
    strength = strength.to(tl.float32)
    if GATE != ACTIVATED:
        x = log_decay + tl.load(dt_bias + head).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        log_decay = activate_decay(x, rate, lower_bound, softplus_beta, softplus_threshold, GATE)
        log_decay = tl.where(present, log_decay, 0.0)
        strength = tl.where(present, beta_scale * sigmoid(strength), 0.0)
    log_decay *= LOG2_E
    log_decay = tl.cumsum(tl.where(log_decay < LOG_DECAY_FLOOR, LOG_DECAY_FLOOR, log_decay), 0)

    channel = tl.arange(0, KEY_BLOCK)[None, :]
    inside = present[:, None] & (channel < KEY_DIM)
    copy = (token[:, None] * heads + key_head) * KEY_BLOCK + channel
    copies = present[:, None] & (channel < tl.where(head % group == 0, KEY_BLOCK, 0))  # the group's first head
    k_rows = k + token[:, None] * k_strides[0] + key_head * k_strides[1] + channel.to(tl.int64) * k_strides[2]
    key_rows, key_factor = _rescaled_rows(k_rows, inside, NORMALIZE)
    key_high, key_low = split_fp16(key_rows)
    tl.store(keys + copy, key_high, mask=copies)
    key_products = tl.dot(key_high, tl.trans(key_high))
    if keys_low is not None:
        tl.store(keys_low + copy, key_low, mask=copies)
        cross = tl.dot(key_low, tl.trans(key_high))
        key_products += cross + tl.trans(cross)

    q_rows = q + token[:, None] * q_strides[0] + key_head * q_strides[1] + channel.to(tl.int64) * q_strides[2]
    query_rows, query_factor = _rescaled_rows(q_rows, inside, NORMALIZE)
    query_rows = query_rows.to(tl.float16)
    tl.store(queries + copy, query_rows, mask=copies)

    value = strength * key_factor
    strength = value * key_factor
    last = tl.sum(tl.where(index == CHUNK - 1, log_decay, 0.0), 0)
    vector = coefficients + tl.program_id(0).to(tl.int64) * (COEFFICIENTS * CHUNK) + index
    tl.store(vector + VALUE * CHUNK, value)
    tl.store(vector + PREDICTION * CHUNK, strength * tl.exp2(log_decay))
    tl.store(vector + FROM_START * CHUNK, tl.exp2(log_decay))
    tl.store(vector + TO_END * CHUNK, tl.exp2(last - log_decay))
    tl.store(vector + OUTPUT * CHUNK, scale * query_factor)

    causal = index[:, None] >= index[None, :]
    decay = tl.exp2(tl.where(causal, log_decay[:, None] - log_decay[None, :], 0.0))
    matrix = triangles + (head * tokens + token[:, None]) * (TRIANGLES * CHUNK) + index[None, :]
    scores = tl.where(causal, decay * tl.dot(query_rows, tl.trans(key_high)), 0.0)
    tl.store(matrix + SCORES * CHUNK, scores.to(tl.float16), mask=present[:, None])
    couplings = tl.where(index[:, None] > index[None, :], strength[:, None] * decay * key_products, 0.0)
    inverse_high, inverse_low = _invert(couplings, CHUNK)
    tl.store(matrix + INVERSE_HIGH * CHUNK, inverse_high, mask=present[:, None])
    tl.store(matrix + INVERSE_LOW * CHUNK, inverse_low, mask=present[:, None])
