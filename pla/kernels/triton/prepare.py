"""The third prefill kernel: all of a chunk that needs neither the state nor the values, one program for each head.

Each key is a k' and each scaled query z q', where k' and q' are the copies from `rescale`. G is the running
sum of the log decay within the chunk, and D[i, j] = 2^(G[i] - G[j]). It writes, for `scan`:

    T = (I + A)^-1, with A[i, j] = beta[i] a[i]^2 D[i, j] k'[i] . k'[j] for j < i, as a high and a low part
    P[i, j] = D[i, j] q'[i] . k'[j] for j <= i                   [chunks, HV, 3, CHUNK^2], with T's parts
    beta a, beta a^2 2^G, 2^G, 2^(G[last] - G) and z             [chunks, HV, 5, CHUNK]

For KDA, D is inside the dot products and the other decays are in the tiles of `channel_decay`.
"""

import triton
import triton.language as tl

from pla.kernels.triton.channel_decay import decay_by_channel
from pla.kernels.triton.numerics import ACTIVATED, LOG2_E, LOG_DECAY_FLOOR, activate_decay, sigmoid, split_fp16
from pla.kernels.triton.plan import clear_rows, read_chunk
from pla.kernels.triton.rescale import FACTORS, KEY_FACTOR, QUERY_FACTOR
from pla.kernels.triton.tiles import fetch_tile, store_tile, unpack_tile

TRIANGLES = tl.constexpr(3)
INVERSE_HIGH, INVERSE_LOW, SCORES = (tl.constexpr(index) for index in range(3))
COEFFICIENTS = tl.constexpr(5)
VALUE, PREDICTION, FROM_START, TO_END, OUTPUT = (tl.constexpr(index) for index in range(5))


