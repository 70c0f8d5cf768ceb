"""GDN's prepare kernel: all of a chunk that needs neither the state nor the values, one program for each value head.

Each key is a k' and each scaled query z q', where k' and q' are the copies from `rescale`. G is the running
sum of the log decay within the chunk, and D[i, j] = 2^(G[i] - G[j]). It writes, for `scan`:

    T = (I + A)^-1, with A[i, j] = beta[i] a[i]^2 D[i, j] k'[i] . k'[j] for j < i, as a high and a low part
    P[i, j] = D[i, j] q'[i] . k'[j] for j <= i
    beta a, beta a^2 2^G, 2^G, 2^(G[last] - G) and z
"""

import triton
import triton.language as tl

from pla.kernels.triton.chunk import (
    COEFFICIENTS,
    FROM_START,
    OUTPUT,
    PREDICTION,
    TO_END,
    VALUE,
    load_beta,
    load_log_decay,
    open_chunk,
    store_triangles,
)
from pla.kernels.triton.rescale import FACTORS, KEY_FACTOR, QUERY_FACTOR
from pla.kernels.triton.tiles import fetch_tile, unpack_tile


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
    queries: tl.tensor,
    keys: tl.tensor,
    keys_low: tl.tensor,  # or None
    factors: tl.tensor,
    g: tl.tensor,  # [T, HV]
    g_token_stride: tl.int64,
    g_head_stride: tl.int64,
    out: tl.tensor,  # [T, HV, V]
    out_strides: tl.tuple,
    beta: tl.tensor,  # [T, HV]
    beta_token_stride: tl.int64,
    beta_head_stride: tl.int64,
    a_log: tl.tensor,  # [HV] or None
    dt_bias: tl.tensor,  # [HV] or None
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
    index = tl.arange(0, CHUNK)
    key_item = (tl.program_id(0) // (value_heads // heads)).to(tl.int64)
    copy = key_item * (CHUNK * KEY_BLOCK) + index[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    key_rows = tl.load(keys + copy)
    query_rows = unpack_tile(fetch_tile(queries + key_item * (CHUNK * KEY_BLOCK), CHUNK, KEY_BLOCK), CHUNK)
    key_factor = tl.load(factors + (key_item * FACTORS + KEY_FACTOR) * CHUNK + index)
    query_factor = tl.load(factors + (key_item * FACTORS + QUERY_FACTOR) * CHUNK + index)
    value = key_factor * load_beta(beta + token * beta_token_stride + head * beta_head_stride, present, gate, GATE)
    g += token * g_token_stride + head * g_head_stride
    log_decay = tl.cumsum(load_log_decay(g, present, a_log, head, dt_bias, head, gate, GATE), 0)

    strength = value * key_factor
    last = tl.sum(tl.where(index == CHUNK - 1, log_decay, 0.0), 0)
    vector = coefficients + tl.program_id(0).to(tl.int64) * (COEFFICIENTS * CHUNK) + index
    tl.store(vector + VALUE * CHUNK, value)
    tl.store(vector + PREDICTION * CHUNK, strength * tl.exp2(log_decay))
    tl.store(vector + FROM_START * CHUNK, tl.exp2(log_decay))
    tl.store(vector + TO_END * CHUNK, tl.exp2(last - log_decay))
    tl.store(vector + OUTPUT * CHUNK, query_factor)

    key_products = tl.dot(key_rows, tl.trans(key_rows))
    if keys_low is not None:
        low_rows = tl.load(keys_low + copy)
        key_products = tl.dot(low_rows, tl.trans(key_rows), tl.dot(key_rows, tl.trans(low_rows), key_products))
    decay = tl.exp2(tl.where(index[:, None] >= index[None, :], log_decay[:, None] - log_decay[None, :], 0.0))
    scores = decay * tl.dot(query_rows, tl.trans(key_rows))
    store_triangles(triangles, strength[:, None] * decay * key_products, scores)
