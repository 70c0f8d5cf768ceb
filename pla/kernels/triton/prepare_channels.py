"""KDA's prepare kernel. It is GDN's with a decay for each key channel, and rescales q and k itself.

D goes inside the dot products of A and P, and the other decays into four tiles, `[chunks, HV, CHUNK * KEY_BLOCK]` each:
Q' 2^G, K' 2^G, and the two parts of K' 2^(G[last] - G).

Tokens j < i differ in a highest bit, their level. Between them lies a pivot, where the two blocks of 2^level tokens
meet, and the decay from j to i is the decay from j to the pivot times that from the pivot to i. Both are at most 1, so
nothing is divided and nothing overflows, and one product of decayed tiles serves all pairs of a level.

The sums of log decays are products with a matrix of zeros and ones. Each span is thus summed on its own.
"""

import triton
import triton.language as tl

from pla.kernels.triton.chunk import (
    COEFFICIENTS,
    OUTPUT,
    PREDICTION,
    VALUE,
    load_beta,
    load_log_decay,
    open_chunk,
    store_triangles,
)
from pla.kernels.triton.numerics import split_fp16
from pla.kernels.triton.rescale import rescaled_rows
from pla.kernels.triton.tiles import store_tile

# Log decays are rounded to fp16 times this, which keeps slow ones above its least numbers and the floor within it.
LOG_DECAY_SCALE = tl.constexpr(256.0)
# The scores and the tiles that are decayed from the chunk's start are stored this much larger, so that a strong decay
# does not take them out of fp16's range. The coefficients undo it.
READOUT_LIFT = tl.constexpr(2.0**14)


@triton.jit
def _decay_over(spans: tl.tensor, scaled_logs: tl.tensor) -> tl.tensor:
    """For each token, over the tokens in its row of `spans`."""
    return tl.exp2(tl.dot(tl.where(spans, 1.0, 0.0).to(tl.float16), scaled_logs) * (1 / LOG_DECAY_SCALE))


@triton.jit
def _decayed_products(
    query_rows: tl.tensor, key_rows: tl.tensor, scaled_logs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """K' K'^T, right below the diagonal, and Q' K'^T, right on it too."""
    chunk: tl.constexpr = key_rows.shape[0]
    row, column = tl.arange(0, chunk)[:, None], tl.arange(0, chunk)[None, :]
    scores = tl.dot(query_rows, tl.trans(key_rows)).to(tl.float16)
    key_products = tl.zeros((chunk, chunk), tl.float32)
    block = 1
    while block < chunk:
        pivot = (row | block) & -block
        decay = _decay_over((column <= row) != (column < pivot), scaled_logs).to(tl.float16)
        keys = key_rows * decay
        # The higher levels come later, and overwrite what is beyond this one.
        beyond_lower_levels = column < (row & -block)
        scores = tl.where(beyond_lower_levels, tl.dot(query_rows * decay, tl.trans(keys)).to(tl.float16), scores)
        key_products = tl.where(beyond_lower_levels, tl.dot(keys, tl.trans(keys)), key_products)
        block *= 2
    return key_products, scores


@triton.jit(
    do_not_specialize=["tokens", "heads", "value_heads", "normalize", "beta_token_stride", "beta_head_stride"],
    do_not_specialize_on_alignment=["beta", "a_log", "dt_bias"],
)
def prepare_channels_kernel(
    chunk_table: tl.tensor,
    q: tl.tensor,  # [T, H, K]
    k: tl.tensor,  # [T, H, K]
    g: tl.tensor,  # [T, HV, K]
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    g_strides: tl.tuple,
    scale: tl.tensor,
    normalize: tl.tensor,
    readout_queries: tl.tensor,
    update_high: tl.tensor,
    update_low: tl.tensor,
    readout_keys: tl.tensor,
    channel_decays: tl.tensor,  # [chunks, HV, KEY_BLOCK]: 2^G[last]
    KEY_DIM: tl.constexpr,
    out: tl.tensor,  # [T, HV, V]
    out_strides: tl.tuple,
    beta: tl.tensor,  # [T, HV]
    beta_token_stride: tl.int64,
    beta_head_stride: tl.int64,
    a_log: tl.tensor,  # [HV] or None
    dt_bias: tl.tensor,  # [HV, K] or None
    gate: tl.tuple,
    triangles: tl.tensor,
    coefficients: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    value_heads: tl.tensor,
    GATE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    has_work, head, token, present = open_chunk(chunk_table, out, out_strides, tokens, value_heads, VALUE_DIM, CHUNK)
    if not has_work:
        return
    item, key_head = tl.program_id(0).to(tl.int64), head // (value_heads // heads)
    index, channel = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)
    tokens_down, channels_across = token[:, None], channel[None, :].to(tl.int64)
    inside = present[:, None] & (channel < KEY_DIM)[None, :]
    q += tokens_down * q_strides[0] + key_head * q_strides[1] + channels_across * q_strides[2]
    k += tokens_down * k_strides[0] + key_head * k_strides[1] + channels_across * k_strides[2]
    g += tokens_down * g_strides[0] + head * g_strides[1] + channels_across * g_strides[2]

    query_rows, query_factor = rescaled_rows(q, inside, normalize)
    key_rows, key_factor = rescaled_rows(k, inside, normalize)
    query_rows, key_rows = query_rows.to(tl.float16), key_rows.to(tl.float16)
    value = key_factor * load_beta(beta + token * beta_token_stride + head * beta_head_stride, present, gate, GATE)
    strength = value * key_factor
    vector = coefficients + item * (COEFFICIENTS * CHUNK) + index
    tl.store(vector + VALUE * CHUNK, value)
    tl.store(vector + PREDICTION * CHUNK, strength / READOUT_LIFT)
    tl.store(vector + OUTPUT * CHUNK, scale * query_factor / READOUT_LIFT)

    bias_index = head * KEY_DIM + channel[None, :] % KEY_DIM
    log_decay = load_log_decay(g, inside, a_log, head, dt_bias, bias_index, gate, GATE)
    tl.store(channel_decays + item * KEY_BLOCK + channel, tl.exp2(tl.sum(log_decay, 0)))
    scaled_logs = (log_decay * LOG_DECAY_SCALE).to(tl.float16)

    tile = item * (CHUNK * KEY_BLOCK)
    from_start = (_decay_over(index[None, :] <= index[:, None], scaled_logs) * READOUT_LIFT).to(tl.float16)
    store_tile(readout_queries + tile, query_rows * from_start)
    store_tile(readout_keys + tile, key_rows * from_start)
    # With one part, near-collinear keys under slow decay lose 2%: nothing corrects what is written off a key.
    high, low = split_fp16(key_rows.to(tl.float32) * _decay_over(index[None, :] > index[:, None], scaled_logs))
    tl.store(update_high + tile + index[:, None] * KEY_BLOCK + channel[None, :], high)
    store_tile(update_low + tile, tl.trans(low))

    key_products, scores = _decayed_products(query_rows, key_rows, scaled_logs)
    store_triangles(triangles, strength[:, None] * key_products, scores * READOUT_LIFT)