@triton.jit
def _invert(couplings: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(I + couplings)^-1 as two fp16 parts.

    The high part comes from block substitution, doubling the diagonal blocks. One Newton step gives the low part,
    without which near-collinear keys and beta near 2 lose several percent.
    """
    distance = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    identity = tl.where(distance == 0, 1.0, 0.0)
    high, low = split_fp16(-couplings)
    unrounded = identity - tl.where(distance == 1, couplings, 0.0)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            inverse = unrounded.to(tl.float16)
            # A product, since a selection would be made after rounding, an element at a time.
            joining = tl.dot(inverse, high) * tl.where((distance >> level) == 1, 1.0, 0.0)
            unrounded = tl.dot(joining.to(tl.float16), inverse, unrounded)
    inverse = unrounded.to(tl.float16)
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
    g: tl.tensor,  # [T, HV], or [T, HV, K] for KDA
    beta: tl.tensor,  # [T, HV]
    a_log: tl.tensor,  # [HV] or None
    dt_bias: tl.tensor,  # [HV], [HV, K] or None
    out: tl.tensor,  # [T, HV, V]
    queries: tl.tensor,
    keys: tl.tensor,
    keys_low: tl.tensor,  # or None
    factors: tl.tensor,
    triangles: tl.tensor,
    coefficients: tl.tensor,
    decayed_tiles: tl.tuple,  # KDA only, like the next two
    channel_decays: tl.tensor,
    g_strides: tl.tuple,
    out_strides: tl.tuple,
    g_token_stride: tl.int64,
    g_head_stride: tl.int64,
    beta_token_stride: tl.int64,
    beta_head_stride: tl.int64,
    tokens: tl.tensor,
    heads: tl.tensor,
    value_heads: tl.tensor,
    lower_bound: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    beta_scale: tl.tensor,
    GATE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0) // value_heads
    head = (tl.program_id(0) % value_heads).to(tl.int64)
    key_head = tl.program_id(0) % value_heads // (value_heads // heads)
    first_token, length = read_chunk(chunk_table, chunk, tokens)
    index = tl.arange(0, CHUNK)
    present = index < tl.abs(length)
    token = first_token + index

    if length < 0:
        clear_rows(out + head * out_strides[1], out_strides, token, present, VALUE_DIM)
    if length <= 0:
        return

    key_item = chunk.to(tl.int64) * heads + key_head
    copy = key_item * (CHUNK * KEY_BLOCK) + index[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    key_rows = tl.load(keys + copy)
    query_rows = unpack_tile(fetch_tile(queries + key_item * (CHUNK * KEY_BLOCK), CHUNK, KEY_BLOCK), CHUNK)
    key_factor = tl.load(factors + (key_item * FACTORS + KEY_FACTOR) * CHUNK + index)
    query_factor = tl.load(factors + (key_item * FACTORS + QUERY_FACTOR) * CHUNK + index)
    strength = tl.load(beta + token * beta_token_stride + head * beta_head_stride, mask=present, other=0.0)
    strength = strength.to(tl.float32)
    per_channel: tl.constexpr = channel_decays is not None
    if per_channel:
        channel = tl.arange(0, KEY_BLOCK)[None, :]
        gated = present[:, None] & (channel < KEY_DIM)
        g += token[:, None] * g_strides[0] + head * g_strides[1] + channel.to(tl.int64) * g_strides[2]
        bias_index = head * KEY_DIM + channel % KEY_DIM
    else:
        gated = present
        g += token * g_token_stride + head * g_head_stride
        bias_index = head
    log_decay = tl.load(g, mask=gated, other=0.0).to(tl.float32)
    if GATE != ACTIVATED:
        x = log_decay + tl.load(dt_bias + bias_index).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        log_decay = activate_decay(x, rate, lower_bound, softplus_beta, softplus_threshold, GATE)
        log_decay = tl.where(gated, log_decay, 0.0)
        strength = tl.where(present, beta_scale * sigmoid(strength), 0.0)
    log_decay *= LOG2_E
    log_decay = tl.where(log_decay < LOG_DECAY_FLOOR, LOG_DECAY_FLOOR, log_decay)

    item = tl.program_id(0).to(tl.int64)
    value = strength * key_factor
    strength = value * key_factor
    vector = coefficients + item * (COEFFICIENTS * CHUNK) + index
    tl.store(vector + VALUE * CHUNK, value)
    tl.store(vector + OUTPUT * CHUNK, query_factor)
    causal = index[:, None] >= index[None, :]
    if per_channel:
        tl.store(vector + PREDICTION * CHUNK, strength)
        tile = item * (CHUNK * KEY_BLOCK)
        tiles = (decayed_tiles[0] + tile, decayed_tiles[1] + tile, decayed_tiles[2] + tile, decayed_tiles[3] + tile)
        key_products, scores = decay_by_channel(
            query_rows, key_rows, log_decay, tiles, channel_decays + item * KEY_BLOCK
        )
    else:
        log_decay = tl.cumsum(log_decay, 0)
        last = tl.sum(tl.where(index == CHUNK - 1, log_decay, 0.0), 0)
        tl.store(vector + PREDICTION * CHUNK, strength * tl.exp2(log_decay))
        tl.store(vector + FROM_START * CHUNK, tl.exp2(log_decay))
        tl.store(vector + TO_END * CHUNK, tl.exp2(last - log_decay))
        key_products = tl.dot(key_rows, tl.trans(key_rows))
        if keys_low is not None:
            low_rows = tl.load(keys_low + copy)
            key_products = tl.dot(low_rows, tl.trans(key_rows), tl.dot(key_rows, tl.trans(low_rows), key_products))
        decay = tl.exp2(tl.where(causal, log_decay[:, None] - log_decay[None, :], 0.0))
        scores = decay * tl.dot(query_rows, tl.trans(key_rows))
        key_products *= decay

    squares = triangles + item * (TRIANGLES * CHUNK * CHUNK)
    store_tile(squares + SCORES * CHUNK * CHUNK, tl.where(causal, scores, 0.0))
    couplings = tl.where(index[:, None] > index[None, :], strength[:, None] * key_products, 0.0)
    inverse_high, inverse_low = _invert(couplings, CHUNK)
    store_tile(squares + INVERSE_HIGH * CHUNK * CHUNK, inverse_high)
    store_tile(squares + INVERSE_LOW * CHUNK * CHUNK, inverse_low)
